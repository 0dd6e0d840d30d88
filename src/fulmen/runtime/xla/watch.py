"""A thread beside each XLA replica that reports when the replicas, on any machine, can never meet again.

A device that waits in a collective tells its host nothing. So the replicas compare their ledgers over the lifelines.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from fulmen.runtime.ranks import shutdown, watchdog
from fulmen.runtime.ranks.control import DEFAULT_TIMEOUT, RankDisagreementError
from fulmen.runtime.ranks.lifeline import Lifelines
from fulmen.runtime.ranks.records import describe_disagreement
from fulmen.runtime.xla import collectives
from fulmen.runtime.xla.ledger import Entry, describe, first_difference, own_ledger
from fulmen.utilities.rank_zero import rank_zero_warn


class ReplicaWatch:
    """Making it is a collective. `fail` gets the error that should end the job on this machine."""

    def __init__(self, rank: int, fail: Callable[[Exception], None]) -> None:
        self._rank, self._fail, self._ledger = rank, fail, own_ledger()
        self._lifelines = Lifelines(rank, collectives.exchange, DEFAULT_TIMEOUT)
        if unconnected := self._lifelines.unconnected:
            rank_zero_warn(
                f"Replicas {sorted(unconnected)} cannot reach a free TCP port of the first, so the job runs without "
                "watching them. If one dies or disagrees, the others may wait for ever."
            )
        self._stalled: dict[int, list[Entry]] = {}  # on rank 0: the ledgers that others have sent
        self._finished: dict[int, int] = {}  # how many collectives each had made by its end
        self._error: str | None = None
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="fulmen-xla-watch", daemon=True)
        self._thread.start()

    def leave(self, error: BaseException | None) -> None:
        """Tell the others how far this replica came. Exiting, as after SIGTERM, is no failure."""
        if error is not None and not isinstance(error, SystemExit):
            self._error = f"Rank {self._rank} failed first: {shutdown.one_line(error)}"
        self._leaving.set()
        self._thread.join()

    def _watch(self) -> None:
        count, moved_at, has_told = -1, 0.0, False
        while not self._leaving.is_set():
            news = self._lifelines.listen(watchdog.TICK_SECONDS)
            if count != self._ledger.count:
                count, moved_at, has_told = self._ledger.count, time.monotonic(), False
            if has_stalled := not has_told and time.monotonic() - moved_at > watchdog.PATIENCE_SECONDS:
                has_told = True
                if self._rank > 0:
                    self._lifelines.send({"rank": self._rank, "left": False, "entries": self._entries()})
            error = self._hear(news) or (self._judge() if news or has_stalled else None)
            if error is not None:
                self._error = str(error)
                self._fail(error)
                break
        self._lifelines.send({"rank": self._rank, "count": self._ledger.count, "error": self._error})
        self._lifelines.close()

    def _entries(self) -> list[Entry]:
        return list(self._ledger.recent.copy())  # one step, during which the replica cannot add to it

    def _hear(self, news: list[dict[str, Any]]) -> Exception | None:
        for message in news:
            if message.get("died"):
                return RuntimeError(f"The process of rank {message['rank']} has died.")
            if message.get("error"):
                return RuntimeError(message["error"])
            if "entries" in message:
                self._stalled[message["rank"]] = [Entry(*entry) for entry in message["entries"]]
            else:
                self._finished[message["rank"]] = message["count"]
        return None

    def _judge(self) -> Exception | None:
        entries = self._entries()
        lines = first_difference({**self._stalled, self._rank: entries})
        for rank, count in self._finished.items():
            if not lines and (beyond := [entry for entry in entries if entry.number > count]):
                lines = [describe(self._rank, beyond[0]), f"rank {rank} has reached the end of the program"]
        return RankDisagreementError(describe_disagreement(lines)) if lines else None
