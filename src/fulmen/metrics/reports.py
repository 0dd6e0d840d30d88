"""Handing logged values to callbacks, the progress bar and the loggers."""

from collections.abc import Mapping
from typing import Any

from fulmen.metrics.store import MetricStore, put
from fulmen.metrics.sync import sync_epoch
from fulmen.storage.values import host_copy, is_storable
from fulmen.utilities.apply_func import move_data_to_device


class Reports:
    """The latest value of each logged name. It is brought up to date when it is read, not on every step."""

    def __init__(self, strategy: Any) -> None:
        self.strategy = strategy  # for its collectives
        self.store: MetricStore | None = None  # where `self.log` writes now
        self.clear()

    def clear(self) -> None:
        self.for_callbacks: dict[str, Any] = {}
        self.for_bar: dict[str, Any] = {}
        self.logged: dict[str, Any] = {}

    def by_reader(self) -> dict[str, dict[str, Any]]:
        return {"callbacks": self.for_callbacks, "progress_bar": self.for_bar, "loggers": self.logged}

    def replace_values(self, by_reader: dict[str, dict[str, Any]]) -> None:
        self.for_callbacks, self.for_bar = by_reader["callbacks"], by_reader["progress_bar"]
        self.logged = by_reader["loggers"]

    def publish(self) -> dict[str, Any]:
        """Take in the running loop's values, and return those that are meant for the loggers."""
        store, row = self.store, {}  # type: ignore[var-annotated]
        for entry, name, value in () if store is None else store.values():
            if store.training or not store.in_steps:  # type: ignore[union-attr]
                put(self.for_callbacks, entry, entry.name + entry.suffix, value)
                put(self.for_callbacks, entry, name, value)
            if entry.options.prog_bar:
                put(self.for_bar, entry, name, value)
            if entry.options.logger and isinstance(value, Mapping):  # a metric object that computes several numbers
                row.update({f"{name}/{key}": item for key, item in value.items()})
            elif entry.options.logger:
                put(row, entry, name, value)
        self.logged.update(row)
        return row

    def end_steps(self, store: MetricStore) -> None:
        """Switch readers from step values to the epoch's."""
        if store.in_steps:
            self.publish()
        store.in_steps, store.batch = False, None
        self.settle(store)

    def settle(self, store: MetricStore) -> None:
        """Combine the ranks' epoch values now, at a point that all pass, so that reading them never communicates."""
        if store.distributed:
            sync_epoch(store, self.strategy)

    def state_dict(self) -> dict[str, Any]:
        """The values that a checkpoint can hold."""
        return {
            reader: host_copy({name: value for name, value in values.items() if is_storable(value)})
            for reader, values in self.by_reader().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for reader, values in self.by_reader().items():
            values.update(move_data_to_device(state[reader], self.strategy.root_device))


def results_table(results: list[dict[str, Any]], stage: str) -> str:
    """The results of validate or test: a row for each metric, a column for each loader."""
    columns = [{name.split("/dataloader_idx_")[0]: value for name, value in result.items()} for result in results]
    names = sorted({name for column in columns for name in column})
    rows = [[f"{stage.capitalize()} metric", *(f"DataLoader {index}" for index in range(len(columns)))]]
    rows += [[name, *(str(column.get(name, "")) for column in columns)] for name in names]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
