"""`migrate_checkpoint`: from an older Lightning's layout to a newer one's. Our loader needs none of it."""

import re
from collections.abc import Callable
from typing import Any

from fulmen.dialect import current_dialect
from fulmen.utilities.rank_zero import rank_zero_warn
from fulmen.utilities.warnings import PossibleUserWarning

Checkpoint = dict[str, Any]

_VERSION = "pytorch-lightning_version"
_BATCH_STAGES, _STEP_STAGES = ("ready", "started", "processed", "completed"), ("ready", "completed")
_AUTOMATIC, _MANUAL = "epoch_loop.batch_loop.optimizer_loop.", "epoch_loop.batch_loop.manual_loop."
_EARLIEST_KEYS = {
    "checkpoint_callback_best_model_score": ("ModelCheckpoint", "best_model_score"),
    "checkpoint_callback_best_model_path": ("ModelCheckpoint", "best_model_path"),
    "checkpoint_callback_best": ("ModelCheckpoint", "best_model_score"),
    "early_stop_callback_wait": ("EarlyStopping", "wait_count"),
    "early_stop_callback_patience": ("EarlyStopping", "patience"),
}


def _zeros(stages: tuple[str, ...]) -> dict[str, Any]:
    return {"total": dict.fromkeys(stages, 0), "current": dict.fromkeys(stages, 0)}


def _group_callback_states(checkpoint: Checkpoint) -> None:
    states = checkpoint["callbacks"] = checkpoint.get("callbacks") or {}
    for key, (callback, name) in _EARLIEST_KEYS.items():
        if (value := checkpoint.pop(key, None)) is not None:
            states.setdefault(callback, {})[name] = value


def _move_counters_into_loops(checkpoint: Checkpoint) -> None:
    fit = checkpoint.setdefault("loops", {}).setdefault("fit_loop", {})
    optimizer = {"step": _zeros(_STEP_STAGES), "zero_grad": _zeros(("ready", "started", "completed"))}
    parts = (
        "",
        "epoch_loop.batch_loop.",
        _AUTOMATIC,
        _MANUAL,
        "epoch_loop.val_loop.",
        "epoch_loop.val_loop.epoch_loop.",
    )
    empty: dict[str, Any] = {f"{part}state_dict": {} for part in parts} | {
        "epoch_progress": _zeros(_BATCH_STAGES),
        "epoch_loop.state_dict": {"_batches_that_stepped": 0},
        "epoch_loop.batch_progress": _zeros(_BATCH_STAGES) | {"is_last_batch": False},
        "epoch_loop.scheduler_progress": _zeros(_STEP_STAGES),
        "epoch_loop.val_loop.dataloader_progress": _zeros(_STEP_STAGES),
        "epoch_loop.val_loop.epoch_loop.batch_progress": _zeros(_BATCH_STAGES) | {"is_last_batch": False},
        f"{_AUTOMATIC}optim_progress": {"optimizer": optimizer, "optimizer_position": 0},
        f"{_MANUAL}optim_step_progress": _zeros(_STEP_STAGES),
    }
    fit.update(empty | fit)
    fit["epoch_progress"]["current"]["completed"] = checkpoint["epoch"]
    for steps in (fit[f"{_AUTOMATIC}optim_progress"]["optimizer"]["step"], fit[f"{_MANUAL}optim_step_progress"]):
        steps["total"]["completed"] = checkpoint["global_step"]


def _add_logger_step(checkpoint: Checkpoint) -> None:
    state = checkpoint["loops"]["fit_loop"]["epoch_loop.state_dict"]
    state.setdefault("_batches_that_stepped", checkpoint["global_step"])


def _shorten_state_keys(checkpoint: Checkpoint) -> None:
    """`save_on_train_epoch_end` left ModelCheckpoint's key. Where two states would then share one, all keep theirs."""
    states = checkpoint.get("callbacks", {})
    shorter = {}
    for key, state in states.items():
        for value in (None, True, False) if isinstance(key, str) and key.startswith("ModelCheckpoint") else ():
            key = key.replace(f", 'save_on_train_epoch_end': {value}", "")
        shorter[key] = state
    if states and len(shorter) == len(states):
        checkpoint["callbacks"] = shorter


def _flatten_loops(checkpoint: Checkpoint) -> None:
    checkpoint.pop("amp_scaling_state", None)  # Apex's
    loops = checkpoint.get("loops", {})
    fit = loops.get("fit_loop", {})
    fit.pop("epoch_loop.batch_loop.state_dict", None)
    fit.get(f"{_AUTOMATIC}optim_progress", {}).pop("optimizer_position", None)
    for old, new in ((_AUTOMATIC, "epoch_loop.automatic_optimization."), (_MANUAL, "epoch_loop.manual_optimization.")):
        fit.update({key.replace(old, new): fit.pop(key) for key in list(fit) if key.startswith(old)})
    for loop in (state for name, state in loops.items() if name != "fit_loop"):
        loop.pop("dataloader_progress", None)
        loop.pop("epoch_loop.state_dict", None)
        if "epoch_loop.batch_progress" in loop:
            loop["batch_progress"] = loop.pop("epoch_loop.batch_progress")


_MIGRATIONS: dict[str, Callable[[Checkpoint], None]] = {
    "0.10.0": _group_callback_states,
    "1.6.0": _move_counters_into_loops,
    "1.6.5": _add_logger_step,
    "1.9.0": _shorten_state_keys,
    "2.0.0": _flatten_loops,
}


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def migrate_checkpoint(
    checkpoint: Checkpoint, target_version: str | None = None
) -> tuple[Checkpoint, dict[str, list[str]]]:
    """Bring a checkpoint up to a version's layout, in place. Also returns the steps that were taken, by version."""
    saved, current = checkpoint[_VERSION], current_dialect().lightning_version
    if _release(saved) > _release(current):
        rank_zero_warn(f"The checkpoint is from Lightning {saved}, after {current}.", category=PossibleUserWarning)
        return checkpoint, {}
    applied = {}
    for version, migrate in _MIGRATIONS.items():
        if _release(saved) < _release(version) <= _release(target_version or current):
            migrate(checkpoint)
            applied[version] = [migrate.__name__]
    if saved != current:
        checkpoint.setdefault(f"legacy_{_VERSION}", saved)
    checkpoint[_VERSION] = current
    return checkpoint, applied
