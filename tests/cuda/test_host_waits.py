"""The host must run ahead of the device. Within a step that shows no value, nothing of ours may wait for it."""

import time
import warnings

import pytest
import torch
from cuda_programs import ROWS, Regressor, quiet
from torch.utils.data import DataLoader, IterableDataset

import fulmen as L
from fulmen.callbacks import ModelCheckpoint, Rollback, Timer
from fulmen.history import search
from fulmen.loggers import CSVLogger
from fulmen.storage import run_notes
from fulmen.trainer.insight import vitals

FIRST, LAST = 4, 12  # the batches between which waits are counted; DDP's first steps wait, to lay out its buckets
RECIPE = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}


def count_waits(index):
    if index in (FIRST, LAST):
        torch.cuda.set_sync_debug_mode("warn" if index == FIRST else "default")


def waits_of(function):
    """The lines at which the host has waited."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [f"{it.filename}:{it.lineno}" for it in caught if "called a synchronizing" in str(it.message)]


class Watched(Regressor):
    def train_dataloader(self):
        return DataLoader(ROWS.repeat(self.trainer.world_size, 1), 2, pin_memory=True)

    def training_step(self, batch, batch_idx):
        count_waits(batch_idx)
        return self.loss(batch)


class Logging(Watched):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss, on_epoch=True)
        self.log("number", batch_idx, on_epoch=True)
        self.log("synced", loss, on_step=False, on_epoch=True, sync_dist=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        return loss


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class Streaming(Watched):
    def train_dataloader(self):
        return DataLoader(Stream(), 2, pin_memory=True)


class Manual(Watched):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.clip_gradients(self.optimizers(), 0.1)
        self.optimizers().step()


class Normalised(Watched):
    def __init__(self):
        super().__init__()
        self.net.insert(0, torch.nn.BatchNorm1d(ROWS.shape[1]))

    def training_step(self, batch, batch_idx):
        self.batches = getattr(self, "batches", -1) + 1  # `batch_idx` counts the batches of all ranks
        return super().training_step(batch, self.batches)


def everything():
    savers = [ModelCheckpoint("saved"), Timer("00:01:00:00")]
    return {"logger": CSVLogger("logs"), "log_every_n_steps": 100, "enable_progress_bar": True, "callbacks": savers}


RUNS = {
    "plain": lambda: (Watched, {}),
    "clipping and accumulation": lambda: (Watched, RECIPE),
    "by value": lambda: (Watched, RECIPE | {"gradient_clip_algorithm": "value"}),
    "bf16-mixed": lambda: (Watched, RECIPE | {"precision": "bf16-mixed"}),
    "bf16-true": lambda: (Watched, RECIPE | {"precision": "bf16-true"}),
    "values that nobody reads": lambda: (Logging, everything()),
    "no length": lambda: (Streaming, {"shard_iterables": False}),
    "manual": lambda: (Manual, {}),
}


def waits_in_each_run(**hardware):
    runs = {name: run() for name, run in RUNS.items()}
    return {name: waits_of(lambda: quiet(**hardware, **flags).fit(kind())) for name, (kind, flags) in runs.items()}  # noqa: B023


def test_the_count_sees_a_wait():
    class Reading(Watched):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            loss.item()
            return loss

    assert len(waits_of(lambda: quiet().fit(Reading()))) == LAST - FIRST


def test_no_step_waits_on_one_device():
    assert waits_in_each_run() == {name: [] for name in RUNS}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_no_step_waits_in_a_process_group(on_ranks, strategy, devices):
    waits = on_ranks(lambda _: waits_in_each_run(strategy=strategy, devices=devices), devices)
    assert waits == [{name: [] for name in RUNS}] * devices


@pytest.mark.parametrize(("strategy", "devices"), [("auto", 1), ("ddp", 2), ("fsdp", 2)])
def test_with_float16_only_the_scaler_waits_once_for_each_update(on_ranks, strategy, devices):
    flags = RECIPE | {"precision": "16-mixed", "strategy": strategy, "devices": devices}
    for waits in on_ranks(lambda _: waits_of(lambda: quiet(**flags).fit(Watched())), devices):
        assert len(waits) == (LAST - FIRST) // 2 and all("grad_scaler.py" in line for line in waits)


@pytest.mark.parametrize("devices", [1, 2])
def test_no_step_of_fabric_waits(on_ranks, devices):
    def train(fabric):
        module = Regressor()
        net, optimizer = fabric.setup(module.net, module.configure_optimizers())
        for index, rows in enumerate(fabric.setup_dataloaders(DataLoader(ROWS.repeat(2, 1), 2, pin_memory=True))):
            count_waits(index)
            with fabric.no_backward_sync(net, enabled=index % 2 == 0):
                fabric.backward(net(rows).square().mean())
            if index % 2:
                fabric.clip_gradients(net, optimizer, max_norm=0.1, error_if_nonfinite=False)
                optimizer.step()
                optimizer.zero_grad()

    waits = on_ranks(lambda fabric: waits_of(lambda: train(fabric)), devices, precision="bf16-mixed")
    assert waits == [[]] * devices


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("deterministic", [False, True])
def test_no_step_of_a_long_run_waits(on_ranks, deterministic, devices):
    def fit():
        flags = {"global_batch_size": 6, "deterministic": deterministic, "callbacks": [Rollback()]}
        quiet(strategy="ddp", devices=devices, **flags).fit(module := Normalised())
        assert module.batches > LAST

    assert on_ranks(lambda _: waits_of(fit), devices) == [[]] * devices


def test_evaluation_does_not_wait():
    class Evaluating(Regressor):
        def validation_step(self, batch, batch_idx):
            count_waits(batch_idx)
            self.log("loss", self.loss(batch), sync_dist=True)

    data = DataLoader(ROWS, 2, pin_memory=True)
    assert waits_of(lambda: L.Trainer(accelerator="cuda", devices=1).validate(Evaluating(), data)) == []


def test_the_pulse_gets_values_from_the_device_without_a_wait(monkeypatch):
    class Pulsing(Logging):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            for _ in range(1000 if batch_idx == LAST - 2 else 5):
                time.sleep(0.01)
                seen.update(name for pulse in search.find_one(".").pulses for name in pulse.values)
                if "loss" in seen:
                    break

    seen = set()
    monkeypatch.setattr(vitals, "TICK_SECONDS", 0.01), monkeypatch.setattr(run_notes, "PULSE_SECONDS", 0.01)
    trainer = quiet(logger=CSVLogger("logs"), log_every_n_steps=1000, max_epochs=1)
    assert waits_of(lambda: trainer.fit(Pulsing())) == [] and "loss" in seen
    assert search.find_one(".").record.attempts[0]["peak_memory"].keys() >= {"device"}
