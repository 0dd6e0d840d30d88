"""Metrics in a CSV file that survives resumes, new columns and kills."""

from __future__ import annotations

import numbers
import os
import time
import weakref
from collections.abc import Mapping
from typing import Any

from fulmen.dialect import current_dialect
from fulmen.loggers.csv_table import Table, as_text
from fulmen.loggers.logger import FolderLogger, Params, convert_params, rank_zero_experiment, to_python
from fulmen.names.members import Lent
from fulmen.storage import files
from fulmen.storage.interpolations import logged_form
from fulmen.utilities.rank_zero import rank_zero_only

_Table = Table  # as stored pickles of a CSVLogger name it


def _cell(value: Any) -> Any:
    if type(value) in (float, int):
        return value
    value = to_python(value)
    return value if value is None or isinstance(value, numbers.Number) else as_text(str(value))


class ExperimentWriter:
    """The files of one run: `metrics.csv` and `hparams.yaml` in `log_dir`."""

    NAME_METRICS_FILE = "metrics.csv"
    NAME_HPARAMS_FILE = "hparams.yaml"
    _fs = Lent()

    def __init__(self, log_dir: str) -> None:
        self.log_dir = log_dir
        self.metrics_file_path = files.join(log_dir, self.NAME_METRICS_FILE)
        self.hparams: dict[str, Any] = {}
        self._rows_logged = 0
        files.makedirs(log_dir)
        self._open()

    def _open(self) -> None:
        self._table = Table(self.metrics_file_path)
        self.metrics = self._table.pending
        weakref.finalize(self, self._table.finish_if_possible)  # Fabric programs seldom call `finalize`

    @property
    def metrics_keys(self) -> list[str]:
        """The file's columns."""
        return list(self._table.columns)

    def log_hparams(self, params: Mapping[str, Any]) -> None:
        """Add to the run's settings and write them."""
        from fulmen.storage.hparams_files import save_hparams_to_yaml

        self.hparams.update(params)
        save_hparams_to_yaml(files.join(self.log_dir, self.NAME_HPARAMS_FILE), self.hparams)

    def log_metrics(self, metrics_dict: Mapping[str, Any], step: int | None = None) -> None:
        """Buffer one row; without a step, rows are numbered as they come."""
        row = {name: _cell(value) for name, value in metrics_dict.items()}
        row["step"] = self._rows_logged if step is None else _cell(step)
        self._table.add(row)
        self._rows_logged += 1

    def save(self) -> None:
        """Write the buffered rows."""
        self._table.flush()

    def finish(self) -> None:
        """Write the buffered rows, and leave the file with sorted columns and full rows."""
        self._table.finish()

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
        self.experiment.log_hparams(convert_params(logged_form(params)))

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

    @rank_zero_only
    def finalize(self, status: str) -> None:
        self.save()
        if isinstance(self._experiment, ExperimentWriter):
            self._experiment.finish()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_flush_at": 0.0, "_claim": None}
