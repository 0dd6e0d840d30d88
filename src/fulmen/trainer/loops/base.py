"""What the four loops have in common."""

from __future__ import annotations

from operator import attrgetter
from typing import TYPE_CHECKING, Any

from fulmen.trainer.context import RunContext
from fulmen.trainer.progress import Progress, ProgressView

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def view_of(path: str, doc: str | None = None, writable: bool = False) -> Any:
    """A property that stands for an attribute of a part, such as "data.length"."""
    owner, _, name = path.rpartition(".")

    def assign(self: Any, value: Any) -> None:
        setattr(attrgetter(owner)(self), name, value)

    return property(attrgetter(path), assign if writable else None, doc=doc or f"Stands for `{path}`.")


class Loop:
    """A loop of a Trainer. Its `run` calls the other methods in order, and a subclass may override any of them."""

    trainer: Trainer  # for subclasses, and for the flags that say when to stop, validate and log
    context: RunContext
    restarting = False  # whether a checkpoint was restored inside an epoch that is not over yet
    listener: Any = None  # `fulmen.legacy` collects step outputs through this

    def attach(self, trainer: Trainer) -> None:
        self.trainer, self.context = trainer, trainer._context

    @property
    def progress(self) -> Progress:
        return self.context.progress

    @property
    def batch_progress(self) -> ProgressView:
        """The batch counts, under Lightning's names."""
        return ProgressView(self.progress, "batch", "total_batches")

    def reset(self) -> None:
        """Runs first in each `run`."""

    def teardown(self) -> None:
        """Release the data when a run ends."""
