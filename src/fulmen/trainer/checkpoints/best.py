"""`ModelCheckpoint(restore_best=True)`: a fit ends on the weights of its best checkpoint."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fulmen.storage.checkpoint_io import wait_for_writes
from fulmen.trainer.checkpoints.restoring import restore_modules
from fulmen.utilities.overrides import accepted
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def restore_best_weights(trainer: Trainer, weights_only: bool | None) -> None:
    """After training and its hooks, so that the counters and every checkpoint are those of the last step."""
    saver: Any = next((it for it in trainer.checkpoint_callbacks if getattr(it, "restore_best", False)), None)
    if saver is None or trainer.fast_dev_run:
        return
    strategy = trainer.strategy
    wait_for_writes(strategy.checkpoint_io)
    if not (path := strategy.broadcast(saver.best_model_path)):
        rank_zero_warn(f"restore_best=True keeps the last weights, as no checkpoint was ranked by {saver.monitor!r}.")
        return
    checkpoint = strategy.load_checkpoint(path, **accepted(strategy.load_checkpoint, weights_only=weights_only))
    restore_modules(trainer, checkpoint, frozenset({"weights"}))
    rank_zero_info(f"The module ends on the weights of {path}, its best by {saver.monitor!r}.")
