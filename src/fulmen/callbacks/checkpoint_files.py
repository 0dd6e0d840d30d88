"""The files of a `ModelCheckpoint`: what they are called, whose they are, and which may be replaced."""

from __future__ import annotations

import functools
import itertools
import os
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

from fulmen.dialect import current_dialect
from fulmen.storage import claims, files, stamps
from fulmen.storage.checkpoint_io import Stamp, TorchCheckpointIO, innermost, wait_for_writes
from fulmen.storage.values import has_finite_weights
from fulmen.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_FIELD = re.compile(r"\{([^{}:!]+)([^{}]*)\}")
# What a name is wanted for. The last two are for one file each, which every later save of that kind replaces.
Purpose = Literal["kept", "last", "resuming"]


class CheckpointFiles:
    """A base of `ModelCheckpoint`. A method with `together=False` asks nothing of other ranks, which may be gone."""

    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    CHECKPOINT_NAME_LAST = "last"
    FILE_EXTENSION = ".ckpt"
    STARTING_VERSION = 1

    dirpath: Any
    filename: str | None
    best_model_path: str
    best_k_models: dict[str, Tensor]
    last_model_path: str
    auto_insert_metric_name: bool
    save_weights_only: bool
    _enable_version_counter: bool
    _unranked_path = ""  # the file of weights that have no score
    _newest: tuple[str, int] | None = None  # the latest file other than "last", and its step
    _rescue_path = ""  # the file that an exception left, whose name the schedule may take over
    _named: tuple[str, ...] = ()  # the files that the user has resumed this run from
    _resumed_order: list[int] | None = None  # that of the checkpoint which "last" found

    @functools.cached_property
    def _written(self) -> dict[str, Stamp | None]:
        """The files that this fit has saved, which may still be on their way to the disk."""
        return {}

    @functools.cached_property
    def _claimed(self) -> set[str]:
        return set()

    # Names

    def file_exists(self, filepath: str | Path, trainer: Trainer) -> bool:
        """Whether rank 0 sees the file."""
        # Only rank 0 looks, since NFS would remember on the other machines that the file was missing.
        return trainer.strategy.broadcast(trainer.is_global_zero and files.exists(filepath))

    def _free_path(
        self,
        trainer: Trainer,
        metrics: dict[str, Any],
        filename: str | None,
        reusable: str | None,
        purpose: Purpose = "kept",
        together: bool = True,
    ) -> str:
        """The first version of a name that this callback may write to. All names are chosen here."""
        agreed = trainer.strategy.broadcast if together else lambda value: value
        first = path = agreed(self.format_checkpoint_name(metrics, filename))  # a metric may differ between ranks
        for version in itertools.count(self.STARTING_VERSION):
            exists = self.file_exists(path, trainer) if together else files.exists(path)
            decides = trainer.is_global_zero or not together
            if agreed(decides and self._takes(trainer, path, exists, reusable, purpose, claim=together)):
                break
            if (path := agreed(self.format_checkpoint_name(metrics, filename, ver=version))) == first:
                break  # a subclass's names have no versions
        return path

    def _get_metric_interpolated_filepath_name(
        self, monitor_candidates: dict[str, Any], trainer: Trainer, del_filepath: str | None = None
    ) -> str:
        return self._free_path(trainer, monitor_candidates, None, del_filepath)

    def _last_path(self, trainer: Trainer, metrics: dict[str, Any], together: bool = True) -> str:
        return self._free_path(trainer, metrics, self.CHECKPOINT_NAME_LAST, self.last_model_path, "last", together)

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
        return files.join(self.dirpath or "", f"{name}{version}{self.FILE_EXTENSION}")

    def last_files(self) -> set[str]:
        """The files in `dirpath` that are named as a "last" checkpoint is, whichever run wrote them."""
        names = files.listdir(self.dirpath) if self.dirpath else []
        return {files.join(self.dirpath, name) for name in names if self._is_named_last(name)}

    def _is_named_last(self, path: str) -> bool:
        stem = _FIELD.sub(".*", re.sub(r"[^\w{}:]", ".", self.CHECKPOINT_NAME_LAST))
        return re.fullmatch(rf"{stem}(.v\d+)?{re.escape(self.FILE_EXTENSION)}", os.path.basename(path)) is not None

    # Whose files they are

    def kept_files(self) -> set[str]:
        """The paths of the checkpoints that this callback keeps now, apart from "last"."""
        newest = self._newest[0] if self._newest else ""  # under `save_top_k=-1`, nothing else names an unranked one
        return {self.best_model_path, self._unranked_path, newest, *self.best_k_models} - {""}

    def _other_savers(self, trainer: Trainer) -> list[CheckpointFiles]:
        return [it for it in trainer.callbacks if isinstance(it, CheckpointFiles) and it is not self]

    def _takes(
        self, trainer: Trainer, path: str, exists: bool, reusable: str | None, purpose: Purpose, claim: bool
    ) -> bool:
        """Whether this callback may write to a path. A name that no file has yet is claimed against other jobs."""
        others, counts_versions = self._other_savers(trainer), self._enable_version_counter
        shares_last = purpose != "kept" and not counts_versions
        if any(path in it.kept_files() or (path == it.last_model_path and not shares_last) for it in others):
            return False
        if not exists and path not in self._written:
            return not (claim and counts_versions) or self._claim(trainer, path)
        stamp = self._written.get(path) or _stamp_on_disk(path)
        is_own = stamp is not None and stamp.run_id == trainer.run_id
        if stamp is not None and is_own and stamp.is_full and self.save_weights_only and purpose != "resuming":
            return False
        if not counts_versions:
            return True
        if self._is_named(path):
            return False
        if path in (reusable, self._rescue_path):
            return is_own or stamp is None  # a file of Lightning's, or of a plugin's, names no run
        return is_own and (purpose != "kept" or self._is_lost_work(path, stamp, others))

    def _is_lost_work(self, path: str, stamp: Stamp | None, others: list[CheckpointFiles]) -> bool:
        """Whether a killed start wrote this file after the checkpoint that we resumed from. We write it again."""
        is_later = stamp is not None and self._resumed_order is not None and stamp.order > self._resumed_order
        return is_later and path not in self.kept_files() and all(path not in it._written for it in (self, *others))

    def _is_named(self, path: str) -> bool:
        return bool(self._named) and (os.path.realpath(path) if files.is_local(path) else path) in self._named

    def _note_named_file(self, trainer: Trainer) -> None:
        """Keep the file that the user resumes from, unless that is "last", which is there to be replaced."""
        if (path := trainer.named_ckpt_path) is not None and not self._is_named_last(path):
            path = os.path.realpath(files.local_path(path)) if files.is_local(path) else path
            self._named = tuple(dict.fromkeys((*self._named, path)))

    def _claim(self, trainer: Trainer, path: str) -> bool:
        if not isinstance(innermost(trainer.strategy.checkpoint_io), TorchCheckpointIO):  # it may store no files
            return True
        if is_ours := claims.claim(path, trainer.run_id or ""):
            self._claimed.add(path)
        return is_ours

    def _release(self, paths: Collection[str]) -> None:
        for path in self._claimed.intersection(paths):
            claims.release(path)
            self._claimed.discard(path)

    def _stamp(self, trainer: Trainer, path: str, together: bool) -> Stamp | None:
        """What a file says of the save that wrote it."""
        stamp = self._written.get(path)
        if stamp is None and (trainer.is_global_zero or not together):
            stamp = _stamp_on_disk(path)
        return trainer.strategy.broadcast(stamp) if together else stamp

    def _would_lose_finite_weights(self, trainer: Trainer, replaced: str, together: bool = True) -> bool:
        if not replaced:
            return False
        is_finite = has_finite_weights(trainer.lightning_module)
        if trainer.strategy.reduce_boolean_decision(is_finite) if together else is_finite:
            return False
        stamp = self._stamp(trainer, replaced, together)
        if stamp is not None and not stamp.is_finite:
            return False
        rank_zero_warn(f"The weights are not finite, so no checkpoint takes the place of {replaced}.")
        return True

    # Links and removal

    @staticmethod
    def _link_checkpoint(trainer: Trainer, filepath: str, linkpath: str) -> None:
        if trainer.is_global_zero:
            wait_for_writes(trainer.strategy.checkpoint_io)
            with files.temporary_beside(linkpath) as staged:
                try:
                    os.symlink(os.path.relpath(filepath, os.path.dirname(linkpath)), staged)
                except OSError:  # Windows lets only some users make links, and mounted buckets have none
                    copy_checkpoint(filepath, linkpath)
                else:
                    if os.path.isdir(linkpath) and not os.path.islink(linkpath):  # a sharded one
                        files.remove(linkpath)
                    if not files.rename(staged, linkpath):
                        files.remove(staged)
                        copy_checkpoint(filepath, linkpath)
        trainer.strategy.barrier("link the last checkpoint")

    def _may_remove(self, trainer: Trainer, path: str, successor: str) -> bool:
        """Whether a file that has lost its place is this callback's alone, and no fuller than its successor."""
        if not path or not self._should_remove_checkpoint(trainer, path, successor):
            return False
        if any(path in (*it.kept_files(), it.last_model_path) for it in self._other_savers(trainer)):
            return False
        stamp = self._stamp(trainer, path, together=True)
        return stamp is None or (stamp.run_id == trainer.run_id and not (stamp.is_full and self.save_weights_only))

    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        return previous != current and self._is_in_folder(previous) and not self._is_named(previous)

    def _is_in_folder(self, path: str) -> bool:
        if not files.is_local(path):
            return path.startswith(str(self.dirpath).rstrip("/") + "/")
        return os.path.abspath(path).startswith(os.path.join(os.path.abspath(self.dirpath), ""))

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        trainer.strategy.remove_checkpoint(filepath)


def _stamp_on_disk(path: str) -> Stamp | None:
    entry = stamps.read_stamp(path)
    return None if entry is None else Stamp.of(entry)


def copy_checkpoint(old: str, new: str) -> None:
    if files.is_dir(old):
        files.remove(new)
        shutil.copytree(old, new)
    else:
        with files.open_file(old) as source, files.atomic_write(new) as target:
            shutil.copyfileobj(source, target)
