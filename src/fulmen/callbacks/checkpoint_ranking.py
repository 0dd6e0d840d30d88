"""Which checkpoints a `ModelCheckpoint` keeps, and how one takes another's place."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from fulmen.callbacks.checkpoint_files import CheckpointFiles
from fulmen.loggers.uploading import reads_each_checkpoint
from fulmen.storage import files
from fulmen.storage.checkpoint_io import after_writes, wait_for_writes
from fulmen.storage.secrets import mask_text
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

RANKING = ("best_model_score", "best_k_models", "kth_best_model_path", "kth_value")
_OUTCOME = (*RANKING, "best_model_path", "current_score", "last_model_path", "_unranked_path")


class CheckpointRanking(CheckpointFiles):
    """A base of `ModelCheckpoint`. Its attributes name a new file before the save, since that file holds them."""

    monitor: str | None
    mode: str
    verbose: bool
    save_last: bool | Literal["link"] | None
    save_top_k: int
    _base: dict[str, Any] | None = None  # the fingerprints of the weights, from before any training
    _displaced = ""  # the file to delete once the one being written is safe
    _last_checkpoint_saved = ""
    _batches_saved = 0  # how many the fit had trained on at `_last_global_step_saved`
    _batches_at: dict[str, int] = {}  # noqa: RUF012  # how many the fit had trained on at each file that it has saved
    _is_aside = False
    _promised: Mapping[str, Any] = {}  # the attributes as of the latest save that has begun
    _stored: Mapping[str, Any] = _promised  # and as of the latest whose file is there

    def _forget_files(self) -> None:
        self.current_score: Tensor | None = None
        self.best_model_score: Tensor | None = None
        self.best_k_models = {}
        self.best_model_path = self.kth_best_model_path = self.last_model_path = ""
        self.kth_value = torch.tensor(self._worst)
        self._last_global_step_saved = self._batches_saved = 0
        self._last_checkpoint_saved = self._unranked_path = self._rescue_path = ""

    @property
    def _worst(self) -> float:
        return torch.inf if self.mode == "min" else -torch.inf

    def _beats(self, score: Tensor, other: Tensor) -> bool:
        return bool(score < other if self.mode == "min" else score > other)

    def _has_own_ranked_file(self) -> bool:
        return any(map(self._is_in_folder, self.best_k_models))

    # What to keep

    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        if self.save_top_k == 0:
            return
        if self.monitor is None:
            self._save_none_monitor_checkpoint(trainer, monitor_candidates)
        else:
            self._save_monitor_checkpoint(trainer, monitor_candidates)

    def _save_none_monitor_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        previous = self.best_model_path
        if self.save_top_k == 1 and self._would_lose_finite_weights(trainer, previous):
            return
        reusable = previous if trainer.dialect.reuses_newest_name else None
        self.best_model_path = self._get_metric_interpolated_filepath_name(monitor_candidates, trainer, reusable)
        self._replace(trainer, previous if self.save_top_k == 1 else "", self.best_model_path)

    def _save_monitor_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        current: Any = monitor_candidates.get(self.monitor or "")
        if trainer.world_size > 1:  # one score for all, so that every rank names the same files
            agreed = trainer.strategy.broadcast(current.cpu() if isinstance(current, Tensor) else current)
            current = (
                agreed.to(current.device) if isinstance(agreed, Tensor) and isinstance(current, Tensor) else agreed
            )
        if self.check_monitor_top_k(trainer, current):
            self._update_best_and_save(current, trainer, monitor_candidates)
        elif self.verbose:
            rank_zero_info(f"Step {trainer.global_step}: {self.monitor} is not among the best {self.save_top_k}.")

    def check_monitor_top_k(self, trainer: Trainer, current: Tensor | None = None) -> bool:
        """Whether this value earns a place among the best."""
        if current is None:
            return False
        if self.save_top_k == -1 or len(self.best_k_models) < self.save_top_k:
            return True
        worst = self.best_k_models[self.kth_best_model_path]
        return trainer.strategy.reduce_boolean_decision(self._beats(current, worst))

    def _update_best_and_save(self, current: Tensor, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        scores, current = self.best_k_models, torch.as_tensor(current)
        is_full = -1 != self.save_top_k <= len(scores)
        displaced = self.kth_best_model_path if is_full else self._unranked_path
        if self._would_lose_finite_weights(trainer, displaced):
            return
        path = self._get_metric_interpolated_filepath_name(monitor_candidates, trainer, displaced)
        if path in scores and path != displaced:  # with no version counter, the name can hold only the better one
            if not self._beats(current, scores[path]):
                return
            displaced = path
        scores.pop(displaced, None)
        self.current_score = scores[path] = torch.full_like(current, self._worst) if current.isnan() else current
        self._rank()
        if self.verbose:
            rank_zero_info(f"Step {trainer.global_step}: {self.monitor} is {current:.5g}; saving {path}.")
        unranked, self._unranked_path = self._unranked_path, ""
        self._replace(trainer, displaced, path)
        if unranked != displaced and self._may_remove(trainer, unranked, path):
            self._remove_checkpoint(trainer, unranked)

    def _rank(self) -> None:
        scores, sign = self.best_k_models, 1 if self.mode == "min" else -1
        ranks = {name: sign * float(score) for name, score in scores.items()}
        if scores and self.save_top_k <= len(scores):
            self.kth_best_model_path = max(ranks, key=ranks.__getitem__)
            self.kth_value = scores[self.kth_best_model_path]
        if scores:
            self.best_model_path = min(ranks, key=ranks.__getitem__)
            self.best_model_score = scores[self.best_model_path]

    def _drop_surplus(self, trainer: Trainer) -> None:
        """A run may be resumed with a lower `save_top_k`."""
        while 0 < self.save_top_k < len(self.best_k_models):
            self._rank()
            del self.best_k_models[worst := self.kth_best_model_path]
            self._rank()
            if self._may_remove(trainer, worst, ""):
                self._remove_checkpoint(trainer, worst)

    def _save_unranked(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        """Keep weights that have no score, until a later file takes their place. `save_top_k=-1` keeps them all."""
        previous = self._unranked_path
        if not self._would_lose_finite_weights(trainer, previous):
            path = self._get_metric_interpolated_filepath_name(monitor_candidates, trainer, previous)
            if path not in self.best_k_models:
                self._unranked_path = "" if self.save_top_k == -1 else path
                self._replace(trainer, previous, path)

    def _save_last_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        if not self.save_last or self._would_lose_finite_weights(trainer, self.last_model_path):
            return
        previous, self.last_model_path = self.last_model_path, self._last_path(trainer, monitor_candidates)
        if self.save_last == "link" and self._newest is not None and self._newest[1] == trainer.global_step:
            self._link_last(trainer, self._newest[0])
            if self._may_remove(trainer, previous, self.last_model_path):
                self._remove_checkpoint(trainer, previous)
        else:
            self._replace(trainer, previous, self.last_model_path)

    def _link_last(self, trainer: Trainer, target: str) -> None:
        self._link_checkpoint(trainer, target, self.last_model_path)
        self._written.pop(self.last_model_path, None)
        self._note_outcome(trainer)

    # Writing

    def _replace(self, trainer: Trainer, old: str, new: str) -> None:
        self._displaced = old if self._may_remove(trainer, old, new) else ""
        is_last, newest_before = new == self.last_model_path, self._newest
        self._newest = newest_before if is_last else (new, trainer.global_step)
        try:
            self._save_checkpoint(trainer, new)
        except BaseException:
            self._newest = newest_before
            self._return_to_stored()
            raise
        self._note_outcome(trainer)
        if self._displaced:
            is_linked = self.save_last == "link" and not is_last and os.path.islink(self.last_model_path)
            if self.save_last == "link" and trainer.strategy.broadcast(is_linked):
                self._link_last(trainer, new)  # or a kill after the removal would leave it pointing at nothing
            self._remove_checkpoint(trainer, self._displaced)
        self._displaced = ""

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        self._last_checkpoint_saved = filepath
        if not self._is_aside:
            self._last_global_step_saved, self._batches_saved = trainer.global_step, trainer.progress.total_batches
        with self.leaving_out_base(trainer):
            stamp = trainer.save_checkpoint(filepath, self.save_weights_only)
        self._written.pop(self._displaced, None)
        self._written[filepath] = stamp
        self._batches_at = {path: it for path, it in self._batches_at.items() if path in self._written}
        self._batches_at[filepath] = trainer.progress.total_batches
        self._note_outcome(trainer)
        for logger in trainer.loggers if trainer.is_global_zero else ():
            if reads_each_checkpoint(logger, self):
                wait_for_writes(trainer.strategy.checkpoint_io)
            try:
                logger.after_save_checkpoint(weakref.proxy(self))
            except Exception as error:  # the other files of this step are still to be written
                rank_zero_warn(f"{type(logger).__name__} failed to take {filepath}: {mask_text(repr(error))}")

    def leaving_out_base(self, trainer: Trainer) -> contextlib.AbstractContextManager[None]:
        """Within this block, the Trainer's saves follow this callback's `save_trainable_only`."""
        return contextlib.nullcontext() if self._base is None else trainer._leaving_out(self._base)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Saves within this block leave the step free to be ranked and saved when its turn comes."""
        self._is_aside = True
        try:
            yield
        finally:
            self._is_aside = False

    # A save counts only once its file is written

    def _outcome(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OUTCOME} | {"best_k_models": dict(self.best_k_models)}

    def _note_outcome(self, trainer: Trainer) -> None:
        self._promised = self._outcome()
        confirm = functools.partial(self._confirm, self._promised, list(self._claimed))
        after_writes(trainer.strategy.checkpoint_io, confirm)

    def _confirm(self, outcome: dict[str, Any], claimed: list[str]) -> None:
        self._stored = outcome
        self._release(claimed)

    def _return_to_stored(self) -> None:
        """After a failed save, name only the files that are there."""
        vars(self).update(self._stored)
        self.best_k_models, self._promised = dict(self.best_k_models), self._stored
        self._displaced, self._written = "", {}

    def to_yaml(self, filepath: str | Path | None = None) -> None:
        """Write the best checkpoints' paths and scores, by default to "best_k_models.yaml" beside them."""
        import yaml

        with files.atomic_write(filepath or files.join(self.dirpath, "best_k_models.yaml")) as file:
            file.write(yaml.dump({path: float(score) for path, score in self.best_k_models.items()}).encode())
