"""What runs inside a DataLoader's worker processes before they load anything."""

import io
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from fulmen._torch import before_each_pass
from fulmen.utilities.rank_zero import rank_zero_only
from fulmen.utilities.seed import pl_worker_init_function, rng_state, set_rng_state

_SLOT_BYTES = 32 * 1024
_REPORT_SECONDS = 10


class WorkerStates:
    """The random state that each persistent worker began its current pass with, in shared memory.

    Such workers are seeded once, so their state at a later epoch can only be learned from them.
    """

    def __init__(self, workers: int) -> None:
        self.slots = torch.zeros(workers, _SLOT_BYTES, dtype=torch.uint8).share_memory_()
        self.headers = torch.zeros(workers, 2, dtype=torch.int64).share_memory_()  # passes begun, bytes used
        self.passes = 0
        self.to_restore: list[dict[str, Any]] | None = None

    def report_each_pass(self, worker: int) -> None:
        """In a worker: write its random state to its slot as each pass begins."""

        def begin_pass() -> None:
            if self.to_restore is not None and self.headers[worker, 0] == 1:  # the first pass only starts the workers
                set_rng_state(self.to_restore[worker])
            buffer = io.BytesIO()
            torch.save(rng_state(devices=False), buffer)
            data = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
            self.slots[worker, : len(data)] = data
            self.headers[worker, 1] = len(data)
            self.headers[worker, 0] += 1

        before_each_pass(begin_pass)

    def read(self) -> list[dict[str, Any]] | None:
        """Each worker's state, or None if one has not reported."""
        deadline = time.monotonic() + _REPORT_SECONDS
        while self.headers[:, 0].min() < self.passes:
            if time.monotonic() > deadline:
                return None
            time.sleep(0.005)
        pairs = zip(self.slots, self.headers[:, 1].tolist(), strict=True)
        return [torch.load(io.BytesIO(bytes(slot[:size].tolist())), weights_only=True) for slot, size in pairs]


def _outlive_sigterm() -> None:
    """Schedulers signal the whole process group. A worker that died then would fail the step we want to finish."""
    if not hasattr(signal, "sigwaitinfo"):
        return
    parent = os.getppid()

    def obey_parent_only() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=obey_parent_only, daemon=True).start()


class _WorkerSetup:
    def __init__(self, users: Callable[[int], Any] | None, states: WorkerStates | None) -> None:
        self.users, self.states, self.rank = users, states, rank_zero_only.rank
        self.seed = os.environ.get("PL_SEED_WORKERS") == "1"
        self.parent_handles_sigterm = callable(signal.getsignal(signal.SIGTERM))

    def __call__(self, worker: int) -> None:
        if self.parent_handles_sigterm:
            _outlive_sigterm()
        if self.users is not None:
            self.users(worker)
        elif self.seed:
            pl_worker_init_function(worker, self.rank)
        if self.states is not None:
            self.states.report_each_pass(worker)


def iterate(loader: Any, states: WorkerStates | None = None) -> Iterator[Any]:
    """`iter(loader)`, with our set-up in any workers that this starts."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return iter(loader)
    users = loader.worker_init_fn
    loader.worker_init_fn = _WorkerSetup(users, states)
    try:
        return iter(loader)
    finally:
        loader.worker_init_fn = users


def has_persistent_workers(loader: Any) -> bool:
    """Whether the loader's workers outlive a pass."""
    return isinstance(loader, DataLoader) and loader.persistent_workers and loader.num_workers > 0
