"""Messages between the ranks, apart from the collectives that the training itself makes.

Every message carries a tag that names its purpose. Two ranks in different exchanges therefore read each other's tag
at once. As the messages go through the store, they can never pair up with a gradient's all-reduce.
"""

import contextlib
import io
import math
import os
import pickle
import secrets
import sys
import threading
import time
import weakref
from collections import Counter
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from fulmen._torch.private import default_store
from fulmen.runtime.ranks import shutdown, transport
from fulmen.runtime.ranks.gpu import probe
from fulmen.runtime.ranks.lifeline import Lifelines
from fulmen.runtime.ranks.records import Record, collective_counts, describe_disagreement, users_line
from fulmen.runtime.ranks.watchdog import Watchdog
from fulmen.utilities.rank_zero import rank_zero_warn

DEFAULT_TIMEOUT = timedelta(minutes=30)
_NO_LIMIT = timedelta(days=20)  # one rank may download for hours while the others wait; the watchdog ends real hangs
_STORE_BYTES = 16 * 2**20  # what one exchange may make the store send, to all ranks together


class RankDisagreementError(RuntimeError):
    """The ranks called different collectives."""


class _GPUPickler(pickle.Pickler):
    """Sends a GPU's tensors to each receiver's own GPU. Opening the sender's would take memory from it, or fail."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in (Tensor, Parameter) and obj.is_cuda:
            return _on_own_gpu, (obj.detach().cpu(), type(obj) is Parameter, obj.requires_grad)
        return NotImplemented


def _on_own_gpu(tensor: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    tensor = tensor.cuda()
    return Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


class Control:
    """The ranks of the default process group. One serves every Trainer and Fabric in the process.

    This base is for a job whose store we cannot use. Its exchanges are collectives of the group, and nothing is
    watched, as in plain PyTorch. `WatchedControl` is the usual kind.
    """

    _instance: ClassVar["Control | None"] = None
    ever_joined: ClassVar[bool] = False
    store: Any = None
    watchdog: Any = None

    def __init__(self, device: torch.device) -> None:
        self.rank, self.world_size, self.device = dist.get_rank(), dist.get_world_size(), device
        self.calls = 0
        self.error: str | None = None  # what has ended this rank's run, if it is still dealing with that
        self._uncounted = 0  # meetings, and the collectives that carried our messages
        self._pid = os.getpid()
        self._world: Any = weakref.ref(dist.group.WORLD)  # weak, so that `destroy_process_group()` really closes it

    @staticmethod
    def current() -> "Control | None":
        """The channel, if the ranks have opened it."""
        control = Control._instance
        return control if control is not None and control._is_open() else None

    @staticmethod
    def open(device: torch.device, timeout: timedelta | None = None) -> "Control":
        """The channel. Opening it is a collective. `timeout` limits each wait for the other ranks."""
        if (control := Control.current()) is not None:
            return control
        Control.ever_joined, probe.device, control = True, device, Control(device)
        connections, problem = [], None
        try:
            connections = [_connect_to_store(), _connect_to_store()]
        except Exception as error:  # a store of the user's own may raise anything
            problem = shutdown.one_line(error)
        # The store can outlive a job that torchrun restarts, so each job has a prefix of its own.
        prefixes, problems = zip(*control.exchange((secrets.token_hex(8), problem), "start-up"), strict=True)
        if problem := next(filter(None, problems), None):
            rank_zero_warn(
                f"fulmen cannot use this process group's store ({problem}), so the job runs without its control "
                "channel. As in plain PyTorch, all ranks must then stop and save together, and ranks that die or "
                "disagree leave the others waiting until the group's timeout."
            )
        else:
            stores = [dist.PrefixStore(f"fulmen/{prefixes[0]}", connection) for connection in connections]
            control = WatchedControl(device, stores[0], stores[1], timeout)
        Control._instance = control
        return control

    def _is_open(self) -> bool:
        return self._pid == os.getpid() and dist.is_initialized() and dist.group.WORLD is self._world()

    @property
    def collective_count(self) -> int:
        """Collectives so far, ours and the program's own."""
        return self.calls + sum(collective_counts().values()) - self._uncounted

    def exchange(self, obj: Any, tag: str) -> list[Any]:
        """Every rank's object."""
        buffer, pickler = io.BytesIO(), _GPUPickler if self.device.type == "cuda" else pickle.Pickler
        pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(obj)
        tags, payloads = self._gather(tag, buffer.getvalue())
        if len(set(tags)) > 1:
            places = self.exchange((tag, users_line(sys._getframe())), "a report of disagreement")
            first_ranks = {place: rank for rank, place in reversed(list(enumerate(places)))}
            lines = [f"rank {rank} is in {tag}, at {where}" for (tag, where), rank in reversed(first_ranks.items())]
            raise RankDisagreementError(describe_disagreement(lines))
        return [obj if rank == self.rank else pickle.loads(data) for rank, data in enumerate(payloads)]

    def _gather(self, tag: str, payload: bytes) -> tuple[Any, Any]:
        """Every rank's tag, and every rank's payload."""
        self.calls += 1
        tags, payloads = zip(*map(pickle.loads, self._on_group(pickle.dumps((tag, payload)))), strict=True)
        return tags, payloads

    def _on_group(self, message: bytes, sizes: list[int] | None = None) -> list[Any]:
        before = sum(collective_counts().values())
        messages = transport.gather_on_group(message, self.device, sizes)
        self._uncounted += sum(collective_counts().values()) - before
        return messages

    def meet(self, key: str, obj: Any, timeout: float) -> list[Any] | None:
        """Nothing can tell here whether the other ranks will come. So all must, unless this one has failed."""
        return None if self.error else self.exchange(obj, key)

    def awaited_in(self, tag: str) -> bool | None:
        """None, as nothing is known here of what the other ranks do."""
        return None


def compare_with_others(key: str, obj: Any) -> list[Any] | None:
    """Every rank's object, for a check in code that a program may run on one rank alone. None if not all come."""
    control = Control.current()
    if control is None or control.watchdog is None or threading.current_thread() is not threading.main_thread():
        return None
    return control.meet(key, obj, math.inf)


def _connect_to_store() -> Any:
    """A connection of our own, so that a wait on it holds up nobody else. Raises if it lacks what we need."""
    store, key = default_store().clone(), f"fulmen/probe/{secrets.token_hex(8)}"
    store.append(key, "a")
    store.compare_set(key, "a", "b")
    store.multi_get([key])
    store.delete_key(key)
    return store


class WatchedControl(Control):
    """Exchanges through the store, with a watchdog on each rank."""

    def __init__(self, device: torch.device, store: Any, watchdogs_store: Any, timeout: timedelta | None) -> None:
        super().__init__(device)
        self.store = store
        self._waiting: str | None = None
        self._meeting: str | None = None
        self._visits: tuple[str, Counter[str]] = "", Counter()
        self._baseline: dict[str, int] = {}  # gloo also counts send and recv, so totals drift apart
        self._most_in_store = min(max(_STORE_BYTES // self.world_size**2, 1024), 2**18)  # each rank reads all

        store.set_timeout(timeout or DEFAULT_TIMEOUT)
        lifelines = Lifelines(self.rank, self.exchange, timeout or DEFAULT_TIMEOUT)
        limit = timeout or (DEFAULT_TIMEOUT if lifelines.unconnected else _NO_LIMIT)
        store.set_timeout(limit)
        if lifelines.unconnected:
            rank_zero_warn(
                f"Ranks {sorted(lifelines.unconnected)} cannot reach a free TCP port of rank 0, so the job runs without"
                f" the connections on which fulmen sees a rank die. The others would then wait for up to {limit}."
            )
        self.watchdog = Watchdog(watchdogs_store, self.world_size, lifelines, self._record, limit)
        shutdown.at_exit(lambda: self.watchdog.leave(shutdown.fatal_error()), priority=30)
        shutdown.at_failure(self.watchdog.leave)
        # If the program destroys its group, the store has to last until the other ranks know, and no longer.
        weakref.finalize(self._world(), self._close, default_store()).atexit = False
        self.exchange(None, "start-up")  # every rank has a record from here on

    def _close(self, store: Any) -> None:
        if self._pid == os.getpid():
            self.watchdog.leave()

    def _record(self) -> Record:
        record = Record(self.rank, self.calls, waiting=self._waiting, meeting=self._meeting, error=self.error)
        counts = {name: count - self._baseline.get(name, 0) for name, count in collective_counts().items()}
        # Destroying the groups destroys their counts. Older ones could lack the last collective, so none are given.
        record.counts, record.left = (counts, False) if self._is_open() else ({}, True)
        return record

    def _gather(self, tag: str, payload: bytes) -> tuple[Any, Any]:
        is_large = len(payload) > self._most_in_store
        message = pickle.dumps((tag, len(payload), None) if is_large else (tag, 0, payload))
        self.calls, self._waiting = self.calls + 1, tag
        try:
            if self.watchdog is not None and self.watchdog.departed:
                raise RuntimeError("The exchange was abandoned.")
            messages = transport.gather_in_store(self.store, self.calls, self.rank, self.world_size, message)
            tags, sizes, payloads = zip(*map(pickle.loads, messages), strict=True)
            if any(sizes) and len(set(tags)) == 1:  # all ranks are here, so the group is free
                large = self._on_group(payload if is_large else b"", list(sizes))
                payloads = tuple(small or large[rank] for rank, small in enumerate(payloads))
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise RuntimeError(f"Rank {self.rank} waited in {tag}, but {self._who_left()}.") from error
        finally:
            self._baseline, self._waiting = collective_counts(), None
        return tags, payloads

    def _who_left(self) -> str:
        time.sleep(0.2)  # for the farewell to be heard
        for record in getattr(self.watchdog, "departed", {}).values():
            if record.error:
                return f"rank {record.rank} failed first: {record.error}"
            return f"rank {record.rank} ended without calling it, so the ranks disagree about their collectives"
        return "another rank or its torchrun has gone, or did not come in time"

    def position(self) -> str:
        """Names this point in the order of collectives, alike on all ranks that are at it."""
        return f"{self.calls}.{self._record().counts.get(self._world().group_name)}"

    def meet(self, key: str, obj: Any, timeout: float) -> list[Any] | None:
        """Exchange objects if every rank comes with this key. All callers get the same verdict, from the store."""
        if self._visits[0] != self.position():
            self._visits = self.position(), Counter()
        position, visits = self._visits
        visits[key] += 1
        place = self._meeting = f"meet/{position}/{key}/{visits[key]}"
        try:
            seconds = min(timeout, self.watchdog.limit.total_seconds())
            if self.watchdog.departed or not self._all_come(place, time.monotonic() + seconds):
                return None
        finally:
            self._meeting = None
        self._uncounted += 1
        everyone = self.exchange(obj, "meet")
        if self.rank == 0:
            self.store.delete_key(place)
            self.store.delete_key(f"{place}/verdict")
        return everyone

    def awaited_in(self, tag: str) -> bool | None:
        """Wait to see whether the next thing that other ranks do is this exchange. None if they all ask the same."""
        if self.meet(tag, None, math.inf) is not None:
            return None
        return any(other.calls > self.calls and other.waiting == tag for other in self.watchdog.records())

    def _all_come(self, place: str, deadline: float) -> bool:
        verdict, pause = f"{place}/verdict", 0.0005
        with contextlib.suppress(RuntimeError):  # the store has gone with rank 0
            complete = self.store.add(place, 1) == self.world_size
            while not complete and not self.store.check([verdict]):
                if time.monotonic() > deadline or self.watchdog.departed or (pause > 0.01 and self._passed_by(place)):
                    break
                time.sleep(pause := min(pause * 1.5, 0.05))
            return self.store.compare_set(verdict, "", "all" if complete else "some") == b"all"
        return False

    def _passed_by(self, place: str) -> bool:
        """Whether another rank has gone on. Of two ranks at different meetings the lower gives way."""
        mine = self._record()
        return any(
            other.calls > mine.calls
            or (other.calls == mine.calls and not other.waiting and other.is_ahead_of(mine))
            or (other.calls == mine.calls and other.rank > self.rank and other.meeting not in (None, place))
            for other in self.watchdog.records()
        )
