"""Writing predictions out as they are made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fulmen.core.callback import Callback
from fulmen.utilities.enums import LightningEnum
from fulmen.utilities.exceptions import check_choice

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer


class WriteInterval(LightningEnum):
    """When predictions are written."""

    BATCH = "batch"
    EPOCH = "epoch"
    BATCH_AND_EPOCH = "batch_and_epoch"

    @property
    def on_batch(self) -> bool:
        """Whether each batch is written."""
        return self != "epoch"

    @property
    def on_epoch(self) -> bool:
        """Whether everything is written at the end."""
        return self != "batch"


class BasePredictionWriter(Callback):
    """Calls `write_on_batch_end`, `write_on_epoch_end` or both, by `write_interval`. A subclass gives them."""

    def __init__(self, write_interval: str = "batch") -> None:
        check_choice("write_interval", write_interval, [interval.value for interval in WriteInterval])
        self.interval = WriteInterval(write_interval)

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        """Store one batch's prediction. `batch_indices` are its samples' positions in the data set."""
        raise NotImplementedError(f"{type(self).__name__} must define `write_on_batch_end` to write each batch.")

    def write_on_epoch_end(
        self, trainer: Trainer, pl_module: LightningModule, predictions: Sequence[Any], batch_indices: Sequence[Any]
    ) -> None:
        """Store all of this process's predictions."""
        raise NotImplementedError(f"{type(self).__name__} must define `write_on_epoch_end` to write at the end.")

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self.interval.on_batch and not trainer.is_filler_step:
            indices = trainer.predict_loop.current_batch_indices
            self.write_on_batch_end(trainer, pl_module, outputs, indices, batch, batch_idx, dataloader_idx)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any = None) -> None:
        if self.interval.on_epoch:
            loop = trainer.predict_loop
            predictions = loop.predictions if outputs is None else outputs
            self.write_on_epoch_end(trainer, pl_module, predictions, loop.epoch_batch_indices)
