"""One run: how it stands, its settings, and the scores of its checkpoint."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any

from fulmen.history import checkpoints, logs, scores, settings
from fulmen.storage import run_notes, run_records
from fulmen.storage.run_records import DEAD, DIVERGED, FINISHED, RUNNING, RunRecord
from fulmen.storage.secrets import mask_settings, mask_text

STALLED, UNKNOWN = "stalled", "unknown"


@dataclasses.dataclass
class Run:
    """What `fulmen runs --json` prints. `metrics` are those of `checkpoint`, or without one the last."""

    path: str
    id: str | None = None
    name: str = ""
    status: str = UNKNOWN
    step: int | None = None
    diverged_at: int | None = None
    hparams: dict[str, Any] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # `hparams` and all others, under flat names
    metrics: dict[str, float | None] = dataclasses.field(default_factory=dict)  # None if it is not finite
    measured_at: dict[str, int] = dataclasses.field(default_factory=dict)  # for those of another step than the row's
    of_one_batch: list[str] = dataclasses.field(default_factory=list)  # the metrics that cover no whole set
    modes: dict[str, str] = dataclasses.field(default_factory=dict)  # for each metric: "min", "max" or "last"
    monitor: str | None = None
    checkpoint: str | None = None
    checkpoint_step: int | None = None
    chosen_by: str = ""  # the metric by which the checkpoint is the best; "" if it is the newest
    resumed_at: list[int] = dataclasses.field(default_factory=list)
    error: str = ""  # what ended it
    problems: list[str] = dataclasses.field(default_factory=list)  # files that could not be read

    @property
    def state(self) -> str:
        """The status, with the step of a divergence."""
        if self.diverged_at is None:
            return self.status
        return f"{'' if self.status == DIVERGED else f'{self.status}, '}diverged at {self.diverged_at}"

    @property
    def is_empty(self) -> bool:
        """Whether it is only the folder that a logger made for a start that failed at once."""
        return not (self.id or self.hparams or self.metrics or self.checkpoint or self.problems)

    @contextlib.contextmanager
    def noting_problems(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a damaged file can raise nearly anything, and must not hide the other runs
            self.problems.append(mask_text(" ".join(str(error).split()))[:300])


@dataclasses.dataclass
class Found:
    """A run, before or after its logs are read."""

    run: Run
    log_dirs: list[str]
    record: RunRecord | None = None
    evaluations: list[run_notes.Evaluation] = dataclasses.field(default_factory=list)
    pulses: list[run_notes.Pulse] = dataclasses.field(default_factory=list)
    logged_per_step: float = 1.0  # loggers count batches that stepped, and `global_step` the steps of all optimizers

    @classmethod
    def of_record(cls, path: str, home: str) -> "Found":
        found = cls(run := Run(home, status="damaged"), [home])
        with run.noting_problems():
            record = run_records.read(path)
            latest = record.attempts[-1] if record.attempts else {}
            run.id, run.name, run.status, run.step = record.id, record.name, record.current_status(), record.step
            run.error, run.diverged_at = mask_text(record.error), record.attempt_behind(record.step).get("diverged_at")
            run.resumed_at = [it["step"] for it in record.attempts[1:] if it["step"] < record.step]
            found.record, found.log_dirs, found.evaluations = record, record.log_dirs, run_notes.evaluations_of(record)
            if record.step and (ratio := latest.get("logged_step", 0) / record.step) and not 0.75 < ratio < 1.25:
                found.logged_per_step = ratio
            if record.status == RUNNING:
                found.pulses = run_notes.pulses_of(record)
                run.step = max([record.step, *(it.step for it in found.pulses)])
            if run.status == RUNNING and any(it.is_stalled() for it in found.pulses):
                run.status = STALLED
        return found

    def from_here(self, path: str) -> str:
        """A path of the record's, spelt as the user spelt the run's folder."""
        home = self.record.home if self.record else self.run.path
        is_inside = path == home or path.startswith(home + os.sep)
        return os.path.normpath(os.path.join(self.run.path, os.path.relpath(path, home))) if is_inside else path

    def read(self) -> logs.Curves:
        """Fill in the run from its logs, and return their curves."""
        run, curves = self.run, {}  # type: ignore[var-annotated]
        for folder in filter(os.path.isdir, self.log_dirs):
            with run.noting_problems():
                logs.extend(curves, logs.read_curves(folder, run.problems))
        # A validation's own steps count its batches, and have no place among the steps of training.
        by_batch = [it for it in curves if "_step" in it and (scores.is_of_validation(it) or scores.is_of_test(it))]
        curves = {name: logs.in_order(curve) for name, curve in curves.items() if name not in by_batch}
        with run.noting_problems():
            self._find_end(curves)
            self._score(curves)
        with run.noting_problems():
            self._read_settings()
        curves.pop("epoch", None)
        return curves

    @property
    def attempt(self) -> dict[str, Any]:
        """The start that trained the row's weights."""
        step = self.run.checkpoint_step or self.run.step or 0
        return self.record.attempt_behind(step) if self.record else {}

    def _read_settings(self) -> None:
        run, attempt = self.run, self.attempt
        identity = attempt.get("identity") or (self.record.identity if self.record else {})
        for folder in filter(os.path.isdir, self.log_dirs):
            if folder == attempt.get("log_dir", folder):
                with run.noting_problems():
                    run.hparams = logs.read_hparams(folder)
        run.hparams |= mask_settings(identity.get("hparams", {}))  # release 0.1 masked less
        run.settings = (settings.of_record(identity, attempt) if attempt else {}) | settings.flat(run.hparams)

    def _step_after(self, logged: float) -> int:
        return round((logged + 1) / self.logged_per_step)

    def _find_end(self, curves: logs.Curves) -> None:
        run = self.run
        trained = [steps[-1] for name, (steps, _) in curves.items() if name != "epoch" and not scores.is_of_test(name)]
        if trained and run.status in (UNKNOWN, RUNNING, STALLED, DEAD):  # a record lags behind the log
            run.step = max(run.step or 0, self._step_after(max(trained)))
        if run.diverged_at is None:
            losses = {name: it for name, it in curves.items() if "loss" in name.lower() and not scores.is_of_test(name)}
            # A part of a loss may be NaN throughout, or begin at 0. So it takes half of those that began as numbers.
            losses = {name: curve for name, curve in losses.items() if math.isfinite(curve[1][0])} or losses
            ends = (scores.divergence_of(curve, scores.is_named_as_whole(name)) for name, curve in losses.items())
            steps = [step for step in ends if step is not None]
            if steps and (2 * len(steps) >= len(losses) or run.status == DIVERGED):
                run.diverged_at = round(min(steps) / self.logged_per_step)
        if run.status == DIVERGED and run.diverged_at is None:
            run.diverged_at = run.step
        if run.diverged_at is not None and run.status in (FINISHED, UNKNOWN):
            run.status = DIVERGED

    def _score(self, curves: logs.Curves) -> None:
        run = self.run
        saved = self._recorded_checkpoint() if self.record else self._likely_checkpoint(curves)
        step = run.step if run.checkpoint is None else run.checkpoint_step
        last_logged = math.inf if step is None or run.checkpoint is None else round(step * self.logged_per_step) - 1
        found: dict[str, tuple[float | None, int]] = {}  # each value, and the step of its weights
        for name, curve in curves.items():
            is_later_test = scores.is_of_test(name) and not self.evaluations and curve[0][0] > last_logged
            if name != "epoch" and (point := scores.latest_by(curve, math.inf if is_later_test else last_logged)):
                found[name] = point[1], min(self._step_after(point[0]), run.step or 0)
        found |= {name: (value, at) for name, (value, at) in saved.items()}
        evaluated: dict[str, tuple[float | None, int]] = {}
        for evaluation in sorted(self.evaluations, key=lambda it: it.step == step):
            evaluated |= {name: (value, evaluation.step) for name, value in evaluation.scores.items()}
        for name, later in evaluated.items():  # a validation may have been on other data than the fit's
            is_better = name not in found or (later[1] == step and found[name][1] != step) or scores.is_of_test(name)
            found[name] = later if is_better else found[name]
        for name, (value, at) in found.items():
            is_gone = run.diverged_at is not None and step is not None and at <= run.diverged_at < step
            run.metrics[name] = value if value is not None and math.isfinite(value) and not is_gone else None
            run.modes.setdefault(name, scores.mode_of(name))
            run.measured_at |= {name: at} if step is not None and at != step else {}
            counts_batches = bool(saved) and curves.get(name, ([], []))[0][:2] == [0, 1]
            is_whole = name in saved or name in evaluated or (scores.is_named_as_whole(name) and not counts_batches)
            run.of_one_batch += [] if is_whole else [name]
        self._settle_monitor()

    def _settle_monitor(self) -> None:
        run = self.run
        whole = [it for it in run.metrics if it not in run.of_one_batch and not scores.is_of_test(it)]
        if run.chosen_by and (forked := f"{run.chosen_by}_epoch") in whole and run.chosen_by not in whole:
            run.modes[forked], run.chosen_by = run.modes.pop(run.chosen_by), forked
        directed = sorted((it for it in whole if run.modes[it] != "last"), key=lambda it: "loss" not in it)
        guessed = next(filter(scores.is_of_validation, directed), next(iter(directed), None))
        run.monitor = run.chosen_by if run.chosen_by in whole else guessed

    def _recorded_checkpoint(self) -> dict[str, list[Any]]:
        """Choose the best or else the newest file that exists. Returns the scores that were noted with it."""
        run, record = self.run, self.record
        assert record is not None
        ranked = [it for it in record.best if it["monitor"] not in (None, "step", "epoch")]
        run.modes = {it["monitor"]: it["mode"] for it in ranked}
        entries = {it["path"]: it for it in record.checkpoints}
        paths = [*(it["path"] for it in ranked), *reversed(entries)]
        if (path := next((it for it in paths if "://" in it or os.path.exists(it)), None)) is None:
            return {}
        run.checkpoint, run.checkpoint_step = self.from_here(path), entries.get(path, {}).get("step")
        saved = dict(entries.get(path, {}).get("scores", {}))
        if best := next((it for it in ranked if it["path"] == path and it["score"] is not None), None):
            run.chosen_by = name = best["monitor"]
            is_unlogged = name not in saved and f"{name}_epoch" not in saved and scores.is_named_as_whole(name)
            saved |= {name: [best["score"], run.checkpoint_step]} if is_unlogged else {}
        return saved

    def _likely_checkpoint(self, curves: logs.Curves) -> dict[str, list[Any]]:
        """Lightning keeps no record. Of several files, the one with the best validation is taken."""
        run, paths = self.run, checkpoints.in_folder(self.run.path)
        steps = {path: checkpoints.logged_step_of(path, curves) for path in reversed(paths)}
        whole = [it for it in curves if scores.is_named_as_whole(it) and scores.is_of_validation(it)]
        name = min((it for it in whole if scores.mode_of(it) != "last"), key=lambda it: "loss" not in it, default="")

        def cost(path: str) -> float:
            _, value = scores.latest_by(curves.get(name, ([], [])), steps[path]) or (0, math.nan)
            return math.inf if math.isnan(value) else -value if scores.mode_of(name) == "max" else value

        if paths:
            run.checkpoint, run.chosen_by = min(steps, key=cost), name if len(set(steps.values())) > 1 else ""
            run.checkpoint_step = int(step) + 1 if math.isfinite(step := steps[run.checkpoint]) else None
        return {}
