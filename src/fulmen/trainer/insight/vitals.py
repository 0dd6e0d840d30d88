"""A fit's vital signs: the pulse that `fulmen watch` reads while it trains, and the lines that it ends with."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fulmen.history import text
from fulmen.storage import files, processes, run_notes
from fulmen.storage.run_records import RunRecord, whole_path
from fulmen.trainer.insight import memory
from fulmen.trainer.insight.latest import LatestValues
from fulmen.trainer.progress import EPOCH_START
from fulmen.trainer.runs.current_run import log_folder
from fulmen.trainer.stopwatch import Stopwatch
from fulmen.utilities.rank_zero import rank_zero_info

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

TICK_SECONDS = 1.0
_VALUES_KEPT = 30
_TICKS_FOR_SPEED = 60


@contextlib.contextmanager
def measured(trainer: Trainer) -> Iterator[None]:
    """Around the training, on every rank. Afterwards the run holds its `vitals`."""
    context, monitor, over = trainer._context, trainer.fit_loop.epoch_loop.monitor, threading.Event()
    run, began, thread, monitor.waited = context.run, time.perf_counter(), None, 0.0
    context.stopwatch, batches_before = Stopwatch(), context.progress.total_batches
    if run.leaves_files and files.is_local(run.record.home):
        monitor.latest = LatestValues(context, trainer.fit_loop.epoch_loop.store, lambda: monitor.losses[-1:])
        heart = _Heart(trainer, run.record, monitor.latest)
        (thread := threading.Thread(target=heart.beat, args=(over,), name="fulmen-pulse", daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        if thread is not None:
            thread.join(TICK_SECONDS)  # so that no pulse is written after the record's end has removed them
        spent, monitor.latest = context.stopwatch.seconds, None
        seconds = {"data": spent["data"] + monitor.waited, "steps": 0.0}
        seconds |= {name: spent[name] for name in ("validation", "saving")}
        seconds["steps"] = max(0.0, time.perf_counter() - began - sum(seconds.values()))
        run.vitals = {"seconds": seconds, "peak_memory": memory.peak(trainer.strategy.root_device)}
        run.vitals["diverged_at"] = monitor.diverged_at
        if context.progress.total_batches == batches_before:  # as when a finished run is resumed
            run.vitals = {}


def tell(trainer: Trainer) -> None:
    """A fit that shows no bar and leaves no file has been asked to keep quiet."""
    run, is_shown = trainer._context.run, trainer.progress_bar_callback is not None
    if trainer.barebones or trainer.fast_dev_run or not (run.leaves_files or is_shown):
        return
    saver = trainer.checkpoint_callback
    checkpoint = getattr(saver, "best_model_path", "") or getattr(saver, "last_model_path", "")
    is_dead = checkpoint and any(
        it["path"] == whole_path(checkpoint) and not it["finite"] for it in run.record.checkpoints
    )
    lines = {
        "Logs": _from_here(log_folder(trainer)),
        "Checkpoint": _from_here(str(checkpoint)) + ", whose weights are not finite" * bool(is_dead),
        "Time": text.shares(run.vitals["seconds"]) if run.vitals else "",
        "Peak memory": text.memory(run.vitals.get("peak_memory", {})),
    }
    if any(lines.values()):
        rank_zero_info(text.table([[title, line] for title, line in lines.items() if line], indent="  "))


def _from_here(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), "")).removeprefix(os.path.join(os.curdir, ""))


class _Heart:
    """Looks at the counters from a thread of its own, so that the step does nothing for it."""

    def __init__(self, trainer: Trainer, record: RunRecord, latest: LatestValues) -> None:
        self.trainer, self.record, self.latest = trainer, record, latest
        self.pulse = run_notes.Pulse(trainer.global_rank, trainer.world_size, processes.host(), moved_at=time.time())
        self.position = self._position()
        self.steps: deque[tuple[float, int]] = deque(maxlen=_TICKS_FOR_SPEED)  # when each new step was seen
        self.first: tuple[float, float] | None = None  # the time and the share done, once the first step is over

    def beat(self, over: threading.Event) -> None:
        while not over.wait(TICK_SECONDS):
            # The fit changes under this thread, and the folder may be on another node. Neither must end the training.
            with contextlib.suppress(Exception):
                self._look()
                self.latest.ask()
                if time.time() - self.pulse.time >= run_notes.PULSE_SECONDS - TICK_SECONDS / 2:
                    self._write()

    def _position(self) -> tuple[int, int, int]:
        progress = self.trainer.progress
        return progress.epoch, progress.total_batches, self.trainer._evaluation_progress("validate").total_batches

    def _look(self) -> None:
        pulse, now, position = self.pulse, time.time(), self._position()
        step, share = self.trainer.progress.global_step, self._share_done()
        if position != self.position:
            if self.steps and step != self.steps[0][1]:  # the first steps are no measure of the others
                pulse.longest_pause = max(pulse.longest_pause, now - pulse.moved_at)
            self.position, pulse.moved_at = position, now
        if not self.steps or step != self.steps[-1][1]:
            self.steps.append((now, step))
            # The first look may have come in the middle of a step.
            (since, before) = self.steps[1] if len(self.steps) > 2 else self.steps[0]
            pulse.steps_per_second = (step - before) / (now - since) if step > before else None
            if share is not None and self.first is not None and share > self.first[1]:
                pulse.seconds_left = (now - self.first[0]) * (1 - share) / (share - self.first[1])
            if share is not None and len(self.steps) == 2:
                self.first = now, share
        pulse.step, pulse.epoch, pulse.share_done = step, position[0], share

    def _share_done(self) -> float | None:
        """By the limit that comes first. None if no limit is in sight, as with a stream of unknown length."""
        loop, progress, shares = self.trainer.fit_loop, self.trainer.progress, []
        if loop.max_steps > 0:
            shares.append(progress.global_step / loop.max_steps)
        if (epochs := loop.max_epochs or 0) > 0 and 0 < loop.max_batches < math.inf:
            batches = 0 if progress.phase == EPOCH_START else progress.batch
            shares.append((progress.epoch + batches / loop.max_batches) / epochs)
        elif epochs > 0 and progress.epoch:
            shares.append(progress.epoch / epochs)
        return min(1.0, max(shares)) if shares else None

    def _write(self) -> None:
        pulse, stage = self.pulse, self.trainer.state.stage
        pulse.time, pulse.stage = time.time(), "" if stage is None else stage.value
        pulse.memory = memory.used(self.trainer.strategy.root_device)
        for name, value in self.latest.read().items() if pulse.rank == 0 else ():
            curve, number = pulse.values.get(name, []), value if math.isfinite(value) else None
            pulse.values[name] = curve if curve[-1:] == [number] else [*curve, number][-_VALUES_KEPT:]
        run_notes.write_pulse(self.record, pulse)
