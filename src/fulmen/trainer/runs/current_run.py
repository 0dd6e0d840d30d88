"""The run that a Trainer is fitting: its id, the stamp in its checkpoints, and its record on disk."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
import secrets
import threading
import time
from typing import TYPE_CHECKING, Any

from fulmen.loggers.logger import FolderLogger
from fulmen.storage import files, processes, run_records, stamps
from fulmen.storage.run_records import RunRecord, whole_path
from fulmen.storage.secrets import mask_text
from fulmen.storage.values import has_finite_weights
from fulmen.trainer.runs.identity import Identity, savers_of
from fulmen.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_CHECKPOINTS_LISTED = 50  # the newest; older ones are found by their stamps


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
        self._keeps_record = False
        self._lock, self._over = threading.Lock(), threading.Event()

    @classmethod
    def new(cls, trainer: Trainer, identity: Identity, parent: str = "") -> CurrentRun:
        return cls(identity, RunRecord(secrets.token_hex(6), home_folder(trainer), started=time.time(), parent=parent))

    def begin(self, trainer: Trainer, changed: list[str]) -> None:
        """Write the record, unless the fit leaves no other file either. `changed` tells of new settings."""
        record, logs = self.record, log_folder(trainer)
        self.attempt, self.saves, self._over = self.attempt + 1, 0, threading.Event()
        has_files = bool(logs or trainer.checkpoint_callbacks) and not trainer.fast_dev_run
        self._keeps_record = has_files and trainer.is_global_zero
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
        record.attempts.append(process | start)
        record.identity, record.status, record.error = dataclasses.asdict(self.identity), run_records.RUNNING, ""
        self._write(trainer)
        threading.Thread(target=self._beat, args=(trainer, self._over), name="fulmen-record", daemon=True).start()

    def _clear_leftovers(self, attempts: list[dict[str, Any]]) -> None:
        """An earlier start may have died during a save, on another host or with a pid that is in use again."""
        for attempt, folder in itertools.product(attempts[-2:], self.record.folders):
            with contextlib.suppress(OSError):
                files.clear_temporaries(folder, attempt["host"], attempt["pid"])

    def _beat(self, trainer: Trainer, over: threading.Event) -> None:
        """Other hosts can tell a living run from a dead one only by the age of its record."""
        while not over.wait(run_records.HEARTBEAT_SECONDS):
            self._write(trainer)

    def stamp(self, trainer: Trainer, is_full: bool) -> dict[str, Any]:
        """The entry that names this run in a checkpoint. `order` grows with each save, whatever the clocks say."""
        self.saves += 1
        self.step_saved_in_full = trainer.global_step if is_full else self.step_saved_in_full
        last_epoch = trainer.current_epoch + trainer.is_last_batch >= (trainer.max_epochs or 0) > 0
        stamp = {
            "id": self.record.id,
            "identity": dataclasses.asdict(self.identity),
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
        with self._lock:
            older = [it for it in self._existing() if it["path"] != entry["path"]]
            self.record.checkpoints = [*older, entry][-_CHECKPOINTS_LISTED:]
            self.record.best = _best_of(trainer)
        self._write(trainer)

    def _existing(self) -> list[dict[str, Any]]:
        return [it for it in self.record.checkpoints if not files.is_local(it["path"]) or files.exists(it["path"])]

    def end(self, trainer: Trainer, error: BaseException | None) -> None:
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
        self._write(trainer)
        with self._lock, contextlib.suppress(OSError):
            self._keeps_record = False
            if files.is_local(record.home):
                processes.release(record.lock_path)
            if error is None and record.home in record.folders:  # programs take all in that folder for checkpoints
                files.remove(record.path)
                if not files.listdir(os.path.dirname(record.path)):
                    files.remove(os.path.dirname(record.path))

    def _write(self, trainer: Trainer) -> None:
        with self._lock:
            if not self._keeps_record:
                return
            self.record.step, self.record.epoch = int(trainer.global_step), int(trainer.current_epoch)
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


def _best_of(trainer: Trainer) -> list[dict[str, Any]]:
    def score(saver: Any) -> float | None:
        value = math.nan if saver.best_model_score is None else float(saver.best_model_score)
        return value if math.isfinite(value) else None

    return [
        {"path": whole_path(it.best_model_path), "monitor": it.monitor, "mode": str(it.mode), "score": score(it)}
        for it in savers_of(trainer)
        if it.best_model_path
    ]
