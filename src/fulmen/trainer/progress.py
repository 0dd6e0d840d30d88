"""Where a fit is: a few counters, and a phase that names what is under way or comes next."""

import dataclasses
from typing import Any

EPOCH_START = "epoch_start"  # before or in on_train_epoch_start
BATCH = "batch"  # the next thing is to fetch a batch
STEP = "step"  # a batch is fetched, and its optimization is not over
BATCH_END = "batch_end"  # in on_train_batch_end
VALIDATION = "validation"  # the batch is over; a validation may be due, or under way
VALIDATION_END = "validation_end"  # in on_validation_end
EPOCH_END = "epoch_end"  # in on_train_epoch_end

HOOK_OF_PHASE = {
    EPOCH_START: "on_train_epoch_start",
    BATCH_END: "on_train_batch_end",
    VALIDATION_END: "on_validation_end",
    EPOCH_END: "on_train_epoch_end",
}
STAGES = ("ready", "started", "processed", "completed")
STEP_STAGES = ("ready", "completed")


@dataclasses.dataclass(slots=True)
class Progress:
    """`trainer.progress`. The evaluation loops each count their batches in one too."""

    epoch: int = 0
    batch: int = 0  # batches begun in this epoch
    total_batches: int = 0
    global_step: int = 0  # optimizer steps
    logger_step: int = 0  # batches that ended in an optimizer step
    phase: str = EPOCH_START
    is_last_batch: bool = False
    row_logged: bool = False  # whether the loggers already have this phase's row

    def offset(self, field: str, stage: str) -> int:
        """How Lightning's counter for a stage differs from ours, in the current phase."""
        if field == "epoch":
            begun = self.phase != EPOCH_START
            return int(begun if stage in STAGES[:2] else stage == "processed" and self.phase == EPOCH_END)
        if field == "global_step":
            return 0
        return -int(stage in STAGES[2:] if self.phase == STEP else stage == "completed" and self.phase == BATCH_END)

    def batches_done(self, stage: str, in_epoch: bool = True) -> int:
        """How many batches have reached one of `STAGES`, in this epoch or in all."""
        return (self.batch if in_epoch else self.total_batches) + self.offset("batch", stage)


@dataclasses.dataclass
class Tallies:
    """Counts that steer nothing, and that only Lightning's record of the loops shows."""

    scheduler_steps: int = 0
    scheduler_steps_before_epoch: int = 0
    steps_before_epoch: int = 0


class _Stages:
    """One of our counters, less `start`, seen as Lightning's `ready`, `started`, `processed` and `completed`."""

    def __init__(self, owner: Any, field: str, stages: tuple[str, ...], start: int = 0) -> None:
        vars(self).update(owner=owner, field=field, stages=stages, start=start)

    def _offset(self, stage: str) -> int:
        return (self.owner.offset(self.field, stage) if isinstance(self.owner, Progress) else 0) - self.start

    def __getattr__(self, stage: str) -> Any:
        if stage not in STAGES:
            raise AttributeError(stage)
        return getattr(self.owner, self.field) + self._offset(stage)

    def __setattr__(self, stage: str, value: int) -> None:
        setattr(self.owner, self.field, value - self._offset(stage))

    def state_dict(self) -> dict[str, int]:
        return {stage: getattr(self, stage) for stage in self.stages}


class ProgressView:
    """What Lightning calls `batch_progress`, `epoch_progress` and so on: a view that reads and writes our counters."""

    def __init__(self, owner: Any, current: str, total: str, stages: tuple[str, ...] = STAGES, start: int = 0) -> None:
        self._owner, self._counts_batches = owner, total == "total_batches"
        self.current, self.total = _Stages(owner, current, stages, start), _Stages(owner, total, stages)

    @property
    def is_last_batch(self) -> bool:
        return self._owner.is_last_batch

    def state_dict(self) -> dict[str, Any]:
        last = {"is_last_batch": self.is_last_batch} if self._counts_batches else {}
        return {"total": self.total.state_dict(), "current": self.current.state_dict(), **last}


def step_view(progress: Progress, tallies: Tallies) -> ProgressView:
    return ProgressView(progress, "global_step", "global_step", STEP_STAGES, tallies.steps_before_epoch)


def scheduler_view(tallies: Tallies) -> ProgressView:
    return ProgressView(
        tallies, "scheduler_steps", "scheduler_steps", STEP_STAGES, tallies.scheduler_steps_before_epoch
    )
