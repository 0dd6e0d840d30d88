"""`validate_at_end=True`: the last step of a fit is validated and saved, wherever it falls between two checks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fulmen.trainer.progress import EPOCH_START

if TYPE_CHECKING:
    from fulmen.trainer.loops.fit import FitLoop


def is_last_step(loop: FitLoop) -> bool:
    """Whether the limits, or a request to stop, will let no batch follow the latest one."""
    return loop.done or (loop.progress.is_last_batch and loop.progress.epoch + 1 == loop.max_epochs)


def validate_last_step(loop: FitLoop) -> None:
    if loop.validates and loop.epoch_loop.validated_after != loop.progress.total_batches:
        loop.note_stop()  # a longer run goes on from before this validation, which it would not have had
        loop.epoch_loop.validate_counted_batch()


def finish_last_step(loop: FitLoop) -> None:
    """Once the epochs are over. A stop that the last epoch's closing hooks asked for is only known now."""
    progress = loop.progress
    if progress.phase != EPOCH_START:  # a hook has raised StopIteration
        return
    progress.epoch -= 1  # logs and file names belong to the epoch of the step
    validate_last_step(loop)
    progress.epoch, progress.phase = progress.epoch + 1, EPOCH_START
    for saver in loop.trainer.checkpoint_callbacks:
        saver._save_last_step(loop.trainer, progress.epoch - 1)
