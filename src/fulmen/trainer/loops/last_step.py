"""The end of a fit is saved wherever it falls, and with `validate_at_end=True` it is validated first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fulmen.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from fulmen.runtime import fingerprints
from fulmen.trainer.progress import EPOCH_START
from fulmen.trainer.runs import agent
from fulmen.trainer.stopping import preemption

if TYPE_CHECKING:
    from fulmen.trainer.checkpoints.resume import Resume
    from fulmen.trainer.loops.fit import FitLoop
    from fulmen.trainer.trainer import Trainer


def _savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [it for it in trainer.callbacks if isinstance(it, ModelCheckpoint)]


def is_last_step(loop: FitLoop) -> bool:
    """Whether the limits, or a request to stop, will let no batch follow the latest one."""
    return loop.done or (loop.progress.is_last_batch and loop.progress.epoch + 1 == loop.max_epochs)


def validate_last_step(loop: FitLoop) -> None:
    if loop.validates and loop.epoch_loop.validated_after != loop.progress.total_batches:
        loop.note_stop()  # a longer run goes on from before this validation, which it would not have had
        loop.epoch_loop.validate_counted_batch()


def validate_after_epochs(loop: FitLoop) -> None:
    """Once the epochs are over. A stop that the last epoch's closing hooks asked for is only known now."""
    progress = loop.progress
    if progress.phase == EPOCH_START:  # or else a hook has raised StopIteration
        progress.epoch -= 1  # logs and file names belong to the epoch of the step
        validate_last_step(loop)
        progress.epoch, progress.phase = progress.epoch + 1, EPOCH_START


def end_is_unsaved(trainer: Trainer) -> bool:
    """For a resumed run with nothing left to train: whether it was killed before all had saved its end."""
    return trainer.named_ckpt_path is None and any(saver.owes_end(trainer) for saver in _savers(trainer))


def save_end(loop: FitLoop) -> None:
    """Before `on_train_end`, whose hooks may put other weights in the place of those that a longer run needs."""
    for saver in _savers(loop.trainer) if loop.progress.total_batches else ():
        saver.save_end(loop.trainer, loop.progress.epoch - (loop.progress.phase == EPOCH_START))
    if agent.will_restart() and _savers(loop.trainer) and not loop.trainer.fast_dev_run:
        is_saved = loop.context.run.step_saved_in_full == loop.progress.global_step
        if not loop.context.strategy.broadcast(is_saved):  # a restart would train this fit's last epochs again
            preemption.save_resume_point(loop.trainer, together=True)


def end_on_average(trainer: Trainer, resuming: Resume) -> None:
    """For a finished run that is started again: put in the averages, as its `on_train_end` did."""
    averages = [it for it in trainer.callbacks if isinstance(it, (StochasticWeightAveraging, WeightAveraging))]
    if any(isinstance(it, StochasticWeightAveraging) and it._renews_at_end(trainer) for it in averages):
        resuming.prepare_last_pass()
    with saving_changed_weights(trainer) if averages and not trainer.named_ckpt_path else contextlib.nullcontext():
        for callback in averages:
            callback._end_on_average(trainer, trainer.lightning_module)


@contextlib.contextmanager
def saving_changed_weights(trainer: Trainer) -> Iterator[None]:
    """Around `on_train_end`, whose hooks may put in an average. That of `WeightAveraging` is in every checkpoint."""
    module, callbacks = trainer.lightning_module, trainer.callbacks
    may_change = any(isinstance(it, StochasticWeightAveraging) or _has_users_hook(it) for it in (module, *callbacks))
    is_watched = may_change and not any(isinstance(it, WeightAveraging) for it in callbacks)
    before = fingerprints.of_all(module) if is_watched and _savers(trainer) and not trainer.fast_dev_run else None
    yield
    has_changed = before is not None and before != fingerprints.of_all(module)
    if before is not None and trainer.strategy.reduce_boolean_decision(has_changed, all=False):
        any(saver.save_changed_weights(trainer) for saver in _savers(trainer))
        loop = trainer.fit_loop
        if loop.stopped_at is not None and loop.stopped_at["progress"]["is_last_batch"]:
            loop.stopped_at = None  # or resuming from a later save would validate these weights as that step's


def _has_users_hook(owner: Any) -> bool:
    hook = owner.on_train_end
    return hook is not None and not str(getattr(hook, "__module__", "")).startswith("fulmen.")
