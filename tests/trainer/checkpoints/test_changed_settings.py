"""What the user has changed wins over a checkpoint, and what they have left alone goes on."""

import json
from pathlib import Path

import pytest
import torch
from jobs import QUIET, Model, loader
from torch.optim import lr_scheduler

import fulmen as L
from fulmen.callbacks import EarlyStopping
from fulmen.cli import LightningCLI


class Scheduled(Model):
    schedule = None

    def __init__(self, lr: float = 0.1, weight_decay: float = 0.0):
        super().__init__()
        self.save_hyperparameters()
        self.rates = []

    def on_train_epoch_start(self):
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        self.log("flat", 1.0)

    def train_dataloader(self):
        return loader()

    test_dataloader = train_dataloader

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr, weight_decay=self.hparams.weight_decay)
        if self.schedule is None:
            return optimizer
        scheduler = self.schedule(optimizer, self.trainer.max_epochs)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "flat"}}


def train(epochs, path=None, schedule=None, callbacks=None, **hparams):
    model = Scheduled(**hparams)
    model.schedule = schedule
    trainer = L.Trainer(max_epochs=epochs, logger=False, callbacks=callbacks, **QUIET)
    trainer.fit(model, ckpt_path=path)
    return trainer


def path_of(trainer):
    return trainer.checkpoint_callback.best_model_path


def warm_cosine(optimizer, epochs):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2),
        lr_scheduler.CosineAnnealingLR(optimizer, epochs - 2),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


SCHEDULES = {
    "none": None,
    "exponential": lambda optimizer, epochs: lr_scheduler.ExponentialLR(optimizer, 0.5),
    "lambda": lambda optimizer, epochs: lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (1 + epoch)),
    "cosine": lr_scheduler.CosineAnnealingLR,
    "warm cosine": warm_cosine,
    "one cycle": lambda optimizer, epochs: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], epochs + 1),
    "plateau": lambda optimizer, epochs: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5),
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("rate", [0.1, 0.01])
def test_the_rates_are_those_of_a_run_that_had_the_new_rate_and_length_all_along(schedule, rate):
    resumed = train(7, path_of(train(4, schedule=schedule)), schedule, lr=rate)
    expected = train(7, schedule=schedule, lr=rate).lightning_module.rates[4:]
    assert resumed.lightning_module.rates == pytest.approx(expected)
    assert {int(it["step"]) for it in resumed.optimizers[0].state.values()} == {28}


def test_a_change_is_said_and_recorded_once(caplog):
    second = train(2, path_of(train(1)), weight_decay=0.5)
    assert "weight_decay from 0.0 to 0.5" in caplog.text
    assert second.optimizers[0].param_groups[0]["weight_decay"] == 0.5
    train(3, path_of(second), weight_decay=0.5)
    attempts = json.loads(Path(f".fulmen/{second.run_id}.json").read_text())["attempts"]
    assert [it["changed"] for it in attempts] == [["weight_decay from 0.0 to 0.5"], []]


def test_a_checkpoint_that_noted_no_settings_gives_way_to_a_changed_hyperparameter():
    cosine = SCHEDULES["cosine"]
    checkpoint = torch.load(path_of(train(4, schedule=cosine)))
    del checkpoint["fulmen"]
    torch.save(checkpoint, "theirs.ckpt")
    expected = train(7, schedule=cosine, lr=0.01).lightning_module.rates[4:]
    assert train(7, "theirs.ckpt", cosine, lr=0.01).lightning_module.rates == pytest.approx(expected)


def test_another_kind_of_optimizer_is_refused_with_the_way_out(monkeypatch):
    path = path_of(train(1))
    monkeypatch.setattr(Scheduled, "configure_optimizers", lambda self: torch.optim.SGD(self.parameters(), 0.1))
    with pytest.raises(Exception, match=r"trained with Adam.*restore="):
        train(2, path)


def test_a_new_patience_holds_and_the_same_one_stays_stopped():
    def patient(patience, path=None):
        return train(9, path, callbacks=[EarlyStopping("flat", patience=patience)])

    path = path_of(patient(2))
    assert (patient(2, path).lightning_module.rates, patient(5, path).current_epoch) == ([], 6)


@pytest.mark.filterwarnings("ignore:LightningCLI was given")
def test_the_cli_keeps_what_was_typed_or_edited_and_takes_the_rest_from_the_checkpoint(monkeypatch):
    def cli(*words, **in_file):
        Path("c.json").write_text(json.dumps({"model": in_file, "trainer": QUIET | {"max_epochs": 1}}))
        monkeypatch.setattr("sys.argv", ["train.py", words[0], "-c", "c.json", *words[1:]])
        return LightningCLI(Scheduled, seed_everything_default=0)

    def settings(*words, **in_file):
        hparams = cli(*words, "--ckpt_path", path, **in_file).model.hparams
        return hparams.lr, hparams.weight_decay

    path = path_of(cli("fit", "--model.weight_decay=0.5", lr=0.3, weight_decay=0.2).trainer)
    assert settings("test", "--model.lr=0.1", weight_decay=0.2) == (0.1, 0.5)
    assert settings("test", '--model={"lr": 0.1}') == (0.1, 0.5)
    assert settings("fit", "--trainer.max_epochs=2", lr=0.01, weight_decay=0.2) == (0.01, 0.5)
