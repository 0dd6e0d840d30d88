"""News that one rank posts and all ranks act on in the same step, with no collective in ordinary steps.

Posting opens a round on the rendezvous store. Each rank's watchdog thread answers it, even while the main thread is
busy or blocked, with the first position that its rank has not polled yet. The news is due at the largest answer.
"""

import json
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

_NOTHING: frozenset[str] = frozenset()


class _Due(NamedTuple):
    position: int
    step: int
    names: frozenset[str]


class Flags:
    """`post` a name on any rank; a later `poll` returns it at the same position on every rank."""

    def __init__(self) -> None:
        self.pending: set[str] = set()  # posted here and not delivered yet
        self._attention = False
        self._position = self._step = -1
        self._watchdog: Any = None

    def connect(self, watchdog: Any, prefix: str) -> None:
        """Begin a run among several ranks, in which positions start afresh."""
        self._prefix, self._round, self._answered, self._position = prefix, 0, -1, -1
        self._due: _Due | None = None
        self._lock = threading.Lock()
        self._watchdog = watchdog
        watchdog.flags = self

    @property
    def position(self) -> int:
        """The last position that was polled."""
        return self._position

    def post(self, name: str) -> None:
        """Announce a name. Safe in a signal handler."""
        self.pending.add(name)
        self._attention = True

    def poll(self, position: int) -> frozenset[str]:
        """The names that are due. Every rank must poll the same increasing positions."""
        # This sets the position and then reads `_attention`. The watchdog's thread, in `answer`, sets `_attention`
        # and then reads the position. So it never promises a position that has just been polled.
        self._position, self._step = position, -1
        if not self._attention:
            return _NOTHING
        if self._watchdog is None:
            return self._deliver(frozenset(self.pending))
        self._due = self._due or self._agree(position)
        with self._lock:
            if self._due is None:  # a name was posted again while it was being delivered
                return _NOTHING if self._answered == self._round else self._deliver(_NOTHING)
            if position < self._due.position:
                return _NOTHING
            names, self._round, self._due = self._due.names, self._round + 1, None
            return self._deliver(names)

    def foresee(self, step: int) -> frozenset[str]:
        """The names that the next `poll` will deliver, so that a validation can stop early.

        All ranks first see them at the same `step`.
        """
        self._step = step
        if not self._attention or self._watchdog is None:
            return _NOTHING
        self._due = self._due or self._agree(self._position + 1)
        return self._due.names if self._due and step >= self._due.step else _NOTHING

    def answer(self, store: Any, position: int | None = None) -> None:
        """Open a round if there is news here, or answer one that another rank opened."""
        with self._lock:
            key = f"{self._prefix}/{self._round}"
            if self._answered == self._round or not (self.pending or store.check([key])):
                return
            self._attention, self._answered = True, self._round
            earliest = self._position + 1 if position is None else position
            store.set(f"{key}/{self._watchdog.rank}", json.dumps([earliest, self._step + 1, list(self.pending)]))
            store.set(key, "open")

    def _agree(self, position: int) -> _Due | None:
        """Wait for every rank's answer to the open round. None if there is no such round."""
        watchdog = self._watchdog
        keys = [f"{self._prefix}/{self._round}/{rank}" for rank in range(watchdog.world_size)]
        deadline = time.monotonic() + watchdog.limit.total_seconds()
        while not watchdog.departed and time.monotonic() < deadline:
            self.answer(watchdog.store, position)
            if self._answered < self._round:
                return None
            if watchdog.store.check(keys):
                positions, steps, names = zip(*map(json.loads, watchdog.store.multi_get(keys)), strict=True)
                return _Due(max(positions), max(steps), _NOTHING.union(*names))
            time.sleep(0.005)
        return _Due(position, 0, frozenset(self.pending))

    def _deliver(self, names: frozenset[str]) -> frozenset[str]:
        self._attention = False
        self.pending -= names
        if self.pending:
            self._attention = True
        return names

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Flags, ()


class PolledFlags(Flags):
    """For ranks that can talk only in collectives, which make the host wait. News travels every `interval` batches."""

    def __init__(self, exchange: Callable[[Any, str], list[Any]], interval: int, pending: set[str]) -> None:
        super().__init__()
        self._exchange, self.interval, self.pending = exchange, interval, pending

    def poll(self, position: int) -> frozenset[str]:
        self._position = position
        if position % self.interval:
            return _NOTHING
        return self._deliver(_NOTHING.union(*self._exchange(list(self.pending), "a training step's end")))
