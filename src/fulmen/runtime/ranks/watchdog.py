"""A thread on each rank that ends the job when a rank has failed, or when the ranks can never meet again.

It ends a job on proof only: a rank is blocked, and the one that it waits for has left or waits for something else.
A slow rank is waited for, and named. While the job makes progress the thread writes nothing.
"""

import dataclasses
import json
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from fulmen.runtime.ranks import shutdown, transport
from fulmen.runtime.ranks.gpu import probe
from fulmen.runtime.ranks.lifeline import Lifelines
from fulmen.runtime.ranks.records import (
    Record,
    blocking_call,
    collective_totals,
    describe_disagreement,
    describe_stall,
    find_disagreement,
    users_line,
)

TICK_SECONDS = 0.1
PATIENCE_SECONDS = 4.0  # without a new collective, before a rank looks at what it is blocked in
STALL_SECONDS, _STALL_FACTOR = 30.0, 5  # a stall lasts at least this long, and this many times the longest pause before


class Watchdog:
    """Publishes this rank's record when it stalls, answers flags, and on rank 0 compares the records.

    `snapshot` returns the rank's record as it is now, with `left` set once its process group is destroyed.
    """

    def __init__(
        self, store: Any, world_size: int, lifelines: Lifelines, snapshot: Callable[[], Record], limit: timedelta
    ) -> None:
        self.store, self.world_size, self.rank = store, world_size, lifelines.rank
        self.limit = limit  # of any wait for other ranks
        self.flags: Any = None
        self.departed: dict[int, Record] = {}
        self._lifelines, self._snapshot = lifelines, snapshot
        self._last = self._published = Record(self.rank)
        self._stopping, self._has_store = False, True
        self._longest_pause, self._is_stalled = 0.0, False
        self._stall_told: tuple[int, dict[str, int]] | None = None  # where this rank was then
        self.begin_run(has_known_end=False)
        self._publish(self._last)
        self._thread = threading.Thread(target=self._watch, name="fulmen-watchdog", daemon=True)
        self._thread.start()

    def begin_run(self, has_known_end: bool) -> None:
        """Watch the calling thread, and end the job if another rank fails.

        A Trainer says when its run is over. A Fabric program does not, so there a rank that vanishes may only have
        finished with `os._exit`. That ends the job only once this rank is blocked.
        """
        self._in_run, self._has_known_end, self._watched = True, has_known_end, threading.current_thread()

    def end_run(self) -> None:
        """Between runs, a rank's failure is the launcher's business until this rank is blocked."""
        self._in_run = False

    def records(self) -> list[Record]:
        """What is known of each rank. A rank that is making progress has an old record."""
        keys = [f"record/{rank}" for rank in range(self.world_size)]
        known = dict(enumerate(map(_parse, self.store.multi_get(keys)))) if self._has_store else {}
        return list((known | {self.rank: self._last} | self.departed).values())

    def leave(self, error: str | None = None) -> None:
        """Stop watching, and tell the others how far this rank came."""
        if self._stopping:
            return
        self._stopping = True
        farewell = dataclasses.replace(self._snapshot(), totals=collective_totals(), left=True, error=error)
        self._lifelines.send(dataclasses.asdict(farewell))
        if self._lifelines.unconnected:
            self._with_store(lambda: self.store.append("farewells", f"{_text(farewell)}\n"))
        if threading.current_thread() is not self._thread:
            self._thread.join(10 * TICK_SECONDS)

    def _watch(self) -> None:
        previous, moved_at, looked_at = self._last, time.monotonic(), 0.0
        while not self._stopping:
            self._hear([Record(**farewell) for farewell in self._lifelines.listen(TICK_SECONDS)])
            now, current = time.monotonic(), self._snapshot()
            if current.left:
                self.leave()
            if self._stopping:
                break
            if self.departed and current.waiting:
                transport.abandon(self.store, current.calls, any(it.error for it in self.departed.values()))
            if has_moved := current != previous:
                if current.counts and previous.counts:  # between two steps, and not while the run was being set up
                    self._longest_pause = max(self._longest_pause, now - moved_at)
                previous, moved_at, self._last = current, now, current
            usual = max(STALL_SECONDS, _STALL_FACTOR * self._longest_pause)
            self._is_stalled = self._in_run and now - moved_at > min(usual, self.limit.total_seconds() / 3)
            if looks := now - moved_at > PATIENCE_SECONDS and now - looked_at > 1:
                looked_at, self._last = now, self._with_what_blocks_it(current)
            if self._last != self._published and (not has_moved or self._published.blocked or self._published.where):
                self._with_store(lambda: self._publish(self._last))
            self._with_store(self._read_news)
            if looks:
                self._judge()
        self._lifelines.close()

    def _with_store(self, function: Callable[[], Any]) -> Any:
        """Call a function unless the store has gone, as it may with rank 0. torch logs each failed attempt."""
        try:
            return function() if self._has_store else None
        except RuntimeError:
            self._has_store = False
            return None

    def _publish(self, record: Record) -> None:
        self._published = record
        self.store.set(f"record/{self.rank}", _text(record))
        if record.blocked and record.waiting:
            self.store.set("stalled", _text(record))  # so that a rank need not read all records to find one that waits

    def _read_news(self) -> None:
        if self.flags is not None:
            self.flags.answer(self.store)
        if self._lifelines.unconnected and self.store.check(["farewells"]):
            self._hear([_parse(line) for line in self.store.get("farewells").splitlines()])

    def _hear(self, farewells: list[Record]) -> None:
        for record in farewells:
            if record.rank == self.rank or record.rank in self.departed:
                continue
            self.departed = self.departed | {record.rank: dataclasses.replace(record, left=True)}
            self._has_store = self._has_store and record.rank != 0
            if record.error and self._in_run and not self._stopping and (self._has_known_end or not record.died):
                if (mine := self._snapshot()).waiting:  # so that the main thread can run its own error handling
                    transport.abandon(self.store, mine.calls, after_failure=True)
                self._stop_for(record)

    def _stop_for(self, failed: Record, blocked: bool = False) -> None:
        reason = f"Rank {self.rank} stops because rank {failed.rank} failed first: {failed.error}"
        shutdown.abort(reason if blocked or self.rank == 0 or failed.rank == 0 else "", blocked)

    def _with_what_blocks_it(self, record: Record) -> Record:
        frame = sys._current_frames().get(self._watched.ident or 0)
        record = dataclasses.replace(record, totals=self._last.totals or collective_totals())  # once for each stall
        blocked = record.waiting or blocking_call(frame)
        if not blocked and self._looks_abandoned(record) and probe.is_stuck():
            blocked = "a collective on its GPU"
        where = users_line(frame) if blocked else (users_line(frame) or "no line of the program") * self._is_stalled
        return dataclasses.replace(record, blocked=blocked, where=where)

    def _looks_abandoned(self, record: Record) -> bool:
        stalled = self._with_store(lambda: self.store.check(["stalled"]) and _parse(self.store.get("stalled")))
        others = [*self.departed.values(), *([stalled] if stalled else [])]
        return any(other.died or record.waits_in_vain_for(other) for other in others)

    def _judge(self) -> None:
        if self._last.blocked and (dead := [record for record in self.departed.values() if record.died]):
            self._stop_for(dead[0], blocked=True)
        if self.rank > 0 and self._has_store:
            return
        records = self._with_store(self.records) or self.records()
        if culprits := find_disagreement([record for record in records if not record.died], self.world_size):
            lines = [str(record) for record in sorted(culprits, key=lambda record: record.rank)]
            self.leave(f"the ranks disagree: {'; '.join(lines)}")
            time.sleep(3 * TICK_SECONDS)  # for the others to hear of it, before the store goes with this process
            shutdown.abort(describe_disagreement(lines), blocked=True)
        position = (self._last.calls, self._last.counts)
        is_new = self._is_stalled and self.rank == 0 and position != self._stall_told
        if is_new and (stall := describe_stall(records, {it.rank for it in records if it.blocked})):
            self._stall_told = position
            print(f"\nThis is taking far longer than usual. {stall}", file=sys.stderr, flush=True)

    def who_is_awaited(self) -> str:
        """For the error of this rank, whose wait has timed out."""
        records = self._with_store(self.records) or []
        return describe_stall(records, {self.rank, *(it.rank for it in records if it.blocked)})


def _text(record: Record) -> str:
    return json.dumps(dataclasses.asdict(record))


def _parse(text: bytes) -> Record:
    return Record(**json.loads(text))
