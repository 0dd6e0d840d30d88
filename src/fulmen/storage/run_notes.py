"""Small files beside a run's record, which other processes than the record's writer may write.

`ID.RANK.pulse` says where a rank is now. `ID.TOKEN.scores` holds the results of a later test or validation.
docs/formats.md lists their keys.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import time
from typing import TypeVar

from fulmen.storage import files
from fulmen.storage.run_records import FOLDER, RunRecord

PULSE_SECONDS = 4.0
_STALL_SECONDS, _STALL_FACTOR = 60, 5  # a stall lasts at least this long, and this many times the longest pause before
_SECONDS_TO_START = 600  # the first batch may wait for a compiler or a download


@dataclasses.dataclass
class Pulse:
    """A rank's latest sign of life. Times are in seconds since the epoch."""

    rank: int = 0
    world_size: int = 1
    host: str = ""
    time: float = 0.0
    step: int = 0
    epoch: int = 0
    stage: str = ""
    moved_at: float = 0.0  # when it last began or ended a batch
    longest_pause: float = 0.0  # 0 until it has moved
    steps_per_second: float | None = None
    share_done: float | None = None
    seconds_left: float | None = None
    memory: dict[str, int] = dataclasses.field(default_factory=dict)  # bytes, on the "host" and the "device"
    values: dict[str, list[float | None]] = dataclasses.field(default_factory=dict)  # the newest last; None: not finite

    def is_stalled(self) -> bool:
        usual = max(_STALL_SECONDS, _STALL_FACTOR * self.longest_pause) if self.longest_pause else _SECONDS_TO_START
        return time.time() - self.moved_at > usual


@dataclasses.dataclass
class Evaluation:
    """What `Trainer.test` or `validate` found for the weights of one step of a run."""

    stage: str = ""
    time: float = 0.0
    step: int = 0
    scores: dict[str, float | None] = dataclasses.field(default_factory=dict)
    log_dir: str = ""  # where it logged, relative to the run's folder


Note = TypeVar("Note", Pulse, Evaluation)


def write_pulse(record: RunRecord, pulse: Pulse) -> None:
    """It is not synced to the disk, since it is worth nothing after a power cut."""
    path = os.path.join(record.home, FOLDER, f"{record.id}.{pulse.rank}.pulse")
    with open(f"{path}.new", "w", encoding="utf-8") as file:
        file.write(json.dumps(dataclasses.asdict(pulse)))
    os.replace(f"{path}.new", path)


def remove_pulses(record: RunRecord) -> None:
    for path in _paths(record, (".pulse", ".pulse.new")) if files.is_local(record.home) else ():
        with contextlib.suppress(OSError):
            os.remove(path)


def write_evaluation(home: str, run_id: str, evaluation: Evaluation) -> None:
    with files.atomic_write(files.join(home, FOLDER, f"{run_id}.{os.urandom(4).hex()}.scores")) as file:
        file.write(json.dumps(dataclasses.asdict(evaluation)).encode())


def pulses_of(record: RunRecord) -> list[Pulse]:
    return sorted(_read(Pulse, _paths(record, (".pulse",))), key=lambda it: it.rank)


def evaluations_of(record: RunRecord) -> list[Evaluation]:
    """The oldest first."""
    return sorted(_read(Evaluation, _paths(record, (".scores",))), key=lambda it: it.time)


def _paths(record: RunRecord, endings: tuple[str, ...]) -> list[str]:
    folder = os.path.dirname(record.path)
    names = [it for it in files.listdir(folder) if it.startswith(f"{record.id}.") and it.endswith(endings)]
    return [os.path.join(folder, name) for name in names]


def _read(kind: type[Note], paths: list[str]) -> list[Note]:
    notes, known = [], {field.name for field in dataclasses.fields(kind)}
    for path in paths:
        with contextlib.suppress(OSError, ValueError, AttributeError), files.open_file(path) as file:  # gone meanwhile
            notes.append(kind(**{key: value for key, value in json.load(file).items() if key in known}))
    return notes
