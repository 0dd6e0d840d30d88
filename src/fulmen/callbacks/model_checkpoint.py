"""Saving checkpoints on a schedule, and keeping the best."""

from __future__ import annotations

import os
import shutil
import time
import weakref
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from fulmen.callbacks.checkpoint_files import CheckpointFiles
from fulmen.callbacks.early_stopping import describe_missing_monitor
from fulmen.callbacks.old_arguments import translated_by
from fulmen.core.callback import Callback
from fulmen.runtime import frozen
from fulmen.storage import files, stamps
from fulmen.utilities.exceptions import MisconfigurationException, check_choice
from fulmen.utilities.overrides import ignores_batch
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer


_RANKING = ("best_model_score", "best_k_models", "kth_best_model_path", "kth_value", "last_model_path")


class Checkpoint(Callback):
    """The base of callbacks that save checkpoints. They run after all the others."""

    def _saves_after_batches(self) -> bool:
        """Whether our own `on_train_batch_end` may save. One that a user wrote is always taken to."""
        return False

    def _save_last_step(self, trainer: Trainer, epoch: int) -> None:
        """Under `validate_at_end`, save the fit's last step if the schedule has not."""

    def _trim(self, trainer: Trainer, checkpoint: dict[str, Any], path: Any) -> None:
        """Take out of a finished checkpoint what this callback leaves out of its files."""


class ModelCheckpoint(CheckpointFiles, Checkpoint):
    """Saves after each epoch, or every `every_n_epochs`, `every_n_train_steps` or `train_time_interval`.

    It keeps the `save_top_k` best by `monitor`, or without one the newest; -1 keeps all. `filename` may hold logged
    names as format fields, such as "{epoch}-{val_loss:.2f}". `save_last` also keeps the newest as "last.ckpt", or
    with "link" as a link. With `restore_best`, the fit ends on the best checkpoint's weights. `save_trainable_only`
    leaves out parameters that are frozen and unchanged.
    """

    _displaced = ""  # the file to delete once the one being written is safe
    _defer_save_until_validation = False
    _last_checkpoint_saved = ""
    restore_best = save_trainable_only = False
    _base: dict[str, Any] | None = None  # the fingerprints of the frozen weights, from before any training
    _folder_is_derived = False

    @translated_by("checkpoint_arguments")
    def __init__(
        self,
        dirpath: Any = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | Literal["link"] | None = None,
        save_top_k: int = 1,
        save_on_exception: bool = False,
        save_weights_only: bool = False,
        mode: str = "min",
        auto_insert_metric_name: bool = True,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        enable_version_counter: bool = True,
        *,
        restore_best: bool = False,
        save_trainable_only: bool = False,
    ) -> None:
        super().__init__()
        if restore_best and (monitor is None or save_top_k == 0):
            raise MisconfigurationException("restore_best=True needs a `monitor` to rank by, and a save_top_k but 0.")
        self.restore_best, self.save_trainable_only = restore_best, save_trainable_only
        check_choice("mode", mode, ("min", "max"))
        _check_schedule(save_top_k, monitor, every_n_train_steps, every_n_epochs, train_time_interval)
        local = dirpath and files.is_local(dirpath)
        self.dirpath: Any = os.path.realpath(files.local_path(dirpath)) if local else dirpath
        self.filename, self.monitor, self.mode, self.verbose = filename, monitor, mode, verbose
        self.save_last, self.save_top_k, self.save_on_exception = save_last, save_top_k, save_on_exception
        self.save_weights_only, self.auto_insert_metric_name = save_weights_only, auto_insert_metric_name
        self._save_on_train_epoch_end, self._enable_version_counter = save_on_train_epoch_end, enable_version_counter
        by_default = every_n_train_steps is None and train_time_interval is None and every_n_epochs is None
        self._every_n_epochs = 1 if by_default else every_n_epochs or 0
        self._every_n_train_steps, self._train_time_interval = every_n_train_steps or 0, train_time_interval
        self._last_global_step_saved = 0
        self._last_time_checked: float | None = None
        self.current_score: Tensor | None = None
        self.best_model_score: Tensor | None = None
        self.best_k_models: dict[str, Tensor] = {}
        self.best_model_path = self.kth_best_model_path = self.last_model_path = ""
        self.kth_value = torch.tensor(torch.inf if mode == "min" else -torch.inf)

    @property
    def every_n_epochs(self) -> int | None:
        """How many epochs pass between checkpoints."""
        return self._every_n_epochs

    @property
    def state_key(self) -> str:
        schedule = ("every_n_train_steps", "every_n_epochs", "train_time_interval")
        settings = {name: getattr(self, f"_{name}") for name in schedule}
        return self._generate_state_key(monitor=self.monitor, mode=self.mode, **settings)

    # When to save

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._written = {}
        if self.dirpath is None:
            self.dirpath, self._folder_is_derived = trainer.strategy.broadcast(_default_folder(trainer)), True
        else:  # ranks with different working folders or clocks would disagree about which files are ours to remove
            self.dirpath = trainer.strategy.broadcast(self.dirpath)
        if self.save_last == "link" and not files.is_local(self.dirpath):
            raise ValueError(f"save_last='link' needs a local folder, not {self.dirpath}. Use save_last=True.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.restore_best and sum(getattr(it, "restore_best", False) for it in trainer.checkpoint_callbacks) > 1:
            raise MisconfigurationException(
                "A fit can end on the weights of one checkpoint. Set restore_best only once."
            )
        if self.save_trainable_only and self._base is None:
            self._base = frozen.fingerprints(pl_module)
        self._last_time_checked = time.monotonic()

    @ignores_batch
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._every_n_train_steps:
            if trainer.global_step % self._every_n_train_steps:
                return
        elif self._train_time_interval is None or not self._time_is_up(trainer):
            return
        candidates = self._monitor_candidates(trainer)
        waits = self.monitor is not None and (self.monitor not in candidates or self._fresh_value_follows(trainer))
        if (waits and trainer.dialect.waits_for_monitored_value) or self._validation_renews_score(trainer):
            self._defer_save_until_validation = True
        elif not self._should_skip_saving_checkpoint(trainer):
            self._save_topk_checkpoint(trainer, candidates)
            self._save_last_checkpoint(trainer, candidates)

    def _saves_after_batches(self) -> bool:
        return bool(self._every_n_train_steps) or self._train_time_interval is not None

    def _time_is_up(self, trainer: Trainer) -> bool:
        assert self._train_time_interval is not None
        now = time.monotonic()
        due = now - (self._last_time_checked or now) >= self._train_time_interval.total_seconds()
        if trainer.world_size > 1:  # clocks differ, so rank 0's decides, and all hear of it in the same step
            if due and trainer.is_global_zero and self.state_key not in trainer.raised_flags:
                trainer.strategy.flags.post(self.state_key)
            due = self.state_key in trainer.raised_flags
        if not due or self._should_skip_saving_checkpoint(trainer):
            return False
        self._last_time_checked = now
        return True

    def _fresh_value_follows(self, trainer: Trainer) -> bool:
        follows = trainer.is_last_batch and trainer.fit_loop.epoch_loop._should_check_val_epoch()
        return follows and not self._should_save_on_train_epoch_end(trainer)

    def _validation_renews_score(self, trainer: Trainer) -> bool:
        """Whether the monitored value is an earlier validation's, and this step is about to get its own."""
        epoch_loop = trainer.fit_loop.epoch_loop
        if self.monitor is None or not trainer.fit_loop.validates or epoch_loop._validates_once_an_epoch():
            return False
        if self._should_save_on_train_epoch_end(trainer):
            return False
        from_training = {entry.name + fork for entry in epoch_loop.store.entries.values() for fork in ("", "_step")}
        return self.monitor not in (*from_training, "step", "epoch") and trainer.fit_loop.validation_follows()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._should_save_on_train_epoch_end(trainer):
            self._save_if_epoch_is_due(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._should_save_on_train_epoch_end(trainer):
            self._save_if_epoch_is_due(trainer)

    def _save_if_epoch_is_due(self, trainer: Trainer) -> None:
        if self._should_skip_saving_checkpoint(trainer):
            return
        candidates = self._monitor_candidates(trainer)
        deferred = self._defer_save_until_validation and trainer.validating
        self._defer_save_until_validation &= not deferred
        if deferred or (self._every_n_epochs and (trainer.current_epoch + 1) % self._every_n_epochs == 0):
            self._save_topk_checkpoint(trainer, candidates)
        if trainer.dialect.always_rewrites_last or self._last_global_step_saved == trainer.global_step:
            self._save_last_checkpoint(trainer, candidates)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (self._last_checkpoint_saved or trainer.dialect.always_rewrites_last):
            self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))

    def _save_last_step(self, trainer: Trainer, epoch: int) -> None:
        is_switched_off = not (self._every_n_epochs or self._saves_after_batches())
        if not is_switched_off and not self._should_skip_saving_checkpoint(trainer):
            candidates = self._monitor_candidates(trainer) | {"epoch": torch.tensor(epoch)}
            self._save_topk_checkpoint(trainer, candidates)
            self._save_last_checkpoint(trainer, candidates)

    def _trim(self, trainer: Trainer, checkpoint: dict[str, Any], path: Any) -> None:
        if self._base is not None and path in (self._last_checkpoint_saved, self.last_model_path):
            frozen.leave_out(checkpoint, trainer.lightning_module, self._base)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self.save_on_exception and not self._should_skip_saving_checkpoint(trainer):
            # Other ranks may not be here, so nothing is asked of them.
            path = self._own_or_free_path(trainer, self._monitor_candidates(trainer), None)
            if self._would_lose_finite_weights(trainer, path, together=False):
                return
            self._save_checkpoint(trainer, path)
            if self.save_last and self._claim_last_path(trainer, {}, together=False):
                self._save_checkpoint(trainer, self.last_model_path)
            rank_zero_info(f"Saved {path} after {type(exception).__name__}.")

    def _should_skip_saving_checkpoint(self, trainer: Trainer) -> bool:
        idle = trainer.fast_dev_run or trainer.sanity_checking or trainer.state.fn != "fit"
        return bool(idle) or trainer.global_step == self._last_global_step_saved

    def _should_save_on_train_epoch_end(self, trainer: Trainer) -> bool:
        if self._save_on_train_epoch_end is not None:
            return self._save_on_train_epoch_end
        # A rank with no share of the validation data still takes part in it.
        validates = sum(trainer.num_val_batches) or trainer.fit_loop.epoch_loop.val_loop.has_run
        once_per_epoch = trainer.val_check_interval == 1.0 or not validates
        return once_per_epoch and trainer.check_val_every_n_epoch == 1

    # What to keep

    def _monitor_candidates(self, trainer: Trainer) -> dict[str, Any]:
        candidates = dict(trainer.callback_metrics)
        step = trainer.global_step + trainer.dialect.checkpoint_step_offset
        for name, position in (("epoch", trainer.current_epoch), ("step", step)):
            logged = candidates.get(name)
            candidates[name] = logged.int() if isinstance(logged, Tensor) else torch.tensor(position)
        return candidates

    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        if self.save_top_k == 0:
            return
        if self.monitor is None and trainer.dialect.default_monitor in monitor_candidates:
            self.monitor = trainer.dialect.default_monitor
        if self.monitor is None:
            self._save_none_monitor_checkpoint(trainer, monitor_candidates)
            return
        if self.monitor not in monitor_candidates:
            message = describe_missing_monitor("ModelCheckpoint", self.monitor, monitor_candidates)
            if trainer.fit_loop.epoch_loop.val_loop.has_run:
                raise MisconfigurationException(message)
            rank_zero_warn(message)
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
        return trainer.strategy.reduce_boolean_decision(
            bool(current < worst if self.mode == "min" else current > worst)
        )

    def _update_best_and_save(self, current: Tensor, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        scores = self.best_k_models
        displaced = self.kth_best_model_path if len(scores) == self.save_top_k else ""
        if self._would_lose_finite_weights(trainer, displaced):
            return
        scores.pop(displaced, None)
        path = self._get_metric_interpolated_filepath_name(monitor_candidates, trainer, displaced)
        current = torch.as_tensor(current)
        worst = torch.inf if self.mode == "min" else -torch.inf
        self.current_score = scores[path] = torch.full_like(current, worst) if current.isnan() else current
        sign = 1 if self.mode == "min" else -1
        ranks = {name: sign * float(score) for name, score in scores.items()}
        if self.save_top_k in (-1, len(scores)):
            self.kth_best_model_path = max(ranks, key=ranks.__getitem__)
            self.kth_value = scores[self.kth_best_model_path]
        self.best_model_path = min(ranks, key=ranks.__getitem__)
        self.best_model_score = scores[self.best_model_path]
        if self.verbose:
            rank_zero_info(f"Step {trainer.global_step}: {self.monitor} is {current:.5g}; saving {path}.")
        self._replace(trainer, displaced, path)

    def _save_last_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        if not self.save_last or self._would_lose_finite_weights(trainer, self.last_model_path):
            return
        previous, self.last_model_path = self.last_model_path, self._last_path(trainer, monitor_candidates)
        if self.save_last == "link" and self._last_checkpoint_saved not in ("", previous) and self.save_top_k != 0:
            self._link_checkpoint(trainer, self._last_checkpoint_saved, self.last_model_path)
        else:
            self._replace(trainer, previous, self.last_model_path)

    # Files

    def _replace(self, trainer: Trainer, old: str, new: str) -> None:
        removes = old and self._should_remove_checkpoint(trainer, old, new) and self._is_own(trainer, old)
        self._displaced = old if removes else ""
        self._save_checkpoint(trainer, new)
        if self._displaced:
            self._remove_checkpoint(trainer, self._displaced)
        self._displaced = ""

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        self._last_global_step_saved, self._last_checkpoint_saved = trainer.global_step, filepath
        trainer.save_checkpoint(filepath, self.save_weights_only)
        run = trainer.fit_loop.context.run
        kept = (self.best_model_path, self.last_model_path, *(self.best_k_models if self.save_top_k != -1 else ()))
        self._written = {path: self._written[path] for path in kept if path in self._written}
        self._written[filepath] = {"id": trainer.run_id, "finite": run is None or run.saved_finite_weights}
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.after_save_checkpoint(weakref.proxy(self))

    def to_yaml(self, filepath: Any = None) -> None:
        """Write the best checkpoints' paths and scores, by default to "best_k_models.yaml" beside them."""
        import yaml

        with files.atomic_write(filepath or os.path.join(self.dirpath, "best_k_models.yaml")) as file:
            file.write(yaml.dump({path: float(score) for path, score in self.best_k_models.items()}).encode())

    # State

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("monitor", "best_model_path", "current_score", "dirpath")}
        state |= {} if self._base is None else {frozen.KEY: self._base}
        return state | {name: getattr(self, name) for name in _RANKING} | {"best_k_models": dict(self.best_k_models)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_model_path = state_dict["best_model_path"]
        self._base = state_dict.get(frozen.KEY) if self.save_trainable_only else None
        if state_dict.get("dirpath", self.dirpath) == self.dirpath:
            vars(self).update({name: state_dict[name] for name in _RANKING if name in state_dict})
            self.best_k_models = dict(self.best_k_models)
            self.kth_best_model_path = self.kth_best_model_path or next(iter(self.best_k_models), "")
        elif state_dict.get("best_k_models"):
            rank_zero_warn(f"The best checkpoints so far are in {state_dict['dirpath']}. {self.dirpath} ranks its own.")

    def _exact_part(self, trainer: Trainer) -> _LatestSave:
        return _LatestSave(self, trainer)


class _LatestSave:
    """How far a `ModelCheckpoint` had come with the save that wrote the checkpoint."""

    def __init__(self, saver: ModelCheckpoint, trainer: Trainer) -> None:
        self.saver, self.trainer = saver, trainer

    def state_dict(self) -> dict[str, Any]:
        saver = self.saver
        return {
            "folder": saver.dirpath,
            "step_saved": saver._last_global_step_saved,
            "path_saved": saver._last_checkpoint_saved,
            "path_displaced": saver._displaced,
            "current_score": saver.current_score,
            "waits_for_validation": saver._defer_save_until_validation,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over from the run that saved. It may have died before it deleted the old file or renewed "last"."""
        saver, trainer = self.saver, self.trainer
        saver._defer_save_until_validation = state["waits_for_validation"]
        saver._last_global_step_saved = state["step_saved"]
        if state["folder"] != saver.dirpath:
            return
        saver._last_checkpoint_saved, saver.current_score = state["path_saved"], state["current_score"]
        saver._displaced, saver._owns_resumed_file = "", True
        resumed = str(trainer.ckpt_path)
        if state["path_saved"] != resumed or resumed == saver.last_model_path or not saver._is_own(trainer, resumed):
            return
        displaced = state["path_displaced"]
        if displaced and saver.file_exists(displaced, trainer) and saver._is_own(trainer, displaced):
            saver._remove_checkpoint(trainer, displaced)
        if saver.save_last:
            last = saver.last_model_path = trainer.strategy.broadcast(
                saver._claim_last_path(trainer, {}, together=False) or ""
            )
            if last and trainer.is_global_zero and not files.is_dir(resumed) and _is_behind(last, resumed):
                with files.open_file(resumed) as source, files.atomic_write(last) as target:
                    shutil.copyfileobj(source, target)


def _is_behind(path: str, other: str) -> bool:
    stamp, others = stamps.read_stamp(path), stamps.read_stamp(other)
    if stamp is not None and others is not None:
        return stamp["order"] < others["order"]
    return not files.exists(path) or files.modified(path) < files.modified(other)


def _check_schedule(save_top_k: int, monitor: Any, steps: Any, epochs: Any, interval: Any) -> None:
    for name, value, least in (
        ("save_top_k", save_top_k, -1),
        ("every_n_train_steps", steps, 0),
        ("every_n_epochs", epochs, 0),
    ):
        if value is not None and value < least:
            raise MisconfigurationException(f"{name}={value} must be at least {least}.")
    if interval is not None and not isinstance(interval, timedelta):
        raise MisconfigurationException(f"train_time_interval={interval!r} must be a `datetime.timedelta`.")
    if bool(steps) + bool(epochs) + (interval is not None) > 1:
        raise MisconfigurationException(
            "Give a ModelCheckpoint one of every_n_train_steps, every_n_epochs and train_time_interval. For two"
            " schedules, use two callbacks."
        )
    if monitor is None and save_top_k not in (-1, 0, 1):
        raise MisconfigurationException(
            f"save_top_k={save_top_k} needs a `monitor` to rank by. For the newest, use monitor='step', mode='max'."
        )


def _default_folder(trainer: Trainer) -> str:
    if not trainer.loggers:
        return os.path.join(trainer.default_root_dir, "checkpoints")
    logger = trainer.loggers[0]
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    root = trainer.default_root_dir if logger.save_dir is None else logger.save_dir
    return os.path.join(root, str(logger.name), version, "checkpoints")
