"""`fulmen watch`: follow live runs from another terminal. It only reads files."""

import argparse
import shutil
import sys
import time
from collections import Counter

from fulmen.history import scores, search, text
from fulmen.history.runs import STALLED, Found
from fulmen.storage.run_notes import Pulse
from fulmen.storage.run_records import RUNNING

_FRAME_SECONDS, _SEARCH_SECONDS = 1.0, 10.0
_MOST_VALUES, _MOST_RANKS, _CURVE_WIDTH = 10, 16, 30
_BARS, _PLAIN_BARS = "▁▂▃▄▅▆▇█", "_.-=+*#@"


def _curve(values: list[float | None]) -> str:
    bars = _BARS if "utf" in (sys.stdout.encoding or "").lower() else _PLAIN_BARS
    numbers = [it for it in values if it is not None]
    low, span = min(numbers, default=0), max(numbers, default=0) - min(numbers, default=0)
    return "".join("!" if it is None else bars[round((it - low) / (span or 1) * (len(bars) - 1))] for it in values)


def _progress(pulse: Pulse, is_moving: bool) -> str:
    parts = [f"epoch {pulse.epoch}"] + ([] if pulse.share_done is None else [f"{pulse.share_done:.0%} done"])
    if is_moving and (speed := pulse.steps_per_second):
        parts.append(f"{speed:.1f} steps/s" if speed >= 1 else f"{text.duration(1 / speed)} a step")
    parts += [f"{text.duration(pulse.seconds_left)} left"] if is_moving and pulse.seconds_left is not None else []
    return ", ".join(parts + ([f"memory {used}"] if (used := text.memory(pulse.memory)) else []))


def _ranks(pulses: list[Pulse]) -> str:
    """Many ranks are counted by their step, and the few that are behind are named."""
    size = pulses[0].world_size
    if size <= _MOST_RANKS:
        steps = {it.rank: f"{it.step}{' (stalled)' * it.is_stalled()}" for it in pulses}
        return "step of rank " + ", ".join(f"{rank}: {steps.get(rank, 'unknown')}" for rank in range(size))
    counts, last = Counter(it.step for it in pulses), min(pulses, key=lambda it: (it.step, it.moved_at))
    listed = [f"{count} at step {step}" for step, count in counts.most_common(4)]
    return f"{len(pulses)} of {size} ranks: {', '.join(listed)}; the furthest behind is {last.rank}, on {last.host}"


def _block(found: Found, label: str) -> list[str]:
    run, pulses = found.run, found.pulses
    if not pulses:  # it has ended, has only just begun, or is not one of ours
        curves = {name: list(curve[1][-_CURVE_WIDTH:]) for name, curve in found.read().items()}
        values = {name: [it if abs(it) < float("inf") else None for it in curve] for name, curve in curves.items()}
        lines = [f"{label}  {run.state} at step {run.step or 0}", *filter(None, [run.error and f"  {run.error}"])]
    else:
        first, values, now = pulses[0], pulses[0].values, time.time()
        doing = "validating" if run.status == RUNNING and first.stage == "validate" else run.state
        lines = [f"{label}  {doing} at step {first.step}, as of {text.duration(max(0, now - first.time))} ago"]
        if run.status == STALLED:
            lines.append(f"  no batch has ended for {text.duration(now - min(it.moved_at for it in pulses))}")
        lines.append(f"  {_progress(first, run.status == RUNNING)}")
        lines += [f"  {_ranks(pulses)}"] * (first.world_size > 1)
    names = sorted((name for name in values if values[name]), key=scores.is_gauge)[:_MOST_VALUES]
    rows = [[text.shortened(it, 40), text.cell(values[it][-1]) or "nan", _curve(values[it])] for it in names]
    return [*map(text.printable, lines), *text.table(rows, "  ").splitlines()]


class _Watched:
    """A large folder takes a while to search, so between searches only the records that are shown are read again."""

    def __init__(self, word: str | None) -> None:
        self.word, self.searched_at = word, -_SEARCH_SECONDS
        self.shown: dict[str, Found] = {}
        self.blocks: dict[str, list[str]] = {}  # of the runs that have ended

    def frame(self) -> str:
        if time.monotonic() - self.searched_at >= _SEARCH_SECONDS:
            found = search.find_runs(["."]) if self.word is None else search.find_named(self.word)
            is_named = self.word is not None and len(found) == 1
            chosen = [it for it in found if is_named or it.run.status in (RUNNING, STALLED)]
            self.shown |= {it.run.id or it.run.path: it for it in chosen}
            self.searched_at = time.monotonic()
        if not self.shown:
            return f"No run is training in {self.word or 'this folder'}. `fulmen runs` lists those that have ended."
        blocks, labels = [], search.labels_of([it.run for it in self.shown.values()])[1]
        for (key, each), label in zip(self.shown.items(), labels, strict=True):
            now = Found.of_record(each.record.path, each.run.path) if each.record else each
            if now.run.status in (RUNNING, STALLED) or each.record is None:
                self.blocks.pop(key, None)
                blocks.append(_block(now, label))
            else:
                blocks.append(self.blocks.get(key) or self.blocks.setdefault(key, _block(now, label)))
        return "\n\n".join(map("\n".join, blocks))


def _draw(frame: str) -> None:
    if not sys.stdout.isatty():
        print(frame, end="\n\n", flush=True)
        return
    (width, height), lines = shutil.get_terminal_size(), frame.splitlines()
    if len(lines) >= height:
        lines[max(0, height - 2) :] = [f"{len(lines) - height + 2} more lines; name a run to see only that one"]
    print("\x1b[H\x1b[J" + "\n".join(line[:width] for line in lines), flush=True)


def main(arguments: list[str]) -> int:
    """It goes on until Ctrl-C. The status is 1 if the word names no run."""
    parser = argparse.ArgumentParser(prog="fulmen watch", description="Follow runs while they train.")
    about = "a run's folder, id or name, or a folder of runs (default: all that train below the current folder)"
    parser.add_argument("run", nargs="?", metavar="RUN", help=about)
    parser.add_argument("--once", action="store_true", help="print one frame and end")
    options = parser.parse_args(arguments)
    watched = _Watched(options.run)
    try:
        if options.once:
            print(watched.frame())
        while not options.once:
            _draw(watched.frame())
            time.sleep(_FRAME_SECONDS if sys.stdout.isatty() else 4 * _FRAME_SECONDS)
    except (FileNotFoundError, NotADirectoryError) as error:
        print(text.printable(f"fulmen watch: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        pass
    return 0
