"""What a Trainer is doing."""

import dataclasses

from fulmen.utilities.enums import LightningEnum


class TrainerStatus(LightningEnum):
    """How far the latest run got."""

    INITIALIZING = "initializing"
    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"

    @property
    def stopped(self) -> bool:
        return self in (TrainerStatus.FINISHED, TrainerStatus.INTERRUPTED)


class TrainerFn(LightningEnum):
    """The method that the user called."""

    FITTING = "fit"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"
    TUNING = "tune"


class RunningStage(LightningEnum):
    """The loop that is running. A fit passes through several."""

    TRAINING = "train"
    SANITY_CHECKING = "sanity_check"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"
    TUNING = "tune"

    @property
    def evaluating(self) -> bool:
        return self.value in ("validate", "test", "sanity_check")

    @property
    def dataloader_prefix(self) -> str:
        return "val" if self.value in ("validate", "sanity_check") else self.value


@dataclasses.dataclass
class TrainerState:
    """`trainer.state`."""

    status: TrainerStatus = TrainerStatus.INITIALIZING
    fn: TrainerFn | None = None
    stage: RunningStage | None = None

    @property
    def finished(self) -> bool:
        return self.status is TrainerStatus.FINISHED

    @property
    def stopped(self) -> bool:
        return self.status.stopped
