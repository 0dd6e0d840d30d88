"""Metrics in a CSV file that survives resumes, new columns and kills."""

from __future__ import annotations

import contextlib
import csv
import io
import numbers
import os
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fulmen.dialect import current_dialect
from fulmen.loggers.logger import FolderLogger, Params, convert_params, rank_zero_experiment, to_python
from fulmen.storage import files
from fulmen.utilities.rank_zero import rank_zero_only

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula; distinct cells stay distinct."""
    return f"'{cell}" if cell.lstrip("' \n").startswith(_FORMULA_STARTS) else cell


def _cell(value: Any) -> Any:
    if type(value) in (float, int):
        return value
    value = to_python(value)
    return value if value is None or isinstance(value, numbers.Number) else _as_text(str(value))


def _encode(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


class _Table:
    """A CSV file that only grows: rows are appended in one write, and any other change replaces it atomically."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.local = files.is_local(path)
        self.columns: list[str] = []
        self.pending: list[dict[str, Any]] = []
        self.size = -1  # as we last left it; any other size means a torn write or another writer
        self.pid = os.getpid()

    def add(self, row: dict[str, Any]) -> None:
        self._forget_parents_rows()
        self.pending.append(row)

    def flush(self) -> None:
        self._forget_parents_rows()
        if not self.pending:
            return
        rows = [{_as_text(str(name)): value for name, value in row.items()} for row in self.pending]
        names = set().union(*rows)
        if not (self.local and names.issubset(self.columns) and self._append(rows)):
            self._rewrite(rows, names)
        self.pending.clear()

    def flush_if_possible(self) -> None:
        if self.pending and (not self.local or os.path.isdir(os.path.dirname(self.path))):
            with contextlib.suppress(OSError, RuntimeError):  # the interpreter may be shutting down
                self.flush()

    def _forget_parents_rows(self) -> None:
        if self.pid != os.getpid():  # after a fork, the parent still writes what it had buffered
            self.pid = os.getpid()
            self.pending.clear()

    def _lines(self, rows: Iterable[Mapping[str, Any]]) -> bytes:
        return _encode([row.get(name, "") for name in self.columns] for row in rows)

    def _append(self, rows: list[dict[str, Any]]) -> bool:
        try:
            with open(self.path, "ab") as file:
                if file.tell() != self.size:
                    return False
                self.size += file.write(self._lines(rows))
        except FileNotFoundError:
            return False
        return True

    def _stored_lines(self) -> Iterator[str]:
        if files.exists(self.path):
            with (open if self.local else files.get_filesystem(self.path).open)(self.path, "rb") as file:
                # A line with no end is what a killed writer left: its last number may be cut short.
                yield from (line.decode("utf-8-sig", "replace") for line in file if line.endswith(b"\n"))

    def _rewrite(self, rows: list[dict[str, Any]], names: set[str]) -> None:
        self.size = -1
        files.makedirs(os.path.dirname(self.path))
        stored = csv.DictReader(self._stored_lines())
        self.columns = sorted(names.union(stored.fieldnames or ()))
        with files.atomic_write(self.path) as file:
            size = file.write(_encode([self.columns]))
            size += sum(file.write(self._lines([row])) for row in stored)
            size += file.write(self._lines(rows))
        self.size = size


class ExperimentWriter:
    """The files of one run: `metrics.csv` and `hparams.yaml` in `log_dir`."""

    NAME_METRICS_FILE = "metrics.csv"
    NAME_HPARAMS_FILE = "hparams.yaml"

    def __init__(self, log_dir: str) -> None:
        self.log_dir = log_dir
        self.metrics_file_path = os.path.join(log_dir, self.NAME_METRICS_FILE)
        self.hparams: dict[str, Any] = {}
        self._rows_logged = 0
        files.makedirs(log_dir)
        self._open()

    def _open(self) -> None:
        self._table = _Table(self.metrics_file_path)
        self.metrics = self._table.pending
        weakref.finalize(self, self._table.flush_if_possible)  # Fabric programs seldom call `finalize`

    @property
    def metrics_keys(self) -> list[str]:
        """The file's columns."""
        return self._table.columns

    def log_hparams(self, params: Mapping[str, Any]) -> None:
        """Add to the run's settings and write them."""
        from fulmen.storage.hparams_files import save_hparams_to_yaml

        self.hparams.update(params)
        save_hparams_to_yaml(os.path.join(self.log_dir, self.NAME_HPARAMS_FILE), self.hparams)

    def log_metrics(self, metrics_dict: Mapping[str, Any], step: int | None = None) -> None:
        """Buffer one row; without a step, rows are numbered as they come."""
        row = {name: _cell(value) for name, value in metrics_dict.items()}
        row["step"] = self._rows_logged if step is None else _cell(step)
        self._table.add(row)
        self._rows_logged += 1

    def save(self) -> None:
        """Write the buffered rows."""
        self._table.flush()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"_rows_logged": 0, **state})
        self._open()


class CSVLogger(FolderLogger):
    """Logs to `save_dir/name/version_N/metrics.csv`. Rows already in that file are kept."""

    _flush_at = 0.0

    def __init__(
        self,
        save_dir: str | os.PathLike | None = None,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
        *,
        root_dir: str | os.PathLike | None = None,
    ) -> None:
        super().__init__(save_dir, root_dir, name, version, prefix)
        if flush_logs_every_n_steps < 1:
            raise ValueError(f"`flush_logs_every_n_steps` must be 1 or more, not {flush_logs_every_n_steps}.")
        self._flush_logs_every_n_steps = flush_logs_every_n_steps

    @property
    @rank_zero_experiment
    def experiment(self) -> ExperimentWriter:
        """The writer of this run's files."""
        if self._experiment is None:
            self._experiment = ExperimentWriter(self.log_dir)
        return self._experiment

    @rank_zero_only
    def log_hyperparams(self, params: Params = None) -> None:
        self.experiment.log_hparams(convert_params(params))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        writer = self.experiment
        writer.log_metrics(self._prefixed(metrics), step)
        self._flush_at = self._flush_at or time.monotonic() + 1
        if len(writer.metrics) >= self._flush_logs_every_n_steps or time.monotonic() >= self._flush_at:
            self.save()

    @rank_zero_only
    def save(self) -> None:
        if self._experiment is None and current_dialect().old_constructors:  # 1.9 makes the run's folder at once
            self.experiment.log_hparams({})
        if self._experiment is not None:
            self._experiment.save()
        # Object stores cannot append, so each flush there uploads the whole file.
        self._flush_at = time.monotonic() + (1 if files.is_local(self.save_dir) else 30)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_flush_at": 0.0}
