"""Each likely mistake gets one warning, and a healthy run none."""

import sys
import time
import warnings

import pytest
import torch
import torchmetrics
from small import Rows, Small, assert_same_weights, fitted, loader, module, points, quiet
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import EarlyStopping
from fulmen.trainer.insight import monitor
from fulmen.tuner import Tuner


def slowly(samples):
    time.sleep(0.03)
    return torch.utils.data.default_collate(samples)


def frozen_in_eval_mode():
    model = module(train_step=lambda self: None, shared_step=lambda self: None)
    model.net[0].requires_grad_(False).eval()
    return model


SLIPS = {
    "`Custom.on_training_epoch_begin` is no hook.*`on_train_epoch_start`": lambda: fitted(
        module(on_training_epoch_begin=lambda self: None)
    ),
    "`Late.on_trian_end`.*`on_train_end`": lambda: fitted(
        Small(), callbacks=[type("Late", (L.Callback,), {"on_trian_end": lambda *_: None})()]
    ),
    "`training_step` returned None": lambda: fitted(module(training_step=lambda *_: None)),
    "eval mode": lambda: fitted(Small().eval()),
    "log_every_n_steps=50": lambda: fitted(Small(), logger=Rows()),
    "is empty.*drop_last": lambda: quiet().test(module(test_step=lambda *_: None), loader(size=11, drop_last=True)),
    "`predict_step` returned None": lambda: quiet().predict(module(predict_step=lambda *_: None), loader()),
    r"\d% of the training time.*num_workers": lambda: fitted(Small(), loader(40, collate_fn=slowly)),
    None: lambda: fitted(frozen_in_eval_mode(), logger=Rows(), log_every_n_steps=5),
}


@pytest.mark.parametrize("words", SLIPS)
def test_one_warning(words, monkeypatch):
    monkeypatch.setattr(monitor, "_LEAST_SECONDS", 0.3)
    monkeypatch.setattr(monitor, "_LEAST_SHARE", 0.1)  # a busy machine slows the steps, and not the sleep
    with warnings.catch_warnings(record=True) if words is None else pytest.warns(match=words) as caught:
        warnings.simplefilter("always")
        SLIPS[words]()
    assert len([it for it in caught if issubclass(it.category, UserWarning)]) == (words is not None)


@pytest.mark.parametrize("missing", [0, 1])
def test_a_batch_that_is_none_is_left_out_of_its_window(missing):
    batches = list(loader(8))
    given = [None if index == 2 + missing else it for index, it in enumerate(batches)]
    with pytest.warns(UserWarning, match="gave None"):
        fitted(model := Small(), DataLoader(given, batch_size=None), accumulate_grad_batches=2)
    skipping = module(training_step=lambda self, batch, index: None if index == 2 + missing else self.loss(batch))
    fitted(skipping, loader(8), accumulate_grad_batches=2)
    assert_same_weights(model, skipping)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exceptions have notes from Python 3.11 on")
@pytest.mark.parametrize("step", ["training_step", "validation_step", "predict_step"])
def test_an_error_gains_a_note(step):
    model = module(**{step: lambda self, batch, batch_idx: self.loss(batch) * [1, 1][batch_idx]})
    with pytest.raises(IndexError) as raised:
        quiet().predict(model, loader()) if step == "predict_step" else fitted(model, loader(), loader())
    (note,) = raised.value.__notes__
    assert (
        f"in `{step}` at epoch 0" in note and "rank 0. Batch 2 " in note and "batch[0]: (2, 3) torch.float32 on" in note
    )


def test_early_stopping_says_why(caplog):
    model = module(validation_step=lambda self, *_: self.log("error", 1.0))
    with caplog.at_level("INFO", "fulmen"):
        fitted(model, loader(), loader(), max_epochs=5, callbacks=[EarlyStopping("error", patience=1)])
    assert "error (1) has not beaten 1" in caplog.text


def test_a_metric_that_computes_a_dict_gets_a_column_for_each_number():
    def validation_step(self, batch, batch_idx):
        self.recall.update(torch.tensor([0, 0, 0, 1]), torch.tensor([0, 0, 1, 1]))
        self.log("recall", self.recall)

    model, recall = (
        module(validation_step=validation_step),
        torchmetrics.Recall("multiclass", num_classes=2, average=None),
    )
    model.recall = torchmetrics.ClasswiseWrapper(recall, ["cats", "dogs"], prefix="of ")
    row = fitted(model, loader(), loader(), logger=Rows(), max_epochs=1).logger.rows[-1][1]
    assert row == {"recall/of cats": 1.0, "recall/of dogs": 0.5, "epoch": 0}


def test_a_suggestion_in_the_noise_is_doubted_and_the_logs_hold_the_rate_in_use():
    class Tuned(Small):
        def __init__(self, lr=0.5):
            super().__init__()
            self.save_hyperparameters()

    trainer = quiet(logger=L.loggers.TensorBoardLogger("logs"), max_epochs=1)
    with pytest.warns(UserWarning, match="may be noise"):
        Tuner(trainer).lr_find(model := Tuned(), DataLoader(points(200), 2), max_lr=1e-6, early_stop_threshold=None)
    trainer.fit(model, loader())
    with open(f"{trainer.log_dir}/hparams.yaml") as file:
        assert float(file.read().removeprefix("lr:")) == model.hparams.lr < 1e-6
