"""Logging from a step that runs once for each part of a batch, and may have to be run again."""

import functools
from collections import defaultdict
from typing import Any

from fulmen.data.splitting import weighted_mean
from fulmen.metrics.store import Entry, MetricStore, combine

_HOOKS_OF_A_PART = ("training_step", "training_step_end", "on_before_backward", "backward", "on_after_backward")


class LoggedParts:
    """Makes the step values that are logged for a batch's parts into those of the batch. Epoch sums need no help."""

    def __init__(self, store: MetricStore) -> None:
        self.store, self.batch, self.unsynced = store, store.batch, dict(store.unsynced)
        self.before = {entry: dict(vars(entry)) for entry in store.entries.values()}
        self.values: defaultdict[Entry, list[tuple[Any, Any]]] = defaultdict(list)

    def _entries(self) -> list[Entry]:
        return [entry for entry in self.store.entries.values() if entry.hook in _HOOKS_OF_A_PART]

    def begin_part(self, part: Any) -> None:
        self.store.begin_batch(part)
        for entry in self._entries():
            entry.latest = None

    def end_part(self, weight: Any) -> None:
        for entry in self._entries():
            if entry.latest is not None:
                self.values[entry].append((entry.latest, weight))

    def finish(self, rows: int) -> None:
        self.store.begin_batch(self.batch)
        for entry in self._entries():
            if entry not in self.values:
                entry.latest = self.before.get(entry, {}).get("latest")
                continue
            if entry.window is not None:  # it covers the earlier parts already
                entry.latest = self.values[entry][-1][0]
                continue
            values, weights = zip(*self.values[entry], strict=True)
            if (reduction := entry.options.reduce_fx) == "mean":
                entry.latest = weighted_mean(values, weights)
            else:
                entry.latest = functools.reduce(functools.partial(combine, reduction), values)
            if entry in self.store.unsynced:
                self.store.unsynced[entry] = rows

    def undo(self) -> None:
        """Forget all that was logged since this was made."""
        store = self.store
        store.entries = {key: entry for key, entry in store.entries.items() if entry in self.before}
        store.by_call, store.unsynced = {}, dict(self.unsynced)
        for entry, attributes in self.before.items():
            entry.__dict__ = {**attributes, "result": None}
        store.begin_batch(self.batch)
