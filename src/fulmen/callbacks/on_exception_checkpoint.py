"""Saving a checkpoint when a run fails."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from fulmen.callbacks.model_checkpoint import Checkpoint
from fulmen.storage import files, stamps
from fulmen.storage.run_records import whole_path

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


class OnExceptionCheckpoint(Checkpoint):
    """Saves `dirpath/filename.ckpt` on an exception, and removes it when that run's fit ends well."""

    FILE_EXTENSION = ".ckpt"

    def __init__(self, dirpath: str | os.PathLike, filename: str = "on_exception") -> None:
        super().__init__()
        if not filename:
            raise ValueError("`filename` is empty: give the file a name, without its extension.")
        self.dirpath = dirpath
        self.filename = filename

    @property
    def ckpt_path(self) -> str:
        """The file's path."""
        return files.join(self.dirpath, self.filename + self.FILE_EXTENSION)

    def on_exception(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        trainer.save_checkpoint(self.ckpt_path)

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.interrupted or trainer.state.fn != "fit":
            return
        stamp, named = stamps.read_stamp(self.ckpt_path), trainer.named_ckpt_path
        is_named = named is not None and whole_path(named) == whole_path(self.ckpt_path)
        if not is_named and (stamp is None or stamp["id"] == trainer.run_id):
            trainer.strategy.remove_checkpoint(self.ckpt_path)
