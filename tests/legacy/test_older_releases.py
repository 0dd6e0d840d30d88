"""Programs for Lightning 1.0 to 1.8. Orders, counts and file names were seen by running 1.0.8 to 1.7.7."""

import argparse
import pathlib

import pytest
import torch
from small import Small, loader, module

import fulmen as L
from fulmen import callbacks

QUIET = {"logger": False, "num_sanity_val_steps": 0, "max_epochs": 1}
OLD_QUIET = {**QUIET, "progress_bar_refresh_rate": 0, "weights_summary": None}


@pytest.fixture
def dialect(monkeypatch):
    import fulmen.legacy.flags  # noqa: F401, which reads the dialect once, as it is imported

    return lambda name: monkeypatch.setenv("FULMEN_DIALECT", name)


class Gan(Small):
    def training_step(self, batch, batch_idx, optimizer_idx):
        self.steps.append(self.global_step)
        return self.loss(batch)

    def configure_optimizers(self):
        self.steps = []
        return [torch.optim.SGD(self.net[index].parameters(), 0.1) for index in (0, 2)], []


@pytest.mark.parametrize(
    ("name", "steps", "file"),
    [
        ("1.0", [0, 0, 1, 1], "epoch=0"),
        ("1.5", [0, 0, 1, 1], "epoch=0-step=1"),
        ("1.6", [0, 1, 2, 3], "epoch=0-step=4"),
    ],
)
def test_global_step_counts_as_in_that_release(dialect, name, steps, file):
    dialect(name)
    L.Trainer(**OLD_QUIET).fit(model := Gan(), loader(4))
    assert model.steps == steps
    assert [path.stem for path in pathlib.Path("checkpoints").iterdir()] == [file]


def test_an_older_gan_is_told_of_global_step_under_1_9(dialect):
    dialect("1.9")
    with pytest.warns(UserWarning, match="global_step"):
        L.Trainer(**OLD_QUIET).fit(Gan(), loader(4))


def test_removed_hooks_are_called_in_their_order(dialect):
    dialect("1.9")
    seen = []
    order = """init_start init_end before_accelerator_backend_setup configure_sharded_model fit_start
    pretrain_routine_start pretrain_routine_end epoch_start train_epoch_start batch_start train_batch_start
    train_batch_end batch_end epoch_start validation_epoch_start validation_epoch_end epoch_end train_epoch_end
    epoch_end""".split()  # noqa: SIM905
    listener = type("Old", (L.Callback,), {f"on_{it}": lambda *_, it=it: seen.append(it) for it in order})()
    trainer = L.Trainer(callbacks=[listener], **OLD_QUIET)
    before = list(trainer.callbacks)
    trainer.fit(module(validation_step=lambda *_: None), loader(2), loader(2))
    assert seen == order
    assert trainer.callbacks == before


def test_a_removed_hook_that_is_not_called_is_named(dialect):
    with pytest.warns(UserWarning, match="Custom.on_epoch_end"):
        L.Trainer(**QUIET).fit(module(on_epoch_end=lambda self: None), loader())
    dialect("1.9")
    with pytest.raises(RuntimeError, match="on_hpc_save"):
        L.Trainer(**QUIET).fit(module(on_hpc_save=lambda self, checkpoint: None), loader())


def test_older_signatures_get_their_arguments(dialect):
    class Counter(L.Callback):
        def on_train_epoch_end(self, trainer, pl_module, outputs):
            self.batches = len(outputs)

        def on_save_checkpoint(self, trainer, pl_module):
            return {"batches": self.batches}

        def on_load_checkpoint(self, callback_state):
            self.loaded = callback_state

    dialect("1.2")
    model = module(transfer_batch_to_device=lambda self, batch, device: batch)
    L.Trainer(callbacks=[Counter()], **OLD_QUIET).fit(model, loader())
    path, counter = "checkpoints/epoch=0-step=4.ckpt", Counter()
    L.Trainer(callbacks=[counter], resume_from_checkpoint=path, **OLD_QUIET).fit(model, loader())
    assert counter.loaded == {"batches": 5}


def test_returned_values_are_logged_and_rank_checkpoints_until_1_2(dialect):
    dialect("1.0")
    model = module(
        training_step=lambda self, batch, _: {"loss": self.loss(batch), "progress_bar": {"shown": 2.0}},
        validation_step=lambda *_: {},
        validation_epoch_end=lambda self, _: {"val_loss": torch.tensor([2.0, 1.0, 3.0][self.current_epoch])},
    )
    model.hparams = {"rate": 0.1}
    trainer = L.Trainer(**{**OLD_QUIET, "max_epochs": 3})
    trainer.fit(model, loader(), loader())
    assert trainer.checkpoint_callback.best_model_path.endswith("epoch=1.ckpt")
    assert (trainer.progress_bar_dict["shown"], model.hparams.rate, trainer.max_steps) == (2.0, 0.1, None)


def test_removed_flags_do_what_they_did(dialect):
    with pytest.raises(TypeError, match="--dialect"):
        L.Trainer(weights_summary=None)
    dialect("1.9")
    trainer = L.Trainer(accelerator="ddp", num_processes=2, progress_bar_refresh_rate=7, weights_summary="full")
    assert (trainer.use_ddp, trainer.num_processes, trainer.progress_bar_callback.refresh_rate) == (True, 2, 7)
    assert callbacks.EarlyStopping("val_acc", mode="auto").mode == "max"
    saver = callbacks.ModelCheckpoint(filepath="saved/{epoch}", save_top_k=-1, period=2)
    L.Trainer(checkpoint_callback=saver, **{**OLD_QUIET, "max_epochs": 4}).fit(Small(), loader())
    assert sorted(path.stem for path in pathlib.Path("saved").iterdir()) == ["epoch=1", "epoch=3"]
    with pytest.raises(ValueError, match="NaN"):
        broken = module(training_step=lambda self, batch, _: self.loss(batch) * torch.nan)
        L.Trainer(terminate_on_nan=True, **OLD_QUIET).fit(broken, loader())


@pytest.mark.slow
def test_a_program_for_1_4_runs_from_its_command_line(script):
    source = """
    import argparse, pathlib, torch
    import pytorch_lightning as pl
    from pytorch_lightning.callbacks import ProgressBar
    from pytorch_lightning.demos.boring_classes import BoringModel
    from pytorch_lightning.metrics import Accuracy
    from pytorch_lightning.plugins import DDPPlugin

    class Model(BoringModel):
        def on_epoch_end(self):
            super().on_epoch_end()
            self.ended = True

    parser = pl.Trainer.add_argparse_args(argparse.ArgumentParser())
    options = parser.parse_args(["--terminate_on_nan", "--max_steps=2"])
    logger = pl.loggers.TestTubeLogger("run")
    trainer = pl.Trainer.from_argparse_args(options, logger=logger, plugins=[DDPPlugin(find_unused_parameters=False)])
    trainer.fit(model := Model())
    assert pl.__version__.startswith("1.4") and hasattr(ProgressBar, "init_validation_tqdm")
    assert trainer.terminate_on_nan and model.ended and list(pathlib.Path("run/default/version_0/tf").glob("*events*"))
    assert Accuracy()(torch.eye(4), torch.tensor([0, 1, 2, 0])) == 0.75
    """
    process = script(source, "-m", "fulmen", "run", "--dialect", "1.4")
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output


def test_a_removed_flag_can_be_typed_unless_the_program_has_such_an_option(dialect):
    dialect("1.9")
    parser = L.Trainer.add_argparse_args(argparse.ArgumentParser())
    parser.add_argument("--weights_summary")
    assert "checkpoint_callback" not in parser.parse_args([])
    options = parser.parse_args(["--checkpoint_callback", "false", "--weights_summary=mine"])
    assert L.Trainer.from_argparse_args(options, logger=False).checkpoint_callback is None
