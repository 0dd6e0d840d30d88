"""Putting a checkpoint together in Lightning's layout, and writing it."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fulmen.callbacks import Checkpoint, EarlyStopping, WeightAveraging
from fulmen.core.hparams import HyperparametersMixin, hparams_to_rebuild, note_constructors_changes
from fulmen.runtime import adapters, buckets, frozen
from fulmen.runtime.ranks import shutdown
from fulmen.storage.checkpoint_io import Stamp, wait_for_writes
from fulmen.storage.migrations import FORMAT_VERSION
from fulmen.storage.secrets import mask_text, mask_tokens_in
from fulmen.storage.stamps import stamp_in
from fulmen.trainer.checkpoints.loop_state import dump_loops
from fulmen.trainer.checkpoints.position import callback_parts, capture
from fulmen.trainer.progress import BATCH_END, EPOCH_END, EPOCH_START
from fulmen.trainer.states import TrainerStatus
from fulmen.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.loops.fit import FitLoop
    from fulmen.trainer.trainer import Trainer

_SECONDS_TO_MEET_AFTER_ERROR = 2
SCALER_KEYS = ("MixedPrecision", "MixedPrecisionPlugin", "NativeMixedPrecisionPlugin", "native_amp_scaling_state")


@dataclasses.dataclass(frozen=True)
class Options:
    """How to save."""

    weights_only: bool = False
    storage_options: Any = None  # for the `CheckpointIO`
    frozen_base: Mapping[str, Any] | None = None  # fingerprints: the frozen weights that still have them are left out
    may_be_alone: bool = False  # whether a rank other than 0 writes the file itself if not all come


def save(trainer: Trainer, path: Any, options: Options) -> Stamp | None:
    """Write a checkpoint, and return its stamp if it is a fit's.

    It holds every rank's position if all call this, and never waits for one that will not.
    """
    with trainer._context.stopwatch.running("saving"):
        return _save(trainer, path, options)


def _save(trainer: Trainer, path: Any, options: Options) -> Stamp | None:
    strategy, weights_only = trainer.strategy, options.weights_only
    try:
        _log_pending_row(trainer.fit_loop)
    except Exception as error:
        if error is not trainer._context.logger_error:
            raise
        rank_zero_warn(f"A logger has failed, and {path} is saved without waiting for it: {mask_text(repr(error))}")
    position = None if weights_only else _position(trainer.fit_loop)
    positions = _positions_of_all_ranks(trainer, position)
    if positions is None and strategy.is_sharded:
        problem = f"Cannot save {path}: the weights are sharded, so every rank must call `save_checkpoint`."
        if not trainer.interrupted:
            raise RuntimeError(problem)
        warnings.warn(problem, stacklevel=4)  # a second error would hide the one that ended the run
        return None
    checkpoint, run = dump(trainer, weights_only, positions or [position]), trainer.fit_loop.context.run
    if options.frozen_base is not None:
        frozen.leave_out(checkpoint, trainer.lightning_module, options.frozen_base)
    frozen.note_thawed(checkpoint, trainer.lightning_module)
    if (stamp := stamp_in(checkpoint)) is not None and run is not None:
        run.note_save(trainer, path, stamp)
    if positions is None and options.may_be_alone and not strategy.is_global_zero:
        with shutdown.postponed():
            strategy.checkpoint_io.save_checkpoint(checkpoint, path)
    else:
        strategy.save_checkpoint(checkpoint, path, storage_options=options.storage_options)
    if trainer.state.status != TrainerStatus.RUNNING:  # no teardown follows that would wait, or report a failure
        wait_for_writes(strategy.checkpoint_io)
    if positions is not None and not trainer.interrupted:
        strategy.barrier("Trainer.save_checkpoint")
    return None if stamp is None else Stamp.of(stamp)


def dump_together(trainer: Trainer) -> dict[str, Any]:
    """On all ranks: what `save` would write."""
    return dump(trainer, False, _positions_of_all_ranks(trainer, _position(trainer.fit_loop)))


def _log_pending_row(loop: FitLoop) -> None:
    """Put this step's or epoch's row on disk before the checkpoint, so that resuming neither loses nor repeats it."""
    waiting = loop.context.waiting_listeners()
    if waiting is not None and all(isinstance(listener, (Checkpoint, EarlyStopping)) for listener in waiting):
        if loop.progress.phase == EPOCH_END:
            loop.update_train_epoch_metrics()
        elif loop.progress.phase == BATCH_END:
            loop.epoch_loop.update_train_step_metrics()
    loop.context.flush_loggers()


def _position(loop: FitLoop) -> dict[str, Any] | None:
    """Where this rank is "now", and if training has stopped, where it "stopped_at"."""
    if loop.resuming is not None:  # saved again before training has gone on
        return {"now": loop.resuming.state, "stopped_at": None} if loop.resuming.state else None
    if loop.data.feed is None and loop.progress.total_batches:  # in other processes, or before it was pickled
        return loop.stopped_at and {"now": loop.stopped_at, "stopped_at": None}
    if loop.stopped_at is not None and loop.stopped_at["progress"]["phase"] == EPOCH_START:
        return {"now": loop.stopped_at, "stopped_at": None}
    return {"now": capture(loop), "stopped_at": loop.stopped_at}


def _positions_of_all_ranks(trainer: Trainer, mine: dict[str, Any] | None) -> list[Any] | None:
    """Each rank's `_position`, or None if a rank does not come. Only a rank that writes gets the others' gradients."""
    strategy, key = trainer.strategy, f"save/{trainer.current_epoch}/{trainer.progress.total_batches}"
    if trainer.interrupted:  # other ranks may be gone or stuck, so no collective may follow
        return strategy.meet(key, mine and {**mine, "failed": True}, _SECONDS_TO_MEET_AFTER_ERROR)
    if mine is None or strategy.world_size == 1:
        return strategy.meet(key, mine)
    light = {moment: it and {**it, "gradients": None if it["gradients"] else {}} for moment, it in mine.items()}
    positions = strategy.meet(key, light)
    if positions is None or not all(it and "failed" not in it for it in positions):
        return positions and [mine if rank == strategy.global_rank else it for rank, it in enumerate(positions)]
    for moment, own in mine.items():
        if any(it[moment] and it[moment]["gradients"] is None for it in positions):
            gathered = strategy._gather_for_writer((own and own["gradients"]) or {})
            for position, gradients in zip(positions, gathered, strict=True):
                position[moment] = position[moment] and {**position[moment], "gradients": gradients}
    return positions


def _extras(trainer: Trainer, positions: list[Any]) -> dict[str, Any]:
    extras: dict[str, Any] = {"format": FORMAT_VERSION, "world_size": trainer.world_size}
    if all(positions):
        extras.update(
            progress=positions[0]["now"]["progress"],
            ranks=[position["now"] for position in positions],
            gradient_order=buckets.recorded_order(trainer.strategy.model),
            callbacks={key: part.state_dict() for key, part in callback_parts(trainer)},
        )
        if all(position["stopped_at"] for position in positions):
            extras["stopped_at"] = [position["stopped_at"] for position in positions]
    return extras


def dump(trainer: Trainer, weights_only: bool, positions: list[Any] | None = None) -> dict[str, Any]:
    """The checkpoint's contents. Without `positions` it resumes as one from Lightning does."""
    strategy, module, datamodule = trainer.strategy, trainer.lightning_module, trainer.datamodule
    hooks = trainer._context.hooks
    checkpoint: dict[str, Any] = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": trainer.dialect.lightning_version,
        "state_dict": strategy.lightning_module_state_dict(),
        "loops": dump_loops(trainer),
    }
    if not weights_only:
        checkpoint["callbacks"] = {it.state_key: state for it in trainer.callbacks if (state := it.state_dict())}
        checkpoint["optimizer_states"] = [strategy.optimizer_state(optimizer) for optimizer in trainer.optimizers]
        checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
        precision = strategy.precision_plugin
        if state := precision.state_dict():
            name = type(precision).__qualname__
            checkpoint[SCALER_KEYS[trainer.dialect.nested_loop_state] if name == SCALER_KEYS[0] else name] = state
        precision.on_save_checkpoint(checkpoint)
        checkpoint["fulmen"] = _extras(trainer, positions or [None])
    if (run := trainer.fit_loop.context.run) is not None:
        checkpoint.setdefault("fulmen", {"format": FORMAT_VERSION})["run"] = run.stamp(trainer, not weights_only)
    if described := adapters.describe(module):
        checkpoint.setdefault("fulmen", {"format": FORMAT_VERSION})[adapters.KEY] = described
    for owner in (module, datamodule):
        if isinstance(owner, HyperparametersMixin) and owner.hparams:
            checkpoint.update(_hyperparameters(owner))
    if datamodule is not None and (state := hooks.on(datamodule, "state_dict")):
        checkpoint[type(datamodule).__qualname__] = state
    if not weights_only:
        hooks.on_callbacks("on_save_checkpoint", checkpoint)
    elif trainer.fit_loop.is_training:
        checkpoint["state_dict"] = _averaged(trainer, checkpoint["state_dict"])
    hooks.on_module("on_save_checkpoint", checkpoint)
    if trainer.dialect.old_hooks and hasattr(datamodule, "on_save_checkpoint"):  # until 1.7
        hooks.on(datamodule, "on_save_checkpoint", checkpoint)
    return checkpoint


def _averaged(trainer: Trainer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """The weights that validation sees. A file of weights alone passes through no callback's hook."""
    entries = {"state_dict": state_dict}
    for callback in trainer.callbacks:
        if isinstance(callback, WeightAveraging):
            callback.on_save_checkpoint(trainer, trainer.lightning_module, entries)
    return entries["state_dict"]


def _hyperparameters(owner: Any) -> dict[str, Any]:
    entries = {owner.CHECKPOINT_HYPER_PARAMS_NAME: owner._hparams_name} if "_hparams_name" in vars(owner) else {}
    if isinstance(owner.hparams, dict):
        note_constructors_changes(owner)  # a data module's
        return entries | {owner.CHECKPOINT_HYPER_PARAMS_KEY: mask_tokens_in(hparams_to_rebuild(owner))}
    return entries | {
        owner.CHECKPOINT_HYPER_PARAMS_KEY: mask_tokens_in(owner.hparams),
        owner.CHECKPOINT_HYPER_PARAMS_TYPE: type(owner.hparams),
    }
