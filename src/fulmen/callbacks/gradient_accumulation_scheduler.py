"""Changing gradient accumulation from epoch to epoch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fulmen.core.callback import Callback
from fulmen.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer


class GradientAccumulationScheduler(Callback):
    """`{0: 8, 4: 2}` accumulates 8 batches per step in the first four epochs, and 2 from then on."""

    def __init__(self, scheduling: dict[int, int]) -> None:
        super().__init__()
        if not scheduling:
            raise TypeError("`scheduling` is empty. Map each first epoch to a number of batches, as in {0: 8, 4: 2}.")
        for epoch, batches in scheduling.items():
            if not (isinstance(epoch, int) and isinstance(batches, int) and epoch >= 0 and batches >= 1):
                raise MisconfigurationException(
                    f"`scheduling` has {epoch!r}: {batches!r}. Use whole numbers: epochs from 0, batches from 1."
                )
        self.scheduling = {0: 1, **scheduling}
        self.epochs = sorted(self.scheduling)

    def going_to_accumulate_grad_batches(self) -> bool:
        """Whether any epoch accumulates."""
        return max(self.scheduling.values()) > 1

    def get_accumulate_grad_batches(self, epoch: int) -> int:
        """The batches per optimizer step in this epoch."""
        return self.scheduling[max(first for first in self.epochs if first <= epoch)]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.automatic_optimization and self.going_to_accumulate_grad_batches():
            raise RuntimeError("GradientAccumulationScheduler needs automatic optimization; else accumulate by hand.")
        is_set_apart = trainer.accumulate_grad_batches not in (1, getattr(self, "_applied", 1))
        if is_set_apart and trainer.dialect.old_hooks and len(self.scheduling) == 1:
            self.scheduling[0] = trainer.accumulate_grad_batches  # the program has assigned the Trainer's attribute
        elif is_set_apart:
            raise ValueError(
                f"`accumulate_grad_batches={trainer.accumulate_grad_batches}` conflicts with"
                " GradientAccumulationScheduler. Keep one of the two."
            )
        if trainer.fit_loop.restarting:  # resumed: the epoch will not start again
            self.on_train_epoch_start(trainer)

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        trainer.accumulate_grad_batches = self._applied = self.get_accumulate_grad_batches(trainer.current_epoch)
