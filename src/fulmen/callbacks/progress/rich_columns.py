"""The columns of `RichProgressBar`. Importing this needs Rich. `Text` keeps users' names from being read as markup."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, Progress, ProgressColumn, Task  # noqa: F401 (the alias serves the first two)
from rich.table import Column
from rich.text import Text

from fulmen.loggers.logger import to_python


class DescriptionColumn(ProgressColumn):
    """The task's name."""

    def __init__(self, style: Any) -> None:
        super().__init__(Column(no_wrap=True))
        self.style = style

    def render(self, task: Task) -> Text:
        return Text(task.description, style=self.style)


class BatchesProcessedColumn(DescriptionColumn):
    """Batches done, out of how many."""

    def render(self, task: Task) -> Text:
        return Text(f"{task.completed:.0f}/{'--' if task.total is None else task.total}", style=self.style)


class CustomTimeColumn(DescriptionColumn):
    """Time spent and time left."""

    def render(self, task: Task) -> Text:
        times = (task.finished_time if task.finished else task.elapsed, task.time_remaining)
        shown = ("-:--:--" if seconds is None else str(timedelta(seconds=int(seconds))) for seconds in times)
        return Text(" • ".join(shown), style=self.style)


class ProcessingSpeedColumn(DescriptionColumn):
    """Batches per second."""

    def render(self, task: Task) -> Text:
        return Text(f"{task.speed or (task.completed / task.elapsed if task.elapsed else 0):.2f}it/s", style=self.style)


class MetricsTextColumn(ProgressColumn):
    """The metrics, beside the training task."""

    def __init__(self, trainer: Any, style: Any, text_delimiter: str = " ", metrics_format: str = ".3f") -> None:
        super().__init__()
        self._trainer = trainer
        self._style = style
        self._text_delimiter = text_delimiter
        self._metrics_format = metrics_format
        self._metrics: dict[str, Any] = {}

    def update(self, metrics: Mapping[str, Any]) -> None:
        """Set the values to show."""
        self._metrics = {name: to_python(value) for name, value in metrics.items()}

    def render(self, task: Task) -> Text:
        if task.id != self._trainer.progress_bar_callback.train_progress_bar_id:
            return Text()
        formats = {name: self._metrics_format if isinstance(it, float) else "" for name, it in self._metrics.items()}
        shown = (f"{name}: {value:{formats[name]}}" for name, value in self._metrics.items())
        return Text(self._text_delimiter.join(shown), style=self._style)
