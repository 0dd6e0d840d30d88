"""Checkpoints, pre-emption and exact resume on several ranks."""

import json
import os
import random
import re
import signal
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.multiprocessing import ProcessRaisedException
from torch.utils.data import DataLoader, Dataset

import fulmen as L
from fulmen.callbacks import LambdaCallback, ModelCheckpoint
from fulmen.runtime.environments import SLURMEnvironment, find_free_network_port
from fulmen.strategies import FSDPStrategy, ModelParallelStrategy
from fulmen.utilities.exceptions import SIGTERMException

SAMPLES = 36


class Noisy(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index, index / SAMPLES + torch.randn(4) + np.random.rand() + random.random()


class Model(L.LightningModule):
    def __init__(self, width=8, workers=0):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.head = nn.Linear(4, 1)
        self.seen, self.count = [], torchmetrics.SumMetric()

    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.net[0].weight, DTensor):
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

    def loss(self, batch):
        return (self.head(self.net(batch[1])) - 1).square().mean()

    def training_step(self, batch, batch_idx):
        self.seen += [(self.current_epoch, index) for index in batch[0].tolist()]
        self.log("train", loss := self.loss(batch), on_epoch=True, on_step=False, sync_dist=True)
        self.count.update(len(batch[0]))
        self.log("count", self.count, on_epoch=True, on_step=False)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("validation", self.loss(batch), sync_dist=True)

    def train_dataloader(self):
        workers = self.hparams.workers
        return DataLoader(Noisy(), 3, shuffle=True, num_workers=workers, persistent_workers=workers > 0)

    def val_dataloader(self):
        return DataLoader(Noisy(), 9)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01, foreach=False)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "validation"}}


def fit(devices, strategy="ddp", ckpt_path=None, callbacks=(), options=None, **flags):
    L.seed_everything(1, verbose=False)
    module = Model(**options or {})
    trainer = L.Trainer(
        **{"max_epochs": 3, "logger": False, "enable_progress_bar": False, "enable_model_summary": False, **flags},
        accelerator="cpu",
        devices=devices,
        strategy=strategy,
        callbacks=list(callbacks),
    )
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def outcome(trainer):
    """The first rank's buffers are the ones that count, so parameters and a synced validation stand for them."""
    parameters = trainer.lightning_module.parameters()
    weights = [(it.full_tensor() if isinstance(it, DTensor) else it).tolist() for it in parameters]
    return weights, {name: float(value) for name, value in trainer.callback_metrics.items()}, trainer.global_step


def saving_after(batches):
    def save(trainer, *_):
        if (batch := trainer.fit_loop.total_batch_idx + 1) in batches:
            trainer.save_checkpoint(f"batch{batch}.ckpt")

    return LambdaCallback(on_train_batch_end=save)


STRATEGIES = {
    "ddp": lambda: "ddp",
    "fsdp": lambda: "fsdp",
    "fsdp in shards": lambda: FSDPStrategy(state_dict_type="sharded"),
    "tensor parallel": ModelParallelStrategy,
}


@pytest.mark.parametrize(
    ("strategy", "ranks", "accumulate", "workers", "batches"),
    [
        ("ddp", 2, 2, 1, [6, 7]),
        ("ddp", 3, 1, 0, [1, 2]),
        ("ddp", 3, 2, 0, [1, 4]),
        ("fsdp", 2, 2, 0, [7]),
        ("fsdp in shards", 3, 2, 0, [3]),
        ("tensor parallel", 2, 2, 0, [11]),
    ],
)
def test_resuming_is_bit_for_bit(on_ranks, strategy, ranks, accumulate, workers, batches):
    def run(_):
        def train(**more):
            flags = {"accumulate_grad_batches": accumulate, "enable_checkpointing": False, "max_epochs": 2}
            return outcome(fit(ranks, STRATEGIES[strategy](), options={"workers": workers}, **flags, **more))

        whole = train(callbacks=[saving_after(batches)])
        warnings.filterwarnings("error", ".*not bit for bit")
        return [batch for batch in batches if train(ckpt_path=f"batch{batch}.ckpt") != whole]

    assert on_ranks(run, ranks) == [[]] * ranks


@pytest.mark.parametrize(
    ("before", "after"),
    [(("ddp", 2), ("ddp", 3)), (("fsdp in shards", 3), ("fsdp", 2)), (("tensor parallel", 2), ("ddp", 2))],
)
def test_on_other_ranks_the_rest_of_the_epoch_sees_each_sample_once(on_ranks, before, after):
    def train(strategy, ranks, **flags):
        def run(_):
            return fit(ranks, STRATEGIES[strategy](), enable_checkpointing=False, **flags).lightning_module.seen

        return on_ranks(run, ranks)[: 1 if strategy == "tensor parallel" else ranks]

    first = train(*before, callbacks=[saving_after([2])], max_steps=2)
    second = train(*after, ckpt_path="batch2.ckpt", max_epochs=2)
    seen = Counter(sample for rank in first + second for sample in rank)
    assert seen == Counter((epoch, index) for epoch in range(2) for index in range(SAMPLES))


@pytest.mark.slow
def test_on_fewer_ranks_the_epochs_metrics_keep_every_ranks_part():
    fit(3, "ddp_fork", callbacks=[saving_after([2])], max_steps=2)
    with pytest.warns(UserWarning, match="not bit for bit"):
        assert fit(1, "auto", "batch2.ckpt", max_epochs=1).callback_metrics["count"] == SAMPLES


def test_a_sharded_checkpoint_builds_a_module(on_ranks):
    def run(_):
        trainer = fit(2, STRATEGIES["fsdp in shards"](), options={"width": 6}, max_epochs=1)
        return trainer.checkpoint_callback.best_model_path, outcome(trainer)[0]

    (path, weights), _ = on_ranks(run)
    assert os.path.isdir(path)
    assert [it.tolist() for it in Model.load_from_checkpoint(path).parameters()] == weights


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end", "on_validation_end"])
def test_the_first_rank_may_save_alone(on_ranks, hook):
    def save(trainer, *_):
        if trainer.is_global_zero and not trainer.sanity_checking and not Path("alone.ckpt").exists():
            trainer.save_checkpoint("alone.ckpt")

    def run(_):
        whole = fit(2, callbacks=[LambdaCallback(**{hook: save})], max_epochs=2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rest = fit(2, ckpt_path="alone.ckpt", max_epochs=2)
        assert sum("only one of its ranks" in str(it.message) for it in caught) == rest.is_global_zero
        assert rest.lightning_module.seen == whole.lightning_module.seen[3 if "batch" in hook else 18 :]

    on_ranks(run)


@pytest.mark.slow
@pytest.mark.parametrize("failing", [[0], [1], [0, 1]])
def test_saving_from_on_exception_never_hangs(failing, monkeypatch):
    def fail(trainer, *_):
        if trainer.global_step == 2 and trainer.global_rank in failing:
            raise KeyError("the first error")

    monkeypatch.setattr("fulmen.runtime.ranks.shutdown.GRACE_SECONDS", 60)  # however busy the machine is
    rescue = LambdaCallback(on_train_batch_start=fail, on_exception=lambda it, *_: it.save_checkpoint("rescued.ckpt"))
    with pytest.raises(ProcessRaisedException, match="the first error"):
        fit(2, "ddp_fork", callbacks=[rescue])
    assert torch.load("rescued.ckpt")["global_step"] == 2
    assert fit(2, "ddp_fork", ckpt_path="rescued.ckpt", max_epochs=1).global_step == 6


def test_one_rank_cannot_save_sharded_weights_and_never_waits_to(on_ranks, impatient):
    def fail(trainer, *_):
        assert trainer.global_step < 2 or trainer.is_global_zero, "the first error"

    alone = LambdaCallback(on_train_epoch_end=lambda it, _: it.is_global_zero and it.save_checkpoint("alone.ckpt"))
    with pytest.raises(ProcessRaisedException, match="every rank must call `save_checkpoint`"):
        on_ranks(lambda _: fit(2, "fsdp", callbacks=[alone]))
    callbacks = [LambdaCallback(on_train_batch_start=fail), ModelCheckpoint(save_on_exception=True)]
    with pytest.raises(ProcessRaisedException, match="AssertionError: the first error") as raised:
        on_ranks(lambda _: fit(2, "fsdp", callbacks=callbacks))
    assert re.findall(r"^\w+Error", str(raised.value), re.MULTILINE) == ["AssertionError"]


class Signal(L.Callback):
    """One rank sends a signal to itself, or to the given process, at a batch of training or of validation."""

    def __init__(self, rank, stage, batch, pid=None, number=signal.SIGTERM):
        self.place, self.pid, self.number = (rank, stage, 1, batch), pid, number

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.global_rank, trainer.state.stage.value, trainer.current_epoch, batch_idx) == self.place:
            os.kill(self.pid or os.getpid(), self.number)
            while not trainer.strategy.flags.pending:
                time.sleep(0.01)

    on_validation_batch_start = on_train_batch_start


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "stage", "batch", "to_launcher"),
    [(0, "train", 0, False), (1, "train", 5, False), (1, "validate", 0, False), (0, "train", 1, True)],
)
def test_sigterm_saves_and_the_same_call_goes_on(rank, stage, batch, to_launcher):
    def train(folder, *callbacks):
        flags = {"logger": L.loggers.CSVLogger(folder), "default_root_dir": folder, "accumulate_grad_batches": 2}
        return fit(2, "ddp_fork", "last", callbacks, **flags)

    with pytest.raises(SIGTERMException) as stop:
        train("stopped", Signal(rank, stage, batch, os.getpid() if to_launcher else None))
    (saved,) = Path("stopped").rglob("last.ckpt")
    assert stop.value.code == 143 and 3 < torch.load(saved)["global_step"] <= 6
    assert outcome(train("stopped")) == outcome(train("whole"))
    assert [it.name for it in Path("stopped").rglob("*.ckpt")] == [it.name for it in Path("whole").rglob("*.ckpt")]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp in shards"])
def test_sigterm_does_not_wait_for_a_long_validation(on_ranks, strategy, monkeypatch):
    def endless(self):
        return DataLoader(Noisy(), sampler=[0] * 10**5 if endless.on else [0] * 4)

    def run(fabric):
        endless.on = False
        grow = LambdaCallback(
            on_train_epoch_start=lambda trainer, _: setattr(endless, "on", trainer.current_epoch == 1)
        )
        counts = []
        counter = LambdaCallback(on_validation_batch_end=lambda *_: counts.append(fabric.barrier()))
        flags = {"reload_dataloaders_every_n_epochs": 1, "num_sanity_val_steps": 0}
        with pytest.raises(SIGTERMException):
            fit(2, STRATEGIES[strategy](), callbacks=[grow, counter, Signal(1, "validate", 3)], **flags)
        endless.on = False
        return len(counts), fit(2, STRATEGIES[strategy](), "last", **flags).lightning_module.seen[0][0]

    monkeypatch.setattr(Model, "val_dataloader", endless)
    first, second = on_ranks(run)
    assert first == second and first[0] < 10 and first[1] == 2


@pytest.mark.slow
def test_slurms_warning_saves_and_requeues(monkeypatch, tmp_path):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> requests\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def task(rank, port, callbacks):
        os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_ID="77", MASTER_PORT=str(port))
        os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
        try:
            trainer = fit(2, callbacks=callbacks)
            assert isinstance(trainer.strategy.cluster_environment, SLURMEnvironment)
            result = [outcome(trainer), len(trainer.lightning_module.seen)]
        except SIGTERMException:
            result = None
        Path(f"{rank}.json").write_text(json.dumps(result))

    def job(*callbacks):
        torch.multiprocessing.start_processes(task, (find_free_network_port(), callbacks), 2, start_method="fork")
        return json.loads(Path("1.json").read_text())

    whole, all_samples = job()
    assert job(Signal(1, "train", 1, number=signal.SIGUSR1)) is None
    assert Path("requests").read_text() == "requeue 77\n"
    resumed, samples = job()
    assert resumed == whole and samples < all_samples - 18


PROGRAM = f"""
    import json, sys
    sys.path.insert(0, {str(Path(__file__).parent)!r})
    from test_resuming_ranks import *

    if __name__ == "__main__":
        stops = [] if list(Path().rglob("last.ckpt")) else [Signal(1, "train", 1)]
        trainer = fit(2, os.environ["STRATEGY"], "last", stops)
        if trainer.is_global_zero:
            Path("outcome.json").write_text(json.dumps([outcome(trainer), bool(trainer.ckpt_path)]))
"""


@pytest.mark.parametrize(
    ("launcher", "statuses"),
    [
        ("", {"ddp": 143, "ddp_spawn": 0}),
        ("-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1", {"ddp": 0}),
    ],
    ids=["python", "torchrun"],
)
def test_the_same_command_line_continues_a_run(script, launcher, statuses):
    launcher += f" --master-port {find_free_network_port()}" if launcher else ""
    for strategy, status in statuses.items():
        process = script(PROGRAM, *launcher.split(), STRATEGY=strategy)
        output, _ = process.communicate(timeout=300)
        assert process.returncode == status, output
    whole = outcome(fit(2, "ddp_fork", enable_checkpointing=False))
    assert json.loads(Path("outcome.json").read_text()) == [list(whole), True]
