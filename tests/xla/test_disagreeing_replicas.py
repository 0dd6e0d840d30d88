"""Replicas that can never meet again end with an error, and the caller's module gets the weights on every machine."""

import multiprocessing
import os
import time

import pytest
import torch
import torch_xla
from xla_programs import CLIP, Tied, assert_same_weights, hardware, loader, plain_pytorch, quiet_trainer, shared_out

import fulmen
from fulmen.runtime.ranks import shutdown, watchdog
from fulmen.runtime.ranks.control import RankDisagreementError
from fulmen.runtime.xla import backend

pytestmark = pytest.mark.usefixtures("impatient")


class Skipping(Tied):
    def training_step(self, batch, batch_idx):
        return None if (self.global_rank, batch_idx) == (1, 1) else self.loss(batch)


class UsingLess(Tied):
    def training_step(self, batch, batch_idx):
        return self.embed(batch[0]).sum() if self.global_rank else self.loss(batch)


class Stopping(Tied):
    def training_step(self, batch, batch_idx):
        self.trainer.should_stop = self.global_rank == 1
        return self.loss(batch)


@pytest.mark.parametrize(
    ("set_up", "module"), [("2 threads", Skipping), ("2 processes", UsingLess), ("2 processes", Stopping)]
)
def test_a_step_that_differs_between_replicas_is_an_error(set_up, module):
    with pytest.raises(RankDisagreementError, match=r"rank 0 is in the exchange of 4 gradients.*\n  rank 1 is in"):
        quiet_trainer(**hardware(set_up)[0], limit_val_batches=0).fit(module(), loader(2))
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("waiter", [0, 1])
def test_waiting_for_a_replica_that_has_finished_is_an_error(waiter):
    with pytest.raises(RankDisagreementError, match=rf"rank {waiter} is in barrier.*py:\d+.*\n.*end of the program"):
        fulmen.Fabric(**hardware("2 threads")[0]).launch(lambda it: it.global_rank == waiter and it.barrier())


def test_gradients_of_different_parameters_are_not_averaged_in_silence():
    def train(fabric):
        layers = torch.nn.ModuleList([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)])
        fabric.setup(layers)
        fabric.backward(layers[fabric.global_rank](torch.ones(2, device=fabric.device)).sum())
        fabric.barrier()

    with pytest.raises(RankDisagreementError, match=r"same parameters|exchange of 2 gradients"):
        fulmen.Fabric(**hardware("2 threads")[0]).launch(train)


def test_a_slow_replica_is_waited_for():
    def run(fabric):
        for slow in (0, 1):
            time.sleep((3 * watchdog.PATIENCE_SECONDS + shutdown.GRACE_SECONDS) * (fabric.global_rank == slow))
            fabric.barrier()
        time.sleep(3 * watchdog.PATIENCE_SECONDS * fabric.global_rank)
        return "done"

    assert fulmen.Fabric(**hardware("2 threads")[0]).launch(run) == "done"


def test_the_caller_gets_the_weights_where_the_first_local_replica_is_not_rank_0(monkeypatch):
    class Sharing(Tied):
        def train_dataloader(self):
            return shared_out(2, self.global_rank)

    flags, place = hardware("2 processes")[0], backend.place
    monkeypatch.setattr(backend, "place", lambda: place()._replace(local_rank=1 - place().local_rank))
    quiet_trainer(**flags, limit_val_batches=0, gradient_clip_val=CLIP).fit(module := Sharing())
    assert_same_weights(module, plain_pytorch())


@pytest.mark.parametrize(("fault", "message"), [("raises", "failed first: KeyError"), ("dies", "rank 1 has died")])
def test_a_failure_on_another_machine_reaches_this_ones_caller(fault, message):
    """Each machine has a launcher of its own, and only the lifelines connect them."""

    def run(fabric):
        if fabric.global_rank == 1:
            os._exit(1) if fault == "dies" else {}["missing"]
        fabric.barrier()

    def machine(rank):
        def launch(function):
            replica = multiprocessing.get_context("fork").Process(target=become_replica, args=(function,))
            replica.start()
            replica.join()

        def become_replica(function):
            torch_xla.runtime._WORLD_SIZE, torch_xla.runtime._ORDINAL = 2, rank
            backend.place = lambda: backend.Place(rank, 0, rank, 2)
            function(rank)

        backend.launcher = lambda: launch
        fulmen.Fabric("tpu", devices=1, num_nodes=2).launch(run)

    hardware("2 threads")  # connects the two
    other = multiprocessing.get_context("fork").Process(target=machine, args=(1,))
    other.start()
    with pytest.raises(RuntimeError, match=message):
        machine(0)
    other.join()
