"""Finding the file that a `ckpt_path` means."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from fulmen.callbacks import ModelCheckpoint
from fulmen.runtime.environments import SLURMEnvironment
from fulmen.storage import files
from fulmen.storage.serialization import DamagedCheckpointError
from fulmen.trainer import preemption
from fulmen.utilities.exceptions import did_you_mean
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def best_path(trainer: Trainer) -> str:
    callback = trainer.checkpoint_callback
    if path := getattr(callback, "best_model_path", ""):
        return path
    why = (
        "checkpointing is off"
        if callback is None
        else "fast_dev_run saves none"
        if trainer.fast_dev_run
        else "none was saved"
    )
    raise ValueError(f"There is no best checkpoint: {why}. Pass the model, or the path of a checkpoint.")


def _last_paths(trainer: Trainer) -> list[str]:
    """If a "last" checkpoint exists: every full checkpoint beside it, newest first."""
    lasts, others = set(), set()
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint):
            lasts |= {callback.last_model_path, *callback._find_last_checkpoints(trainer)}
            others |= set() if callback.save_weights_only else set(callback._saved_files())
        else:
            lasts.add(getattr(callback, "ckpt_path", ""))
    lasts = {path for path in lasts if path and files.exists(path)}
    found = [path for path in lasts | others if files.exists(path)] if lasts else []
    return sorted(found, key=lambda path: (files.modified(path), path in lasts), reverse=True)


def _candidates(trainer: Trainer, ckpt_path: Any) -> list[Any]:
    if ckpt_path is None and not (trainer.state.fn == "fit" and SLURMEnvironment.detect()):
        return []
    if ckpt_path == "best":
        return [best_path(trainer)]
    if ckpt_path in (None, "hpc"):
        if (paths := list(preemption.requeue_checkpoints(trainer.default_root_dir).values())) or ckpt_path is None:
            return paths
        raise ValueError(f"ckpt_path='hpc', but {trainer.default_root_dir} has no checkpoint of a requeued job.")
    if ckpt_path != "last":
        return [ckpt_path]
    preemption.return_to_preempted_folders(trainer)
    paths = trainer.strategy.broadcast(_last_paths(trainer) if trainer.is_global_zero else None)
    if not paths:
        say = rank_zero_info if trainer.state.fn == "fit" else rank_zero_warn
        say("There is no last checkpoint, so none is loaded. `ModelCheckpoint(save_last=True)` keeps one.")
    return paths


def load(trainer: Trainer, ckpt_path: Any, weights_only: bool | None) -> tuple[Any, dict[str, Any] | None]:
    """The path and the contents of the checkpoint that is meant, or None for both."""
    damage: list[DamagedCheckpointError] = []
    for path in _candidates(trainer, ckpt_path):
        if files.is_local(path) and not files.exists(path):
            folder, name = os.path.split(str(path))
            nearest = did_you_mean(name, [*files.listdir(folder or "."), "best", "last"])
            raise FileNotFoundError(f"ckpt_path={str(path)!r} does not exist.{nearest}")
        try:
            checkpoint = trainer.strategy.load_checkpoint(
                path, **({} if weights_only is None else {"weights_only": weights_only})
            )
        except DamagedCheckpointError as error:
            damage.append(error)
            continue
        if damage:
            rank_zero_warn(f"{' '.join(map(str, damage))} The newest intact one, {path}, is used instead.")
        rank_zero_info(f"Restoring {path}")
        return path, checkpoint
    if damage:
        raise damage[0]
    return None, None
