"""A logged value covers the whole set, once."""

import pytest
import torch
import torchmetrics
from small import fitted, loader, module, quiet
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from fulmen.callbacks import EarlyStopping, ModelCheckpoint


def test_plain_values_cover_all_ranks(on_ranks):
    def step(self, batch, batch_idx):
        for name in ("mean", "sum", "min", "max"):
            self.log(name, getattr(batch, name)(), reduce_fx=name)
        self.log("own", batch.mean(), rank_zero_only=True)

    def gathering(self, batch, batch_idx):
        self.log("sum", self.all_gather(batch).sum(), reduce_fx="sum")

    def training_step(self, batch, batch_idx):
        self.log("mean", batch.mean(), on_step=False, on_epoch=True)
        self.log("unwatched", batch.mean(), on_step=False, on_epoch=True)
        return self(torch.ones(3)).sum()

    def run(fabric):
        def tested(step, count, **flags):
            data = DataLoader(torch.arange(float(count)), 2)
            return quiet(devices=2, **flags).test(module(test_step=step), data, verbose=False)[0]

        squares, watcher = DataLoader(torch.arange(8.0) ** 2, 2), EarlyStopping("mean")
        trained = fitted(module(training_step=training_step), squares, devices=2, callbacks=[watcher])
        assert trained.callback_metrics["unwatched"] != 17.5
        sums = tested(gathering, 8)["sum"], tested(step, 7, use_distributed_sampler=False)["sum"]
        return tested(step, 7), sums, trained.callback_metrics["mean"].item()

    assert on_ranks(run) == [({"mean": 3, "sum": 21, "min": 0, "max": 6, "own": 3}, (28, 21), 17.5)] * 2


def test_a_long_sum_does_not_drift():
    def step(self, batch, batch_idx):
        self.log("tokens", torch.tensor(40_099), reduce_fx="sum")
        self.log("mean", torch.tensor(0.1), batch_size=1)

    trainer = quiet()
    (result,) = trainer.test(module(test_step=step), range(5000), verbose=False)
    assert result == pytest.approx({"tokens": 40_099 * 5000, "mean": 0.1}, rel=1e-7)
    assert trainer.callback_metrics["mean"].dtype is torch.float32


COLLATIONS = {
    "tuples": (lambda rows: tuple(zip(*rows, strict=True)), lambda batch: batch[1]),
    "samples": (lambda rows: rows, lambda batch: [right for _, right in batch]),
    "time first": (
        lambda rows: (pad_sequence([it for it, _ in rows]), torch.tensor([it for _, it in rows])),
        lambda batch: batch[1],
    ),
}


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize("kind", COLLATIONS)
def test_a_batch_counts_by_its_samples(kind, size):
    collate, labels = COLLATIONS[kind]
    model = module(test_step=lambda self, batch, _: self.log("right", sum(labels(batch)) / len(labels(batch))))
    data = DataLoader([(torch.zeros(3, 8, 8), right) for right in (1, 1, 1, 1, 0)], size, collate_fn=collate)
    assert quiet().test(model, data, verbose=False) == [{"right": pytest.approx(0.8)}]
    if kind == "tuples":  # with no loader to ask
        assert quiet().test(model, iter(list(data)), verbose=False) == [{"right": pytest.approx(0.8)}]


def sharing(tally, log=lambda self, name: self.log(name, self.tally, on_step=False, on_epoch=True)):
    def training_step(self, batch, batch_idx):
        self.tally.update(float(batch_idx))
        log(self, "train")
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.tally(10.0 * (1 + dataloader_idx))
        log(self, "val")

    model = module(training_step=training_step, validation_step=validation_step, test_step=validation_step)
    model.tally = tally
    return model


def test_stages_that_share_a_metric_object_get_their_own_values_also_after_resuming():
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1)
    flags = {"max_epochs": 1, "val_check_interval": 2, "num_sanity_val_steps": 2}
    trainer = fitted(sharing(torchmetrics.MeanMetric()), loader(), loader(), callbacks=[saver], **flags)
    resumed = quiet(**flags)
    resumed.fit(sharing(torchmetrics.MeanMetric()), loader(), loader(), ckpt_path="saved/step=2.ckpt")
    assert trainer.callback_metrics == resumed.callback_metrics == {"train": 2, "val": 10}


def test_a_collection_that_shares_its_states_is_kept_apart_too():
    def log(self, name):
        self.log_dict(
            {f"{name}_{key}": it for key, it in self.tally.items(copy_state=False)}, on_epoch=True, on_step=False
        )

    tally = torchmetrics.MetricCollection({"a": torchmetrics.MeanMetric(), "b": torchmetrics.MeanMetric()})
    trainer = fitted(sharing(tally, log), loader(), loader(), val_check_interval=2)
    assert trainer.callback_metrics == {"train_a": 2, "train_b": 2, "val_a": 10, "val_b": 10}


def test_a_test_does_not_count_what_training_has_left():
    model = sharing(torchmetrics.MeanMetric(), log=lambda self, name: None)
    fitted(model).test(model, loader(), verbose=False)
    assert model.tally.compute() == 10


def test_each_loader_has_its_value_and_the_epochs_end_sees_all():
    model, whole = sharing(torchmetrics.MeanMetric()), []
    model.on_test_epoch_end = lambda: whole.append(model.tally.compute())
    results = quiet().test(model, [loader(), loader()], verbose=False)
    assert ([value for it in results for value in it.values()], whole) == ([10, 20], [15])


def test_validation_may_read_a_training_metric_and_the_sanity_check_leaves_no_best():
    def validation_step(self, batch, batch_idx):
        self.best.update(9.0 if self.trainer.sanity_checking else self.tally.compute())

    model = sharing(torchmetrics.MeanMetric())
    model.best, model.validation_step = torchmetrics.MaxMetric(), validation_step.__get__(model)
    fitted(model, loader(), loader(), num_sanity_val_steps=2)
    assert model.best.compute() == 2


@pytest.mark.parametrize("micro_batch_size", [None, 1])
@pytest.mark.parametrize("shown", [lambda it: it, torch.Tensor.detach, torch.Tensor.item])
def test_a_weighted_loss_is_logged_as_it_was_optimised(shown, micro_batch_size):
    def training_step(self, batch, batch_idx):
        tokens = batch[batch != 0]
        loss = tokens.mean() + 0 * self(torch.ones(3)).sum()
        self.log("loss", shown(loss), on_epoch=True)
        self.log("rows", float(batch_idx), on_step=False, on_epoch=True)
        return {"loss": loss, "loss_weight": len(tokens)}

    rows = torch.tensor([[1.0] * 4, [1.0] * 4, [11.0, 0, 0, 0], [1.0, 0, 0, 0]])
    flags = {"weighted_loss": True, "accumulate_grad_batches": 2, "micro_batch_size": micro_batch_size}
    metrics = fitted(module(training_step=training_step), DataLoader(rows, 2), **flags).callback_metrics
    assert (metrics["loss_step"], metrics["loss_epoch"], metrics["rows"]) == (2, 2, 0.5)
