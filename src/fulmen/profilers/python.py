"""Profilers that need nothing but Python: wall-clock time per action, and cProfile per action."""

from __future__ import annotations

import io
import marshal
import os
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fulmen.profilers.profiler import Profiler


class SimpleProfiler(Profiler):
    """Wall-clock time of each action. `extended` adds call counts and each action's share of the run."""

    def __init__(
        self, dirpath: str | os.PathLike | None = None, filename: str | None = None, extended: bool = True
    ) -> None:
        super().__init__(dirpath, filename)
        self.extended = extended
        self.current_actions: dict[str, float] = {}
        self.recorded_durations: dict[str, list[float]] = defaultdict(list)
        self.start_time = time.perf_counter()

    def start(self, action_name: str) -> None:
        if action_name in self.current_actions:
            raise ValueError(f"{action_name!r} is being measured already; stop it before starting it again.")
        self.current_actions[action_name] = time.perf_counter()

    def stop(self, action_name: str) -> None:
        if action_name not in self.current_actions:
            raise ValueError(f"{action_name!r} is not being measured; start it before stopping it.")
        self.recorded_durations[action_name].append(time.perf_counter() - self.current_actions.pop(action_name))

    def summary(self) -> str:
        if not self.recorded_durations:
            return ""
        elapsed = time.perf_counter() - self.start_time
        totals = sorted(((sum(times), len(times), name) for name, times in self.recorded_durations.items()))
        rows = [["Action", "Mean duration (s)", "Num calls", "Total time (s)", "Percentage %"]]
        if self.extended:
            rows.append(["Total", "-", str(sum(calls for _, calls, _ in totals)), f"{elapsed:.5g}", "100 %"])
        for total, calls, name in reversed(totals):
            rows.append([name, f"{total / calls:.5g}", str(calls), f"{total:.5g}", f"{100 * total / elapsed:.2f}"])
        rows = rows if self.extended else [[row[0], row[1], row[3]] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        header, *body = (f"|  {'  |  '.join(map(str.ljust, row, widths))}  |" for row in rows)
        rule = "-" * len(header)
        lines = [rule, header, rule, *body, rule]
        return self._stats_to_str({"": "\n".join(lines)})


class AdvancedProfiler(Profiler):
    """cProfile for each action. `line_count_restriction` is a count of lines, or a share of them as a float.

    `dump_stats` also writes one `.prof` file per action.
    """

    _running: Sequence[str] = ()

    def __init__(
        self,
        dirpath: str | os.PathLike | None = None,
        filename: str | None = None,
        line_count_restriction: float = 1.0,
        dump_stats: bool = False,
    ) -> None:
        super().__init__(dirpath, filename)
        self.line_count_restriction = line_count_restriction
        self.dump_stats = dump_stats
        self.profiled_actions: dict[str, Any] = {}

    def start(self, action_name: str) -> None:
        import cProfile

        if action_name not in self.profiled_actions:
            self.profiled_actions[action_name] = cProfile.Profile()
        self._switch_to([*self._running, action_name])

    def stop(self, action_name: str) -> None:
        if action_name not in self.profiled_actions:
            raise ValueError(f"{action_name!r} is not being measured; start it before stopping it.")
        self._switch_to([name for name in self._running if name != action_name])

    def _switch_to(self, running: list[str]) -> None:
        """Python runs one profile at a time, so an outer action pauses while an inner one runs."""
        if self._running:
            self.profiled_actions[self._running[-1]].disable()
        self._running = running
        if running:
            self.profiled_actions[running[-1]].enable()

    def summary(self) -> str:
        import pstats

        reports = {}
        for name, profile in self.profiled_actions.items():
            text = io.StringIO()
            stats: Any = pstats.Stats(profile, stream=text)
            if self.dump_stats:
                safe_name = re.sub(r"[^\w.\[\]-]+", "_", name)[-180:]
                self._write(self._prepare_filename(safe_name, ".prof"), marshal.dumps(stats.stats))
            stats.strip_dirs().sort_stats("cumulative").print_stats(self.line_count_restriction)
            reports[f"Profile stats for: {name}"] = text.getvalue()
        return self._stats_to_str(reports) if reports else ""

    def teardown(self, stage: str | None) -> None:
        self._switch_to([])
        self.profiled_actions = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "profiled_actions": {}, "_running": []}
