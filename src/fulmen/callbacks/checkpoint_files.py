"""The files of a `ModelCheckpoint`: what they are called, whose they are, and which may be replaced."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fulmen.dialect import current_dialect
from fulmen.storage import files, stamps
from fulmen.storage.checkpoint_io import wait_for_writes
from fulmen.storage.values import has_finite_weights
from fulmen.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_FIELD = re.compile(r"\{([^{}:!]+)([^{}]*)\}")


class CheckpointFiles:
    """A base of `ModelCheckpoint`. A method with `together=False` asks nothing of other ranks, which may be gone."""

    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    CHECKPOINT_NAME_LAST = "last"
    FILE_EXTENSION = ".ckpt"
    STARTING_VERSION = 1

    dirpath: Any
    filename: str | None
    last_model_path: str
    auto_insert_metric_name: bool
    _enable_version_counter: bool
    _owns_resumed_file = False
    _written: Mapping[str, dict[str, Any]] = {}  # the stamps of the latest files that this fit has saved

    # Names

    def file_exists(self, filepath: Any, trainer: Trainer) -> bool:
        """Whether rank 0 sees the file."""
        return trainer.strategy.broadcast(files.exists(filepath))

    def _free_path(self, trainer: Trainer, metrics: dict[str, Any], filename: str | None, reusable: str | None) -> str:
        path, version = self.format_checkpoint_name(metrics, filename), self.STARTING_VERSION
        path = trainer.strategy.broadcast(path)  # a metric in the name may differ between ranks
        reusable = reusable if reusable and self._is_own(trainer, reusable) else None
        while self._enable_version_counter and path != reusable and self.file_exists(path, trainer):
            path = trainer.strategy.broadcast(self.format_checkpoint_name(metrics, filename, ver=version))
            version += 1
        return path

    def _get_metric_interpolated_filepath_name(
        self, monitor_candidates: dict[str, Any], trainer: Trainer, del_filepath: str | None = None
    ) -> str:
        return self._free_path(trainer, monitor_candidates, None, del_filepath)

    def _format_checkpoint_name(
        self,
        filename: str | None,
        metrics: Mapping[str, Any],
        prefix: str | None = None,
        auto_insert_metric_name: bool = True,
    ) -> str:
        def fill(field: re.Match[str]) -> str:
            value = metrics.get(field[1], 0)
            text = f"{{{field[2]}}}".format(value.item() if isinstance(value, Tensor) else value)
            return f"{field[1]}{self.CHECKPOINT_EQUALS_CHAR}{text}" if auto_insert_metric_name else text

        name = _FIELD.sub(fill, filename or current_dialect().checkpoint_name.replace("-", self.CHECKPOINT_JOIN_CHAR))
        return self.CHECKPOINT_JOIN_CHAR.join([prefix, name]) if prefix else name

    def format_checkpoint_name(
        self, metrics: Mapping[str, Any], filename: str | None = None, ver: int | None = None, prefix: str | None = None
    ) -> str:
        """The path of a checkpoint with these metrics. One that is missing counts as 0."""
        name = self._format_checkpoint_name(filename or self.filename, metrics, prefix, self.auto_insert_metric_name)
        version = "" if ver is None else f"{self.CHECKPOINT_JOIN_CHAR}v{ver}"
        return os.path.join(self.dirpath or "", f"{name}{version}{self.FILE_EXTENSION}")

    def _saved_files(self) -> list[str]:
        names = files.listdir(self.dirpath) if self.dirpath else []
        return [os.path.join(self.dirpath, name) for name in names if name.endswith(self.FILE_EXTENSION)]

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        stem = _FIELD.sub(".*", re.sub(r"[^\w{}:]", ".", self.CHECKPOINT_NAME_LAST))
        pattern = re.compile(rf"{stem}(.v\d+)?{re.escape(self.FILE_EXTENSION)}")
        return {path for path in self._saved_files() if pattern.fullmatch(os.path.basename(path))}

    def _last_path(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> str:
        return self._free_path(trainer, monitor_candidates, self.CHECKPOINT_NAME_LAST, self.last_model_path)

    def _claim_last_path(self, trainer: Trainer, metrics: dict[str, Any], together: bool) -> str | None:
        """Where a run that has to stop can save, if anywhere."""
        if self._would_lose_finite_weights(trainer, self.last_model_path, together):
            return None
        if together:
            self.last_model_path = self._last_path(trainer, metrics)
        elif not (self.last_model_path and self._is_own(trainer, self.last_model_path, together)):
            self.last_model_path = self._own_or_free_path(trainer, metrics, self.CHECKPOINT_NAME_LAST)
        return self.last_model_path

    # Whose files they are

    def _stamp(self, trainer: Trainer, path: str, together: bool) -> dict[str, Any] | None:
        """The `id` and `finite` of the run that wrote a file, if the file says."""
        stamp = self._written.get(path)  # the file may still be on its way to the disk
        if stamp is None and (trainer.is_global_zero or not together):
            stamp = stamps.read_stamp(path)
        stamp = stamp and {key: stamp[key] for key in ("id", "finite")}
        return trainer.strategy.broadcast(stamp) if together else stamp

    def _is_own(self, trainer: Trainer, path: str, together: bool = True) -> bool:
        """For a path from this callback's state, which may have come with another run's checkpoint."""
        stamp = self._stamp(trainer, path, together)
        return stamp is None or stamp["id"] == trainer.run_id

    def _own_or_free_path(self, trainer: Trainer, metrics: dict[str, Any], filename: str | None) -> str:
        path, version = self.format_checkpoint_name(metrics, filename), self.STARTING_VERSION
        while self._enable_version_counter and files.exists(path) and not self._is_own(trainer, path, together=False):
            path, version = self.format_checkpoint_name(metrics, filename, ver=version), version + 1
        return path

    def _would_lose_finite_weights(self, trainer: Trainer, replaced: str, together: bool = True) -> bool:
        if not replaced:
            return False
        is_finite = has_finite_weights(trainer.lightning_module)
        if trainer.strategy.reduce_boolean_decision(is_finite) if together else is_finite:
            return False
        stamp = self._stamp(trainer, replaced, together)
        if stamp is not None and not stamp["finite"]:
            return False
        rank_zero_warn(f"The weights are not finite, so no checkpoint takes the place of {replaced}.")
        return True

    # Links and removal

    @staticmethod
    def _link_checkpoint(trainer: Trainer, filepath: str, linkpath: str) -> None:
        if trainer.is_global_zero:
            wait_for_writes(trainer.strategy.checkpoint_io)
            staged = f"{linkpath}.link"
            files.remove(staged)
            try:
                os.symlink(os.path.relpath(filepath, os.path.dirname(linkpath)), staged)
            except OSError:  # Windows lets only some users make links
                shutil.copyfile(filepath, staged)
            os.replace(staged, linkpath)
        trainer.strategy.barrier("link the last checkpoint")

    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        if previous == current or not files.is_local(previous):
            return previous != current and previous.startswith(str(self.dirpath).rstrip("/") + "/")
        path, resumed = os.path.abspath(previous), trainer.ckpt_path
        if (
            resumed
            and path == os.path.realpath(resumed)
            and trainer.dialect.keeps_resumed_file
            and not self._owns_resumed_file
        ):
            return False
        return path.startswith(os.path.join(os.path.abspath(self.dirpath), ""))

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        trainer.strategy.remove_checkpoint(filepath)
