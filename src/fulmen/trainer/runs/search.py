"""Reading what earlier runs have left near this one's folders. Only rank 0 looks.

The stamps in the checkpoints say whose they are. The records say how each run ended, and list its checkpoints, so that
few have to be opened.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from typing import TYPE_CHECKING, Any

from fulmen.storage import files, run_records, stamps
from fulmen.storage.run_records import RunRecord, whole_path
from fulmen.trainer.runs import jobs
from fulmen.trainer.runs.current_run import home_folder
from fulmen.trainer.runs.identity import Identity, savers_of
from fulmen.trainer.runs.rule import Earlier
from fulmen.trainer.runs.settings import digests, plain

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_STAMPS_CHECKED = 3  # of a run's newest checkpoints, as its record may list a save that did not end


@dataclasses.dataclass(eq=False)
class Found:
    """An earlier run, with its checkpoints that exist: for each path, its `order`, `full` and `finite`."""

    id: str
    record: RunRecord | None = None
    checkpoints: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    is_here: bool = False  # whether it used the folder that this run would save to
    is_confirmed: bool = False

    def furthest(self, only_full: bool) -> list[str]:
        """Its checkpoints, the furthest first. Those whose weights are not finite come after all others."""
        usable = {path: it for path, it in self.checkpoints.items() if it["full"] or not only_full}
        return sorted(usable, key=lambda path: (usable[path]["finite"], usable[path]["order"]), reverse=True)

    def identity(self) -> Identity:
        """That of its latest start."""
        if self.record is not None:
            return Identity.from_stored(self.record.identity)
        return Identity.from_stored(max(self.checkpoints.values(), key=lambda it: it["order"])["identity"])

    def folders(self) -> list[str]:
        if self.record is not None:
            return self.record.folders
        return [os.path.dirname(it) for it in self.furthest(False) if not jobs.is_requeue_file(it)][:1]


def _homes(trainer: Trainer) -> list[str]:
    home, root = home_folder(trainer), whole_path(trainer.default_root_dir)
    above = os.path.dirname(home) if home != root else ""
    if _evaluates_unlogged(trainer):  # the fit may still have had the default logger
        above = os.path.join(root, "lightning_logs")
    versions = files.listdir(above) if above else []
    return list(dict.fromkeys([home, root, *(os.path.join(above, name) for name in versions)]))


def _evaluates_unlogged(trainer: Trainer) -> bool:
    return not trainer.loggers and trainer.state.fn != "fit"


def records_near(trainer: Trainer) -> list[RunRecord]:
    """The records in the root folder and in all versions of the logger's. A damaged one is passed over."""
    records = []
    for home in _homes(trainer):
        with contextlib.suppress(OSError):  # another user's folder
            for path in run_records.paths_in(home):
                with contextlib.suppress(ValueError, OSError):
                    records.append(run_records.read(path))
    return records


def _names_in(folder: str) -> set[str]:
    with contextlib.suppress(OSError):
        return set(files.listdir(folder))
    return set()


class Search:
    def __init__(self, trainer: Trainer, only_full: bool) -> None:
        self.trainer, self.only_full, self.savers = trainer, only_full, savers_of(trainer)
        self.folders = {whole_path(saver.dirpath) for saver in self.savers if saver.dirpath}
        self.runs: dict[str, Found] = {}
        self.unstamped: list[str] = []  # the files in this run's own folders that name no run, or are damaged
        self._names_in = functools.cache(_names_in)
        self._listed_by: dict[str, Found] = {}

        lasts = set()
        for callback in trainer.checkpoint_callbacks:
            if callback in self.savers:
                lasts |= {callback.last_model_path, *callback.last_files()}  # type: ignore[attr-defined]
            else:
                lasts.add(getattr(callback, "ckpt_path", ""))
        self.lasts = {whole_path(path) for path in lasts if path and stamps.is_there(path)}
        self.requeued = jobs.requeue_files(whole_path(trainer.default_root_dir))
        self._gather()

    def _gather(self) -> None:
        records, job = records_near(self.trainer), jobs.job()
        has_versions = bool(self.trainer.loggers) or _evaluates_unlogged(self.trainer)
        moves = has_versions and bool(self.savers) and self.savers[0].folder_is_derived
        for record in sorted(records, key=lambda it: (self._is_here(it), it.updated)):
            is_derived = any(os.path.dirname(folder) == record.home for folder in record.folders)
            if self._is_here(record) or (moves and is_derived) or (job and record.identity.get("job") == job):
                run = self.runs[record.id] = Found(record.id, record, is_here=self._is_here(record))
                run.checkpoints = {it["path"]: it for it in record.checkpoints if self._exists(it["path"])}
                self._listed_by |= dict.fromkeys(run.checkpoints, run)
        here = {path for folder in self.folders for path in self._checkpoints_in(folder)}
        for path in sorted((here - self._listed_by.keys()) | self.lasts):
            self._read(path, is_here=True)
        for path in self.requeued:
            self._read(path, is_here=False)
        with_record = {record.home for record in records}
        for home in _homes(self.trainer) if moves else ():
            if home not in with_record and (folder := os.path.join(home, "checkpoints")) not in self.folders:
                for path in self._checkpoints_in(folder):  # its record is damaged, or was left out of a copy
                    self._read(path, is_here=False)
        for record in records:  # of a run whose checkpoint folder was moved or copied to here
            if (found := self.runs.get(record.id)) is not None and found.record is None:
                found.record = dataclasses.replace(record, checkpoints=[], written_at="")

    def _is_here(self, record: RunRecord) -> bool:
        return not self.folders.isdisjoint(record.folders)

    def _exists(self, path: str) -> bool:
        folder, name = os.path.split(path)
        return name in self._names_in(folder) or stamps.is_there(path)

    def _checkpoints_in(self, folder: str) -> list[str]:
        endings = tuple(saver.FILE_EXTENSION for saver in self.savers)
        return [os.path.join(folder, name) for name in sorted(self._names_in(folder)) if name.endswith(endings)]

    def _read(self, path: str, is_here: bool) -> None:
        """The file has the last word on whose it is, unless it is damaged, which loading it will report."""
        stamp, claims = stamps.read_stamp(path), path in self._listed_by
        if stamp is None and claims and stamps.outline_of(path) is None:
            return
        for run in self.runs.values() if claims else ():
            run.checkpoints.pop(path, None)
        if stamp is not None:
            run = self._listed_by[path] = self.runs.setdefault(stamp["id"], Found(stamp["id"]))
            run.checkpoints[path], run.is_here = stamp, run.is_here or is_here
        elif is_here:
            self.unstamped.append(path)

    def confirm(self, run: Found) -> None:
        """Check the furthest files that the run's record lists, and add those that it does not."""
        for path in run.furthest(self.only_full)[:_STAMPS_CHECKED]:
            if "id" not in run.checkpoints[path]:
                self._read(path, is_here=False)
        for folder in run.record.folders if run.record is not None and not run.is_here else ():
            last = self.savers[0].CHECKPOINT_NAME_LAST if self.savers else ""
            for path in self._checkpoints_in(folder):  # a rank other than 0 may have saved alone
                if path not in run.checkpoints or last in os.path.basename(path):
                    self._read(path, is_here=False)
        run.is_confirmed = True

    def facts(self) -> list[Earlier]:
        return [self._facts_of(run) for run in self.runs.values() if run.record is not None or run.checkpoints]

    def _facts_of(self, run: Found) -> Earlier:
        facts = Earlier(
            run.id,
            run.identity(),
            checkpoint=next(iter(run.furthest(self.only_full)), ""),
            is_here=run.is_here,
            has_last_here=not self.lasts.isdisjoint(run.checkpoints),
            was_requeued=any(map(jobs.is_requeue_file, run.checkpoints)),
            version=next((os.path.basename(os.path.dirname(folder)) for folder in run.folders()), ""),
        )
        if (record := run.record) is not None:
            facts.parent, facts.started, facts.updated = record.parent, record.started, record.updated
            is_cut_off = record.status == run_records.RUNNING and not is_alive(record)
            facts.status = run_records.DEAD if is_cut_off else record.status
            return facts
        # Where a record would lie among the checkpoints, a run removes it as it finishes.
        has_tidied_up = run.is_here and not facts.was_requeued and home_folder(self.trainer) in self.folders
        if has_tidied_up or any(stamp["is_at_limit"] for stamp in run.checkpoints.values()):
            facts.status, facts.updated = run_records.FINISHED, files.modified(run.furthest(False)[0])
        return facts

    def damaged_lasts(self) -> list[str]:
        return [path for path in self.unstamped if path in self.lasts and stamps.outline_of(path) is None]

    def unstamped_paths(self, identity: Identity) -> tuple[list[str], str]:
        """Files that name no run, as Lightning's: if a "last" one is there, all that fit the module, newest first.

        Also returns why one of them does not fit.
        """
        fitting, why_not = {}, ""
        for path in self.unstamped if self.lasts.intersection(self.unstamped) else ():
            outline = stamps.outline_of(path)
            if changed := changed_number(outline, identity):
                why_not = f"{path} has {changed}"
            elif outline is None or "optimizer_states" in outline or path in self.lasts:
                fitting[path] = (files.modified(path), path in self.lasts)
        paths = [] if self.lasts.isdisjoint(fitting) else sorted(fitting, key=fitting.__getitem__, reverse=True)
        return paths, why_not


def changed_number(outline: dict[str, Any] | None, identity: Identity) -> str:
    """A number among a checkpoint's hyperparameters that is not this run's, if there is one."""
    saved = (outline or {}).get("hyper_parameters")
    numbers = plain({k: v for k, v in saved.items() if type(v) in (bool, int, float)} if type(saved) is dict else {})
    for name, digest in digests(numbers, "").items():
        if identity.settings.get(f"hparams.{name}", digest) != digest:
            return f"{name}={numbers[name]}" + (f", not {identity.hparams[name]}" if name in identity.hparams else "")
    return ""


def is_alive(record: RunRecord | None) -> bool:
    """Whether it is certain that another process is training this run."""
    if record is None or not record.is_surely_running():
        return False
    return not record.is_on_this_host or record.attempts[-1]["pid"] != os.getpid()
