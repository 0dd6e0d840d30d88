"""Adding to an error where in the run it arose."""

from __future__ import annotations

import itertools
import sys
from typing import TYPE_CHECKING

from fulmen.trainer.insight.origin import named_tensors
from fulmen.trainer.progress import BATCH_END, STEP
from fulmen.utilities.exceptions import MisconfigurationException, NonFiniteError
from fulmen.utilities.rank_zero import log

if TYPE_CHECKING:
    from fulmen.trainer.loops.base import Loop

_TENSORS_SHOWN = 12


def note_position(error: BaseException, loop: Loop) -> None:
    """The error keeps its type and its message. `loop` is the one that was running."""
    if not isinstance(error, Exception) or isinstance(error, (MisconfigurationException, NonFiniteError)):
        return
    trainer, hook = loop.trainer, loop.context.hooks.current
    note = f"Raised{f' in `{hook}`' if hook else ''} at epoch {trainer.current_epoch}, step {trainer.global_step}"
    note += f", on rank {trainer.global_rank}."
    if loop.progress.phase in (STEP, BATCH_END):
        tensors = itertools.islice(named_tensors(loop.current_batch), _TENSORS_SHOWN)
        lines = [
            f"\n  {name}: {'nested' if it.is_nested else tuple(it.shape)} {it.dtype} on {it.device}"
            for name, it in tensors
        ]
        described = "".join(lines) or f" a {type(loop.current_batch).__name__} without tensors."
        stage = getattr(trainer.state.stage, "value", None)
        note += f" Batch {loop.progress.batch - 1} of the {stage} stage was:{described}"
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        log.error(note)
