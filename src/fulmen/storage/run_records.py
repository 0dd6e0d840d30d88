"""The record that each fit keeps of itself: `HOME/.fulmen/ID.json`. docs/formats.md lists its keys.

Reading records needs nothing but the standard library, so that a command can list many runs without importing torch.
"""

from __future__ import annotations

import dataclasses
import json
import os
import posixpath
import time
from typing import Any

from fulmen.storage import files, processes
from fulmen.storage.files import AnyPath

FORMAT_VERSION = 1
FOLDER = ".fulmen"
RUNNING, FINISHED, FAILED, INTERRUPTED, DEAD = "running", "finished", "failed", "interrupted", "dead"
DIVERGED = "diverged"
HEARTBEAT_SECONDS = 60
_SILENT_SECONDS = 10 * HEARTBEAT_SECONDS  # after which a run that we cannot ask about counts as dead
_MOST_BYTES = 4 * 2**20


@dataclasses.dataclass
class RunRecord:
    """One run, which may have been started several times. Paths are whole here, and relative to `home` on disk."""

    id: str
    home: str  # the run's first log folder, or else the Trainer's `default_root_dir`
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)  # see `trainer.runs.identity`
    status: str = RUNNING  # as the run last wrote it; `current_status` also knows of death
    error: str = ""
    step: int = 0
    epoch: int = 0
    started: float = 0.0
    updated: float = 0.0
    parent: str = ""  # the run from whose checkpoint this one began
    attempts: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # host, pid, birth, time, step, log_dir
    folders: list[str] = dataclasses.field(default_factory=list)  # of its ModelCheckpoint callbacks
    checkpoints: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # path, step, order, full, finite
    best: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # path, monitor, mode, score
    spare: str = ""  # a checkpoint that was saved only because the run was told to stop
    written_at: str = ""  # `home` as it was then, which tells a copy of the folder from the original

    @property
    def path(self) -> str:
        return os.path.join(self.home, FOLDER, f"{self.id}.json")

    @property
    def lock_path(self) -> str:
        """The file that the training process keeps locked."""
        return os.path.join(self.home, FOLDER, f"{self.id}.lock")

    @property
    def name(self) -> str:
        return str(self.identity.get("name", ""))

    @property
    def hparams(self) -> dict[str, Any]:
        return self.identity.get("hparams", {})

    @property
    def log_dirs(self) -> list[str]:
        """The folders that it has logged to, oldest first. A logger picks a new version for each start."""
        return list(dict.fromkeys(it["log_dir"] for it in self.attempts if it["log_dir"]))

    @property
    def is_on_this_host(self) -> bool:
        return bool(self.attempts) and self.attempts[-1]["host"] == processes.host()

    def attempt_behind(self, step: int) -> dict[str, Any]:
        """The start that trained up to this step, or else the latest. A later one may have trained nothing."""
        latest = self.attempts[-1] if self.attempts else {}
        return next((it for it in reversed(self.attempts) if it.get("step", 0) < step), latest)

    def is_surely_running(self) -> bool:
        """Whether a process is known to train the run. A recent write from another host is only a sign of that."""
        if self.status != RUNNING or self.written_at != whole_path(self.home):
            return False
        if files.is_local(self.home) and processes.is_held(self.lock_path):
            return True
        return (
            self.is_on_this_host and processes.is_running(self.attempts[-1]["pid"], self.attempts[-1]["birth"]) is True
        )

    def current_status(self) -> str:
        """`status`, or `DEAD` if the process has gone without a word."""
        if self.status != RUNNING or self.is_surely_running():
            return self.status
        if self.written_at != whole_path(self.home):
            return DEAD
        latest = self.attempts[-1] if self.is_on_this_host else None
        if latest and (latest.get("has_lock") or processes.is_running(latest["pid"], latest["birth"]) is False):
            return DEAD
        return RUNNING if time.time() - self.updated < _SILENT_SECONDS else DEAD


def whole_path(path: AnyPath) -> str:
    """One spelling for each file, so that paths can be compared. A link to a file is not followed."""
    if not files.is_local(path):
        scheme, _, rest = str(path).partition("://")
        return f"{scheme}://{posixpath.normpath(rest)}"
    folder, name = os.path.split(os.path.abspath(files.local_path(path)))
    whole = os.path.join(os.path.realpath(folder), name)
    return os.path.realpath(whole) if os.path.isdir(whole) else whole


def _relative(path: str, home: str) -> str:
    (scheme, _, rest), (home_scheme, _, home_rest) = path.rpartition("://"), home.rpartition("://")
    if scheme != home_scheme or os.path.splitdrive(path)[0] != os.path.splitdrive(home)[0]:
        return path
    return posixpath.relpath(f"/{rest}", f"/{home_rest}") if scheme else os.path.relpath(path, home)


def _resolved(path: str, home: str) -> str:
    if "://" in path or os.path.isabs(path):
        return path
    return os.path.normpath(os.path.join(home, path)) if files.is_local(home) else whole_path(f"{home}/{path}")


def _with_paths(fields: dict[str, Any], convert: Any, home: str) -> dict[str, Any]:
    def each(name: str, key: str) -> list[dict[str, Any]]:
        return [{**entry, key: entry[key] and convert(entry[key], home)} for entry in fields[name]]

    return fields | {
        "attempts": each("attempts", "log_dir"),
        "checkpoints": each("checkpoints", "path"),
        "best": each("best", "path"),
        "folders": [convert(folder, home) for folder in fields["folders"]],
        "spare": fields["spare"] and convert(fields["spare"], home),
    }


def write(record: RunRecord) -> None:
    """Replace the record's file, whole or not at all."""
    record.updated, record.written_at = time.time(), whole_path(record.home)
    fields = _with_paths(dict(vars(record)), _relative, record.written_at)
    del fields["home"]
    text = json.dumps({"format": FORMAT_VERSION, **fields}, allow_nan=False)
    with files.atomic_write(record.path) as file:
        file.write(text.encode())


def read(path: AnyPath) -> RunRecord:
    """The record in a file. Raises a `ValueError` that names it if it is damaged or from a later release."""
    home = whole_path(os.path.dirname(os.path.dirname(str(path))) or ".")
    with files.open_file(path) as file:
        data = file.read(_MOST_BYTES)
    try:
        stored = json.loads(data)
        if stored["format"] > FORMAT_VERSION:
            raise ValueError(f"it has format {stored['format']}; upgrade fulmen")
        blank = vars(RunRecord("", home))
        fields = {name: stored[name] for name in blank if name != "home"}
        if wrong := [name for name, value in fields.items() if type(value) is not type(blank[name])]:
            raise ValueError(f"{wrong[0]} has the wrong type")
        if f"{fields['id']}.json" != os.path.basename(str(path)):
            raise ValueError("its id is not its name")
        for name, keys in (("attempts", {"host", "pid", "birth"}), ("checkpoints", {"order", "full", "finite"})):
            if not all(keys <= entry.keys() for entry in fields[name]):
                raise ValueError(f"an entry of {name} is incomplete")
        return RunRecord(home=home, **_with_paths(fields, _resolved, home))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"The run record {str(path)!r} cannot be read: {error!r}") from error


def paths_in(home: AnyPath) -> list[str]:
    """The record files of the runs that have this folder as their home."""
    folder = os.path.join(home, FOLDER)
    return [os.path.join(folder, name) for name in files.listdir(folder) if name.endswith(".json")]
