"""Where a fit is on one rank, in enough detail to go on bit for bit. docs/resume.md lists the keys."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import torch

from fulmen.metrics.objects import metric_states
from fulmen.storage.values import host_copy
from fulmen.trainer.progress import BATCH, BATCH_END, EPOCH_END, EPOCH_START, STEP
from fulmen.utilities.overrides import may_use_batch

if TYPE_CHECKING:
    from fulmen.trainer.loops.fit import FitLoop


def capture(fit_loop: FitLoop, stopping: bool = False) -> dict[str, Any]:
    """Gather the state of each part. With `stopping`, the position is one from which a longer run goes on."""
    context, epoch_loop, val_loop = fit_loop.context, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop
    progress = dataclasses.replace(context.progress)
    waiting = None if stopping else context.waiting_listeners()
    redoes_step = progress.phase == STEP
    if redoes_step:
        progress.batch, progress.total_batches = progress.batch - 1, progress.total_batches - 1
        progress.phase, progress.is_last_batch = BATCH, False
    hooks_need_batch = progress.phase == BATCH_END and any(map(may_use_batch, waiting or ()))
    epoch_is_trained = progress.phase == EPOCH_END or (progress.phase != EPOCH_START and progress.is_last_batch)
    is_finished = progress.epoch + epoch_is_trained == fit_loop.max_epochs
    inexact = ["it was saved in the middle of a training step, which is done again"] if redoes_step else []
    snapshot = val_loop.snapshot(progress.phase)
    if epoch_loop.store.in_steps and fit_loop.trainer.training:
        context.reports.publish()
    return {
        "progress": dataclasses.asdict(progress),
        "waiting": waiting and [context.hooks.label(it) for it in waiting],
        "inexact": inexact + epoch_loop.train_step.window.unsaved(progress),
        "random": snapshot.random,
        "finished_with_seed": torch.initial_seed() if is_finished else None,
        "data": fit_loop.data.state_dict(refetch=(redoes_step or hooks_need_batch) and epoch_loop.fetches_batches),
        "epoch": epoch_loop.position(with_outputs=hooks_need_batch),
        **epoch_loop.train_step.state_dict(progress),
        "switches": fit_loop.switches.state_dict(val_loop.modes_before),
        "metric_objects": host_copy(metric_states(context.hooks.module, snapshot.metric_updates)),
        "reports": context.reports.state_dict(),
        "validation": val_loop.position(progress.phase, snapshot),
    }
