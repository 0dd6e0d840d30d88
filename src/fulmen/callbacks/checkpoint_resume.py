"""What a `ModelCheckpoint` needs beyond its `state_dict` to go on exactly where it was."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from fulmen.callbacks.checkpoint_files import copy_checkpoint
from fulmen.storage import files, stamps

if TYPE_CHECKING:
    from fulmen.callbacks.model_checkpoint import ModelCheckpoint
    from fulmen.trainer.trainer import Trainer

# By their keys in a checkpoint, the attributes that say how far the schedule is, and those that name files.
_SCHEDULE = {
    "step_saved": "_last_global_step_saved",
    "batches_saved": "_batches_saved",
    "waits_for_validation": "_defer_save_until_validation",
    "step_checked": "_step_checked",
    "epoch_checked": "_epoch_checked",
    "scored_at": "_scored_at",
    "ended_at": "_ended_at",
}
_FILES = {
    "path_saved": "_last_checkpoint_saved",
    "path_unranked": "_unranked_path",
    "path_rescued": "_rescue_path",
    "current_score": "current_score",
}


class LatestSave:
    """How far the callback had come with the save that wrote the checkpoint. Older files lack some keys."""

    def __init__(self, saver: ModelCheckpoint, trainer: Trainer) -> None:
        self.saver, self.trainer = saver, trainer

    def state_dict(self) -> dict[str, Any]:
        saver = self.saver
        state = {key: getattr(saver, name) for key, name in (_SCHEDULE | _FILES).items()}
        path, step = saver._newest or ("", None)
        extra = {"path_displaced": saver._displaced, "path_newest": path, "step_of_newest": step}
        return state | extra | {"folder": saver.dirpath, "paths_named": list(saver._named)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saver, trainer = self.saver, self.trainer
        is_same_folder = state["folder"] == saver.dirpath
        names = _SCHEDULE | _FILES if is_same_folder else _SCHEDULE
        vars(saver).update({name: state[key] for key, name in names.items() if key in state})
        if not is_same_folder:
            return
        saver._named, saver._displaced = tuple(state.get("paths_named", ())), ""
        saver._newest = (state["path_newest"], state["step_of_newest"]) if state.get("path_newest") else None
        saver._note_named_file(trainer)
        resumed = str(trainer.ckpt_path)
        stamp = saver._stamp(trainer, resumed, together=True)
        if stamp is not None and stamp.run_id != trainer.run_id:
            return
        if stamp is not None and trainer.named_ckpt_path is None:
            saver._resumed_order = stamp.order
        self._finish(state["path_saved"], state["path_displaced"], resumed)

    def _finish(self, saved: str, displaced: str, resumed: str) -> None:
        """The run that saved may have died before it renewed "last", or deleted the old file."""
        saver, trainer = self.saver, self.trainer
        is_its_file = saved == resumed or (files.is_local(saved) and os.path.realpath(resumed) == saved)
        if not is_its_file:
            return
        if saver.save_last and saved != saver.last_model_path:
            last = saver.last_model_path = saver._last_path(trainer, {})
            if trainer.strategy.broadcast(trainer.is_global_zero and _is_behind(last, saved)):
                if saver.save_last == "link":
                    saver._link_checkpoint(trainer, saved, last)
                elif trainer.is_global_zero and (files.is_local(saved) or not files.is_dir(saved)):
                    copy_checkpoint(saved, last)
            saver._release([last])
        if displaced and saver.file_exists(displaced, trainer) and saver._may_remove(trainer, displaced, saved):
            saver._remove_checkpoint(trainer, displaced)


def _is_behind(path: str, other: str) -> bool:
    stamp, others = stamps.read_stamp(path), stamps.read_stamp(other)
    if stamp is not None and others is not None:
        return stamp["order"] < others["order"]
    return not files.exists(path) or files.modified(path) < files.modified(other)
