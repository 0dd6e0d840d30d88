"""The Trainer on ranks whose data does not divide evenly."""

import itertools
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.multiprocessing import ProcessRaisedException
from torch.utils.data import DataLoader, IterableDataset

import fulmen as L
from fulmen.callbacks import BasePredictionWriter, EarlyStopping, LambdaCallback, ModelCheckpoint
from fulmen.data import CombinedLoader

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
}


def trainer_on(fabric, **flags):
    return L.Trainer(**{**QUIET, "devices": fabric.world_size, "strategy": "ddp", "max_epochs": 1, **flags})


def squares(size):
    return (torch.arange(size) + 1.0) ** 2


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


class Summing(L.LightningModule):
    """Each step of training subtracts the ranks' mean batch sum from the weight."""

    def __init__(self, in_step=lambda self, batch: None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.mean, self.values = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.seen, self.in_step = [], in_step

    def training_step(self, batch, batch_idx):
        self.in_step(self, batch)
        return self.weight.sum() * batch.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.in_step(self, batch)
        if not self.trainer.is_filler_step:
            self.seen += batch.tolist()
        for name in ("mean", "sum", "min", "max"):
            self.log(name, getattr(batch, name)(), reduce_fx=name, sync_dist=True)
        self.mean.update(batch)
        self.values.update(batch)
        self.log("metric", self.mean)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        self.in_step(self, batch)
        return {"double": batch * 2, "names": [str(int(value)) for value in batch]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def summary(values):
    expected = {name: getattr(values, name)().item() for name in ("mean", "sum", "min", "max")}
    return pytest.approx(expected | {"metric": expected["mean"]})


IN_STEP = {
    "silent": lambda self, batch: None,
    "all_gather": lambda self, batch: self.all_gather(batch),
    "raw collective": lambda self, batch: dist.all_reduce(batch.sum()),
    "synced step value": lambda self, batch: self.log(
        "now", batch.mean(), on_step=True, on_epoch=False, sync_dist=True
    ),
}


@pytest.mark.parametrize(("strategy", "in_step"), [*(("ddp", name) for name in IN_STEP), ("fsdp", "silent")])
def test_evaluation_counts_each_sample_once(on_ranks, strategy, in_step):
    def run(fabric):
        for size, batch_size in [(1, 2), (2, 1), (4, 1), (5, 2), (6, 2), (7, 2), (13, 4), (7, None)]:
            values = squares(size)
            stream = Stream(
                values[: size - 2] if fabric.global_rank == 1 else values[-2:] if fabric.global_rank else []
            )
            loader = DataLoader(values, batch_size) if batch_size else DataLoader(stream, 2)
            module = Summing(IN_STEP[in_step])
            assert trainer_on(fabric, strategy=strategy).validate(module, loader, verbose=False) == [summary(values)]
            assert sorted(itertools.chain(*fabric.gather_objects(module.seen))) == values.tolist()
            assert sorted(module.values.compute().reshape(-1).tolist()) == values.tolist()

    on_ranks(run, 3)


def test_metric_objects_that_keep_lists(on_ranks):
    class Ranking(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.area, self.rank = torchmetrics.classification.BinaryAUROC(), torchmetrics.retrieval.RetrievalMRR()

        def test_step(self, batch, batch_idx):
            self.area.update(batch.sin().sigmoid(), batch.long() % 2)
            self.rank.update(batch.sin(), batch.long() % 2, batch.long() % 3)
            self.log_dict({"area": self.area, "rank": self.rank})

    def results(**flags):
        return [L.Trainer(**QUIET, **flags).test(Ranking(), DataLoader(squares(n)), verbose=False) for n in (2, 7)]

    assert on_ranks(lambda _: results(devices=3), 3) == [results(devices=1)] * 3


def test_several_loaders_and_the_switch_for_padding(on_ranks):
    def run(fabric):
        loaders = [DataLoader(squares(size), 2) for size in (1, 5)]
        exact = trainer_on(fabric).validate(Summing(), loaders, verbose=False)
        padded = trainer_on(fabric, pad_evaluation=True).validate(Summing(), loaders[1], verbose=False)
        return exact[0]["sum/dataloader_idx_0"], exact[1]["sum/dataloader_idx_1"], padded[0]["sum"]

    assert on_ranks(run) == [(1, 55, 56)] * 2


def test_a_cycled_loader_may_have_fewer_samples_than_there_are_ranks(on_ranks):
    class Paired(Summing):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch[0], batch_idx)

    loaders = CombinedLoader([DataLoader(squares(size), 2) for size in (9, 1)], "max_size_cycle")
    results = on_ranks(lambda fabric: trainer_on(fabric).validate(Paired(), loaders, verbose=False))
    assert results == [[summary(squares(9))]] * 2


def test_callbacks_can_monitor_a_local_value_though_a_rank_has_no_batch(on_ranks):
    def run(fabric):
        for interval in (1.0, 0.5):
            module = Summing(lambda self, batch: self.training or self.log("local", batch.mean()))
            callbacks = [ModelCheckpoint(f"saved{interval}", monitor="local"), EarlyStopping("local")]
            flags = {"enable_checkpointing": True, "max_epochs": 2, "val_check_interval": interval}
            trainer = trainer_on(fabric, callbacks=callbacks, **flags)
            trainer.fit(module, DataLoader(squares(4)), DataLoader(squares(1) + 2))
            assert callbacks[0].best_model_score == 3 and Path(callbacks[0].best_model_path).exists()

    on_ranks(run)


@pytest.mark.parametrize("in_step", ["silent", "all_gather"])
def test_predictions_come_back_in_the_order_of_the_data(on_ranks, in_step):
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            module.seen += indices

    def run(fabric):
        for size, batch_size in [(1, 2), (4, 1), (7, 2), (13, 4)]:
            loader, module = DataLoader(squares(size), batch_size), Summing(IN_STEP[in_step])
            gathered = trainer_on(fabric, callbacks=Writer()).predict(module, loader, gather=True)
            expected = [Summing().predict_step(batch, 0) for batch in loader]
            assert [(it["double"].tolist(), it["names"]) for it in gathered] == [
                (it["double"].tolist(), it["names"]) for it in expected
            ]
            assert sorted(itertools.chain(*fabric.gather_objects(module.seen))) == list(range(size))

    on_ranks(run, 3)


@pytest.mark.slow
def test_the_caller_of_a_fork_gets_results_and_predictions():
    trainer, loader = L.Trainer(devices=2, strategy="ddp_fork", **QUIET), DataLoader(squares(5), 2)
    assert trainer.validate(Summing(), loader, verbose=False) == [summary(squares(5))]
    assert trainer.callback_metrics["sum"] == 55
    predictions = trainer.predict(Summing(), loader, gather=True)
    assert torch.cat([it["double"] for it in predictions]).tolist() == (squares(5) * 2).tolist()


def test_synced_values_are_combined_by_name(on_ranks):
    class ByClass(L.LightningModule):
        def test_step(self, batch, batch_idx):
            (name,), value = batch
            self.log(name, value.mean(), batch_size=1, sync_dist=True)

        def on_test_epoch_end(self):
            if self.global_rank == 1:
                self.log("late", 7.0, sync_dist=True)
            if self.global_rank == 0:
                assert self.trainer.callback_metrics["cat"] == 2

    samples = [("cat", 1.0), ("dog", 100.0), ("dog", 300.0), ("cat", 3.0), ("owl", 5.0)]
    results = on_ranks(lambda fabric: trainer_on(fabric).test(ByClass(), DataLoader(samples), verbose=False))
    assert results == [[{"cat": 2, "dog": 200, "owl": 5, "late": 7}]] * 2


def test_step_values_have_their_true_weights_and_one_rank_may_read_them(on_ranks):
    def log(self, batch):
        values = {"mean": batch.mean(), "negated": -batch.mean()}
        for name in sorted(values, reverse=self.global_rank == 1):
            self.log(name, values[name], on_epoch=True, sync_dist=True)
        if self.global_rank == 1:
            self.log("mine", 4.0, on_step=False, on_epoch=True, sync_dist=True)
            dict(self.trainer.callback_metrics)

    def run(fabric):
        steps = []
        reader = LambdaCallback(on_train_batch_end=lambda trainer, *_: steps.append(trainer.callback_metrics["mean"]))
        trainer = trainer_on(fabric, callbacks=reader)
        trainer.fit(Summing(log), torch.full((2, 1 + 2 * fabric.global_rank), 4.0 * fabric.global_rank))
        return steps, [trainer.callback_metrics[name] for name in ("mean_epoch", "negated_epoch", "mine")]

    assert on_ranks(run) == [([3, 3], [3, -3, 4])] * 2


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_skipped_step_need_not_log_its_synced_values(on_ranks, accumulate):
    class Skipping(Summing):
        def training_step(self, batch, batch_idx):
            if batch.isnan().any():
                return None
            self.log("value", batch.sum(), sync_dist=True)
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *_):
            self.seen.append(float(self.trainer.callback_metrics.get("value", 0)))
            self.log("late", 1.0, sync_dist=True)

    def run(fabric):
        nan, module = float("nan"), Skipping()
        data = torch.tensor([[nan, nan, 1, nan, 2, 4], [nan, 2, nan, nan, 4, 5], [nan, 4, 5, 6, nan, 6]])
        trainer_on(fabric, accumulate_grad_batches=accumulate).fit(module, data[fabric.global_rank].reshape(6, 1))
        return module.seen, module.weight.item() * accumulate

    assert on_ranks(run, 3) == [([0, 3, 3, 6, 3, 5], pytest.approx(-13))] * 3


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end"])
def test_one_rank_can_stop_them_all(on_ranks, hook):
    def steps(fabric, ranks):
        def stop(trainer, *_):
            trainer.should_stop |= trainer.global_step == 2 and trainer.global_rank in ranks

        trainer = trainer_on(fabric, callbacks=LambdaCallback(**{hook: stop}), val_check_interval=2)
        trainer.fit(Summing(), DataLoader(squares(40)), DataLoader(squares(2)))
        return trainer.global_step

    first, second = on_ranks(lambda fabric: [steps(fabric, ranks) for ranks in ([0, 1], [0], [1])])
    assert first == second and first[0] == 2 and max(first) <= 5


def test_a_step_value_synced_on_one_rank_only_is_an_error(on_ranks, impatient, capfd):
    module = Summing(lambda self, batch: self.global_rank or self.log("lonely", 1.0, sync_dist=True))
    with pytest.raises(ProcessRaisedException, match=r"rank 0 is in self.log\(sync_dist=True\)"):
        on_ranks(lambda fabric: trainer_on(fabric).fit(module, DataLoader(squares(2))))


@pytest.mark.parametrize("kind", ["sized", "stream", "stream with a wrong length"])
def test_uneven_training_data_is_trained_on_once(on_ranks, kind):
    class Overstated(Stream):
        def __len__(self):
            return 9

    def run(fabric):
        values = [squares(5), squares(3) + 2][fabric.global_rank]
        data = {"sized": values, "stream": Stream(values), "stream with a wrong length": Overstated(values)}[kind]
        weights = []
        for strategy, accumulate in (("ddp", 1), ("ddp", 2), ("fsdp", 2)):
            flags = {"use_distributed_sampler": False, "max_epochs": 2, "accumulate_grad_batches": accumulate}
            trainer, module = trainer_on(fabric, strategy=strategy, **flags), Summing()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                trainer.fit(module, DataLoader(data), DataLoader(squares(4)[fabric.global_rank :: 2]))
            assert sum("uneven training data" in str(it.message) for it in caught) == fabric.is_global_zero
            assert trainer.callback_metrics["sum"] == 30
            weights.append((module.weight.full_tensor() if strategy == "fsdp" else module.weight).item() * accumulate)
        return weights

    assert on_ranks(run) == [[-2 * (55 + 20) / 2] * 3] * 2


def test_no_collective_is_added_to_a_step(on_ranks):
    def count(fabric, steps, in_step):
        saver = ModelCheckpoint(f"{steps}{in_step.__name__}")
        flags = {
            "callbacks": saver,
            "enable_checkpointing": True,
            "enable_progress_bar": True,
            "max_time": "01:00:00:00",
        }
        trainer, module = (
            trainer_on(fabric, logger=L.loggers.CSVLogger("."), log_every_n_steps=1, **flags),
            Summing(in_step),
        )
        before = fabric.strategy.collective_count
        trainer.fit(module, DataLoader(squares(2 * steps)), DataLoader(squares(2 * steps + 1)))
        return fabric.strategy.collective_count - before

    def by_epoch(self, batch):
        self.log("local", batch.mean(), on_step=True, prog_bar=True)
        self.log("epoch_mean", batch.mean(), on_step=False, on_epoch=True, sync_dist=True)

    def by_step(self, batch):
        self.log_dict({"one": batch.mean(), "two": batch.sum()}, on_step=True, sync_dist=True)

    def run(fabric):
        return [(count(fabric, 14, in_step) - count(fabric, 4, in_step)) / 10 for in_step in (by_epoch, by_step)]

    # DDP's own all-reduce; and with synced step values, one exchange in each training and each validation step.
    assert on_ranks(run) == [[1, 3]] * 2
