"""`global_batch_size` against plain PyTorch on big batches, and against itself on other numbers of processes."""

import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import fulmen as L
from fulmen.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from fulmen.strategies import DDPStrategy
from fulmen.utilities.exceptions import MisconfigurationException

ROWS = torch.randn(47, 4, generator=torch.Generator().manual_seed(0))  # the last window has a batch of 4, and one of 3


class Augmented(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] * random.uniform(0.9, 1.1) + 0.1 * torch.randn(4) + float(np.random.rand()) / 10


class Task(L.LightningModule):
    def __init__(self, *middle):
        super().__init__()
        torch.manual_seed(1)
        self.net = nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1))
        self.validated_at = []

    def loss(self, batch):
        return (self.net(batch)[:, 0] - batch.sum(1)).square().mean()

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), on_step=True, on_epoch=True)
        self.log("position", float(batch_idx))
        return {"loss": loss, "loss_weight": len(batch)}

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))

    def on_validation_end(self):
        self.validated_at.append(self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


class Noisy(Task):
    """Draws in every place that can, reuses a batch norm layer, and has a weight that only one batch trains."""

    def __init__(self):
        super().__init__(nn.BatchNorm1d(8), nn.Dropout(0.3), nn.BatchNorm1d(8, momentum=None))
        self.rare = nn.Parameter(torch.ones(()))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch + 0.01 * torch.randn_like(batch)

    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)
        extra = self.loss(batch.flip(0) * 2) / 10 + (self.rare**2 if batch_idx == 6 else 0)
        return outputs | {"loss": outputs["loss"] + extra}

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return [optimizer], [{"scheduler": scheduler, "monitor": "val"}]


def fit(task, loader=None, ckpt_path=None, **flags):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    defaults = {"accelerator": "cpu", "global_batch_size": 20, "max_epochs": 2, "gradient_clip_val": 1.0}
    trainer = L.Trainer(enable_checkpointing="callbacks" in flags, **quiet | defaults | flags)
    L.seed_everything(0)
    trainer.fit(task, DataLoader(ROWS, 4) if loader is None else loader, DataLoader(ROWS[:18], 4), ckpt_path=ckpt_path)
    weights = {name: it.full_tensor() if hasattr(it, "full_tensor") else it for name, it in task.state_dict().items()}
    return weights, dict(trainer.callback_metrics), task.validated_at


@pytest.fixture
def on(on_ranks):
    """`on(3, train)` calls `train(**flags)` on three ranks, and returns the first one's result."""

    def run(count, train, strategy="ddp"):
        return train() if count == 1 else on_ranks(lambda _: train(devices=count, strategy=strategy), count)[0]

    return run


def plain_weights():
    task = Task()
    optimizer = task.configure_optimizers()
    for batch in 2 * ROWS.split(20):
        task.loss(batch).backward()
        nn.utils.clip_grad_norm_(task.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return task.state_dict()


@pytest.mark.parametrize(
    ("count", "strategy", "flags"),
    [
        (1, "auto", {}),
        (3, "ddp", {"val_check_interval": 7}),
        (2, "fsdp", {}),
        (2, "ddp", {"micro_batch_size": 3, "on_nonfinite": "skip"}),
        (3, "ddp", {"weighted_loss": True}),
        (3, "ddp", {"weighted_loss": True, "micro_batch_size": 3, "deterministic": True}),
        (2, "ddp", {"compile": {"step": True, "backend": "aot_eager"}}),
    ],
    ids=str,
)
def test_an_update_equals_one_on_a_big_batch(on, count, strategy, flags):
    weights, logged, validated_at = on(count, lambda **ranks: fit(Task(), **flags, **ranks), strategy)
    torch.testing.assert_close(weights, plain_weights())
    _, expected, expected_at = fit(Task(), val_check_interval=flags.get("val_check_interval"))
    assert validated_at == expected_at == ([2, 5] if "val_check_interval" in flags else [3, 6])
    torch.testing.assert_close(logged, expected)


def test_the_statistics_of_batch_norm_are_those_of_plain_accumulation(on):
    def make():
        return Task(nn.BatchNorm1d(8), nn.BatchNorm1d(8, momentum=None))

    loader = DataLoader(ROWS[:40], 4)
    expected = fit(make(), loader, global_batch_size=None, accumulate_grad_batches=5)[0]
    torch.testing.assert_close(on(3, lambda **ranks: fit(make(), loader, **ranks))[0], expected)


def noisy(workers=0, **flags):
    shuffler = torch.Generator().manual_seed(5)
    loader = DataLoader(Augmented(), 4, True, num_workers=workers, persistent_workers=bool(workers), generator=shuffler)
    if "strategy" in flags:
        flags["strategy"] = DDPStrategy(find_unused_parameters=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not bit for bit")
        return fit(Noisy(), loader, **{"deterministic": True, "max_epochs": 3} | flags)[:2]


class Saver(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.current_epoch == 1 and trainer.progress.batch in (3, 5):
            trainer.save_checkpoint(f"batch-{trainer.progress.batch}.ckpt")


class Listener(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        assert batch.shape[1] == 4


def test_any_number_of_processes_gives_the_same_bits_also_across_a_resume(on):
    expected = noisy()

    def saving():
        return [Saver(), Listener(), ModelCheckpoint(".", "{epoch}", save_top_k=-1, enable_version_counter=False)]

    runs = [(3, {"callbacks": saving()}), (2, {"workers": 1})]
    runs += [
        (count, {"ckpt_path": f"{name}.ckpt", "callbacks": saving()[1:]})
        for count, name in ((2, "batch-3"), (1, "batch-5"), (2, "epoch=0"))
    ]
    for count, flags in runs:
        found = on(count, lambda flags=flags, **ranks: noisy(**flags, **ranks))
        torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=lambda text, at=(count, flags): f"{at}: {text}")


def test_without_deterministic_the_draws_are_the_same_and_a_resume_within_a_window_agrees(on):
    expected = noisy(deterministic=False, callbacks=[Saver(), ModelCheckpoint()], precision="64-true")[0]
    for flags in ({}, {"ckpt_path": "batch-3.ckpt"}):
        found = on(2, lambda flags=flags, **ranks: noisy(deterministic=False, precision="64-true", **flags, **ranks))
        torch.testing.assert_close(found[0], expected, rtol=0, atol=1e-6)


def test_the_programs_own_random_numbers_and_threads_are_left_alone():
    fit(Task(nn.Dropout()), deterministic=True, limit_val_batches=0)
    after = (torch.rand(()), random.random(), np.random.rand(), torch.initial_seed())
    L.seed_everything(0)
    assert after == (torch.rand(()), random.random(), np.random.rand(), 0)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class OwnGenerator(Augmented):
    def __init__(self):
        self.generator = np.random.default_rng(0)


class Counts(Task):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def loss(self, batch):
        self.seen += batch.mean()
        return super().loss(batch)


@pytest.mark.parametrize(
    ("named", "task", "loader", "flags"),
    [
        ("batches of 3 rows.*such as 18", Task, DataLoader(ROWS, 3), {}),
        ("no batch size", Task, DataLoader(ROWS.split(4), None), {}),
        ("DataLoader over a Stream", Task, DataLoader(Stream(), 4), {}),
        ("several training loaders", Task, [DataLoader(ROWS, 4)] * 2, {}),
        ("shares the data out", Task, DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, 2, 0)), {}),
        ("accumulate_grad_batches=2", Task, None, {"accumulate_grad_batches": 2}),
        ("schedule of accumulation", Task, None, {"callbacks": [GradientAccumulationScheduler({1: 2})]}),
        ("synced batch norm", lambda: Task(nn.SyncBatchNorm(8)), None, {}),
        ("Generator of its own", Task, DataLoader(OwnGenerator(), 4), {"deterministic": True}),
        ("the buffer `seen`", Counts, None, {"deterministic": True}),
        ("micro_batch_size='auto'", Task, None, {"deterministic": True, "micro_batch_size": "auto"}),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_would_break_the_promise_is_refused_by_name(named, task, loader, flags):
    with pytest.raises(MisconfigurationException, match=named):
        fit(task(), loader, **flags)


@pytest.mark.parametrize("before", [20, None])
def test_it_is_turned_on_or_off_only_between_epochs(before):
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    fit(Task(), global_batch_size=before, callbacks=[Saver(), saver])
    now = None if before else 20
    with pytest.raises(MisconfigurationException, match="in the middle of an epoch"):
        fit(Task(), ckpt_path="batch-3.ckpt", global_batch_size=now)
    with pytest.warns(UserWarning, match="global_batch_size was turned on or off"):
        fit(Task(), ckpt_path="epoch=0.ckpt", global_batch_size=now)
