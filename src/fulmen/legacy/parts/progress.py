"""Counters that a loop of one's own keeps, and that its `state_dict` finds."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any


@dataclass
class BaseProgress:
    """A dataclass whose fields are its state."""

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, value in state_dict.items():
            part = getattr(self, name, None)
            part.load_state_dict(value) if isinstance(part, BaseProgress) else setattr(self, name, value)

    @classmethod
    def from_state_dict(cls, state_dict: dict[str, Any]) -> Any:
        progress = cls()
        progress.load_state_dict(state_dict)
        return progress

    def _each_part(self, method: str) -> None:
        for part in vars(self).values():
            if isinstance(part, BaseProgress):
                getattr(part, method)()

    def reset(self) -> None:
        """Start all counts over."""
        self._each_part("reset")


@dataclass
class ReadyCompletedTracker(BaseProgress):
    ready: int = 0
    completed: int = 0

    def reset(self) -> None:
        vars(self).update(dict.fromkeys(vars(self), 0))

    def reset_on_restart(self) -> None:
        """Forget what was begun and not completed."""
        vars(self).update(dict.fromkeys(vars(self), self.completed))


@dataclass
class StartedTracker(ReadyCompletedTracker):
    started: int = 0


@dataclass
class ProcessedTracker(StartedTracker):
    processed: int = 0


@dataclass
class Progress(BaseProgress):
    """One event's counts, in all and in the current run of its loop."""

    total: ReadyCompletedTracker = field(default_factory=ProcessedTracker)
    current: ReadyCompletedTracker = field(default_factory=ProcessedTracker)

    def __post_init__(self) -> None:
        if type(self.total) is not type(self.current):
            raise ValueError("`total` and `current` must be trackers of one class.")

    @classmethod
    def from_defaults(cls, tracker_cls: type[ReadyCompletedTracker], **kwargs: int) -> Progress:
        return cls(total=tracker_cls(**kwargs), current=tracker_cls(**kwargs))

    def _increment(self, stage: str) -> None:
        if not hasattr(self.total, stage):
            raise TypeError(f"A {type(self.total).__name__} does not count {stage!r}.")
        for tracker in (self.total, self.current):
            setattr(tracker, stage, getattr(tracker, stage) + 1)

    def increment_ready(self) -> None:
        self._increment("ready")

    def increment_started(self) -> None:
        self._increment("started")

    def increment_processed(self) -> None:
        self._increment("processed")

    def increment_completed(self) -> None:
        self._increment("completed")

    def reset_on_run(self) -> None:
        self.current.reset()

    def reset_on_restart(self) -> None:
        self.current.reset_on_restart()


@dataclass
class SchedulerProgress(Progress):
    total: ReadyCompletedTracker = field(default_factory=ReadyCompletedTracker)
    current: ReadyCompletedTracker = field(default_factory=ReadyCompletedTracker)


@dataclass
class DataLoaderProgress(SchedulerProgress):
    pass


@dataclass
class BatchProgress(Progress):
    is_last_batch: bool = False

    def reset(self) -> None:
        super().reset()
        self.is_last_batch = False

    def reset_on_run(self) -> None:
        super().reset_on_run()
        self.is_last_batch = False


@dataclass
class OptimizerProgress(BaseProgress):
    step: Progress = field(default_factory=lambda: Progress.from_defaults(ReadyCompletedTracker))
    zero_grad: Progress = field(default_factory=lambda: Progress.from_defaults(StartedTracker))

    def reset_on_run(self) -> None:
        self._each_part("reset_on_run")

    def reset_on_restart(self) -> None:
        self._each_part("reset_on_restart")


@dataclass
class OptimizationProgress(BaseProgress):
    optimizer: OptimizerProgress = field(default_factory=OptimizerProgress)
    optimizer_position: int = 0

    @property
    def optimizer_steps(self) -> int:
        return self.optimizer.step.total.completed

    def reset(self) -> None:
        self.optimizer.reset()
        self.optimizer_position = 0

    def reset_on_run(self) -> None:
        self.optimizer.reset_on_run()
        self.optimizer_position = 0

    def reset_on_restart(self) -> None:
        self.optimizer.reset_on_restart()
