"""Where a fit is on one rank, in enough detail to go on bit for bit. docs/formats.md lists the keys."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import torch

from fulmen.trainer.checkpoints.parts import PARTS, Moment, Position
from fulmen.trainer.progress import BATCH, BATCH_END, EPOCH_END, EPOCH_START, STEP
from fulmen.utilities.overrides import may_use_batch

if TYPE_CHECKING:
    from fulmen.trainer.loops.fit import FitLoop
    from fulmen.trainer.trainer import Trainer
    from fulmen.utilities.types import Resumable


def capture(fit_loop: FitLoop, stopping: bool = False) -> Position:
    """Gather the state of each part. With `stopping`, the position is one from which a longer run goes on."""
    context, epoch_loop = fit_loop.context, fit_loop.epoch_loop
    progress = dataclasses.replace(context.progress)
    waiting = None if stopping else context.waiting_listeners()
    redoes_step = progress.phase == STEP
    if redoes_step:
        width = context.round.width
        progress.batch, progress.total_batches = progress.batch - width, progress.total_batches - width
        progress.phase, progress.is_last_batch = BATCH, False
    hooks_need_batch = progress.phase == BATCH_END and any(map(may_use_batch, waiting or ()))
    epoch_is_trained = progress.phase == EPOCH_END or (progress.phase != EPOCH_START and progress.is_last_batch)
    is_finished = progress.epoch + epoch_is_trained == fit_loop.max_epochs
    moment = Moment(
        progress,
        inexact=["it was saved in the middle of a training step, which is done again"] if redoes_step else [],
        waiting=waiting and [context.hooks.label(it) for it in waiting],
        needs_outputs=hooks_need_batch,
        needs_batch=(redoes_step or hooks_need_batch) and epoch_loop.fetches_batches,
    )
    if epoch_loop.store.in_steps and fit_loop.trainer.training:
        context.reports.publish()
    position = {key: entry for part in PARTS for key, entry in part(fit_loop, moment).state_dict().items()}
    seed = torch.initial_seed() if is_finished else None
    return position | {"progress": dataclasses.asdict(progress), "inexact": moment.inexact, "finished_with_seed": seed}


def callback_parts(trainer: Trainer) -> list[tuple[str, Resumable]]:
    """The callbacks' parts, which are the same on all ranks, each with its key in the checkpoint."""
    return [(it.state_key, part) for it in trainer.callbacks if (part := it._exact_part(trainer)) is not None]
