"""Small messages between the ranks, on a CPU process group of their own.

Every exchange is the same fixed-size all-gather, whatever it is for. Two ranks in different collectives therefore
read each other's tag at once, and can never pair up with a gradient's all-reduce.
"""

import contextlib
import math
import os
import pickle
import secrets
import struct
import sys
import time
import weakref
from collections import Counter
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from fulmen._torch import default_store
from fulmen.runtime.ranks import shutdown
from fulmen.runtime.ranks.lifeline import Lifelines
from fulmen.runtime.ranks.watchdog import Record, Watchdog, collective_counts, describe_disagreement, users_line

_NO_LIMIT = timedelta(days=20)  # one rank may download for hours while the others wait; the watchdog ends real hangs
_TAG_BYTES, _INLINE_BYTES = 120, 1920
_FRAME = struct.Struct(f"<Q{_TAG_BYTES}s{_INLINE_BYTES}s")  # payload size, tag, payload if it fits


class RankDisagreementError(RuntimeError):
    """The ranks called different collectives."""


def _as_tensor(data: bytearray) -> torch.Tensor:
    with torch.inference_mode(False):  # gloo's threads could not write to an inference tensor
        return torch.frombuffer(data, dtype=torch.uint8)


class Control:
    """The control channel of the default process group. One serves every Trainer and Fabric in the process."""

    _instance: ClassVar["Control | None"] = None
    ever_joined: ClassVar[bool] = False

    def __init__(self, timeout: timedelta | None) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.calls, self.meetings_held = 0, 0
        self.error: str | None = None  # what has ended this rank's run, if it is still dealing with that
        self._waiting: str | None = None
        self._meeting: str | None = None
        self._visits: tuple[str, Counter[str]] = "", Counter()
        self._baseline: dict[str, int] = {}  # gloo also counts send and recv, so totals drift apart
        self._pid = os.getpid()
        # Weak, so that the program's own `destroy_process_group()` really closes them.
        self._world: Any = weakref.ref(dist.group.WORLD)
        self._group: Any = weakref.ref(dist.new_group(backend="gloo", timeout=timeout or _NO_LIMIT))
        self._outgoing, self._incoming = bytearray(_FRAME.size), bytearray(_FRAME.size * self.world_size)
        self._frame, self._frames = _as_tensor(self._outgoing), list(_as_tensor(self._incoming).split(_FRAME.size))

        # The store can outlive a job that torchrun restarts, so each job has a prefix of its own.
        prefix = self.exchange(secrets.token_hex(8), "start-up")[0]
        store: Any = default_store()
        self.store = dist.PrefixStore(f"fulmen/{prefix}", store.clone())
        self.watchdog = Watchdog(self.store, self.world_size, Lifelines(self.rank, self.exchange), self._record)
        self.exchange(None, "start-up")  # every rank has a record from here on
        shutdown.at_exit(lambda: self.watchdog.leave(shutdown.fatal_error()), priority=30)
        shutdown.at_failure(self.watchdog.leave)
        # If the program destroys its groups, the store has to last until the other ranks know, and no longer.
        weakref.finalize(self._group(), self._close, store).atexit = False

    def _close(self, store: Any) -> None:
        if self._pid == os.getpid():
            self.watchdog.leave()

    @classmethod
    def current(cls) -> "Control | None":
        """The channel, if the ranks have opened it."""
        control = cls._instance
        return control if control is not None and control._is_open() else None

    @classmethod
    def open(cls, timeout: timedelta | None = None) -> "Control":
        """The channel. Opening it is a collective."""
        control = cls.current()
        if control is None:
            cls.ever_joined = True
            control = cls._instance = cls(timeout)
        return control

    def _is_open(self) -> bool:
        return self._pid == os.getpid() and dist.is_initialized() and dist.group.WORLD is self._world()

    def _record(self) -> Record | None:
        if not self._is_open():
            return None
        record = Record(self.rank, self.calls, {}, self._waiting, self._meeting, error=self.error)
        for name, count in collective_counts(self._group()).items():
            record.counts[name] = count - self._baseline.get(name, 0)
        return record

    @property
    def collective_count(self) -> int:
        """Collectives so far, ours and the program's own."""
        return self.calls - self.meetings_held + sum(collective_counts(self._group()).values())

    def exchange(self, obj: Any, tag: str) -> list[Any]:
        """Every rank's object. A second round follows only if one does not fit in the frame."""
        payload = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
        _FRAME.pack_into(self._outgoing, 0, len(payload), tag.encode()[:_TAG_BYTES], payload[:_INLINE_BYTES])
        self.calls, self._waiting = self.calls + 1, tag
        try:
            dist.all_gather(self._frames, self._frame, group=self._group())
            sizes, tags, payloads = zip(*_FRAME.iter_unpack(self._incoming), strict=True)
            if len(set(tags)) == 1 and max(sizes) > _INLINE_BYTES:
                payloads = self._gather_large(payload, sizes, list(payloads))
        except RuntimeError as error:
            raise RuntimeError(f"Rank {self.rank} waited in {tag}, but {self._who_left()}.") from error
        finally:
            self._baseline, self._waiting = collective_counts(self._group()), None
        if len(set(tags)) > 1:
            places = self.exchange((tag, users_line(sys._getframe())), "a report of disagreement")
            first_ranks = {place: rank for rank, place in reversed(list(enumerate(places)))}
            lines = [f"rank {rank} is in {tag}, at {where}" for (tag, where), rank in reversed(first_ranks.items())]
            raise RankDisagreementError(describe_disagreement(lines))
        return [obj if rank == self.rank else pickle.loads(data) for rank, data in enumerate(payloads)]

    def _gather_large(self, payload: bytes, sizes: Any, payloads: list[Any]) -> Any:
        for rank, size in enumerate(sizes):
            if size > _INLINE_BYTES:
                payloads[rank] = bytearray(payload if rank == self.rank else size)
        if len(large := [rank for rank, size in enumerate(sizes) if size > _INLINE_BYTES]) <= 4:
            for rank in large:
                dist.broadcast(_as_tensor(payloads[rank]), rank, group=self._group())
            return payloads
        padded = [bytearray(max(sizes)) for _ in sizes]
        mine = _as_tensor(bytearray(payload.ljust(max(sizes))))
        dist.all_gather([_as_tensor(data) for data in padded], mine, group=self._group())
        return padded

    def _who_left(self) -> str:
        time.sleep(0.2)  # for the farewell to be heard
        for record in getattr(getattr(self, "watchdog", None), "departed", {}).values():
            if record.error:
                return f"rank {record.rank} failed first: {record.error}"
            return f"rank {record.rank} ended without calling it, so the ranks disagree about their collectives"
        return "another rank has gone or did not come in time"

    def position(self) -> str:
        """Names this point in the order of collectives, alike on all ranks that are at it."""
        record: Any = self._record()
        return f"{self.calls}.{record.counts.get(self._world().group_name)}"

    def meet(self, key: str, obj: Any, timeout: float) -> list[Any] | None:
        """Exchange objects if every rank comes with this key. All callers get the same verdict, from the store."""
        if self._visits[0] != self.position():
            self._visits = self.position(), Counter()
        position, visits = self._visits
        visits[key] += 1
        place = self._meeting = f"meet/{position}/{key}/{visits[key]}"
        try:
            if self.watchdog.departed or not self._all_come(place, time.monotonic() + timeout):
                return None
        finally:
            self._meeting = None
        self.meetings_held += 1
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
        mine: Any = self._record()
        return any(
            other.calls > mine.calls
            or (other.calls == mine.calls and not other.waiting and other.is_ahead_of(mine))
            or (other.calls == mine.calls and other.rank > self.rank and other.meeting not in (None, place))
            for other in self.watchdog.records()
        )
