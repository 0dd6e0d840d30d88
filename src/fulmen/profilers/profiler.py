"""The interface that the Trainer times its actions through."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fulmen.storage import files
from fulmen.utilities.rank_zero import log


class Profiler(ABC):
    """Base of every profiler. With a `filename` the report goes to a file in `dirpath`, else to the log."""

    _lightning_module: Any = None

    def __init__(self, dirpath: str | os.PathLike | None = None, filename: str | None = None) -> None:
        self.dirpath = dirpath
        self.filename = filename
        self._local_rank: int | None = None
        self._stage: str | None = None

    @abstractmethod
    def start(self, action_name: str) -> None:
        """Begin measuring an action."""

    @abstractmethod
    def stop(self, action_name: str) -> None:
        """Finish measuring an action."""

    def summary(self) -> str:
        """The report, as text."""
        return ""

    @contextmanager
    def profile(self, action_name: str) -> Iterator[str]:
        """Measure the body of a `with` block under this name."""
        self.start(action_name)
        try:
            yield action_name
        finally:
            self.stop(action_name)

    @property
    def local_rank(self) -> int:
        """This process's index on its machine."""
        return self._local_rank or 0

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        """Prepare for a run; `log_dir` is where files go when no `dirpath` was given."""
        self._stage, self._local_rank = getattr(stage, "value", stage), local_rank
        self.dirpath = self.dirpath or log_dir

    def describe(self) -> None:
        """Write the report out, and end the run."""
        report = self.summary()
        if report and self.filename:
            self._write(self._prepare_filename(), report.encode())
        elif report and self.local_rank == 0:
            log.info(report)
        self.teardown(stage=self._stage)

    def teardown(self, stage: str | None) -> None:  # noqa: B027
        """Release what the run held."""

    def _prepare_filename(self, action_name: str | None = None, extension: str = ".txt") -> str:
        parts = (self._stage, self.filename, self._local_rank, action_name)
        return "-".join(str(part) for part in parts if part not in (None, "")) + extension

    def _write(self, name: str, content: bytes) -> None:
        folder = os.fspath(self.dirpath or ".")
        files.makedirs(folder)
        with files.atomic_write(os.path.join(folder, name)) as file:
            file.write(content)

    def _stats_to_str(self, stats: Mapping[str, str]) -> str:
        rank = "" if self._local_rank is None else f" (rank {self._local_rank})"
        title = f"{(self._stage or '').upper()} Profiler Report{rank}".strip()
        return "\n".join([title, *(f"\n{name}\n{text}" if name else text for name, text in stats.items())]) + "\n"


class PassThroughProfiler(Profiler):
    """Measures nothing. The Trainer skips it entirely."""

    def start(self, action_name: str) -> None:
        pass

    def stop(self, action_name: str) -> None:
        pass
