import copy
import math
import os
from pathlib import Path

import pytest
import torch
from toolbox_model import Net, assert_same_weights, fitted, trainer_with

from fulmen import callbacks
from fulmen.tuner import Tuner
from fulmen.utilities.exceptions import MisconfigurationException


class Limited(Net):
    """Runs out of memory on more than 21 samples."""

    def forward(self, inputs):
        if len(inputs) > 21:
            raise torch.OutOfMemoryError("no room")
        return super().forward(inputs)


@pytest.mark.parametrize("dialect", ["2", "1.9"])
def test_the_range_test_leaves_no_trace(dialect, monkeypatch):
    monkeypatch.setenv("FULMEN_DIALECT", dialect)
    model, trainer = Net(120), trainer_with(callbacks.ModelCheckpoint("saved"))
    model.hparams.loss = torch.nn.MSELoss()  # which a weights-only load would refuse
    found = Tuner(trainer).lr_find(model, min_lr=1e-4, max_lr=0.1, num_training=30, update_attr=False)
    rates = found.results["lr"]
    assert (len(rates), rates[0], rates[-1]) == (30, 1e-4, pytest.approx(0.1))
    assert found.suggestion() in rates[10:-1]
    assert (os.listdir(), trainer.logger.rows, trainer.global_step, model.lr) == ([], [], 0, 0.05)
    trainer.fit(model)
    assert_same_weights(model, fitted(model=Net(120)).lightning_module)


def test_the_range_test_stops_on_divergence_and_stores_its_suggestion():
    model = Net(600)
    found = Tuner(trainer_with()).lr_find(model, min_lr=1e-4, max_lr=1e3)
    assert len(found.results["lr"]) < 100
    assert model.lr == found.suggestion()
    curve, marker = found.plot(suggest=True).axes[0].lines
    assert (list(curve.get_ydata()), list(marker.get_xdata())) == (found.results["loss"], [model.lr])


def test_a_suggestion_skips_losses_that_are_not_finite():
    found = Tuner(trainer_with()).lr_find(Net(), num_training=2, update_attr=False)
    with pytest.warns(UserWarning, match="No learning rate"):
        assert found.suggestion() is None
    found.results = {"lr": [1, 2, 3, 4, 5, 6], "loss": [9, math.nan, 9, 9, 1, 1]}
    assert found.suggestion(0, 1) == 5


def test_a_search_inside_a_fit_returns_to_where_it_was():
    class EachEpoch(callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, pl_module):
            self.lr_find(trainer, pl_module)

    finder = EachEpoch(num_training_steps=3, update_attr=False)
    searched = fitted(finder, max_epochs=3)
    assert (searched.global_step, len(finder.optimal_lr.results["lr"])) == (12, 3)
    assert_same_weights(searched.lightning_module, fitted(max_epochs=3).lightning_module)


class RateToFile(Net):
    def on_train_end(self):
        Path(f"rate{self.global_rank}").write_text(f"{self.lr} {self.head.weight.tolist()}")


@pytest.mark.slow
def test_all_ranks_take_the_same_rate():
    finder, flags = callbacks.LearningRateFinder(1e-3, 100, 40), {"strategy": "ddp_fork", "accelerator": "cpu"}
    fitted(finder, callbacks.TQDMProgressBar(), model=RateToFile(480), devices=2, max_epochs=1, **flags)
    assert Path("rate0").read_text() == Path("rate1").read_text()
    assert not Path("rate0").read_text().startswith("0.05 ")
    with pytest.raises(MisconfigurationException, match="LearningRateFinder"):
        Tuner(trainer_with(devices=2, **flags)).lr_find(Net())


def test_a_failed_search_restores_the_model_and_trainer():
    class Failing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                raise KeyError("boom")

    model, trainer = Failing(), trainer_with(callbacks.Timer())
    before = copy.copy(trainer.callbacks), trainer.logger, trainer.max_steps
    with pytest.raises(KeyError):
        Tuner(trainer).lr_find(model, min_lr=0.1)
    assert (trainer.callbacks, trainer.logger, trainer.max_steps, trainer.global_step) == (*before, 0)
    assert_same_weights(model, Net())


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, 16),
        ({"mode": "binsearch", "margin": 0}, 21),
        ({"mode": "binsearch"}, 19),
        ({"init_val": 100}, 12),
        ({"max_val": 10}, 10),
        ({"max_trials": 2}, 4),
        ({"method": "validate"}, 16),
        ({"method": "test"}, 16),
        ({"method": "predict"}, 16),
    ],
)
def test_the_batch_size_search(options, size):
    model, trainer = Limited(1200), trainer_with(max_epochs=1, limit_train_batches=4, limit_val_batches=4)
    assert Tuner(trainer).scale_batch_size(model, **options) == model.batch_size == size
    trainer.fit(model)
    assert_same_weights(model, fitted(model=Net(1200, size), max_epochs=1, limit_train_batches=4).lightning_module)


def test_the_batch_size_finder_as_a_callback():
    trainer = fitted(callbacks.BatchSizeFinder(), model=Limited(96))
    assert trainer.global_step == 2 * 96 / 16
    assert [len(batch) for batch in trainer.predict(Limited(40))] == [16, 16, 8]


def test_searches_refuse_what_they_cannot_do():
    model = Net()
    with pytest.raises(MisconfigurationException, match="fixed batch size"):
        Tuner(trainer_with()).scale_batch_size(model, model.train_dataloader())
    with pytest.raises(MisconfigurationException, match="batch_arg_name"):
        Tuner(trainer_with()).scale_batch_size(model, batch_arg_name="size")
    with pytest.raises(AttributeError, match="attr_name"):
        Tuner(trainer_with()).lr_find(model, attr_name="rate")
    with pytest.raises(ValueError, match="not both"):
        Tuner(trainer_with(callbacks.LearningRateFinder())).lr_find(model)
