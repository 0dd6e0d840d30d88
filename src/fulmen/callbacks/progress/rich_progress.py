"""A progress bar drawn with Rich."""

from __future__ import annotations

from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any

from fulmen.callbacks.progress.progress_bar import REDRAW_SECONDS, ProgressBar, convert_inf
from fulmen.names.paths import names_of_lightning
from fulmen.utilities.imports import require
from fulmen.utilities.overrides import ignores_batch
from fulmen.utilities.types import STEP_OUTPUT

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer


@dataclass
class RichProgressBarTheme:
    """A Rich style for each part of the bar, and how metrics are separated and formatted."""

    description: Any = ""
    progress_bar: Any = "#6206E0"
    progress_bar_finished: Any = "#6206E0"
    progress_bar_pulse: Any = "#6206E0"
    batch_progress: Any = ""
    time: Any = "dim"
    processing_speed: Any = "dim underline"
    metrics: Any = "italic"
    metrics_text_delimiter: str = " "
    metrics_format: str = ".3f"


def _task_property(slot: str) -> Any:
    return property(lambda self: self._task(getattr(self, slot)), doc="The Rich task of this stage.")


class RichProgressBar(ProgressBar):
    """Redraws `refresh_rate` times a second, ten at most (0 turns it off). `leave` keeps each epoch's bar."""

    train_progress_bar = main_progress_bar = _task_property("train_progress_bar_id")
    val_sanity_check_bar = _task_property("val_sanity_progress_bar_id")
    val_progress_bar = _task_property("val_progress_bar_id")
    test_progress_bar = _task_property("test_progress_bar_id")

    train_progress_bar_id: Any = None
    val_sanity_progress_bar_id: Any = None
    val_progress_bar_id: Any = None
    test_progress_bar_id: Any = None
    predict_progress_bar_id: Any = None
    _eval_task: Any = None
    _metric_component: Any = None
    _console: Any = None
    _tasks: dict[str, Any] = {}  # noqa: RUF012  # by stage. None is ever removed, since subclasses find them by position.
    _progress_stopped = False
    _draw_at = 0.0
    _done = 0

    def __init__(
        self,
        refresh_rate: int = 100,
        leave: bool = False,
        theme: RichProgressBarTheme = RichProgressBarTheme(),  # noqa: B008
        console_kwargs: dict[str, Any] | None = None,
    ) -> None:
        require("rich", extra="rich")
        self._refresh_rate = refresh_rate
        self._leave = leave
        self.theme = theme
        self._console_kwargs = console_kwargs or {}
        self._enabled = True
        self.progress: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "progress": None, "_metric_component": None, "_console": None, "_draw_at": 0.0}

    @property
    def refresh_rate(self) -> float:
        """The most redraws a second that were asked for."""
        return self._refresh_rate

    @property
    def is_enabled(self) -> bool:
        """Whether anything is drawn."""
        return self._enabled and self.refresh_rate > 0

    @property
    def is_disabled(self) -> bool:
        """Whether nothing is drawn."""
        return not self.is_enabled

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def configure_columns(self, trainer: Trainer) -> list[Any]:
        """The columns before the metrics. Override this to change them."""
        from rich.progress import BarColumn

        from fulmen.callbacks.progress import rich_columns

        theme = self.theme
        return [
            rich_columns.DescriptionColumn(theme.description),
            BarColumn(
                complete_style=theme.progress_bar,
                finished_style=theme.progress_bar_finished,
                pulse_style=theme.progress_bar_pulse,
            ),
            rich_columns.BatchesProcessedColumn(theme.batch_progress),
            rich_columns.CustomTimeColumn(theme.time),
            rich_columns.ProcessingSpeedColumn(theme.processing_speed),
        ]

    def refresh(self, hard: bool = False) -> None:
        """Redraw now."""
        if self.progress is not None:
            self.progress.refresh()
            self._draw_at = monotonic() + max(REDRAW_SECONDS, 1 / self.refresh_rate)

    def _task(self, task_id: Any) -> Any:
        return next(task for task in self.progress.tasks if task.id == task_id)

    def _init_progress(self, trainer: Trainer) -> None:
        from rich.console import Console
        from rich.progress import Progress

        from fulmen.callbacks.progress.rich_columns import MetricsTextColumn

        self._trainer = trainer
        if self.is_enabled and (self.progress is None or self._progress_stopped):
            self._reset_progress_bar_ids()
            theme = self.theme
            metrics = MetricsTextColumn(trainer, theme.metrics, theme.metrics_text_delimiter, theme.metrics_format)
            self._metric_component = metrics
            console = self._console = Console(**self._console_kwargs)
            self.progress = Progress(*self.configure_columns(trainer), metrics, console=console, auto_refresh=False)
            self.progress.start()
            self._progress_stopped = False

    def _reset_progress_bar_ids(self) -> None:
        self.train_progress_bar_id = self.val_sanity_progress_bar_id = self.val_progress_bar_id = None
        self.test_progress_bar_id = self.predict_progress_bar_id = self._eval_task = None
        self._tasks = {}

    def _add_task(self, total_batches: float, description: str, visible: bool = True) -> Any:
        return self.progress.add_task(description, total=convert_inf(total_batches), visible=visible)

    def _restart_task(self, stage: str, total: float, description: str, done: int = 0) -> Any:
        if self._tasks.get(stage) not in self.progress.task_ids:
            self._tasks = {**self._tasks, stage: self._add_task(total, description)}
        else:
            self._task(self._tasks[stage]).total = convert_inf(total)
            self.progress.reset(self._tasks[stage], description=description, visible=True)
        self.progress.update(self._tasks[stage], completed=done)
        return self._tasks[stage]

    def _update(self, progress_bar_id: Any, current: int, visible: bool = True) -> None:
        if self._should_update(current, self._task(progress_bar_id).total):
            self.progress.update(progress_bar_id, completed=current, visible=visible)

    def _should_update(self, current: int, total: float | None) -> bool:
        """Every batch counts, since the clock limits the redraws."""
        return True

    def _stop_progress(self) -> None:
        if self.progress is not None and self.progress.live.is_started:
            self.progress.stop()
            self._progress_stopped = True

    def _get_train_description(self, current_epoch: int) -> str:
        last = self.trainer.max_epochs
        return f"Epoch {current_epoch}" + (f"/{last - 1}" if last is not None and last > 0 else "")

    def _update_metrics(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.progress is None or self.train_progress_bar_id is None:
            return
        self._metric_component.update(self.get_metrics(trainer, pl_module))
        self.progress.update(self.train_progress_bar_id, completed=self._done)
        self.refresh()

    def _start_epoch(self, trainer: Trainer) -> None:
        if self._leave and self.train_progress_bar_id is not None:
            self._stop_progress()
        self._init_progress(trainer)
        if self.progress is not None:
            self._done = self.train_batch_idx
            description, total = self._get_train_description(trainer.current_epoch), self.total_train_batches
            self.train_progress_bar_id = self._restart_task("train", total, description, self._done)

    def _start_loader(self, trainer: Trainer, description: str, total: float) -> Any:
        self._init_progress(trainer)
        if self.progress is not None:
            self._hide_validation(trainer)
            stage = description if trainer.state.fn == "fit" else f"{description} {self._current_eval_dataloader_idx}"
            self._eval_task = self._restart_task(stage, total, description)
        return self._eval_task

    def _hide_validation(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit" and self.progress is not None and self._eval_task is not None:
            self.progress.update(self._eval_task, visible=False)
            self._eval_task = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._init_progress(trainer)
        if trainer.fit_loop.restarting:  # a run resumed inside an epoch gets no on_train_epoch_start
            self._start_epoch(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_epoch(trainer)

    @ignores_batch
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Any, batch_idx: int
    ) -> None:
        self._done = batch_idx + 1
        if type(self)._update is not RichProgressBar._update and self.train_progress_bar_id is not None:
            self._update(self.train_progress_bar_id, self._done)  # a subclass's is given every batch
        if self.progress is not None and monotonic() >= self._draw_at and self.progress.console.is_interactive:
            self._update_metrics(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._update_metrics(trainer, pl_module)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.has_dataloader_changed(dataloader_idx):
            total = self.total_val_batches_current_dataloader
            if trainer.sanity_checking:
                self.val_sanity_progress_bar_id = self._start_loader(trainer, self.sanity_check_description, total)
            else:
                self.val_progress_bar_id = self._start_loader(trainer, self.validation_description, total)

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.has_dataloader_changed(dataloader_idx):
            total = self.total_test_batches_current_dataloader
            self.test_progress_bar_id = self._start_loader(trainer, self.test_description, total)

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.has_dataloader_changed(dataloader_idx):
            total = self.total_predict_batches_current_dataloader
            self.predict_progress_bar_id = self._start_loader(trainer, self.predict_description, total)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self.progress is not None and self._eval_task is not None:
            self._update(self._eval_task, batch_idx + 1)
            if monotonic() >= self._draw_at:
                self.refresh()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.reset_dataloader_idx_tracker()
        self._hide_validation(trainer)
        if trainer.state.fn != "fit":
            self._stop_progress()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop_progress()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.reset_dataloader_idx_tracker()
        self._stop_progress()


if not TYPE_CHECKING:
    __getattr__ = names_of_lightning(__name__)
