"""`fulmen runs`: a table of the runs below a folder."""

import argparse
import dataclasses
import json
import sys
from collections import Counter

from tqdm import tqdm

from fulmen.history.runs import Run, cell, differing_hparams, find_runs, flat_hparams

_METRICS_SHOWN, _CELL_WIDTH = 4, 40


def _sorted(runs: list[Run], metric: str) -> list[Run]:
    """The best first, and those without a value last."""
    sign = -1 if any(run.modes.get(metric) == "max" for run in runs) else 1
    return sorted(runs, key=lambda run: ((value := run.metrics.get(metric)) is None, sign * (value or 0)))


def _table(runs: list[Run], sorted_by: str | None) -> str:
    hparams, counts = differing_hparams(runs), Counter(name for run in runs for name in run.metrics)
    ranked = [name for name, _ in counts.most_common() if any(run.modes.get(name, "last") != "last" for run in runs)]
    metrics = list(dict.fromkeys([*filter(None, [sorted_by]), *ranked, *counts]))[:_METRICS_SHOWN]
    has_names = any(run.name for run in runs)
    rows = [["run", *["name"] * has_names, "status", "step", *hparams, *metrics, "checkpoint"]]
    for run in runs:
        values = [*map(flat_hparams(run.hparams).get, hparams), *map(run.metrics.get, metrics)]
        short = [text if len(text) <= _CELL_WIDTH else text[: _CELL_WIDTH - 3] + "..." for text in map(cell, values)]
        rows.append([run.path, *[run.name] * has_names, run.status, cell(run.step), *short, cell(run.checkpoint)])
    rows = [[text if text.isprintable() else ascii(text) for text in row] for row in rows]  # no terminal codes
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def main(arguments: list[str]) -> int:
    """The status is 1 if a folder or the metric to sort by does not exist. A damaged run is only noted."""
    parser = argparse.ArgumentParser(prog="fulmen runs", description="List the runs below a folder, the best first.")
    parser.add_argument("folders", nargs="*", default=["."], metavar="DIR", help="default: the current folder")
    parser.add_argument("--json", action="store_true", help="print all that is known of each run, for scripts")
    parser.add_argument("--sort", metavar="METRIC", help="default: the metric that most runs chose checkpoints by")
    options = parser.parse_args(arguments)
    try:
        found = find_runs(options.folders)
    except OSError as error:
        print(f"fulmen runs: {error}", file=sys.stderr)
        return 1
    for each in tqdm(found, unit="run", delay=2, leave=False, disable=None):
        each.read()
    runs = [each.run for each in found]
    names = sorted({name for run in runs for name in run.metrics})
    if options.sort is not None and options.sort not in names:
        print(f"fulmen runs: no run has logged {options.sort!r}. They have {names}.", file=sys.stderr)
        return 1
    monitors = Counter(run.monitor for run in runs if run.monitor)
    metric = options.sort or next((name for name, _ in monitors.most_common(1)), None)
    runs = runs if metric is None else _sorted(runs, metric)
    for run in runs:
        for problem in run.problems:
            print(f"fulmen runs: {run.path!a}: {problem!a}", file=sys.stderr)
    if options.json:  # JSON has no NaN, so a hyperparameter that is one becomes text
        print(json.dumps(json.loads(json.dumps([*map(dataclasses.asdict, runs)]), parse_constant=str), indent=1))
    else:
        print(_table(runs, metric) if runs else f"There are no runs below {', '.join(options.folders)}.")
    return 0
