"""Private members that other packages use in their subclasses, and fulmen does not.

Each class here holds what our class of the same name declares as `Lent`. None is ever built.
"""

from typing import Any

from fulmen.storage import files
from fulmen.trainer import run


class ModelCheckpoint:
    @property
    def _fs(self: Any) -> Any:
        return files.get_filesystem(self.dirpath or "")

    def _find_last_checkpoints(self: Any, trainer: object) -> set[str]:
        return self.last_files()


class ExperimentWriter:
    @property
    def _fs(self: Any) -> Any:
        return files.get_filesystem(self.log_dir)


class FolderLogger:
    @property
    def _fs(self: Any) -> Any:
        return files.get_filesystem(self._root_dir)

    @property
    def _save_dir(self: Any) -> str:
        return self._root_dir


class DDPStrategy:
    def _register_ddp_hooks(self: Any) -> None:
        """For a subclass that builds the wrapper itself. One from `setup_module` has its hook already."""
        self._register_comm_hook(self.model)


class PrivateMembers:
    @property
    def _evaluation_loop(self: Any) -> Any:
        return self.test_loop if self.state.fn == "test" else self._validation_loop

    def _teardown(self: Any) -> None:
        run.release(self, self._context)


class TrainingEpochLoop:
    def update_lr_schedulers(self: Any, interval: str, update_plateau_schedulers: bool) -> None:
        self.train_step.step_schedulers(interval, update_plateau_schedulers)

    def _accumulated_batches_reached(self: Any) -> bool:
        return self.train_step.window.is_full()

    def _num_ready_batches_reached(self: Any) -> bool:
        return self.progress.is_last_batch
