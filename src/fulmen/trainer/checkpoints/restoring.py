"""Restoring a checkpoint, whole or in part."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from fulmen._torch.private import has_stateful_comm_hook
from fulmen.callbacks import ModelCheckpoint
from fulmen.runtime import buckets, fingerprints, frozen
from fulmen.runtime.precision import DTYPES
from fulmen.storage.migrations import upgraded
from fulmen.trainer.checkpoints import resume
from fulmen.trainer.checkpoints.loop_state import load_tallies, read_progress
from fulmen.trainer.checkpoints.position import callback_parts
from fulmen.trainer.checkpoints.saving import SCALER_KEYS
from fulmen.utilities.exceptions import MisconfigurationException, check_choice
from fulmen.utilities.overrides import accepted
from fulmen.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

PARTS = ("weights", "optimizers", "schedulers", "progress", "data", "callbacks")


def check_parts(restore: Collection[str] | str | None) -> frozenset[str]:
    """The parts that `fit(restore=...)` names."""
    parts = PARTS if restore is None else [restore] if isinstance(restore, str) else restore
    for part in parts:
        check_choice("restore", part, PARTS, ValueError)
    if "data" in parts and "progress" not in parts:
        raise ValueError("restore has 'data' but not 'progress'. A position in the data needs the counters too.")
    return frozenset(parts)


def restore_weights_of(trainer: Trainer, path: Any, weights_only: bool | None) -> None:
    """Load the weights of another file than the run's `ckpt_path`."""
    load = trainer.strategy.load_checkpoint
    _restore_weights(trainer, load(path, **accepted(load, weights_only=weights_only)), path)


def _restore_weights(trainer: Trainer, checkpoint: dict[str, Any], path: Any) -> None:
    module = trainer.lightning_module
    if "state_dict" not in checkpoint:
        raise KeyError(f"{path} has no 'state_dict', so no Trainer wrote it. Use `load_state_dict`.")
    frozen.fill_in(checkpoint, module, path, module.strict_loading)
    trainer._context.hooks.on_module("on_load_checkpoint", checkpoint)
    if trainer.precision == "64-true" and not trainer.strategy.restore_checkpoint_after_setup:
        trainer.precision_plugin.convert_module(module)  # now, or the weights would be rounded to float32
    trainer.strategy.load_model_state_dict(checkpoint, strict=module.strict_loading)


def _note_weights_as_built(trainer: Trainer, checkpoint: dict[str, Any], parts: frozenset[str]) -> None:
    """A run may take up `save_trainable_only` as it resumes. What it had trained and then frozen is not its base."""
    states = (checkpoint.get("callbacks") or {}) if "callbacks" in parts else {}
    for saver in trainer.callbacks:
        if isinstance(saver, ModelCheckpoint) and saver.lacks_base(states.get(saver.state_key) or {}):
            is_cast = trainer.precision in ("16-true", "bf16-true", "64-true")
            dtype = DTYPES[trainer.precision] if is_cast else None
            saver.limit_base(fingerprints.of_all(trainer.lightning_module, dtype))


def restore_modules(trainer: Trainer, checkpoint: dict[str, Any], parts: frozenset[str]) -> None:
    """Restore what must be in place before the optimizers are built."""
    hooks, datamodule = trainer._context.hooks, trainer.datamodule
    fitting = trainer.state.fn == "fit"
    if "weights" in parts:
        if fitting and "progress" in parts:
            _note_weights_as_built(trainer, checkpoint, parts)
        _restore_weights(trainer, checkpoint, trainer.ckpt_path)
    if "data" in parts and trainer.dialect.old_hooks and hasattr(datamodule, "on_load_checkpoint"):  # until 1.7
        hooks.on(datamodule, "on_load_checkpoint", checkpoint)
    if "data" in parts and datamodule is not None and type(datamodule).__qualname__ in checkpoint:
        hooks.on(datamodule, "load_state_dict", checkpoint[type(datamodule).__qualname__])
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
        keys = [type(precision).__qualname__, *(SCALER_KEYS if getattr(precision, "scaler", None) else ())]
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
    for key, part in callback_parts(trainer) if "callbacks" in parts else ():
        if key in extras["callbacks"]:
            part.load_state_dict(extras["callbacks"][key])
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
