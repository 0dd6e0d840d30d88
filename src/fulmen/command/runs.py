"""`fulmen runs`: a table of the runs below a folder."""

import argparse
import json
import math
import os
import re
import shutil
import statistics
import sys
import textwrap
from collections import Counter
from typing import Any, NamedTuple

from fulmen.history import scores, search, settings, text
from fulmen.history.runs import Run
from fulmen.history.text import cell
from fulmen.names.paths import collector_paused

_WIDTH, _MOST_METRICS, _CELL_WIDTHS = 100, 4, (32, 24, 16, 12)


class Column(NamedTuple):
    title: str
    cells: list[str]
    need: int = 0  # those with the highest number are left out first, and those with 0 never
    may_shorten: bool = False


def _fitted(columns: list[Column], width: float) -> tuple[str, list[str]]:
    """The table, and the titles of the columns that had no room in it."""

    def laid_out(chosen: list[Column], most: int) -> list[list[str]]:
        texts = [list(map(text.printable, [it.title, *it.cells])) for it in chosen]
        is_cut = [it.may_shorten and width < math.inf for it in chosen]
        return [
            [text.shortened(it, most) if cut else it for it in column]
            for column, cut in zip(texts, is_cut, strict=True)
        ]

    def fits(chosen: list[Column], most: int) -> bool:
        return sum(max(map(len, column)) + 2 for column in laid_out(chosen, most)) - 2 <= width

    kept = list(columns)
    for column in sorted((it for it in reversed(columns) if it.need), key=lambda it: -it.need):
        if not fits(kept, _CELL_WIDTHS[1] if column.need > 2 else _CELL_WIDTHS[-1]):
            kept.remove(column)
    most = next((it for it in _CELL_WIDTHS if fits(kept, it)), _CELL_WIDTHS[-1])
    return text.table(list(zip(*laid_out(kept, most), strict=True))), [it.title for it in columns if it not in kept]


def _metrics_to_show(runs: list[Run], first: str | None, most: int | None) -> list[str]:
    """Whole sets' values, those of tests and validations first. Single batches' only if there is nothing else."""
    names = [name for name in Counter(it for run in runs for it in run.metrics) if not scores.is_gauge(name)]
    whole = [name for name in names if any(name in it.metrics and name not in it.of_one_batch for it in runs)]
    names = sorted(whole or names, key=lambda it: (not scores.is_of_test(it), not scores.is_of_validation(it)))
    return list(dict.fromkeys([*filter(None, [first]), *names]))[:most]


def _score(run: Run, metric: str) -> str:
    if metric not in run.metrics:
        return ""
    value = "nan" if run.metrics[metric] is None else cell(run.metrics[metric])
    if metric not in run.measured_at:
        return value
    return f"{value}@{run.measured_at[metric]}" if value != "nan" else "-"


def _file(run: Run) -> str:
    return (run.checkpoint or "").removeprefix(os.path.join(run.path, "checkpoints", "")).rpartition(os.sep)[2]


def _rule(runs: list[Run]) -> str:
    """Which weights the rows' values are of."""
    saved = [run for run in runs if run.checkpoint]
    if not saved:
        return "Values are the last that were logged."
    rules = dict.fromkeys(f"the best by {it.chosen_by}" if it.chosen_by else "the newest kept" for it in saved)
    rest = ", or without one the last" * (len(saved) < len(runs))
    return f"Values are those of each run's checkpoint ({' or '.join(rules)}){rest}."


def _order(runs: list[Run], metric: str | None) -> str:
    if metric is None:
        return "not ranked, as none has a known score over a whole set"
    batch = " (of one batch)" * any(metric in run.of_one_batch for run in runs)
    return f"the {'highest' if search.mode_among(runs, metric) == 'max' else 'lowest'} {metric}{batch} first"


def _print(heading: str, columns: list[Column], width: float) -> None:
    table, left_out = _fitted(columns, width)
    print(textwrap.fill(text.printable(heading), int(min(width, 120))), table, sep="\n\n")
    if left_out:
        print(textwrap.fill(text.printable(f"--wide also shows {', '.join(left_out)}."), int(width)))


def _print_runs(runs: list[Run], metric: str | None, width: float) -> None:
    (folder, labels), swept = search.labels_of(runs), settings.swept([run.settings for run in runs])
    metrics = _metrics_to_show(runs, metric, _MOST_METRICS if width < math.inf else None)
    columns = [Column("run", labels, may_shorten=True), Column("status", [run.state for run in runs])]
    columns.append(Column("step", [cell(run.step) for run in runs]))
    columns += [Column(it, [cell(run.settings.get(name)) for run in runs], 1, True) for name, it in swept.items()]
    for place, name in enumerate(metrics):
        need = 0 if not place else 2 if place == 1 and scores.is_of_test(name) else 3
        columns.append(Column(name, [_score(run, name) for run in runs], need, may_shorten=len(name) > 24))
    if any(run.checkpoint for run in runs):
        paths = [_file(run) if width < math.inf else cell(run.checkpoint) for run in runs]
        columns.append(Column("checkpoint", paths, 2, may_shorten=True))
    is_marked = any(run.metrics[name] is not None for run in runs for name in run.measured_at if name in metrics)
    heading = f"{text.count(len(runs), 'run')} in {folder}, {_order(runs, metric)}. {_rule(runs)}"
    _print(heading + " One with @ is of another step." * is_marked, columns, width)


def _groups(runs: list[Run], names: list[str], metric: str | None) -> list[dict[str, Any]]:
    """The best first. One in which a run has no score comes after all that are whole, as its mean would flatter it."""
    members: dict[str, list[Run]] = {}
    for run in runs:
        members.setdefault(repr([run.settings.get(name) for name in names]), []).append(run)
    groups = []
    for group in members.values():
        metrics = {}
        for name in _metrics_to_show(runs, metric, None):
            if values := [value for run in group if (value := run.metrics.get(name)) is not None]:
                spread = statistics.stdev(values) if len(values) > 1 else None
                metrics[name] = {"mean": statistics.fmean(values), "std": spread, "count": len(values)}
        shared = {name: group[0].settings.get(name) for name in names}
        statuses = dict(Counter(run.status for run in group))
        groups.append({"settings": shared, "runs": [it.path for it in group], "statuses": statuses, "metrics": metrics})
    sign = -1 if search.mode_among(runs, metric or "") == "max" else 1

    def place(group: dict[str, Any]) -> tuple[bool, float]:
        score = group["metrics"].get(metric, {"mean": sign * math.inf, "count": 0})
        return "diverged" in group["statuses"] and score["count"] < len(group["runs"]), sign * score["mean"]

    return sorted(groups, key=place)


def _print_groups(runs: list[Run], given: dict[str, str], metric: str | None, width: float) -> None:
    def members(group: dict[str, Any]) -> str:
        odd = [
            f"{count} {status}" for status, count in group["statuses"].items() if status not in ("finished", "unknown")
        ]
        return str(len(group["runs"])) + f" ({', '.join(odd)})" * bool(odd)

    def summary(group: dict[str, Any], name: str) -> str:
        if (score := group["metrics"].get(name)) is None:
            return ""
        spread = "" if score["std"] is None else f" +- {score['std']:.2g}"
        return f"{cell(score['mean'])}{spread}" + f" (of {score['count']})" * (score["count"] < len(group["runs"]))

    groups = _groups(runs, list(given), metric)
    columns = [Column(label, [cell(it["settings"][name]) for it in groups], 0, True) for name, label in given.items()]
    columns.append(Column("runs", list(map(members, groups))))
    for place, name in enumerate(_metrics_to_show(runs, metric, _MOST_METRICS if width < math.inf else None)):
        columns.append(Column(name, [summary(it, name) for it in groups], 3 * bool(place)))
    others = [label for name, label in settings.swept([run.settings for run in runs]).items() if name not in given]
    heading = f"Mean +- standard deviation over {', '.join(others) or 'runs'}, {_order(runs, metric)}."
    _print(f"{heading} {_rule(runs)}", columns, width)


def _metric_named(given: str, runs: list[Run]) -> str | None:
    return next((it for it in (given, f"{given}_epoch") if any(it in run.metrics for run in runs)), None)


def _meeting(conditions: list[str], runs: list[Run]) -> list[Run]:
    kept = runs
    for condition in conditions:
        if (parts := re.fullmatch(r"\s*(.+?)\s*(!=|<=|>=|==?|<|>)\s*(.*?)\s*", condition, re.DOTALL)) is None:
            raise ValueError(f"--where {condition!r} needs a name, a sign and a value, such as lr=0.01 or 'lr<0.1'.")
        name, operator, wanted = parts.groups()
        values: list[object]
        if name in ("status", "step"):
            values = [run.status if name == "status" else run.step for run in kept]
        elif (metric := _metric_named(name, runs)) and not scores.is_gauge(metric):
            values = [run.metrics.get(metric) for run in kept]
        else:
            name = settings.full_name(name, [run.settings for run in runs])
            values = [run.settings.get(name) for run in kept]
        kept = [run for run, value in zip(kept, values, strict=True) if settings.meets(value, operator, wanted)]
    return kept


def print_json(data: object) -> None:
    """JSON has no NaN, so a setting that is one becomes text."""
    try:
        print(json.dumps(data, allow_nan=False))
    except ValueError:
        print(json.dumps(json.loads(json.dumps(data), parse_constant=str)))


def _list(options: argparse.Namespace) -> None:
    with collector_paused():
        every = [run for run, _ in search.read_all(search.find_runs(options.folders)) if not run.is_empty]
    for run in every:
        for problem in run.problems:
            print(text.printable(f"fulmen runs: {run.path}: {problem}"), file=sys.stderr)
    runs = _meeting(options.where, every) if every else []
    metric = search.ranking_metric(runs) if options.sort is None else _metric_named(options.sort, every)
    if options.sort is not None and metric is None:
        raise ValueError(
            f"no run has logged {options.sort!r}. They have {sorted({n for it in every for n in it.metrics})}."
        )
    words = [word.strip() for given in options.group_by for word in given.split(",")] if every else []
    grouping = {settings.full_name(word, [run.settings for run in every]): word for word in words}
    runs = search.best_first(runs, metric)
    width = math.inf if options.wide else shutil.get_terminal_size((_WIDTH, 0)).columns
    if options.json:
        print_json(_groups(runs, list(grouping), metric) if grouping else [vars(run) for run in runs])
    elif not runs:
        print(f"{'No run meets the conditions' if every else 'There are no runs'} below {', '.join(options.folders)}.")
    elif grouping:
        _print_groups(runs, grouping, metric, width)
    else:
        _print_runs(runs, metric, width)


def main(arguments: list[str]) -> int:
    """The status is 1 if a folder, a setting or the metric to sort by does not exist. A damaged run is only noted."""
    parser = argparse.ArgumentParser(prog="fulmen runs", description="List the runs below a folder, the best first.")
    add = parser.add_argument
    add("folders", nargs="*", default=["."], metavar="DIR", help="where to look (default: the current folder)")
    add("--sort", metavar="METRIC", help="what to rank by (default: the metric that most runs monitor)")
    conditions = "keep the runs with this setting, metric or status, such as lr=0.01 or 'lr<0.1'; may be repeated"
    add("--where", action="append", default=[], metavar="NAME=VALUE", help=conditions)
    groups = "give the mean and spread of the runs that share these settings, such as lr or lr,width"
    add("--group-by", action="append", default=[], metavar="NAMES", help=groups)
    add("--wide", action="store_true", help="show every column and whole paths, however wide that is")
    add("--json", action="store_true", help="print all that is known of each run or group, for scripts")
    try:
        _list(parser.parse_args(arguments))
    except (NotADirectoryError, ValueError) as error:
        print(text.printable(f"fulmen runs: {error}"), file=sys.stderr)
        return 1
    return 0
