"""Files that earlier releases and Lightning wrote load, without running pickled code, and resume."""

import pathlib

import pytest
import torch
from checkpoint_program import BATCHES, DATA, EPOCHS, define_model, first_layer, make_trainer

import fulmen as L
from fulmen.command import inspect
from fulmen.utilities.serialization import load

FOLDER = pathlib.Path(__file__).with_name("checkpoints")
LIGHTNINGS = [f"lightning-{version}.ckpt" for version in ("1.4.2", "1.6.5", "1.9.5", "2.6.6")]
OURS = ["format-1.ckpt"]  # tests/release holds the files of each release
Model = define_model(L)


def by_hand(epochs):
    layer = first_layer()
    optimizer = torch.optim.Adam(layer.parameters(), 0.1)
    for _ in range(epochs):
        for inputs, targets in zip(*(tensor.chunk(BATCHES) for tensor in DATA.tensors), strict=True):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(layer(inputs), targets).backward()
            optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2
    return layer


@pytest.mark.parametrize("name", LIGHTNINGS)
def test_a_module_is_built_from_lightnings_file(name):
    model = Model.load_from_checkpoint(FOLDER / name)
    assert dict(model.hparams) == {"lr": 0.1, "noisy": False}
    torch.testing.assert_close(model.layer.weight, by_hand(2).weight)


@pytest.mark.parametrize("dialect", ["2", "1.9"])
@pytest.mark.parametrize("name", LIGHTNINGS)
def test_lightnings_file_resumes(name, dialect, monkeypatch):
    class Watched(Model):
        def on_train_start(self):
            best.extend([trainer.early_stopping_callback.best_score, trainer.checkpoint_callback.best_model_path])

    monkeypatch.setenv("FULMEN_DIALECT", dialect)
    best, trainer, model = [], make_trainer(L, mid_epoch=False), Watched(lr=0.1)
    trainer.fit(model, ckpt_path=FOLDER / name)
    assert (trainer.current_epoch, trainer.global_step) == (EPOCHS, EPOCHS * BATCHES)
    torch.testing.assert_close(model.layer.weight, by_hand(EPOCHS).weight)
    inputs, targets = DATA.tensors
    assert best[0].item() == pytest.approx(torch.nn.functional.mse_loss(by_hand(2)(inputs), targets).item(), rel=1e-4)
    assert best[1].endswith("epoch=1.ckpt")


@pytest.mark.parametrize("name", OURS)
def test_each_of_our_formats_resumes_exactly(name):
    assert name == f"format-{load(FOLDER / name)['fulmen']['format']}.ckpt"
    torch.manual_seed(0)
    make_trainer(L, mid_epoch=True).fit(unbroken := Model(lr=0.1, noisy=True))
    resumed = Model.load_from_checkpoint(FOLDER / name)
    make_trainer(L, mid_epoch=True).fit(resumed, ckpt_path=FOLDER / name)
    torch.testing.assert_close(resumed.layer.weight, unbroken.layer.weight)  # the file is from another machine


@pytest.mark.parametrize("name", LIGHTNINGS + OURS)
def test_inspect_reads_it(name, capsys):
    assert inspect.main([str(FOLDER / name)]) == 0
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("intact", "global_step", "lr: 0.1", "layer.weight"))
