"""Lightning 1.9's API. tests/peers compares it with 1.9.5 itself."""

import argparse
import pathlib
import subprocess
import sys
import warnings

import pytest
import torch
from small import Small, assert_same_weights, fitted, loader, module, quiet

import fulmen as L
from fulmen.trainer.loops.epoch import TrainingEpochLoop
from fulmen.utilities.exceptions import MisconfigurationException


@pytest.fixture
def old(monkeypatch):
    monkeypatch.setenv("FULMEN_DIALECT", "1.9")


def two_optimizers(self):
    return [torch.optim.SGD(self.net[index].parameters(), 0.1) for index in (0, 2)]


def test_two_optimizers_match_a_hand_written_loop(old):
    expected = Small()
    optimizers = two_optimizers(expected)
    for batch in loader():
        for index, optimizer in enumerate(optimizers):
            expected.zero_grad()
            (expected.loss(batch) * (index + 1)).backward()
            optimizer.step()
    outputs = []
    model = module(
        training_step=lambda self, batch, batch_idx, optimizer_idx: self.loss(batch) * (optimizer_idx + 1),
        training_epoch_end=lambda self, given: outputs.extend(given),
        configure_optimizers=two_optimizers,
    )
    assert fitted(model, max_epochs=1).global_step == 10
    assert_same_weights(model, expected)
    assert [[list(output) for output in batch] for batch in outputs] == [[["loss"], ["loss"]]] * 5


def test_optimizers_take_turns_by_frequency(old):
    def configure_optimizers(self):
        return [{"optimizer": it, "frequency": index + 1} for index, it in enumerate(two_optimizers(self))]

    turns = []
    step = {"training_step": lambda self, batch, batch_idx, optimizer_idx: turns.append(optimizer_idx)}
    fitted(module(configure_optimizers=configure_optimizers, **step), max_epochs=1)
    assert turns == [0, 1, 1, 0, 1]


def test_truncated_backpropagation_hands_on_hiddens(old):
    def training_step(self, batch, batch_idx, hiddens):
        seen.append((self.trainer.fit_loop.split_idx, batch[0].shape[1], hiddens))
        return {"loss": self(batch[0]).sum(), "hiddens": len(seen)}

    seen, model = [], module(training_step=training_step)
    model.truncated_bptt_steps = 2
    fitted(model, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(1, 5, 3))), max_epochs=1)
    assert seen == [(0, 2, None), (1, 2, 1), (2, 1, 2)]


def test_a_users_epoch_loop_runs_each_batch(old):
    class Counting(TrainingEpochLoop):
        batches = 0

        def advance(self, data_fetcher):
            super().advance(data_fetcher)
            assert data_fetcher.fetched == self.started + 1

        def on_advance_start(self, data_fetcher):
            super().on_advance_start(data_fetcher)
            self.started = data_fetcher.fetched

        def on_advance_end(self):
            super().on_advance_end()
            self.batches += 1

    trainer = quiet()
    trainer.fit_loop.connect(epoch_loop=Counting())
    trainer.fit(Small(), loader())
    loop = trainer.fit_loop
    assert (loop.epoch_loop.batches, loop.total_batch_idx, loop.batch_idx) == (10, 9, 4)
    assert (loop.done, loop.skip, loop.epoch_progress.current.completed, loop.prefetch_batches) == (True, True, 2, 0)
    assert loop.running_loss.min() <= loop.running_loss.mean() <= loop.running_loss.max()
    with pytest.raises(MisconfigurationException, match="max_steps=-2"):
        loop.max_steps = -2


def test_old_flags(old):
    parser = L.Trainer.add_argparse_args(argparse.ArgumentParser())
    trainer = L.Trainer.from_argparse_args(parser.parse_args(["--max_epochs", "2", "--gpus", "0"]), logger=False)
    assert (trainer.max_epochs, trainer.strategy.root_device.type) == (2, "cpu")
    trainer = fitted(Small(), accumulate_grad_batches={1: 5}, track_grad_norm=2)
    assert trainer.global_step == 6 and "grad_2.0_norm_total" in trainer.callback_metrics
    trainer.save_checkpoint("model.ckpt")
    assert (
        fitted(Small(), max_epochs=3, accumulate_grad_batches={1: 5}, resume_from_checkpoint="model.ckpt").global_step
        == 7
    )


@pytest.mark.parametrize(
    ("flags", "name"), [({"amp_backend": "apex"}, "Apex"), ({"ipus": 1}, "IPU"), ({"strategy": "horovod"}, "Horovod")]
)
def test_retired_backends_are_refused_by_name(old, flags, name):
    with pytest.raises(MisconfigurationException, match=name):
        L.Trainer(**flags)


def test_under_the_default_dialect_old_hooks_work_with_one_notice():
    sizes = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted(module(training_epoch_end=lambda self, outputs: sizes.append(len(outputs))), replace_sampler_ddp=False)
    assert sizes == [5, 5]
    assert sum("--dialect 1.9" in str(warning.message) for warning in caught) == 1


def test_a_helper_that_shares_an_old_hooks_name_is_not_called():
    class Own(Small):
        calls = 0

        def training_epoch_end(self, outputs):
            self.calls += 1

        def on_train_epoch_end(self):
            self.training_epoch_end([])

    fitted(model := Own())
    assert model.calls == 2


@pytest.mark.slow
def test_a_2x_run_never_imports_the_legacy_package():
    program = """
import sys, fulmen, small
model = small.module(validation_step=lambda *_: None)
fulmen.Trainer(accelerator="cpu", max_epochs=1).fit(model, small.loader(), small.loader())
assert not [name for name in sys.modules if name.startswith(("fulmen.legacy", "torch_xla", "lightning"))]
"""
    path = f"import sys; sys.path.insert(0, {str(pathlib.Path(__file__).parents[1] / 'support')!r})"
    subprocess.run([sys.executable, "-c", path + program], check=True)


@pytest.mark.slow
def test_the_gan_example():
    example = pathlib.Path(__file__).parents[2] / "examples/gan_19.py"
    command = [sys.executable, "-m", "fulmen", "run", "--dialect", "1.9", example, "--enable_progress_bar", "false"]
    last_line = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[-1]
    assert float(last_line.split()[3]) == pytest.approx(3, abs=0.5)
