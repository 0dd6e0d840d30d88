"""Putting a checkpoint together in Lightning's layout, and restoring one."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from fulmen._torch import has_stateful_comm_hook
from fulmen.callbacks import Checkpoint, EarlyStopping
from fulmen.core.hparams import HyperparametersMixin
from fulmen.runtime import buckets, frozen
from fulmen.runtime.ranks import shutdown
from fulmen.storage.checkpoint_io import wait_for_writes
from fulmen.storage.migrations import FORMAT_VERSION, upgraded
from fulmen.storage.stamps import stamp_in
from fulmen.trainer.progress import BATCH_END, EPOCH_END, EPOCH_START
from fulmen.trainer.resuming import resume
from fulmen.trainer.resuming.loop_state import dump_loops, load_tallies, read_progress
from fulmen.trainer.resuming.position import capture
from fulmen.trainer.states import TrainerStatus
from fulmen.utilities.exceptions import MisconfigurationException, check_choice
from fulmen.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.loops.fit import FitLoop
    from fulmen.trainer.trainer import Trainer

PARTS = ("weights", "optimizers", "schedulers", "progress", "data", "callbacks")
_SECONDS_TO_MEET_AFTER_ERROR = 2
_SCALER_KEYS = ("MixedPrecision", "MixedPrecisionPlugin", "NativeMixedPrecisionPlugin", "native_amp_scaling_state")


def check_parts(restore: Collection[str] | str | None) -> frozenset[str]:
    """The parts that `fit(restore=...)` names."""
    parts = PARTS if restore is None else [restore] if isinstance(restore, str) else restore
    for part in parts:
        check_choice("restore", part, PARTS, ValueError)
    if "data" in parts and "progress" not in parts:
        raise ValueError("restore has 'data' but not 'progress'. A position in the data needs the counters too.")
    return frozenset(parts)


def save(trainer: Trainer, path: Any, weights_only: bool, storage_options: Any, may_be_alone: bool = False) -> None:
    """Write a checkpoint. It holds every rank's position if all call this, and never waits for one that will not.

    With `may_be_alone`, a rank other than 0 writes the file itself if not all come.
    """
    strategy = trainer.strategy
    _log_pending_row(trainer.fit_loop)
    position = None if weights_only else _position(trainer.fit_loop)
    positions = _positions_of_all_ranks(trainer, position)
    if positions is None and strategy.is_sharded:
        problem = f"Cannot save {path}: the weights are sharded, so every rank must call `save_checkpoint`."
        if not trainer.interrupted:
            raise RuntimeError(problem)
        warnings.warn(problem, stacklevel=3)  # a second error would hide the one that ended the run
        return
    checkpoint, run = dump(trainer, weights_only, positions or [position]), trainer.fit_loop.context.run
    for saver in trainer.checkpoint_callbacks:
        saver._trim(trainer, checkpoint, path)
    if run is not None and (stamp := stamp_in(checkpoint)) is not None:
        run.note_save(trainer, path, stamp)
    if positions is None and may_be_alone and not strategy.is_global_zero:
        with shutdown.postponed():
            strategy.checkpoint_io.save_checkpoint(checkpoint, path)
    else:
        strategy.save_checkpoint(checkpoint, path, storage_options=storage_options)
    if trainer.state.status != TrainerStatus.RUNNING:  # no teardown follows that would wait, or report a failure
        wait_for_writes(strategy.checkpoint_io)
    if positions is not None and not trainer.interrupted:
        strategy.barrier("Trainer.save_checkpoint")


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
    if loop.data.feed is None and loop.progress.total_batches:  # the training happened in other processes
        return None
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
        exact = [it for it in trainer.callbacks if hasattr(it, "_exact_state")]
        extras.update(
            progress=positions[0]["now"]["progress"],
            ranks=[position["now"] for position in positions],
            gradient_order=buckets.recorded_order(trainer.strategy.model),
            callbacks={it.state_key: it._exact_state(trainer) for it in exact},  # type: ignore[attr-defined]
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
            checkpoint[_SCALER_KEYS[trainer.dialect.nested_loop_state] if name == _SCALER_KEYS[0] else name] = state
        precision.on_save_checkpoint(checkpoint)
        checkpoint["fulmen"] = _extras(trainer, positions or [None])
    if (run := trainer.fit_loop.context.run) is not None:
        checkpoint.setdefault("fulmen", {"format": FORMAT_VERSION})["run"] = run.stamp(trainer, not weights_only)
    for owner in (module, datamodule):
        if isinstance(owner, HyperparametersMixin) and owner.hparams:
            checkpoint.update(_hyperparameters(owner))
    if datamodule is not None and (state := hooks.on(datamodule, "state_dict")):
        checkpoint[type(datamodule).__qualname__] = state
    if not weights_only:
        hooks.on_callbacks("on_save_checkpoint", checkpoint)
    hooks.on_module("on_save_checkpoint", checkpoint)
    return checkpoint


def _hyperparameters(owner: Any) -> dict[str, Any]:
    entries = {owner.CHECKPOINT_HYPER_PARAMS_NAME: owner._hparams_name} if "_hparams_name" in vars(owner) else {}
    if isinstance(owner.hparams, dict):
        return entries | {owner.CHECKPOINT_HYPER_PARAMS_KEY: dict(owner.hparams)}
    return entries | {
        owner.CHECKPOINT_HYPER_PARAMS_KEY: owner.hparams,
        owner.CHECKPOINT_HYPER_PARAMS_TYPE: type(owner.hparams),
    }


def restore_modules(trainer: Trainer, checkpoint: dict[str, Any], parts: frozenset[str]) -> None:
    """Restore what must be in place before the optimizers are built."""
    hooks, module, datamodule = trainer._context.hooks, trainer.lightning_module, trainer.datamodule
    if "weights" in parts:
        if "state_dict" not in checkpoint:
            raise KeyError(f"{trainer.ckpt_path} has no 'state_dict', so no Trainer wrote it. Use `load_state_dict`.")
        frozen.fill_in(checkpoint, module, trainer.ckpt_path, module.strict_loading)
        hooks.on_module("on_load_checkpoint", checkpoint)
        trainer.strategy.load_model_state_dict(checkpoint, strict=module.strict_loading)
    if "data" in parts and datamodule is not None and type(datamodule).__qualname__ in checkpoint:
        hooks.on(datamodule, "load_state_dict", checkpoint[type(datamodule).__qualname__])
    fitting = trainer.state.fn == "fit"
    is_wanted = "callbacks" in parts and (fitting or trainer.dialect.restores_callbacks_for_evaluation)
    if not is_wanted or checkpoint.get("callbacks") is None:
        return
    states = checkpoint["callbacks"]
    keys = [key for callback in trainer.callbacks for key in (callback.state_key, type(callback).__name__)]
    if fitting and (unclaimed := [key for key in states if key not in keys]):
        rank_zero_warn(f"The checkpoint has the state of callbacks that this Trainer lacks: {unclaimed}.")
    hooks.on_callbacks("on_load_checkpoint", checkpoint)
    for callback in trainer.callbacks:
        if state := states.get(callback.state_key, states.get(type(callback).__name__)):
            callback.load_state_dict(state)


def restore_training(trainer: Trainer, checkpoint: dict[str, Any], parts: frozenset[str]) -> None:
    """Restore the optimizers and schedulers, and have the fit loop take up from the checkpoint's position."""
    strategy = trainer.strategy
    wanted: dict[str, tuple[str, list[Any]]] = {
        "optimizers": ("optimizer_states", trainer.optimizers),
        "schedulers": ("lr_schedulers", trainer.lr_scheduler_configs),
    }
    for part, (key, present) in wanted.items():
        if part in parts and key not in checkpoint:
            raise KeyError(
                f"{trainer.ckpt_path} has no {key!r}; it may have been saved with save_weights_only=True. To train on"
                " from its weights, call `fit(..., restore=['weights'])`."
            )
        if part in parts and len(checkpoint[key]) != len(present):
            rank_zero_warn(
                f"The checkpoint has the state of {len(checkpoint[key])} {part}, and this run has {len(present)}."
            )
    if "optimizers" in parts:
        precision = strategy.precision_plugin
        precision.on_load_checkpoint(checkpoint)
        keys = [type(precision).__qualname__, *(_SCALER_KEYS if getattr(precision, "scaler", None) else ())]
        if (key := next((key for key in keys if key in checkpoint), "")) != "":
            precision.load_state_dict(checkpoint[key])
        if strategy.lightning_restore_optimizer:
            strategy.load_optimizer_state_dict(checkpoint)
    for config, state in zip(
        trainer.lr_scheduler_configs, checkpoint["lr_schedulers"] if "schedulers" in parts else (), strict=False
    ):
        config.scheduler.load_state_dict(state)
    if "progress" in parts:
        loops = checkpoint.get("loops") or {}
        load_tallies(trainer.fit_loop, loops.get("fit_loop") or {})
        for name in ("fit_loop", "validate_loop", "test_loop", "predict_loop"):
            if getattr(loop := getattr(trainer, name), "restores_itself", False) and name in loops:
                loop.load_state_dict(loops[name])
        trainer.fit_loop.resuming = _resume(trainer, checkpoint, parts)
        if -1 != (trainer.max_epochs or -1) < trainer.current_epoch:
            raise MisconfigurationException(
                f"The checkpoint is at epoch {trainer.current_epoch}, past max_epochs={trainer.max_epochs}. Raise it."
            )


def _resume(trainer: Trainer, checkpoint: dict[str, Any], parts: frozenset[str]) -> resume.Resume:
    extras = upgraded(checkpoint.get("fulmen") or {})
    ranks = extras.get("ranks")
    # Programs restart the counters by editing or deleting Lightning's entries, which then overrule ours.
    lightnings = read_progress(checkpoint, trainer)
    edited = ranks and ("loops" not in checkpoint or lightnings.global_step != extras["progress"]["global_step"])
    if not ranks or edited or "data" not in parts or resume.is_new_phase(ranks, trainer.world_size):
        own_states = (checkpoint.get("loops") or {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader")
        return resume.Resume(trainer.fit_loop, lightnings, own_states if "data" in parts else None)
    for callback in trainer.callbacks if "callbacks" in parts else ():
        if callback.state_key in extras["callbacks"] and hasattr(callback, "_resume_exactly"):
            callback._resume_exactly(trainer, extras["callbacks"][callback.state_key])
    buckets.restore_order(trainer.strategy.model, extras.get("gradient_order", []))
    goes_on = not trainer.should_stop and not -1 != trainer.fit_loop.max_steps <= checkpoint["global_step"]
    if "stopped_at" in extras and goes_on:
        ranks = extras["stopped_at"]
    if "optimizers" not in parts:
        ranks = [{**rank, "gradients": {}} for rank in ranks]
    inexact = []
    if len(ranks) != extras["world_size"]:
        ranks, inexact = (
            _as_if_from_all(ranks[0], extras["world_size"]),
            ["only one of its ranks took part in saving it"],
        )
    if has_stateful_comm_hook(trainer.strategy.model):
        inexact.append("the state of DDP's communication hook is not saved")
    if getattr(trainer.strategy.model, "static_graph", False) is True and trainer.world_size > 2:
        inexact.append("with static_graph=True, DDP adds up the ranks' gradients in another order at first")
    return resume.ExactResume(trainer.fit_loop, ranks, inexact)


def _as_if_from_all(state: dict[str, Any], world_size: int) -> list[dict[str, Any]]:
    """Ranks move through their data together, so one's position stands for all. Its sums must count only once."""
    return [state] + [{**state, "epoch": {**state["epoch"], "logged": []}, "metric_objects": {}}] * (world_size - 1)
