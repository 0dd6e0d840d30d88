"""Jobs that plain PyTorch would finish. Neither the watchdog nor the control channel may get in their way."""

import functools
import os
import signal
import socket
import time
import warnings
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessRaisedException
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.runtime.environments import find_free_network_port
from fulmen.runtime.ranks import lifeline
from fulmen.strategies import DDPStrategy

LONG = 1.8  # seconds: the impatient watchdog looks twice


def slow_layer():
    """Its first backward pass spends a long time inside torch, with no Python frame, as a large model's does."""
    layer = torch.nn.Linear(2, 2)
    layer.bias.register_hook(functools.partial(next, map(time.sleep, [LONG])))
    return layer


@pytest.mark.parametrize("raw", [False, True])
def test_a_pipeline_with_its_own_send_and_recv(on_ranks, impatient, raw):
    def run(fabric):
        inputs = torch.empty(3, 2)
        if fabric.global_rank == 0:
            dist.send(torch.ones(2), 1)
        else:
            arrivals = [dist.irecv(row, 0) for row in inputs]
            arrivals[0].wait()
            slow_layer()(inputs[0].clone()).sum().backward()
        dist.barrier() if raw else fabric.barrier()
        for index in (1, 2):
            arrivals[index].wait() if fabric.global_rank else dist.send(torch.ones(2), 1)
        return inputs.sum().item()

    assert on_ranks(run)[1] == 6


def test_an_exchange_in_a_subgroup_waits_for_its_slow_member(on_ranks, impatient):
    def run(fabric):
        pair, rank = dist.new_group([1, 2]), fabric.global_rank
        if rank == 1:
            dist.send(torch.ones(1), 2)
        elif rank == 2:
            dist.recv(torch.ones(1), 1)
            time.sleep(LONG)
        total = torch.ones(1)
        if rank:
            dist.all_reduce(total, group=pair)
        fabric.barrier()
        return total.item()

    assert on_ranks(run, 3) == [1, 2, 2]


def test_a_signal_does_not_end_a_wait(on_ranks):
    def run(fabric):
        signal.signal(signal.SIGUSR2, lambda *_: None)
        first = fabric.broadcast(os.getpid())
        for _ in range(10 * fabric.global_rank):
            os.kill(first, signal.SIGUSR2)
            time.sleep(0.02)
        return fabric.broadcast("through", src=1)

    assert on_ranks(run) == ["through"] * 2


@pytest.mark.skipif(not hasattr(socket, "TCP_KEEPCNT"), reason="this system has no setting for it")
@pytest.mark.parametrize("minutes", [30, 300])
def test_no_connection_gives_up_before_the_strategys_timeout(on_ranks, minutes):
    def run(_):
        patience = []
        for connection in psutil.Process().net_connections("tcp"):
            with socket.socket(fileno=os.dup(connection.fd)) as line:
                if line.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE):
                    read = functools.partial(line.getsockopt, socket.IPPROTO_TCP)
                    patience.append(read(socket.TCP_KEEPIDLE) + read(socket.TCP_KEEPINTVL) * read(socket.TCP_KEEPCNT))
        return min(patience)

    strategy = DDPStrategy(start_method="fork", timeout=timedelta(minutes=minutes))
    assert min(on_ranks(run, strategy=strategy)) >= 60 * minutes


@pytest.mark.slow
def test_a_barrier_gives_up_after_a_timeout_that_was_set():
    def run(fabric):
        while fabric.global_rank and not Path("gave up").exists():
            time.sleep(0.01)
        try:
            fabric.global_rank or fabric.barrier()
        finally:
            Path("gave up").touch()

    strategy = DDPStrategy(start_method="fork", timeout=timedelta(seconds=4))
    with pytest.raises(ProcessRaisedException, match=r"waited in barrier.*did not come in time"):
        L.Fabric(accelerator="cpu", devices=2, strategy=strategy).launch(run)


class Stopping(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.log("rank", float(self.global_rank), on_step=False, on_epoch=True, sync_dist=True)
        self.trainer.should_stop |= batch_idx == 6
        return self.weight * (1 + 2 * self.global_rank)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def fit_and_listen():
    """Trains, stops early and saves. Returns the notices that were given."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, log_every_n_steps=5, **quiet)
        trainer.fit(module := Stopping(), DataLoader(range(400)))
        trainer.save_checkpoint("end.ckpt")
    assert trainer.global_step == 7 and module.weight == -14
    assert trainer.callback_metrics["rank"] == 0.5
    assert torch.load("end.ckpt")["global_step"] == trainer.global_step
    return [str(warning.message) for warning in caught if "runs without" in str(warning.message)]


def in_own_group(job, make_store):
    def run(rank):
        os.environ.update(LOCAL_RANK=str(rank))
        store = make_store(dist.TCPStore("127.0.0.1", port, 2, rank == 0))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        torch.save(job(), f"{rank}.pt")
        dist.barrier()

    port = find_free_network_port()
    torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
    return [torch.load(f"{rank}.pt") for rank in range(2)]


class MinimalStore(dist.Store):
    """The least that torch asks of a store."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def add(self, key, amount):
        return self.inner.add(key, amount)

    def wait(self, keys, *timeout):
        self.inner.wait(keys, *timeout)


@pytest.mark.slow
def test_a_store_that_cannot_carry_our_messages_gives_one_notice():
    first, second = in_own_group(fit_and_listen, MinimalStore)
    assert len(first) == 1 and "control channel" in first[0] and not second


@pytest.mark.slow
def test_a_store_in_a_file_carries_our_messages():
    assert in_own_group(fit_and_listen, lambda _: dist.FileStore("store", 2)) == [[], []]


@pytest.mark.slow
def test_a_machine_that_allows_no_further_port_gives_one_notice(monkeypatch):
    monkeypatch.setattr(lifeline, "_listening_socket", lambda address: None)
    first, second = in_own_group(fit_and_listen, lambda store: store)
    assert len(first) == 1 and "free TCP port" in first[0] and not second
