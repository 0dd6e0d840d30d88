"""Which earlier run `ckpt_path="last"` means. Only rank 0 looks.

The stamps in the checkpoints say whose they are. The records say how each run ended, and lead to the folders of
earlier versions, so that few checkpoints have to be opened.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fulmen.storage import files, run_records, stamps
from fulmen.storage.run_records import RunRecord, whole_path
from fulmen.trainer.runs.current_run import home_folder
from fulmen.trainer.runs.identity import Identity, picks_new_folder, plain, savers_of

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_STAMPS_CHECKED = 3  # of a run's newest checkpoints, as its record may list a save that did not end
_SECONDS_TO_DIE = 6  # that the ranks of a killed launcher take


@dataclasses.dataclass(eq=False)
class Found:
    """An earlier run, with its checkpoints that exist: for each path, its `order`, `full` and `finite`."""

    id: str
    identity: Identity
    record: RunRecord | None = None
    checkpoints: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    is_here: bool = False  # whether it used the folder that this run would save to

    def __str__(self) -> str:
        place = self.furthest(False)[:1] or [self.record.home if self.record else "no checkpoint"]
        return f"run {self.id} ({place[0]})"

    def furthest(self, only_full: bool) -> list[str]:
        """Its checkpoints, the furthest first. Those whose weights are not finite come after all others."""
        usable = {path: it for path, it in self.checkpoints.items() if it["full"] or not only_full}
        return sorted(usable, key=lambda path: (usable[path]["finite"], usable[path]["order"]), reverse=True)


@dataclasses.dataclass
class Choice:
    paths: list[str]  # to try in turn
    run: Found | None = None  # None for files that name no run
    why_none: str = "there is no checkpoint of this run yet"


def _homes(trainer: Trainer) -> list[str]:
    home, root = home_folder(trainer), whole_path(trainer.default_root_dir)
    versions = files.listdir(os.path.dirname(home)) if home != root else []
    return list(dict.fromkeys([home, root, *(os.path.join(os.path.dirname(home), name) for name in versions)]))


def records_near(trainer: Trainer) -> list[RunRecord]:
    """The records in the root folder and in all versions of the logger's. A damaged one is passed over."""
    records = []
    for path in (path for home in _homes(trainer) for path in _records_in(home)):
        with contextlib.suppress(ValueError, OSError):
            records.append(run_records.read(path))
    return records


def _records_in(home: str) -> list[str]:
    with contextlib.suppress(OSError):  # another user's folder
        return run_records.paths_in(home)
    return []


class Search:
    def __init__(self, trainer: Trainer, identity: Identity) -> None:
        self.trainer, self.identity, self.fitting = trainer, identity, trainer.state.fn == "fit"
        self.savers = savers_of(trainer)
        self.folders = {whole_path(saver.dirpath) for saver in self.savers if saver.dirpath}
        self.runs: dict[str, Found] = {}
        self.unstamped: dict[str, dict[str, Any] | None] = {}  # each file's outline
        self.reasons: list[str] = []

        self.lasts, saved = set(), set()
        for callback in trainer.checkpoint_callbacks:
            if callback in self.savers:
                self.lasts |= {callback.last_model_path, *callback._find_last_checkpoints(trainer)}  # type: ignore[attr-defined]
                saved |= set(callback._saved_files())  # type: ignore[attr-defined]
            else:
                self.lasts.add(getattr(callback, "ckpt_path", ""))
        self.lasts = {whole_path(path) for path in self.lasts if path and files.exists(path)}
        self._gather(set(map(whole_path, saved)) | self.lasts)

    # What is there

    def _gather(self, here: set[str]) -> None:
        records = records_near(self.trainer)
        moves = bool(self.trainer.loggers and self.savers) and self.savers[0]._folder_is_derived
        for record in sorted(records, key=lambda it: (self._is_here(it), it.updated)):
            if self._is_here(record) or (moves and self._is_derived(record)):
                listed = {it["path"]: it for it in record.checkpoints}
                identity = Identity.from_stored(record.identity)
                self.runs[record.id] = Found(record.id, identity, record, listed, self._is_here(record))
        listed_paths = {path for run in self.runs.values() for path in run.checkpoints}
        for path in sorted((here - listed_paths) | self.lasts):
            self._read(path, is_here=True)
        for record in records:  # of a run whose checkpoint folder was moved or copied to here
            if (run := self.runs.get(record.id)) is not None and run.record is None:
                run.record = dataclasses.replace(record, checkpoints=[], written_at="")
        for home in _homes(self.trainer) if moves else ():
            if all(record.home != home for record in records) and _records_in(home):  # its record is damaged
                self._read_folder(os.path.join(home, "checkpoints"), set())

    def _is_here(self, record: RunRecord) -> bool:
        return not self.folders.isdisjoint(record.folders)

    @staticmethod
    def _is_derived(record: RunRecord) -> bool:
        return any(os.path.dirname(folder) == record.home for folder in record.folders)

    def _read_folder(self, folder: str, known: set[str]) -> None:
        for path in (os.path.join(folder, name) for name in files.listdir(folder)):
            if path not in known and path.endswith(self.savers[0].FILE_EXTENSION):
                self._read(path, is_here=False)

    def _read(self, path: str, is_here: bool) -> None:
        outline = stamps.outline_of(path)
        stamp = stamps.stamp_in(outline)
        claims = [run for run in self.runs.values() if path in run.checkpoints]
        if outline is None and claims:  # damaged, which loading it will report
            return
        for run in claims:
            del run.checkpoints[path]
        if stamp is not None:
            run = self.runs.setdefault(stamp["id"], Found(stamp["id"], Identity.from_stored(stamp["identity"])))
            run.checkpoints[path], run.is_here = stamp, run.is_here or is_here
        elif is_here:
            self.unstamped[path] = outline

    def _confirm(self, run: Found) -> None:
        """Drop the files that are gone or are now another run's, and add those that the record does not list."""
        run.checkpoints = {path: it for path, it in run.checkpoints.items() if stamps.is_there(path)}
        for path in run.furthest(self.fitting)[:_STAMPS_CHECKED]:
            if "id" not in run.checkpoints[path]:
                self._read(path, is_here=False)
        if run.record is not None and not run.is_here:
            lasts = {path for path in run.checkpoints if self.savers[0].CHECKPOINT_NAME_LAST in os.path.basename(path)}
            for folder in run.record.folders:  # a rank other than 0 may have saved alone
                self._read_folder(folder, run.checkpoints.keys() - lasts)

    # Which of it is ours

    def choose(self, own_id: str | None = None) -> Choice:
        """`own_id` is that of the run which this Trainer has fitted, if any."""
        runs = [self.runs[own_id]] if own_id in self.runs else self._candidates()  # type: ignore[index]
        for run in runs:
            self._confirm(run)
        runs = self._without(runs, lambda run: None if run.furthest(self.fitting) else self._lacks(run))
        runs = self._one_of(runs)
        if runs:
            damaged = [path for path in self.lasts if self.unstamped.get(path, {}) is None]
            return Choice([*(damaged if runs[0].record is None else ()), *runs[0].furthest(self.fitting)], runs[0])
        if paths := self._unstamped_paths():
            return Choice(paths)
        return Choice([], None, self.reasons[-1]) if self.reasons else Choice([])

    @staticmethod
    def _lacks(run: Found) -> str:
        return "saved only its weights" if run.checkpoints else "left no checkpoint"

    def _without(self, runs: list[Found], objection: Callable[[Found], str | None]) -> list[Found]:
        objections = [(run, objection(run)) for run in runs]
        self.reasons += [f"{run} {text}" for run, text in objections if text]
        return [run for run, text in objections if not text]

    def _candidates(self) -> list[Found]:
        mine = self.identity
        runs = self._without(list(self.runs.values()), lambda run: mine.difference(run.identity))
        if self.fitting:
            runs = self._without(runs, self._sign_of_another_run)
        alike = _preferring(runs, lambda run: not mine.has_other_data(run.identity))
        alike = _preferring(alike, lambda run: not mine.has_other_seed(run.identity))
        if not self.fitting:
            return _preferring(self._without_superseded(alike), lambda run: run.identity.program == mine.program)
        # A program that skips its finished folds counts its fits differently, but then the data shows which is which.
        if any(run.identity.fit == mine.fit for run in alike) or len(alike) == len(runs):
            alike = self._without(alike, self._another_fit)
        alike = _preferring(alike, lambda run: run.identity.command == mine.command)
        alike = _preferring(alike, lambda run: run.identity.hparams == mine.hparams)
        return self._without(self._without_superseded(alike), self._has_ended)

    def _another_fit(self, run: Found) -> str | None:
        fit = run.identity.fit
        return None if fit == self.identity.fit else f"is the program's fit {fit + 1}, not {self.identity.fit + 1}"

    def _sign_of_another_run(self, run: Found) -> str | None:
        mine, other = self.identity, run.identity
        if other.program == mine.program and other.fit != mine.fit:
            return self._another_fit(run)
        # Neither is proof alone: a restart may add a flag, and a program may pick its seed or split at random.
        same_command, same_inputs = mine.command == other.command, not mine.has_other_data(other)
        same_inputs = same_inputs and not mine.has_other_seed(other)
        if not same_command and not same_inputs:
            return "has another command line, and another seed or other data"
        is_twin = same_command and same_inputs and mine.hparams == other.hparams
        if not is_twin and is_alive(run.record):
            return "is still running"
        was_told_to_stop = run.record is not None and run.record.status == run_records.INTERRUPTED
        if self.fitting and not (run.is_here or picks_new_folder(self.trainer) or (is_twin and was_told_to_stop)):
            return "has another version"
        return None

    def _without_superseded(self, runs: list[Found]) -> list[Found]:
        """Leave out a run that another took over from, or that was given up for one that has since finished."""
        records = [run.record for run in runs if run.record is not None]
        parents = {record.parent for record in records if record.checkpoints}
        done = max((record.started for record in records if record.status == run_records.FINISHED), default=0.0)

        def is_given_up(record: RunRecord | None) -> bool:
            return record is not None and record.status != run_records.FINISHED and record.updated < done

        return [run for run in runs if run.id not in parents and not is_given_up(run.record)]

    def _is_finished(self, run: Found) -> bool:
        if run.record is not None:
            return run.record.status == run_records.FINISHED
        if home_folder(self.trainer) in self.folders:  # there, a run removes its record as it finishes
            return True
        return any(stamp["is_at_limit"] for stamp in run.checkpoints.values())

    def _has_ended(self, run: Found) -> str | None:
        """A finished run goes on only from a "last" file in the folder that this one would save to."""
        return "has finished" if self._is_finished(run) and self.lasts.isdisjoint(run.checkpoints) else None

    def _one_of(self, runs: list[Found]) -> list[Found]:
        if self.fitting:
            runs = _preferring(runs, lambda run: not self._is_finished(run))
        are_repeats = all(self._is_finished(run) and run.is_here for run in runs)
        if len(runs) > 1 and are_repeats and len({(it.identity.fit, it.identity.command) for it in runs}) == 1:
            runs = [
                max(runs, key=lambda run: run.record.updated if run.record else files.modified(min(run.checkpoints)))
            ]
        if len(runs) > 1:
            raise RuntimeError(
                f"ckpt_path='last' cannot tell which run is meant: {' or '.join(map(str, runs[:5]))}. Pass one of these"
                " files as `ckpt_path`, or give each run a folder of its own."
            )
        if runs and self.fitting and (record := runs[0].record) is not None and record.is_on_this_host:
            deadline = time.monotonic() + _SECONDS_TO_DIE
            while is_alive(record):
                if time.monotonic() > deadline:
                    raise RuntimeError(
                        f"ckpt_path='last' cannot tell this run from {runs[0]}, which is still running as process"
                        f" {record.attempts[-1]['pid']}. Stop that one, or give each run a folder of its own."
                    )
                time.sleep(0.1)
        return runs

    def _unstamped_paths(self) -> list[str]:
        """Files that name no run, as Lightning's: if a "last" one is there, all that fit the module, newest first."""
        fitting = {}
        for path, outline in self.unstamped.items():
            saved = (outline or {}).get("hyper_parameters")
            numbers = {k: v for k, v in saved.items() if type(v) in (bool, int, float)} if type(saved) is dict else {}
            if changed := self.identity.changed_hparam(plain(numbers), only_shared=True):
                self.reasons.append(f"{path} has {changed}")
            elif outline is None or "optimizer_states" in outline or path in self.lasts:
                fitting[path] = (files.modified(path), path in self.lasts)
        return [] if self.lasts.isdisjoint(fitting) else sorted(fitting, key=fitting.__getitem__, reverse=True)


def is_alive(record: RunRecord | None) -> bool:
    """Whether another process is training this run."""
    if record is None or record.current_status() != run_records.RUNNING:
        return False
    return not record.is_on_this_host or record.attempts[-1]["pid"] != os.getpid()


def _preferring(runs: list[Found], test: Callable[[Found], bool]) -> list[Found]:
    return [run for run in runs if test(run)] or runs
