"""Finding the runs below a folder, and what each has reached."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Iterator
from typing import Any

from fulmen.history import logs
from fulmen.storage import run_records

# Without a ModelCheckpoint's `mode` to go by, the name says whether more or less is better.
_LESS = re.compile(r"loss|err|mse|mae|rmse|nll|perplexity|ppl|wer|cer|fid", re.IGNORECASE)
_MORE = re.compile(r"acc|f1|au[cr]|score|precision|recall|iou|dice|map|bleu|rouge|reward|psnr|ssim|r2", re.IGNORECASE)


@dataclasses.dataclass
class Run:
    """`metrics` has each metric's best value, or its last if nothing says which way is better."""

    path: str
    id: str | None = None
    name: str = ""
    status: str = "unknown"
    step: int | None = None
    hparams: dict[str, Any] = dataclasses.field(default_factory=dict)
    metrics: dict[str, float | None] = dataclasses.field(default_factory=dict)
    modes: dict[str, str] = dataclasses.field(default_factory=dict)  # for each metric: "min", "max" or "last"
    monitor: str | None = None
    checkpoint: str | None = None
    resumed_at: list[int] = dataclasses.field(default_factory=list)
    error: str = ""  # what ended it
    problems: list[str] = dataclasses.field(default_factory=list)  # files that could not be read

    @contextlib.contextmanager
    def noting_problems(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a damaged file can raise nearly anything, and must not hide the other runs
            self.problems.append(" ".join(str(error).split())[:300])


@dataclasses.dataclass
class Found:
    """A run before its logs are read."""

    run: Run
    log_dirs: list[str]

    def read(self) -> logs.Curves:
        """Fill in the run from its logs, and return their curves."""
        run, curves = self.run, {}  # type: ignore[var-annotated]
        for folder in filter(os.path.isdir, self.log_dirs):
            with run.noting_problems():
                run.hparams = run.hparams or logs.read_hparams(folder)
            with run.noting_problems():
                _extend(curves, logs.read_curves(folder))
        if curves and run.status in ("unknown", run_records.RUNNING, run_records.DEAD):  # a record lags behind the log
            run.step = max(
                run.step or 0, *(int(steps[-1]) + 1 for steps, _ in curves.values() if math.isfinite(steps[-1]))
            )
        curves.pop("epoch", None)
        for name, (_, values) in curves.items():
            run.modes.setdefault(name, _mode_of(name))
            finite = list(filter(math.isfinite, values[-1:] if run.modes[name] == "last" else values))
            run.metrics.setdefault(name, (min if run.modes[name] == "min" else max)(finite, default=None))
        run.monitor = run.monitor or next((it for it in run.metrics if "val" in it and run.modes[it] != "last"), None)
        if run.id is None:
            run.checkpoint = self._likely_best(curves)
        return curves

    def _likely_best(self, curves: logs.Curves) -> str | None:
        """Lightning keeps no record. Its file names say the step, which is one more than the logged one."""
        run, folder = self.run, os.path.join(self.run.path, "checkpoints")
        names = [it for it in os.listdir(folder) if it.endswith(".ckpt")] if os.path.isdir(folder) else []
        steps, values = curves.get(run.monitor or "", ([], []))
        best = [
            f"step={step + 1:.0f}"
            for step, it in zip(steps, values, strict=True)
            if it == run.metrics[run.monitor or ""]
        ]

        def rank(name: str) -> tuple[bool, bool, float]:
            is_best = not set(best).isdisjoint(re.findall(r"step=\d+", name))
            return is_best, not name.startswith("last"), os.lstat(os.path.join(folder, name)).st_mtime

        return os.path.join(folder, max(names, key=rank)) if names else None


def _mode_of(name: str) -> str:
    words = re.split(r"[\W_]+", name)
    return (
        "min" if any(map(_LESS.match, words)) or "loss" in name else "max" if any(map(_MORE.match, words)) else "last"
    )


def _extend(curves: logs.Curves, later: logs.Curves) -> None:
    """A resumed run logs again the steps after its checkpoint, and those take the place of the earlier ones."""
    for name, (steps, values) in later.items():
        kept = [point for point in zip(*curves.get(name, ([], [])), strict=True) if point[0] < steps[0]]
        curves[name] = ([step for step, _ in kept] + steps, [value for _, value in kept] + values)


def _from_record(path: str, home: str) -> Found:
    run = Run(home, status="damaged")
    with run.noting_problems():
        record = run_records.read(path)
        run.id, run.status, run.step, run.error = record.id, record.current_status(), record.step, record.error
        run.name = record.name
        run.hparams, run.resumed_at = (
            record.hparams,
            [it["step"] for it in record.attempts[1:] if it["step"] < record.step],
        )
        ranked = [it for it in record.best if it["monitor"]]
        run.modes = {it["monitor"]: it["mode"] for it in ranked}
        run.metrics = {it["monitor"]: it["score"] for it in ranked}
        run.monitor = ranked[0]["monitor"] if ranked else None
        paths = [it["path"] for it in (*ranked, *reversed(record.checkpoints))]
        best = next((it for it in paths if "://" in it or os.path.exists(it)), None)
        is_inside = best is not None and best.startswith(record.home + os.sep)
        run.checkpoint = os.path.join(home, os.path.relpath(best or "", record.home)) if is_inside else best
        return Found(run, record.log_dirs)
    return Found(run, [home])


def find_runs(roots: list[str]) -> list[Found]:
    """Each run that has a record, and each other folder that holds a logger's files."""
    found, unrecorded, seen = [], [], set()
    for root in roots:
        if not os.path.isdir(root):
            raise NotADirectoryError(f"there is no folder {root!r}.")
        for folder, folders, names in os.walk(root):
            if (real := os.path.realpath(folder)) in seen:
                folders.clear()
                continue
            seen.add(real)
            folder = os.path.normpath(folder)
            if run_records.FOLDER in folders:
                found += [_from_record(path, folder) for path in sorted(run_records.paths_in(folder))]
            unrecorded += [folder] if logs.holds_logs(names) else []
            folders[:] = [
                it for it in folders if not it.startswith(".") and it not in ("site-packages", "node_modules")
            ]
    claimed = {os.path.realpath(folder) for it in found for folder in it.log_dirs}
    found += [Found(Run(folder), [folder]) for folder in unrecorded if os.path.realpath(folder) not in claimed]
    return sorted(found, key=lambda it: re.sub(r"\d+", lambda digits: digits[0].zfill(12), it.run.path))


def flat_hparams(hparams: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in hparams.items():
        flat |= (
            flat_hparams(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {f"{prefix}{name}": value}
        )
    return flat


def differing_hparams(runs: list[Run]) -> list[str]:
    """The names whose values are not the same in all the runs that have any."""
    tables = [flat_hparams(run.hparams) for run in runs if run.hparams]
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if len({repr(table.get(name, ...)) for table in tables}) > 1]


def cell(value: Any) -> str:
    return "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
