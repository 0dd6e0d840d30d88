"""`ModelCheckpoint` and `EarlyStopping`."""

import datetime
import os

import pytest
import torch
from small import Small, assert_same_weights, fitted, loader, module, quiet

from fulmen.callbacks import EarlyStopping, ModelCheckpoint


def scoring(scores):
    return module(
        validation_step=lambda self, *_: self.log("score", scores[self.current_epoch]), test_step=lambda *_: None
    )


def test_the_best_are_kept_and_restored():
    saver = ModelCheckpoint("saved", "{epoch}-{score:.1f}", "score", save_top_k=2, save_last="link", mode="max")
    model = scoring([0.1, float("nan"), 0.7, 0.5])
    trainer = fitted(model, loader(), loader(2), max_epochs=4, callbacks=[saver])
    assert sorted(os.listdir("saved")) == ["epoch=2-score=0.7.ckpt", "epoch=3-score=0.5.ckpt", "last.ckpt"]
    assert os.readlink("saved/last.ckpt") == "epoch=3-score=0.5.ckpt"
    trainer.test(dataloaders=loader(), ckpt_path="best")
    fitted(after_three := Small(), max_epochs=3)
    assert_same_weights(model, after_three)
    assert_same_weights(Small.load_from_checkpoint(saver.best_model_path), after_three)


def test_another_runs_file_is_not_overwritten():
    for _ in range(2):
        fitted(Small(), callbacks=[ModelCheckpoint("saved", "model")])
    assert sorted(os.listdir("saved")) == ["model-v1.ckpt", "model.ckpt"]


def test_timed_checkpoints_under_manual_optimization():
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()

    model = module(training_step=training_step)
    model.automatic_optimization = False
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, train_time_interval=datetime.timedelta(0))
    fitted(model, max_steps=3, callbacks=[saver])
    assert sorted(os.listdir("saved")) == ["step=1.ckpt", "step=2.ckpt", "step=3.ckpt"]


def test_weights_alone_cannot_resume_and_the_error_says_what_can_be_done():
    fitted(model := Small(), callbacks=[ModelCheckpoint("saved", "model", save_weights_only=True)])
    assert "optimizer_states" not in torch.load("saved/model.ckpt")
    with pytest.raises(KeyError, match=r"restore=\['weights'\]"):
        quiet().fit(Small(), loader(), ckpt_path="saved/model.ckpt")
    quiet(max_epochs=0).fit(other := Small(), loader(), ckpt_path="saved/model.ckpt", restore=["weights"])
    assert_same_weights(model, other)


@pytest.mark.parametrize(
    ("settings", "scores", "epochs"),
    [
        ({"patience": 2}, [5.0, 4.0, 4.0, 4.5, 1.0], 4),
        ({"patience": 1, "min_delta": 1.5}, [5.0, 3.0, 2.0, 0.0, 0.0], 3),
        ({"stopping_threshold": 3.5}, [5.0, 3.0, 2.0, 1.0, 0.0], 2),
        ({"divergence_threshold": 6.0}, [5.0, 4.0, 7.0, 1.0, 0.0], 3),
        ({}, [5.0, float("inf"), 1.0, 1.0, 1.0], 2),
    ],
)
def test_early_stopping(settings, scores, epochs):
    trainer = fitted(scoring(scores), loader(), loader(2), max_epochs=5, callbacks=[EarlyStopping("score", **settings)])
    assert trainer.current_epoch == epochs
