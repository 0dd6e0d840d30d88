"""`self.log`."""

import pytest
import torch
import torchmetrics
from small import Rows, fitted, loader, module, quiet
from torch.utils.data import DataLoader


def logging_step(log):
    def step(self, batch, batch_idx, dataloader_idx=0):
        log(self, batch, batch_idx)
        return self.loss(batch) if self.training else None

    return step


@pytest.mark.parametrize(("reduce_fx", "expected"), [("mean", 4.5), ("sum", 15.5), ("min", 1.5), (torch.max, 8.5)])
def test_epoch_values_and_means_weighted_by_batch_size(reduce_fx, expected):
    model = module(test_step=lambda self, batch, index: self.log("value", batch.mean(), reduce_fx=reduce_fx))
    assert quiet().test(model, DataLoader(torch.arange(10.0), 4), verbose=False) == [{"value": expected}]


def test_half_precision_values_are_summed_in_float32():
    model = module(test_step=lambda self, *_: self.log("one", torch.ones((), dtype=torch.bfloat16), reduce_fx="sum"))
    assert quiet().test(model, [0.0] * 300, verbose=False) == [{"one": 300.0}]


def test_rows_and_their_steps():
    step = logging_step(lambda self, batch, index: self.log("index", float(index), on_epoch=True))
    model, logger = module(training_step=step, validation_step=step), Rows()
    fitted(model, loader(), loader(4), logger=logger, log_every_n_steps=2, max_epochs=1)
    assert logger.rows == [
        (1, {"index_step": 1.0, "epoch": 0}),
        (3, {"index_step": 3.0, "epoch": 0}),
        (4, {"index": 0.5, "epoch": 0}),
        (4, {"index_epoch": 2.0, "epoch": 0}),
    ]


def test_a_value_that_is_changed_in_place_afterwards_keeps_what_was_logged():
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) * 0 + 1
        self.log("before", loss, on_epoch=True)
        loss += 1
        self.log("after", loss, on_epoch=True)
        loss += 1
        return loss

    metrics = fitted(module(training_step=training_step)).callback_metrics
    assert [metrics[f"{name}_{fork}"] for name in ("before", "after") for fork in ("step", "epoch")] == [1, 1, 2, 2]
    assert not any(value.requires_grad for value in metrics.values())


def test_metric_objects_are_computed_and_reset_each_epoch():
    def log(self, batch, index):
        self.total(1.0)
        self.log("total", self.total, on_step=False, on_epoch=True)

    model, logger = module(training_step=logging_step(log)), Rows()
    model.total = torchmetrics.SumMetric()
    fitted(model, logger=logger)
    assert [row["total"] for _, row in logger.rows] == [5, 5]


def test_several_loaders_get_suffixes():
    model = module(validation_step=logging_step(lambda self, batch, index: self.log_dict({"size": len(batch[0])})))
    results = quiet().validate(model, [loader(4, 2), loader(4, 4)], verbose=False)
    assert results == [{"size/dataloader_idx_0": 2}, {"size/dataloader_idx_1": 4}]


def test_where_values_go():
    def log(self, batch, index):
        self.log("bar", 1.0, prog_bar=True, logger=False)
        self.log("file", 2.0)

    trainer = fitted(module(training_step=logging_step(log)), logger=Rows(), log_every_n_steps=1)
    assert trainer.progress_bar_metrics == {"bar": 1.0}
    assert trainer.logged_metrics == {"file": 2.0}
    assert trainer.callback_metrics == {"bar": 1.0, "file": 2.0}
