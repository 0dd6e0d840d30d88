"""The default progress bar."""

from __future__ import annotations

import os
import sys
import threading
from time import monotonic
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from fulmen.callbacks.progress.progress_bar import REDRAW_SECONDS, ProgressBar, convert_inf
from fulmen.utilities.overrides import ignores_batch
from fulmen.utilities.types import STEP_OUTPUT

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer

# Where output cannot be redrawn: the least time between lines at epoch ends, and inside an epoch.
EPOCH_LINE_SECONDS, BATCH_LINE_SECONDS = 5.0, 30.0
_SLOTS = ("_train_progress_bar", "_val_progress_bar", "_test_progress_bar", "_predict_progress_bar")


class Tqdm(tqdm):
    """A tqdm bar whose numbers keep their width, so that the line does not jitter."""

    # tqdm's defaults, a monitor thread and a semaphore, serve bars that several processes draw.
    monitor_interval = 0
    _lock = threading.RLock()

    @staticmethod
    def format_num(n: Any) -> str:
        text = n if isinstance(n, str) else tqdm.format_num(n)
        if isinstance(n, float | str) and text.lstrip("-").replace(".", "", 1).isdecimal():
            return (text if "." in text or len(text) >= 5 else f"{text}.").ljust(5, "0")
        return text


class _LineTqdm(Tqdm):
    """A bar for log files: it keeps count, and writes one whole line when asked."""

    def display(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def clear(self, *args: Any, **kwargs: Any) -> None:
        pass

    def close(self) -> None:
        self.leave = False
        super().close()

    def write_line(self) -> None:
        print(self.format_meter(**{**self.format_dict, "ncols": 0, "bar_format": None}), file=self.fp, flush=True)


def _can_redraw() -> bool:
    in_ide = "ipykernel" in sys.modules or "PYCHARM_HOSTED" in os.environ
    return in_ide or bool(getattr(sys.stdout, "isatty", bool)())


def _bar_property(slot: str) -> Any:
    def get(self: TQDMProgressBar) -> Any:
        if getattr(self, slot) is None:
            raise TypeError(f"`{slot[1:]}` does not exist until its stage starts.")
        return getattr(self, slot)

    return property(get, lambda self, bar: setattr(self, slot, bar), doc="The tqdm bar of this stage.")


class TQDMProgressBar(ProgressBar):
    """Redraws at most ten times a second, on batches that are a multiple of `refresh_rate` (0 turns it off).

    Outside a terminal it writes an occasional plain line. `process_position` moves the bars down by that
    many lines, and `leave` keeps each epoch's bar on screen.
    """

    BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_noinv_fmt}{postfix}]"

    _train_progress_bar: Any = None
    _val_progress_bar: Any = None
    _test_progress_bar: Any = None
    _predict_progress_bar: Any = None
    train_progress_bar = main_progress_bar = _bar_property("_train_progress_bar")
    val_progress_bar = _bar_property("_val_progress_bar")
    test_progress_bar = _bar_property("_test_progress_bar")
    predict_progress_bar = _bar_property("_predict_progress_bar")

    _leave = False
    _draw_at = _epoch_line_at = 0.0
    _line_owed = False
    _validated = 0  # batches that the 1.9 dialect adds to the training bar

    def __init__(self, refresh_rate: int = 1, process_position: int = 0, leave: bool = False) -> None:
        if refresh_rate < 0:
            raise ValueError(f"`refresh_rate` must be 0 (no bar) or more, not {refresh_rate}.")
        self._refresh_rate = self._resolve_refresh_rate(refresh_rate)
        self._process_position = process_position
        self._leave = leave
        self._enabled = True

    @staticmethod
    def _resolve_refresh_rate(refresh_rate: int) -> int:
        wanted = 20 if refresh_rate == 1 and "COLAB_GPU" in os.environ else refresh_rate  # Colab's page cannot keep up
        return wanted and max(wanted, int(float(os.environ.get("TQDM_MINITERS", 0))))

    def __getstate__(self) -> dict[str, Any]:
        dropped = {"_draw_at", "_epoch_line_at"}  # another process has another clock
        return {name: None if isinstance(it, tqdm) else it for name, it in vars(self).items() if name not in dropped}

    @property
    def refresh_rate(self) -> int:
        """The bar is redrawn only on batches that are a multiple of this."""
        return self._refresh_rate

    @property
    def process_position(self) -> int:
        """How far down the bars are moved."""
        return self._process_position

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

    def _new_bar(self, description: str, leave: bool, line: int = 0) -> Tqdm:
        kind = Tqdm if _can_redraw() else _LineTqdm
        return kind(
            desc=description,
            position=2 * self.process_position + line,
            disable=self.is_disabled,
            leave=leave,
            dynamic_ncols=kind is Tqdm,
            file=sys.stdout,
            smoothing=0,
            bar_format=self.BAR_FORMAT,
        )

    def init_sanity_tqdm(self) -> Tqdm:
        """Make the bar of the sanity check."""
        return self._new_bar(self.sanity_check_description, leave=False)

    def init_train_tqdm(self) -> Tqdm:
        """Make the training bar."""
        return self._new_bar(self.train_description, leave=True)

    def init_validation_tqdm(self) -> Tqdm:
        """Make the validation bar, under the training bar during a fit."""
        alone = self.trainer.state.fn == "validate"
        return self._new_bar(self.validation_description, leave=alone, line=0 if alone else 1)

    def init_test_tqdm(self) -> Tqdm:
        """Make the test bar."""
        return self._new_bar(self.test_description, leave=True)

    def init_predict_tqdm(self) -> Tqdm:
        """Make the prediction bar."""
        return self._new_bar(self.predict_description, leave=True)

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        bars = (getattr(self, slot) for slot in _SLOTS)
        if any(bar is not None and not bar.disable and not isinstance(bar, _LineTqdm) for bar in bars):
            Tqdm.write(sep.join(map(str, args)), file=kwargs.get("file"), end=kwargs.get("end", "\n"))
        else:
            print(*args, sep=sep, **kwargs)

    # Drawing

    def _should_update(self, current: int, total: int | None) -> bool:
        return self.is_enabled and (current % self.refresh_rate == 0 or current == total)

    def _restart(self, bar: Any, description: str, total: float, done: int = 0) -> None:
        bar.total = convert_inf(total)
        if bar.disable:
            self._draw_at = monotonic() + BATCH_LINE_SECONDS
            return
        bar.set_description(description, refresh=False)
        bar.reset(bar.total)
        bar.initial = bar.n = done
        if isinstance(bar, _LineTqdm):
            self._draw_at = max(self._draw_at, monotonic() + EPOCH_LINE_SECONDS)
        else:
            self._draw_at = 0.0

    def _draw(self, bar: Any) -> None:
        if bar is self._train_progress_bar:
            bar.set_postfix(self.get_metrics(self.trainer, self.trainer.lightning_module), refresh=False)
        now = monotonic()
        if isinstance(bar, _LineTqdm):
            bar.write_line()
            self._draw_at, self._epoch_line_at = now + BATCH_LINE_SECONDS, now + EPOCH_LINE_SECONDS
        else:
            bar.refresh()
            self._draw_at = now + REDRAW_SECONDS

    def _tick(self, bar: Any, done: int) -> None:
        """Count a batch, and draw if it is time."""
        bar.n = done
        if monotonic() >= self._draw_at and not bar.disable and self._should_update(done, bar.total):
            self._draw(bar)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._draw_at, self._epoch_line_at = monotonic() + EPOCH_LINE_SECONDS, 0.0

    # Training

    def _start_epoch(self, trainer: Trainer, done: int) -> None:
        self._validated = 0
        total = self.total_batches_current_epoch if trainer.dialect.running_loss else self.total_train_batches
        self._restart(self.train_progress_bar, f"Epoch {trainer.current_epoch}", total, done)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._trainer = trainer
        self.train_progress_bar = self.init_train_tqdm()
        if trainer.fit_loop.restarting:  # a run resumed inside an epoch gets no on_train_epoch_start
            self._start_epoch(trainer, self.train_batch_idx)

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._leave:
            self.train_progress_bar.leave = False  # unless it is closed already, it has shown nothing
            self.train_progress_bar.close()
            self.train_progress_bar = self.init_train_tqdm()
        self._start_epoch(trainer, self.train_batch_idx)

    @ignores_batch
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Any, batch_idx: int
    ) -> None:
        bar = self._train_progress_bar
        bar.n = batch_idx + 1 + self._validated
        if monotonic() >= self._draw_at:  # all that most steps pay for the bar
            self._tick(bar, bar.n)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        bar = self._train_progress_bar
        if bar is None or bar.disable:
            return
        self._line_owed = isinstance(bar, _LineTqdm) and not self._leave and monotonic() < self._epoch_line_at
        if not self._line_owed:
            self._draw(bar)
        if self._leave:
            bar.close()

    def on_train_end(self, *_: Any) -> None:
        bar = self.train_progress_bar
        if not bar.disable and (self._line_owed or not isinstance(bar, _LineTqdm)):
            self._draw(bar)
        self._line_owed = False
        bar.close()

    # Evaluation

    def _finish(self, bar: Any) -> None:
        if bar is not None:
            if isinstance(bar, _LineTqdm) and bar.leave and not bar.disable:
                bar.write_line()
            bar.close()
        self.reset_dataloader_idx_tracker()

    def on_sanity_check_start(self, *_: Any) -> None:
        self.val_progress_bar = self.init_sanity_tqdm()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.val_progress_bar = self.init_validation_tqdm()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.has_dataloader_changed(dataloader_idx):
            stage = self.sanity_check_description if trainer.sanity_checking else self.validation_description
            total = self.total_val_batches_current_dataloader
            self._restart(self.val_progress_bar, f"{stage} DataLoader {dataloader_idx}", total)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._tick(self._val_progress_bar, batch_idx + 1)
        main = self._train_progress_bar
        if trainer.dialect.running_loss and main is not None and not main.disable:
            self._validated += 1
            main.n += 1

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(self._val_progress_bar)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.test_progress_bar = self.init_test_tqdm()

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.has_dataloader_changed(dataloader_idx):
            total = self.total_test_batches_current_dataloader
            self._restart(self.test_progress_bar, f"{self.test_description} DataLoader {dataloader_idx}", total)

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._tick(self._test_progress_bar, batch_idx + 1)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(self._test_progress_bar)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.predict_progress_bar = self.init_predict_tqdm()

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.has_dataloader_changed(dataloader_idx):
            total = self.total_predict_batches_current_dataloader
            self._restart(self.predict_progress_bar, f"{self.predict_description} DataLoader {dataloader_idx}", total)

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._tick(self._predict_progress_bar, batch_idx + 1)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(self._predict_progress_bar)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        for slot in reversed(_SLOTS):  # so that the traceback starts on a line of its own
            if getattr(self, slot) is not None:
                getattr(self, slot).close()
        self.reset_dataloader_idx_tracker()
