"""Saving checkpoints on a schedule, and keeping the best."""

from __future__ import annotations

import difflib
import os
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from fulmen.callbacks.checkpoint_ranking import RANKING, CheckpointRanking
from fulmen.callbacks.checkpoint_resume import LatestSave
from fulmen.callbacks.early_stopping import describe_missing_monitor
from fulmen.callbacks.old_arguments import translated_by
from fulmen.core.callback import Callback
from fulmen.names.members import Lent
from fulmen.runtime import fingerprints, frozen, originals
from fulmen.storage import claims, files
from fulmen.storage.checkpoint_io import TorchCheckpointIO, innermost, wait_for_writes
from fulmen.utilities.exceptions import MisconfigurationException, check_choice
from fulmen.utilities.overrides import ignores_batch
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn
from fulmen.utilities.scores import default_mode
from fulmen.utilities.types import STEP_OUTPUT

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer


class Checkpoint(Callback):
    """The base of callbacks that save checkpoints. They run after all the others."""


class ModelCheckpoint(CheckpointRanking, Checkpoint):
    """Saves after each epoch, or every `every_n_epochs`, `every_n_train_steps` or `train_time_interval`.

    It keeps the `save_top_k` best by `monitor`, or without one the newest; -1 keeps all. With no `mode`, a score such
    as "val_acc" is maximised and any other value minimised. `filename` may hold logged names as format fields, such as
    "{epoch}-{val_loss:.2f}". `save_last` also keeps the newest as "last.ckpt", or with "link" as a link. With
    `restore_best`, the fit ends on the best checkpoint's weights. `save_trainable_only` leaves out parameters that are
    frozen and unchanged.
    """

    restore_best = save_trainable_only = False
    _fs, _find_last_checkpoints = Lent(), Lent()
    _folder_is_derived = False
    _follows_validation = True  # no schedule was given, so an epoch that is not validated is not saved
    _defer_save_until_validation = False  # a save is due, and waits for a score of the weights
    _step_checked: int | None = None  # the global step after the batch before
    _epoch_checked = -1  # the latest epoch whose save has been considered
    _scored_at: int | None = None  # the global step at which the monitored value was last logged
    _ended_at: int | None = None  # the global step at which the end of a fit was last saved
    _inherited: dict[str, Tensor] | None = None  # the ranking that a checkpoint brought from another folder
    _as_built: dict[str, fingerprints.Fingerprint] | None = None  # the weights from before a checkpoint was loaded

    @translated_by("checkpoint_arguments")
    def __init__(
        self,
        dirpath: str | Path | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | Literal["link"] | None = None,
        save_top_k: int = 1,
        save_on_exception: bool = False,
        save_weights_only: bool = False,
        mode: str | None = None,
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
        mode = default_mode(monitor) if mode is None else mode
        check_choice("mode", mode, ("min", "max"))
        _check_schedule(save_top_k, monitor, every_n_train_steps, every_n_epochs, train_time_interval)
        self.dirpath: Any = (
            os.path.realpath(files.local_path(dirpath)) if dirpath and files.is_local(dirpath) else dirpath
        )
        self.filename, self.monitor, self.mode, self.verbose = filename, monitor, mode, verbose
        self.save_last, self.save_top_k, self.save_on_exception = save_last, save_top_k, save_on_exception
        self.save_weights_only, self.auto_insert_metric_name = save_weights_only, auto_insert_metric_name
        self._save_on_train_epoch_end, self._enable_version_counter = save_on_train_epoch_end, enable_version_counter
        by_default = every_n_train_steps is None and train_time_interval is None and every_n_epochs is None
        self._every_n_epochs = 1 if by_default else every_n_epochs or 0
        self._every_n_train_steps, self._train_time_interval = every_n_train_steps or 0, train_time_interval
        self._follows_validation = by_default
        self._last_time_checked: float | None = None
        self._forget_files()

    @property
    def every_n_epochs(self) -> int | None:
        """How many epochs pass between checkpoints."""
        return self._every_n_epochs

    @property
    def folder_is_derived(self) -> bool:
        """Whether `dirpath` was left out, and so follows the logger's folder."""
        return self._folder_is_derived

    @property
    def state_key(self) -> str:
        schedule = ("every_n_train_steps", "every_n_epochs", "train_time_interval")
        settings = {name: getattr(self, f"_{name}") for name in schedule}
        return self._generate_state_key(monitor=self.monitor, mode=self.mode, **settings)

    # Before training

    def _start_afresh(self) -> None:
        self._forget_files()
        self._base, self._as_built, self._named = None, None, ()
        if self._folder_is_derived:
            self.dirpath = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._written.clear()
        self._inherited = self._step_checked = self._resumed_order = None
        if stage == "fit" and not trainer.progress.total_batches:  # what an earlier Trainer counted means nothing here
            self._last_global_step_saved = self._batches_saved = 0
            self._scored_at = self._ended_at = self._newest = None
            self._epoch_checked, self._defer_save_until_validation = -1, False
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
        if not trainer.fast_dev_run and (self.save_last or self._is_on()):
            self._check_folder(trainer)
        self._note_named_file(trainer)
        if self._inherited:
            found = {path: score for path, score in self._inherited.items() if self.file_exists(path, trainer)}
            self.best_k_models, self._inherited = found, None
            self._rank()
        self._drop_surplus(trainer)
        if self.save_trainable_only:
            self._note_base(pl_module)
        self._promised = self._stored = self._outcome()
        self._last_time_checked = time.monotonic()

    def _check_folder(self, trainer: Trainer) -> None:
        problem, folder = None, str(self.dirpath)
        if trainer.is_global_zero and isinstance(io := innermost(trainer.strategy.checkpoint_io), TorchCheckpointIO):
            try:
                claims.clear_abandoned(folder, trainer.run_id or "")
                if type(io) is trainer.strategy.default_checkpoint_io:  # a subclass may write somewhere else
                    files.check_writable(folder)
            except OSError as error:
                reason = f"No checkpoint can be written ({error.strerror or error}). Give another `dirpath`"
                problem = OSError(error.errno, f"{reason} or `default_root_dir` than", folder)
        if problem := trainer.strategy.broadcast(problem):
            raise problem

    def lacks_base(self, state: dict[str, Any]) -> bool:
        """Whether it leaves weights out, and would not know from this state which ones the run began with."""
        return self.save_trainable_only and self._base is None and frozen.KEY not in state

    def limit_base(self, as_built: dict[str, fingerprints.Fingerprint]) -> None:
        """Leave out only weights that have these fingerprints, since the program can build no others again."""
        self._as_built = as_built

    def _note_base(self, module: LightningModule) -> None:
        if self._base is None:
            built, trained = self._as_built, originals.record_of(module).trained
            found = {name: it for name, it in fingerprints.of_all(module).items() if name not in trained}
            self._base = {name: it for name, it in found.items() if built is None or built.get(name) == it}
        names = [name for name, it in fingerprints.parameters_by_name(module).items() if not it.requires_grad]
        originals.rely_on(module, {name: self._base[name] for name in names if name in self._base})

    # When a save is due

    @property
    def saves_after_batches(self) -> bool:
        """Whether the schedule goes by steps or by time."""
        return bool(self._every_n_train_steps) or self._train_time_interval is not None

    def _is_on(self) -> bool:
        return bool(self._every_n_epochs or self.saves_after_batches) and self.save_top_k != 0

    @ignores_batch
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Any, batch_idx: int
    ) -> None:
        if every := self._every_n_train_steps:
            # With several optimizers the count can jump over a multiple, and under accumulation it rests on one.
            before, self._step_checked = self._step_checked, (step := trainer.global_step)
            if not step or step // every <= (step - 1 if before is None else before) // every:
                return
        elif self._train_time_interval is None or not self._time_is_up(trainer):
            return
        self._save_as_due(trainer, after_batch=True)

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

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        self._note_score(trainer)
        if not self._should_save_on_train_epoch_end(trainer):
            self._check_epoch(trainer)
        elif self._defer_save_until_validation and not trainer.is_last_batch:  # the score will not last until then
            self._save_as_due(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note_score(trainer)
        is_passed_over = self._epoch_checked != trainer.current_epoch and self._epoch_is_due(trainer)
        is_passed_over = is_passed_over and not self._follows_validation
        if self._should_save_on_train_epoch_end(trainer) or not trainer.will_validate:
            self._check_epoch(trainer)
        elif is_passed_over and self._save_on_train_epoch_end is False:
            self._defer_save_until_validation = True
        elif is_passed_over or self._awaited_score_has_come(trainer):
            self._save_as_due(trainer)

    def _epoch_is_due(self, trainer: Trainer) -> bool:
        return bool(self._every_n_epochs) and (trainer.current_epoch + 1) % self._every_n_epochs == 0

    def _awaited_score_has_come(self, trainer: Trainer) -> bool:
        is_waiting = self._defer_save_until_validation
        return is_waiting and (trainer.validating or (self._ranks() and self._has_fresh_score(trainer)))

    def _check_epoch(self, trainer: Trainer) -> None:
        self._epoch_checked = trainer.current_epoch
        if self._epoch_is_due(trainer) or self._awaited_score_has_come(trainer):
            self._save_as_due(trainer)
        elif trainer.dialect.always_rewrites_last and not self._should_skip_saving_checkpoint(trainer):
            with self._aside():
                self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))

    def _should_skip_saving_checkpoint(self, trainer: Trainer) -> bool:
        if trainer.fast_dev_run or trainer.sanity_checking or trainer.state.fn != "fit":
            return True
        if trainer.global_step or trainer.lightning_module.automatic_optimization:
            return trainer.global_step == self._last_global_step_saved
        return trainer.progress.total_batches == self._batches_saved  # the module trains in a way that we cannot count

    def _should_save_on_train_epoch_end(self, trainer: Trainer) -> bool:
        if self._save_on_train_epoch_end is not None:
            return self._save_on_train_epoch_end
        # A rank with no share of the validation data still takes part in it.
        validates = sum(trainer.num_val_batches) or trainer.has_validated
        once_per_epoch = trainer.val_check_interval == 1.0 or not validates
        return once_per_epoch and trainer.check_val_every_n_epoch == 1

    # Scores

    def _monitor_candidates(self, trainer: Trainer) -> dict[str, Any]:
        candidates = dict(trainer.callback_metrics)
        step = trainer.global_step + trainer.dialect.checkpoint_step_offset
        for name, position in (("epoch", trainer.current_epoch), ("step", step)):
            logged = candidates.get(name)
            candidates[name] = logged.int() if isinstance(logged, Tensor) else torch.tensor(position)
        return candidates

    def _ranks(self) -> bool:
        return self.monitor is not None and self.save_top_k != 0

    def _note_score(self, trainer: Trainer) -> None:
        if self.monitor is None and (default := trainer.dialect.default_monitor) in trainer.callback_metrics:
            self.monitor = default
        if self.monitor is not None and self.monitor in trainer.fresh_metrics:
            self._scored_at = trainer.global_step

    def _has_fresh_score(self, trainer: Trainer) -> bool:
        """Whether the monitored value is one of the present weights. One that no `self.log` gave is taken to be."""
        is_fresh = self._scored_at in (None, trainer.global_step) or self.monitor in ("step", "epoch")
        return trainer.strategy.broadcast(is_fresh and self.monitor in self._monitor_candidates(trainer))

    def _check_monitor_exists(self, trainer: Trainer, candidates: dict[str, Any]) -> None:
        monitor = self.monitor or ""
        message = describe_missing_monitor("ModelCheckpoint", monitor, candidates)
        is_misspelt = not trainer.will_validate and difflib.get_close_matches(monitor, candidates, cutoff=0.9)
        is_missing, is_mistake = trainer.strategy.broadcast((monitor not in candidates, bool(is_misspelt)))
        if is_missing and (trainer.has_validated or is_mistake):
            raise MisconfigurationException(message)
        if is_missing and not trainer.will_validate:
            rank_zero_warn(f"{message} Until then the newest weights are kept.")

    # Saves

    def _save_as_due(self, trainer: Trainer, after_batch: bool = False) -> None:
        """Every scheduled save comes here. A ranking waits for a score of the weights, but "last" never does."""
        self._note_score(trainer)
        if self._should_skip_saving_checkpoint(trainer):
            return
        candidates = self._monitor_candidates(trainer)
        if not self._ranks() or self._has_fresh_score(trainer):
            self._defer_save_until_validation = False
            self._save_topk_checkpoint(trainer, candidates)
            self._save_last_checkpoint(trainer, candidates)
        elif after_batch and trainer.validation_follows:
            self._defer_save_until_validation = True
        else:
            if not after_batch:
                self._check_monitor_exists(trainer, candidates)
            keeps_all = self.save_top_k == -1
            self._defer_save_until_validation = not (keeps_all and self.best_k_models)
            with self._aside():
                if keeps_all or not (self.save_last or self._has_own_ranked_file()):
                    self._save_unranked(trainer, candidates)
                self._save_last_checkpoint(trainer, candidates)

    def owes_end(self, trainer: Trainer) -> bool:
        """Whether `save_end` has anything to consider."""
        if self._ended_at == trainer.global_step or trainer.fast_dev_run or not (self.save_last or self._is_on()):
            return False
        return not self._should_skip_saving_checkpoint(trainer) or _ends_on_an_average(trainer)

    def save_end(self, trainer: Trainer, epoch: int) -> None:
        """Save the weights that a fit ends on, unless they are saved or only better ones are wanted."""
        if not self.owes_end(trainer):
            return
        is_saved, self._ended_at = self._should_skip_saving_checkpoint(trainer), trainer.global_step
        candidates = self._monitor_candidates(trainer) | {"epoch": torch.tensor(epoch)}
        is_average, newest = _ends_on_an_average(trainer), self._newest
        if is_average:
            self._newest = None  # no link may lead to this step's file, which lacks the average
        if self._is_on() and self.monitor is None and is_saved:
            self._replace(trainer, "", self.best_model_path)
        elif self._is_on() and self.monitor is None:
            self._save_topk_checkpoint(trainer, candidates)
        elif self._is_on() and not is_saved and (newest is None or newest[1] != trainer.global_step):
            self._rank_end(trainer, candidates, is_scored=not is_average and self._has_fresh_score(trainer))
        self._save_last_checkpoint(trainer, candidates)

    def _rank_end(self, trainer: Trainer, candidates: dict[str, Any], is_scored: bool) -> None:
        """An end with no score takes no ranked file's place, but it may take a free one."""
        if is_scored:
            self._save_topk_checkpoint(trainer, candidates)
        has_room = self._defer_save_until_validation and len(self.best_k_models) < self.save_top_k
        has_nothing = not (self.save_last or self._has_own_ranked_file())
        if has_nothing or (not is_scored and (has_room or self.save_top_k == -1)):
            self._save_unranked(trainer, candidates)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.fast_dev_run and not trainer.dialect.always_rewrites_last:  # a 2.x program may go on to load "last"
            self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))

    def save_changed_weights(self, trainer: Trainer) -> bool:
        """Save weights that `on_train_end` has changed, in a file of their own. False if only the best are wanted."""
        if not (self.save_last or (self._is_on() and self.monitor is None)):
            return False
        path = self._free_path(trainer, {}, "final", None, "last")
        with self.leaving_out_base(trainer):
            trainer.save_checkpoint(path, weights_only=True)
        self._note_outcome(trainer)
        rank_zero_info(f"The weights changed in `on_train_end`, and are saved in {path}.")
        return True

    def save_resume_point(self, trainer: Trainer, write: Callable[[str, bool], None], together: bool) -> str | None:
        """For a fit that has to stop: have `write(path, is_spare)` save it, and return where, if anywhere.

        A spare file is one that the user did not ask for, and that only serves to resume.
        """
        if self._would_lose_finite_weights(trainer, self.last_model_path, together):
            return None
        metrics, name = self._monitor_candidates(trainer) if together else {}, self.CHECKPOINT_NAME_LAST
        if self.save_last and self.save_weights_only:  # the next scheduled save would write weights over "last"
            path = self._free_path(
                trainer, metrics, f"{name}{self.CHECKPOINT_JOIN_CHAR}full", None, "resuming", together
            )
        else:
            path = self._free_path(trainer, metrics, name, self.last_model_path, "resuming", together)
            self.last_model_path = path
        self._written.pop(path, None)
        with self.leaving_out_base(trainer):
            write(path, self.save_weights_only or not self.save_last)
        return path

    def forget_later_files(self, trainer: Trainer) -> list[str]:
        """The fit has gone back. Returns the files of the steps that it has abandoned, which no longer count."""
        wait_for_writes(trainer.strategy.checkpoint_io)
        later = [path for path, batches in self._batches_at.items() if batches > trainer.progress.total_batches]
        self._batches_at = {path: it for path, it in self._batches_at.items() if path not in later}
        self.best_k_models = {path: score for path, score in self.best_k_models.items() if path not in later}
        if self.best_model_path in later:
            self.best_model_path, self.best_model_score = "", None
        self.kth_best_model_path, self.kth_value = "", torch.tensor(self._worst)
        self._rank()
        self._unranked_path = "" if self._unranked_path in later else self._unranked_path
        self._last_global_step_saved = self._step_checked = trainer.global_step
        self._epoch_checked, self._defer_save_until_validation = trainer.current_epoch - 1, False
        self._scored_at, self._newest = None if self._scored_at is None else -1, None
        self._note_outcome(trainer)
        return later

    def remove_files(self, trainer: Trainer, paths: list[str]) -> None:
        wait_for_writes(trainer.strategy.checkpoint_io)
        for path in paths:
            self._written.pop(path, None)
            self._remove_checkpoint(trainer, path)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            if self._promised is not self._stored or self._claimed:
                wait_for_writes(trainer.strategy.checkpoint_io)
        finally:
            if self._promised is not self._stored:
                self._return_to_stored()
            self._release(self._claimed)
        if self.save_on_exception and not self._should_skip_saving_checkpoint(trainer):
            self._save_after(trainer, exception)

    def _save_after(self, trainer: Trainer, exception: BaseException) -> None:
        """Other ranks may not be here, so nothing is asked of them."""
        newest = self.best_model_path if self.monitor is None and self.save_top_k == 1 else self._unranked_path
        path = self._free_path(trainer, self._monitor_candidates(trainer), None, newest, together=False)
        if path in self.best_k_models:  # there is no version counter to tell the two apart
            path = self.format_checkpoint_name(self._monitor_candidates(trainer), ver=self.STARTING_VERSION)
        if self._would_lose_finite_weights(trainer, path, together=False):
            return
        self._rescue_path = path
        with self._aside():
            self._save_checkpoint(trainer, path)
            if self.save_last:
                self.last_model_path = self._last_path(trainer, {}, together=False)
                self._save_checkpoint(trainer, self.last_model_path)
        rank_zero_info(f"Saved {path} after {type(exception).__name__}.")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release(self._claimed)

    # State

    def state_dict(self) -> dict[str, Any]:
        names = ("monitor", "best_model_path", "current_score", "dirpath", *RANKING, "last_model_path")
        state = {name: getattr(self, name) for name in names} | {"best_k_models": dict(self.best_k_models)}
        return state | ({} if self._base is None else {frozen.KEY: self._base})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_model_path = state_dict["best_model_path"]
        self._base = state_dict.get(frozen.KEY, self._base) if self.save_trainable_only else None
        if state_dict.get("dirpath", self.dirpath) == self.dirpath:
            vars(self).update({name: state_dict[name] for name in (*RANKING, "last_model_path") if name in state_dict})
            self.best_k_models = dict(self.best_k_models)
            self._rank()  # `save_top_k` may have changed
        else:
            self._inherited = state_dict.get("best_k_models")

    def _exact_part(self, trainer: Trainer) -> LatestSave:
        return LatestSave(self, trainer)


def _ends_on_an_average(trainer: Trainer) -> bool:
    return any(callback._has_unsaved_average(trainer) for callback in trainer.callbacks)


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
        return files.join(trainer.default_root_dir, "checkpoints")
    logger = trainer.loggers[0]
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    root = trainer.default_root_dir if logger.save_dir is None else logger.save_dir
    return files.join(root, str(logger.name), version, "checkpoints")
