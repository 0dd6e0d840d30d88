"""Timing each stage, and stopping a fit when its time is up."""

from __future__ import annotations

import re
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from fulmen.core.callback import Callback
from fulmen.utilities.enums import LightningEnum
from fulmen.utilities.exceptions import MisconfigurationException, check_choice
from fulmen.utilities.overrides import ignores_batch
from fulmen.utilities.rank_zero import rank_zero_info

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer

_STAGES = ("train", "sanity_check", "validate", "test", "predict")


class Interval(LightningEnum):
    """When the time limit is checked."""

    step = "step"
    epoch = "epoch"


def _seconds(duration: Any) -> float | None:
    if isinstance(duration, str) and re.fullmatch(r"\d+(:\d+){3}", duration.strip()):
        duration = dict(zip(("days", "hours", "minutes", "seconds"), map(int, duration.split(":")), strict=True))
    if hasattr(duration, "keys"):
        duration = timedelta(**duration)
    if duration is not None and not isinstance(duration, timedelta):
        raise MisconfigurationException(
            f"{duration!r} is not a time limit. Write 'DD:HH:MM:SS', a timedelta, or a dict such as {{'hours': 2}}."
        )
    return None if duration is None else duration.total_seconds()


class Timer(Callback):
    """Measures each stage. With a `duration`, training stops at the first `interval` end after it.

    Training time is kept in checkpoints, so the limit covers a run and its resumes together.
    """

    _reported = False

    def __init__(
        self, duration: str | timedelta | dict[str, int] | None = None, interval: str = "step", verbose: bool = True
    ) -> None:
        super().__init__()
        check_choice("interval", interval, ("step", "epoch"))
        self._duration = _seconds(duration)
        self._interval = interval
        self._verbose = verbose
        self._start_time: dict[str, float | None] = dict.fromkeys(_STAGES)
        self._end_time: dict[str, float | None] = dict.fromkeys(_STAGES)
        self._offset = 0.0

    def start_time(self, stage: str = "train") -> float | None:
        """When the stage last started, on the monotonic clock."""
        check_choice("stage", stage, _STAGES, ValueError)
        return self._start_time[stage]

    def end_time(self, stage: str = "train") -> float | None:
        """When the stage last ended, on the monotonic clock."""
        check_choice("stage", stage, _STAGES, ValueError)
        return self._end_time[stage]

    def time_elapsed(self, stage: str = "train") -> float:
        """Seconds spent in the stage's latest run; for training, earlier time from a checkpoint included."""
        start, earlier = self.start_time(stage), self._offset if stage == "train" else 0
        return earlier if start is None else earlier + (self._end_time[stage] or time.monotonic()) - start

    def time_remaining(self, stage: str = "train") -> float | None:
        """Seconds left of `duration`, or None without one."""
        return None if self._duration is None else self._duration - self.time_elapsed(stage)

    def _begin(self, stage: str) -> None:
        self._start_time[stage], self._end_time[stage] = time.monotonic(), None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin("train")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_time["train"] = time.monotonic()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin("validate")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_time["validate"] = time.monotonic()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin("test")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_time["test"] = time.monotonic()

    def on_fit_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._reported = False
        self._check_time_remaining(trainer)

    @ignores_batch
    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._duration is None or self._interval != "step":
            return
        time_is_up = self.time_elapsed() >= self._duration
        if trainer.world_size > 1:  # a flag reaches all ranks on the same step, without a collective on each
            if time_is_up and not trainer.should_stop:
                trainer.strategy.flags.post("time_limit")
            time_is_up = "time_limit" in trainer.raised_flags
        if time_is_up:
            self._stop(trainer)

    def on_train_epoch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._interval == "epoch":
            self._check_time_remaining(trainer)

    def _check_time_remaining(self, trainer: Trainer) -> None:
        if self._duration is not None and trainer.strategy.broadcast(self.time_elapsed() >= self._duration):
            self._stop(trainer)

    def _stop(self, trainer: Trainer) -> None:
        trainer.should_stop = True
        if self._verbose and not self._reported:
            self._reported = True
            rank_zero_info(f"Time limit reached after {timedelta(seconds=int(self.time_elapsed()))}; stopping.")

    def state_dict(self) -> dict[str, Any]:
        return {"time_elapsed": {stage: self.time_elapsed(stage) for stage in _STAGES}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._offset = state_dict.get("time_elapsed", {}).get("train", 0)
        self._start_time["train"] = self._end_time["train"] = None
