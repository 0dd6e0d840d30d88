"""What replicas say to each other, which of them does what, and how they end."""

import multiprocessing
import os
import pathlib
import signal
import threading

import numpy as np
import pytest
import torch
import torchmetrics
from torch.distributed import ReduceOp
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from xla_programs import Tied, assert_same_weights, dataset, hardware, loader, quiet_trainer

import fulmen
from fulmen.callbacks import ModelCheckpoint
from fulmen.callbacks.progress import tqdm_progress
from fulmen.plugins import XLAEnvironment
from fulmen.runtime.ranks.control import RankDisagreementError
from fulmen.runtime.xla import backend
from fulmen.utilities.exceptions import SIGTERMException
from fulmen.utilities.rank_zero import rank_zero_only

KINDS = ["2 threads", "2 processes"]


def launch(set_up, function, *args):
    return fulmen.Fabric(**hardware(set_up)[0]).launch(function, *args)


@pytest.mark.parametrize("set_up", ["4 threads", "2 processes"])
def test_every_collective(set_up):
    def check(fabric):
        rank, world, device, strategy = fabric.global_rank, fabric.world_size, fabric.device, fabric.strategy
        total = world * (world - 1) / 2
        fabric.barrier("a name")
        assert fabric.broadcast({"rank": np.float32(rank)}, src=1) == {"rank": 1}
        assert fabric.broadcast("long" * 3000 * rank, src=1) == "long" * 3000
        sent = fabric.broadcast(torch.full((2,), rank, device=device), src=world - 1)
        assert sent.device == device and sent.tolist() == [world - 1] * 2
        assert fabric.gather_objects([None] * rank) == [[None] * other for other in range(world)]
        assert strategy.reduce_boolean_decision(rank == 1, all=False) and not strategy.reduce_boolean_decision(rank)

        sums = {
            "sum": total,
            "SUM": total,
            None: total,
            ReduceOp.SUM: total,
            "Mean": total / world,
            "avg": total / world,
        }
        for operation, expected in sums.items():
            tensor = torch.full((2,), float(rank), device=device)
            assert fabric.all_reduce(tensor, reduce_op=operation).tolist() == tensor.tolist() == [expected] * 2
        assert (
            strategy.reduce(torch.tensor(float(rank)), reduce_op="sum") == strategy.reduce(rank, None, "sum") == total
        )
        with pytest.raises(ValueError, match="reduce_op='max'"):
            fabric.all_reduce(1.0, reduce_op="max")

        assert fabric.all_gather(rank).tolist() == list(range(world))
        assert fabric.all_gather(torch.tensor([rank == 1])).tolist() == [[other == 1] for other in range(world)]
        assert strategy.all_gather(torch.full((2, 3), rank)).equal(torch.arange(world)[:, None, None].expand(-1, 2, 3))
        assert [part.tolist() for part in fabric.gather_ragged(torch.arange(rank))] == [
            [*range(n)] for n in range(world)
        ]
        mine = torch.ones(2, device=device, requires_grad=True)
        assert not fabric.all_gather(mine).requires_grad
        weights = torch.arange(1.0, world + 1, device=device)[:, None] * (rank + 1)
        (fabric.all_gather(mine, sync_grads=True) * weights).sum().backward()
        assert mine.grad.tolist() == [(rank + 1) * (total + world)] * 2

        with pytest.raises(RuntimeError, match="disagree about the tensor"):
            fabric.all_gather(torch.zeros(rank + 1))
        with pytest.raises(RankDisagreementError, match=r"rank 0 is in barrier\(\); rank 1 is in broadcast"):
            fabric.broadcast(1) if rank else fabric.barrier()
        return fabric.gather_objects("checked")

    assert launch(set_up, check) == ["checked"] * int(set_up[0])


@pytest.mark.parametrize("set_up", KINDS)
def test_each_replica_has_its_own_rank_and_model(set_up):
    def look(fabric, model):
        with torch.no_grad():
            model.mix.bias += fabric.global_rank + 1
        model = fabric.setup(model)
        ranks = [fabric.global_rank, fabric.local_rank, rank_zero_only.rank, XLAEnvironment().global_rank()]
        facts = ranks, rank_zero_only(lambda: "ran")(), model.mix.bias.tolist(), fabric.strategy.is_distributed
        return fabric.gather_objects(facts), fabric.gather_objects(os.getpid()), model.module

    model = Tied()
    bias = (model.mix.bias + 1).tolist()
    facts, processes, returned = launch(set_up, look, model)
    assert facts == [([0] * 4, "ran", bias, True), ([1] * 4, None, bias, True)]
    assert len({*processes, os.getpid()}) == (2 if "threads" in set_up else 3)
    assert returned.mix.bias.is_cpu and returned.mix.bias.tolist() == bias
    assert_same_weights(model, Tied(), tolerance=0)


@pytest.mark.parametrize(("set_up", "dialect"), [("2 threads", "2"), ("2 threads", "1.9"), ("2 processes", "2")])
def test_shuffled_shares_cover_the_data_once_and_change_each_epoch(set_up, dialect):
    def draw(fabric):
        weighted = WeightedRandomSampler([1.0] * 32, 32, replacement=False)
        loaders = DataLoader(range(32), 16, shuffle=True), DataLoader(range(32), 16, sampler=weighted)
        shares = [[next(iter(it)).tolist() for _ in range(2)] for it in fabric.setup_dataloaders(*loaders)]
        return fabric.gather_objects(shares)

    for first, second in zip(*launch(set_up, draw), strict=True):
        assert sorted(first[0] + second[0]) == sorted(first[1] + second[1]) == list(range(32))
        assert first[0] != first[1]


class Faulty(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return [0, 1, 2, 3][index]


def test_loaders_are_wrapped_once_and_hide_no_error():
    def check(fabric):
        original = loader(num_workers=1)
        wrapped = fabric.strategy.process_dataloader(original)
        assert isinstance(wrapped, MpDeviceLoader) and fabric.strategy.process_dataloader(wrapped) is wrapped
        assert wrapped.dataset is original.dataset and wrapped.batch_sampler is original.batch_sampler
        assert [batch[0].device for batch in wrapped] == [fabric.device] * len(wrapped)
        assert torch.cat([batch[0].cpu() for batch in wrapped]).equal(dataset()[:][0])
        with pytest.raises(IndexError):
            list(fabric.strategy.process_dataloader(DataLoader(Faulty(), 2, num_workers=1)))
        return len(wrapped)

    assert fulmen.Fabric("tpu", "xla", devices=1).launch(check) == 4


def test_streams_without_a_length_end_with_the_longest():
    class Streaming(Tied):
        def train_dataloader(self):
            return (batch for batch in list(loader())[self.global_rank :])

    trainer = quiet_trainer(**hardware("2 threads")[0], max_epochs=1, limit_val_batches=0)
    trainer.fit(Streaming())
    assert trainer.global_step == 4


def test_metric_objects_count_every_replica():
    class Counting(Tied):
        def __init__(self):
            super().__init__()
            self.total = torchmetrics.SumMetric()

        def validation_step(self, batch, batch_idx):
            self.total.update(batch[0].float())
            self.log("total", self.total)

    (results,) = quiet_trainer(**hardware("2 threads")[0]).validate(Counting(), loader(2), verbose=False)
    assert results == {"total": dataset()[:][0].sum().item()}


def test_replica_threads_can_read_their_first_value_at_the_same_moment():
    def read(fabric):
        value = torch.arange(4.0).to(fabric.device).sum()
        together.wait()
        return value.item()

    together = threading.Barrier(2)
    # Left to itself, torch_xla crashes in about one such launch in ten.
    assert [launch("2 threads", read) for _ in range(50)] == [6.0] * 50


def test_old_checkpoints_are_removed_and_progress_is_shown_once(capfd, monkeypatch):
    monkeypatch.setattr(tqdm_progress, "monotonic", lambda: 0.0)  # no line comes due within an epoch
    saver = ModelCheckpoint("saved", monitor="step", mode="max")
    flags = {"enable_checkpointing": True, "enable_progress_bar": True, "limit_val_batches": 0}
    trainer, model = quiet_trainer(**hardware("2 threads")[0], **flags, callbacks=[saver]), Tied()
    trainer.fit(model, loader(2))
    assert os.listdir("saved") == ["epoch=1-step=8.ckpt"] == [os.path.basename(saver.best_model_path)]
    assert capfd.readouterr().out.count("Epoch 1: 100%") == 1
    trainer.save_checkpoint("by_the_caller.ckpt")
    assert_same_weights(torch.load("by_the_caller.ckpt")["state_dict"], model, tolerance=0)
    assert not backend.has_started()


@pytest.mark.parametrize("set_up", KINDS)
def test_one_failure_ends_all_and_reaches_the_caller(set_up):
    def fail(fabric):
        if fabric.global_rank == 1:
            raise KeyError("only here")
        fabric.barrier()

    with pytest.raises(KeyError, match="only here") as caught:
        launch(set_up, fail)
    assert "Rank 1 failed first" in str(caught.value.__cause__)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("status", [3, 0])
def test_a_replica_that_dies_ends_the_fit(status):
    class Dying(Tied):
        def on_train_start(self):
            if self.global_rank == 1:
                os._exit(status)

    with pytest.raises(RuntimeError, match="The process of rank 1 has died"):
        quiet_trainer(**hardware("2 processes")[0]).fit(Dying(), loader(2), loader(2))
    assert not multiprocessing.active_children()


def test_sigterm_saves_a_checkpoint_that_resumes():
    class Preempted(Tied):
        def on_train_batch_end(self, *_):
            if self.global_step == 1 and self.global_rank == 1:
                os.kill(caller, signal.SIGTERM)
                while not self.trainer.strategy.flags.pending:
                    threading.Event().wait(0.01)

    caller, flags = os.getpid(), hardware("2 threads")[0] | {"max_epochs": 1, "limit_val_batches": 0}
    saving = {"enable_checkpointing": True, "log_every_n_steps": 2}
    with pytest.raises(SIGTERMException):
        quiet_trainer(**flags, **saving).fit(Preempted(), loader(2))
    assert torch.load(pathlib.Path("checkpoints/last.ckpt"))["global_step"] == 2
    resumed, unbroken = Tied(), Tied()
    quiet_trainer(**flags, **saving).fit(resumed, loader(2), ckpt_path="last")
    quiet_trainer(**flags).fit(unbroken, loader(2))
    assert_same_weights(resumed, unbroken, tolerance=0)


def test_there_is_no_device_before_the_launch_and_no_launch_after_a_device():
    fabric = fulmen.Fabric("tpu", devices=2)
    assert not fabric.strategy.is_distributed
    with pytest.raises(RuntimeError, match="before their launch"):
        _ = fabric.device
    torch.ones(1, device=fulmen.Fabric("tpu", devices=1).device)
    with pytest.raises(RuntimeError, match="used an XLA device already"):
        fabric.launch(print)
