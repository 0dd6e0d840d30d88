"""The run that a Trainer is fitting: its id, the stamp in its checkpoints, and its record on disk."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import secrets
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fulmen.loggers.logger import FolderLogger
from fulmen.storage import files, processes, run_records, stamps
from fulmen.storage.run_records import RunRecord, whole_path
from fulmen.storage.secrets import mask_text
from fulmen.storage.values import has_finite_weights
from fulmen.trainer.runs.identity import Identity, savers_of
from fulmen.utilities.apply_func import read_scalars
from fulmen.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.runs.provenance import Checkout
    from fulmen.trainer.trainer import Trainer

_CHECKPOINTS_LISTED = 50  # the newest; older ones are found by their stamps
_MOST_SCORES = 64  # for each checkpoint; the logs have the others
_SHOWN_OF_IDENTITY = ("module", "hparams", "flags", "seed", "optimizers")
_SECONDS_FOR_GIT = 2  # after the fit has ended


def log_folder(trainer: Trainer) -> str:
    """Where the first logger keeps this start's files, or "" if it has no such folder."""
    logger = trainer.logger
    return whole_path(logger.log_dir) if isinstance(logger, FolderLogger) else ""


def home_folder(trainer: Trainer) -> str:
    """Where a new run keeps its record."""
    derived = [saver.dirpath for saver in savers_of(trainer) if saver.folder_is_derived]
    return log_folder(trainer) or whole_path(os.path.dirname(derived[0]) if derived else trainer.default_root_dir)


class CurrentRun:
    """Every rank has one, with the same id. Only rank 0 writes the record."""

    def __init__(self, identity: Identity, record: RunRecord, attempt: int = 0) -> None:
        self.identity, self.record = identity, record
        self.attempt, self.saves = max(attempt, len(record.attempts)), 0
        self.step_saved_in_full: int | None = None
        self.is_outrun = False  # see `locate.is_outrun`
        self.leaves_files = False  # whether the latest fit has a log folder or checkpoints
        self.vitals: dict[str, Any] = {}  # of the latest fit; see `insight/vitals.py`
        self._scores: dict[str, tuple[object, int]] = {}  # by name: the latest value over a whole set, and its step
        self._checkout: Checkout | None = None
        self._keeps_record = False
        self._lock, self._over = threading.Lock(), threading.Event()

    @classmethod
    def new(cls, trainer: Trainer, identity: Identity, parent: str = "") -> CurrentRun:
        return cls(identity, RunRecord(secrets.token_hex(6), home_folder(trainer), started=time.time(), parent=parent))

    def begin(self, trainer: Trainer, changed: list[str]) -> None:
        """Write the record, unless the fit leaves no other file either. `changed` tells of new settings."""
        from fulmen.storage import run_notes  # these two are not needed to import the Trainer
        from fulmen.trainer.runs import provenance

        record, logs, self.vitals = self.record, log_folder(trainer), {}
        self.attempt, self.saves, self._over = self.attempt + 1, 0, threading.Event()
        self.leaves_files = bool(logs or trainer.checkpoint_callbacks) and not trainer.fast_dev_run
        self._keeps_record = self.leaves_files and trainer.is_global_zero
        if not self._keeps_record:
            return
        record.folders = [whole_path(saver.dirpath) for saver in savers_of(trainer) if saver.dirpath]
        self._clear_leftovers(record.attempts[: -1 if record.current_status() == run_records.RUNNING else None])
        process = {"host": processes.host(), "pid": os.getpid(), "birth": processes.birth(os.getpid())}
        process["has_lock"] = files.is_local(record.home) and processes.hold(record.lock_path)
        if not process["has_lock"] and files.is_local(record.home) and processes.is_held(record.lock_path):
            self._keeps_record = False
            raise RuntimeError(f"Another process has just resumed run {record.id}. Give each job its own `run_name`.")
        start = {"time": time.time(), "step": trainer.global_step, "log_dir": logs, "changed": changed}
        self._file_earlier_starts()
        record.attempts.append(process | start | provenance.describe(trainer))
        self._checkout = provenance.Checkout()
        run_notes.remove_pulses(record)
        record.identity, record.status, record.error = dict(vars(self.identity)), run_records.RUNNING, ""
        self._write(trainer)
        threading.Thread(target=self._beat, args=(trainer, self._over), name="fulmen-record", daemon=True).start()

    def _file_earlier_starts(self) -> None:
        """Only those that trained the best or the last weights keep their details, so that the record stays small."""
        record, best = self.record, {it["path"] for it in self.record.best}
        steps = [record.step, *(it["step"] for it in record.checkpoints if it["path"] in best)]
        needed = [record.attempt_behind(step) for step in steps]
        for attempt in record.attempts:
            if not any(attempt is it for it in needed):
                attempt.update(identity={}, packages={}, settings={})
            elif attempt is record.attempts[-1]:
                attempt["identity"] = {key: it for key, it in record.identity.items() if key in _SHOWN_OF_IDENTITY}

    def _clear_leftovers(self, attempts: list[dict[str, Any]]) -> None:
        """An earlier start may have died during a save, on another host or with a pid that is in use again."""
        for attempt, folder in itertools.product(attempts[-2:], self.record.folders):
            with contextlib.suppress(OSError):
                files.clear_temporaries(folder, attempt["host"], attempt["pid"])

    def _beat(self, trainer: Trainer, over: threading.Event) -> None:
        """Other hosts can tell a living run from a dead one only by the age of its record."""
        pause = min(1, run_records.HEARTBEAT_SECONDS)  # git's answer is soon there, and a kill must not lose it
        while not over.wait(pause):
            self._write(trainer)
            pause = min(4 * pause, run_records.HEARTBEAT_SECONDS)

    def stamp(self, trainer: Trainer, is_full: bool) -> dict[str, Any]:
        """The entry that names this run in a checkpoint. `order` grows with each save, whatever the clocks say."""
        self.saves += 1
        self.step_saved_in_full = trainer.global_step if is_full else self.step_saved_in_full
        last_epoch = trainer.current_epoch + trainer.is_last_batch >= (trainer.max_epochs or 0) > 0
        stamp = {
            "id": self.record.id,
            "identity": dict(vars(self.identity)),
            "order": [self.attempt, self.saves],
            "full": is_full,
            "finite": has_finite_weights(trainer.lightning_module),
            "is_at_limit": bool(last_epoch or -1 != trainer.fit_loop.max_steps <= trainer.global_step),
        }
        return stamps.with_text(stamp)

    def note_save(self, trainer: Trainer, path: Any, stamp: dict[str, Any]) -> None:
        """Call it before the file is written: a record may promise more than is there, but never less."""
        if not self._keeps_record:
            return
        entry = {"path": whole_path(path), "step": trainer.global_step}
        entry |= {key: stamp[key] for key in ("order", "full", "finite")}
        entry["scores"] = self._scores_up_to(trainer.global_step)
        with self._lock:
            self.record.best = _best_of(trainer)
            listed = [*(it for it in self._existing() if it["path"] != entry["path"]), entry]
            best = {it["path"] for it in self.record.best}
            kept = [it for it in listed[:-_CHECKPOINTS_LISTED] if it["path"] in best]
            self.record.checkpoints = kept + listed[-_CHECKPOINTS_LISTED:]
        self._write(trainer)

    def note_scores(self, step: int, row: Mapping[str, object]) -> None:
        """Take in a validation's or an epoch's values. They are read from the device only around a save."""
        if not self._keeps_record:
            return
        self._scores.update({name: (value, step) for name, value in row.items()})
        for entry in self.record.checkpoints[-4:]:  # saved by hooks that ran before the epoch's values were in
            if row and entry["step"] == step:
                with self._lock:
                    entry["scores"] = entry.get("scores", {}) | self._scores_up_to(step)

    def _scores_up_to(self, step: int) -> dict[str, list[float | None]]:
        known = {name: value for name, (value, at) in self._scores.items() if at <= step}  # a fit may have gone back
        return {name: [score, self._scores[name][1]] for name, score in scores_in(known).items()}

    def _existing(self) -> list[dict[str, Any]]:
        return [it for it in self.record.checkpoints if not files.is_local(it["path"]) or files.exists(it["path"])]

    def end(self, trainer: Trainer, error: BaseException | None) -> None:
        from fulmen.storage import run_notes

        record = self.record
        self._over.set()
        if not self._keeps_record:
            return
        if error is None:
            record.status = run_records.DIVERGED if trainer.diverged else run_records.FINISHED
            self._clear_leftovers(record.attempts[:-1])
        elif isinstance(error, (KeyboardInterrupt, SystemExit)):
            record.status = run_records.INTERRUPTED
        else:
            record.status, record.error = run_records.FAILED, mask_text(f"{type(error).__name__}: {error}")[:500]
        record.checkpoints = self._existing()
        with self._lock:
            record.attempts[-1].update(self.vitals)
        self._write(trainer, is_last=True)
        with self._lock, contextlib.suppress(OSError):
            self._keeps_record = False
            run_notes.remove_pulses(record)
            if files.is_local(record.home):
                processes.release(record.lock_path)
            if error is None and record.home in record.folders:  # programs take all in that folder for checkpoints
                files.remove(record.path)
                if not files.listdir(os.path.dirname(record.path)):
                    files.remove(os.path.dirname(record.path))

    def _write(self, trainer: Trainer, is_last: bool = False) -> None:
        with self._lock:
            if not self._keeps_record:
                return
            self.record.step, self.record.epoch = int(trainer.global_step), int(trainer.current_epoch)
            self.record.attempts[-1]["logged_step"] = int(trainer.progress.logger_step)
            if self._checkout and (git := self._checkout.answer(_SECONDS_FOR_GIT if is_last else None)):
                self.record.attempts[-1]["git"] = git
            try:
                run_records.write(self.record)
            except (
                Exception
            ) as error:  # remote filesystems raise their own kinds, and none is a reason to stop training
                rank_zero_warn(f"The run's record {self.record.path} could not be written: {type(error).__name__}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            CurrentRun,
            (self.identity, self.record, self.attempt),
            {"saves": self.saves, "is_outrun": self.is_outrun},
        )


def scores_in(row: Mapping[str, object]) -> dict[str, float | None]:
    """The plain numbers of a row, with None for those that are not finite. One replica alone cannot read a TPU's."""

    def is_number(value: object) -> bool:
        if isinstance(value, Tensor):
            return (
                type(value) is Tensor and value.numel() == 1 and value.device.type != "xla" and not value.is_complex()
            )
        return isinstance(value, (int, float))

    numbers = read_scalars(dict([it for it in row.items() if is_number(it[1])][:_MOST_SCORES]))
    return {str(name): float(value) if math.isfinite(value) else None for name, value in numbers.items()}


def _best_of(trainer: Trainer) -> list[dict[str, Any]]:
    def score(saver: Any) -> float | None:
        value = math.nan if saver.best_model_score is None else float(saver.best_model_score)
        return value if math.isfinite(value) else None

    return [
        {"path": whole_path(it.best_model_path), "monitor": it.monitor, "mode": str(it.mode), "score": score(it)}
        for it in savers_of(trainer)
        if it.best_model_path
    ]
