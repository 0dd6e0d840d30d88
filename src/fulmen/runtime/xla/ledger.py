"""What each replica has asked of the others, in order. Devices pair collectives by their order alone."""

import sys
import threading
import zlib
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from fulmen.runtime.ranks.records import users_line

_KEPT = 512  # a replica's host runs at most a few dozen steps ahead of its device
_thread = threading.local()  # replicas may be threads


class Entry(NamedTuple):
    """One collective. Two replicas agree about it if their entries with this `number` have the same `checksum`."""

    number: int
    checksum: int
    what: str
    where: str


class Ledger:
    """The collectives that one replica has traced. Keeping it makes the host wait for nothing."""

    def __init__(self) -> None:
        self.count, self.checksum = 0, 0  # of all so far
        self.recent: deque[Entry] = deque(maxlen=_KEPT)

    def add(self, what: str, contents: Any) -> None:
        """Note a collective. `contents` is what must be equal on all replicas, such as the tensors' shapes."""
        self.count, self.checksum = self.count + 1, zlib.crc32(repr(contents).encode(), self.checksum)
        self.recent.append(Entry(self.count, self.checksum, what, users_line(sys._getframe())))


def own_ledger() -> Ledger:
    """The calling replica's."""
    if not hasattr(_thread, "ledger"):
        _thread.ledger = Ledger()
    return _thread.ledger


def first_difference(ledgers: dict[int, Iterable[Entry]]) -> list[str]:
    """Given the recent entries of some ranks: what two of them did at the first place where they differ, or nothing."""
    by_number: dict[int, dict[int, tuple[int, Entry]]] = {}
    for rank, entries in sorted(ledgers.items()):
        for entry in entries:
            by_number.setdefault(entry.number, {}).setdefault(entry.checksum, (rank, entry))
    versions = next((versions for _, versions in sorted(by_number.items()) if len(versions) > 1), {})
    return [describe(rank, entry) for rank, entry in versions.values()]


def describe(rank: int, entry: Entry) -> str:
    return f"rank {rank} is in {entry.what}{entry.where and ', at '}{entry.where}"
