"""A thread on each rank that ends the job when a rank is dead, or when the ranks can never meet again.

It aborts on proof only: ranks that wait in different collectives, or for a rank that has left. A slow rank is
waited for. While the job makes progress it writes nothing.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

import fulmen
from fulmen._torch import collectives_issued
from fulmen.runtime.ranks import shutdown
from fulmen.runtime.ranks.lifeline import Lifelines

TICK_SECONDS = 0.1
PATIENCE_SECONDS = 4.0  # without a new collective, before a rank looks at what it is blocked in

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(fulmen.__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")
_BACKWARD = "the gradient exchange of backward()"


@dataclasses.dataclass
class Record:
    """How far one rank has come."""

    rank: int
    calls: int = 0  # exchanges entered on the control group
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # collectives since the last one, by group
    waiting: str | None = None  # the tag of the exchange that it is in
    meeting: str | None = None
    blocked: str | None = None  # what it has been stuck in for a while
    where: str = ""
    left: bool = False
    error: str | None = None

    def is_ahead_of(self, other: "Record") -> bool:
        """Whether this rank has issued a collective that the other has not."""
        return any(count > other.counts.get(group, count) for group, count in self.counts.items())

    def __str__(self) -> str:
        doing = "has reached the end of the program" if self.left else f"waits in {self.blocked or self.waiting}"
        cause = f", after it failed with {self.error}" if self.error else ""
        return f"rank {self.rank} {doing}{self.where and ', at '}{self.where}{cause}"


def collective_counts(skip: Any = None) -> dict[str, int]:
    """The number of collectives issued so far in each process group, users' own included. Sends nothing."""
    return {name: count for group, name, count in collectives_issued() if group is not skip}


def users_line(frame: FrameType | None) -> str:
    """The innermost line of a stack that belongs to the program, not to a library under it."""
    while frame is not None:
        file = frame.f_code.co_filename
        standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
        if not standard and not file.startswith((_TORCH, _OURS, "<frozen")):
            return f"{file}:{frame.f_lineno} in {frame.f_code.co_name}"
        frame = frame.f_back
    return ""


def _blocking_call(frame: FrameType | None) -> str | None:
    """The collective that a stack waits for, if its innermost frames are torch's and look like one."""
    while frame is not None and frame.f_code.co_filename.startswith(_TORCH):
        file, name = frame.f_code.co_filename[len(_TORCH) :].replace(os.sep, "/"), frame.f_code.co_name
        if file == "distributed/distributed_c10d.py":
            return f"torch.distributed.{name}()" if name.startswith(_COLLECTIVES) else None
        if file.startswith("autograd/") and "backward" in name:
            return _BACKWARD
        if "distributed" in file:
            return "a collective of a distributed module or tensor"
        frame = frame.f_back
    return None


def find_disagreement(records: list[Record], world_size: int) -> list[Record]:
    """Ranks that provably wait for each other, or nothing."""
    for one in records:
        for other in records:
            # A record from further back is only out of date, and its counts start from another exchange.
            skipped_exchange = one.waiting and other.calls == one.calls - 1 and not other.waiting
            skipped_collective = not one.waiting and other.calls == one.calls and one.is_ahead_of(other)
            if one.blocked and other.left and (skipped_exchange or skipped_collective):
                return [one, other]
            if one.blocked and other.blocked and skipped_exchange and other.is_ahead_of(one):
                return [one, other]
    # With every rank stuck in one of torch's collectives, different ones prove it. A backward may only be slow.
    raw = [record for record in records if str(record.blocked).startswith("torch.")]
    stuck = raw + [record for record in records if record.blocked == _BACKWARD]
    if len(stuck) == world_size and len({(record.calls, *record.counts) for record in records}) == 1:
        for one, other in itertools.product(raw, stuck):
            as_far = not one.is_ahead_of(other) if other.blocked == _BACKWARD else one.counts == other.counts
            if as_far and one.blocked != other.blocked:
                return [one, other]
    return []


def describe_disagreement(lines: list[str]) -> str:
    """The message for ranks that took different paths."""
    listed = "".join(f"\n  {line}" for line in lines)
    return (
        f"The ranks disagree about their next collective, and would wait for ever:{listed}\n"
        "Every rank must call the same collectives in the same order. Look for one under a condition on the rank."
    )


class Watchdog:
    """Publishes this rank's record when it stalls, answers flags, and on rank 0 compares the records."""

    def __init__(
        self, store: Any, world_size: int, lifelines: Lifelines, snapshot: Callable[[], Record | None]
    ) -> None:
        self.store, self.world_size, self.rank = store, world_size, lifelines.rank
        self.active = True  # between runs, a death is the launcher's business
        self.flags: Any = None
        self.departed: dict[int, Record] = {}
        self.watched_thread = threading.get_ident()
        self._lifelines, self._snapshot = lifelines, snapshot
        self._last = Record(self.rank)
        self._asynchronous = "nccl" in dist.get_backend()  # NCCL's calls return, and the host blocks anywhere later
        self._stopping = False
        self._publish(self._last)
        self._thread = threading.Thread(target=self._watch, name="fulmen-watchdog", daemon=True)
        self._thread.start()

    def records(self) -> list[Record]:
        """What is known of each rank. A rank that is making progress has an old record."""
        ranks = range(self.world_size) if 0 not in self.departed else [self.rank]  # the store may have gone with it
        texts = self.store.multi_get([f"record/{rank}" for rank in ranks]) if len(ranks) > 1 else []
        known = {rank: Record(**json.loads(text)) for rank, text in zip(ranks, texts, strict=False)}
        return list((known | {self.rank: self._last} | self.departed).values())

    def leave(self, error: str | None = None) -> None:
        """Stop watching, and tell the others how far this rank came."""
        if self._stopping:
            return
        self._stopping = True
        farewell = dataclasses.replace(self._snapshot() or self._last, left=True, error=error, blocked=None, where="")
        self._lifelines.send(dataclasses.asdict(farewell))
        if threading.current_thread() is not self._thread:
            self._thread.join(10 * TICK_SECONDS)

    def _watch(self) -> None:
        published, previous, moved_at, looked_at = self._last, self._last, time.monotonic(), 0.0
        while not self._stopping:
            self._hear(self._lifelines.listen(TICK_SECONDS))
            now, current = time.monotonic(), self._snapshot()
            if current is None:  # the process group was destroyed
                self.leave()
            if current is None or self._stopping:
                break
            if current != previous:
                previous, moved_at, self._last = current, now, current
            look = now - moved_at > PATIENCE_SECONDS and now - looked_at > 1
            if look:
                looked_at, self._last = now, self._with_stack(current)
            # The store fails only if its host is gone, which the lifelines report.
            with contextlib.suppress(RuntimeError):
                if 0 not in self.departed:
                    if self._last != published and (moved_at < now or published.blocked):
                        self._publish(published := self._last)
                    if self.flags is not None:
                        self.flags.answer(self.store)
                if look and (self.rank == 0 or 0 in self.departed):
                    self._judge()
        self._lifelines.close()

    def _hear(self, farewells: list[dict[str, Any]]) -> None:
        for farewell in farewells:
            record = self.departed[farewell["rank"]] = dataclasses.replace(Record(**farewell), left=True)
            if record.error and self.active and not self._stopping:
                reason = f"Rank {self.rank} stops because rank {record.rank} failed first: {record.error}"
                shutdown.abort(reason if self.rank == 0 or record.rank == 0 else "")

    def _with_stack(self, record: Record) -> Record:
        frame = sys._current_frames().get(self.watched_thread)
        blocked = record.waiting or _blocking_call(frame) or ("a collective" if self._asynchronous else None)
        return dataclasses.replace(record, blocked=blocked, where=users_line(frame) if blocked else "")

    def _publish(self, record: Record) -> None:
        self.store.set(f"record/{self.rank}", json.dumps(dataclasses.asdict(record)))

    def _judge(self) -> None:
        if culprits := find_disagreement(self.records(), self.world_size):
            lines = [str(record) for record in sorted(culprits, key=lambda record: record.rank)]
            self.leave(f"the ranks disagree: {'; '.join(lines)}")
            time.sleep(3 * TICK_SECONDS)  # for the others to hear of it, before the store goes with this process
            shutdown.abort(describe_disagreement(lines), blocked=True)
