"""`ModelCheckpoint(restore_best=True)`: a fit ends on the weights of its best checkpoint."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fulmen.callbacks import ModelCheckpoint
from fulmen.storage.checkpoint_io import wait_for_writes
from fulmen.trainer.checkpoints.restoring import restore_weights_of
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def restore_best_weights(trainer: Trainer, weights_only: bool | None) -> None:
    """After training and its hooks, so that the counters and every checkpoint are those of the last step."""
    saver = next((it for it in trainer.callbacks if isinstance(it, ModelCheckpoint) and it.restore_best), None)
    if saver is None or trainer.fast_dev_run:
        return
    strategy = trainer.strategy
    wait_for_writes(strategy.checkpoint_io)
    if not (path := strategy.broadcast(saver.best_model_path)):
        rank_zero_warn(f"restore_best=True keeps the last weights, as no checkpoint was ranked by {saver.monitor!r}.")
        return
    restore_weights_of(trainer, path, weights_only)
    rank_zero_info(f"The module ends on the weights of {path}, its best by {saver.monitor!r}.")
