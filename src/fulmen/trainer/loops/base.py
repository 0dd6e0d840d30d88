"""What the four loops have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fulmen.trainer.progress import Progress, ProgressView

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


class Loop:
    """A loop of a Trainer. Its `run` calls the other methods in order, and a subclass may override any of them."""

    trainer: Trainer
    restarting = False  # whether a checkpoint was restored inside an epoch that is not over yet
    listener: Any = None  # `fulmen.legacy` collects step outputs through this

    @property
    def progress(self) -> Progress:
        return self.trainer.progress

    @property
    def batch_progress(self) -> ProgressView:
        """The batch counts, under Lightning's names."""
        return ProgressView(self.progress, "batch", "total_batches")

    def reset(self) -> None:
        """Runs first in each `run`."""

    def teardown(self) -> None:
        """Release the data when a run ends."""
