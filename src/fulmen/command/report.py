"""`fulmen report`: one page with the curves and a table of runs, which needs no network."""

import argparse
import html
import importlib.resources
import json
import math
import re
import sys
from typing import Any

import numpy
from tqdm import tqdm

from fulmen.history.runs import Run, cell, differing_hparams, find_runs, flat_hparams
from fulmen.storage import files
from fulmen.storage.secrets import mask_settings, mask_text

_BUCKETS = 400


def _thinned(steps: list[float], values: list[float]) -> dict[str, Any]:
    """A long curve keeps the lowest and highest point of each bucket, so that no spike is lost, and its gaps.

    The buckets' means go along for smoothing, which the extremes alone would bias.
    """
    x, y = numpy.array(steps), numpy.array(values)
    y[~numpy.isfinite(y)] = numpy.nan
    if len(y) <= 2 * _BUCKETS:
        return {"x": _numbers(x), "y": _numbers(y)}
    kept, means = {0, len(y) - 1}, []
    for bucket in numpy.array_split(numpy.arange(len(y)), _BUCKETS):
        is_gap = numpy.isnan(y[bucket])
        kept.update(bucket[is_gap][:1])
        if len(points := bucket[~is_gap]):
            kept.update((points[y[points].argmin()], points[y[points].argmax()]))
            means.append((x[points].mean(), y[points].mean()))
    mean_x, mean_y = numpy.array(means).reshape(-1, 2).T
    order = sorted(kept)
    return {
        "x": _numbers(x[order]),
        "y": _numbers(y[order]),
        "meanX": _numbers(mean_x.round()),
        "meanY": _numbers(mean_y),
    }


def _numbers(array: Any) -> list[Any]:
    return [
        None if not math.isfinite(it) else int(it) if it.is_integer() else float(f"{it:.6g}") for it in array.tolist()
    ]


def _table(runs: list[Run]) -> str:
    hparams = differing_hparams(runs)
    metrics = list(
        dict.fromkeys([*(run.monitor for run in runs if run.monitor), *(it for run in runs for it in run.metrics)])
    )
    titles = ("run", "status", "step", *metrics, *hparams)
    head = "".join(f"<th><button>{html.escape(title)}</button></th>" for title in titles)
    rows = []
    for index, run in enumerate(runs):
        values = [*map(run.metrics.get, metrics), *map(flat_hparams(run.hparams).get, hparams)]
        status = ": ".join(filter(None, [run.status, run.error, *run.problems]))
        cells = "".join(f"<td>{html.escape(cell(value))}</td>" for value in (status, run.step, *values))
        name = f'<label><input type="checkbox" value="{index}" checked> {html.escape(run.path)}</label>'
        rows.append(f"<tr><td>{name}</td>{cells}</tr>")
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def _shared(runs: list[Run]) -> str:
    differing = differing_hparams(runs)
    shared = {name: it for run in runs for name, it in flat_hparams(run.hparams).items() if name not in differing}
    text = ", ".join(f"{name} = {cell(value)}" for name, value in shared.items())
    return text and f"<details><summary>Hyperparameters that all runs share</summary>{html.escape(text)}</details>"


def _page(folders: list[str]) -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ModuleNotFoundError:
        raise ValueError("this needs plotly: install fulmen's 'report' extra.") from None
    if not (found := find_runs(folders)):
        raise ValueError(f"there are no runs below {', '.join(folders)}.")
    data = []
    for each in tqdm(found, unit="run", delay=2, leave=False, disable=None):
        each.run.hparams, each.run.error = mask_settings(each.run.hparams), mask_text(each.run.error)  # of old records
        curves, run = {name: _thinned(*curve) for name, curve in each.read().items()}, each.run
        marks = [["resumed", step] for step in run.resumed_at]
        marks += [[run.status, run.step]] if run.status in ("failed", "dead", "interrupted") else []
        data.append({"name": run.path, "curves": list(curves.items()), "marks": marks})
    assets, runs = importlib.resources.files("fulmen.history"), [each.run for each in found]
    parts = {
        "TABLE": _table(runs),
        "SHARED": _shared(runs),
        "DATA": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # so that no text can end the script
        "PLOTLY": get_plotlyjs(),
        "SCRIPT": assets.joinpath("report.js").read_text(encoding="utf-8"),
    }
    # All in one pass, so that nothing in a part is taken for a placeholder.
    return re.sub(
        r"@([A-Z]+)@", lambda name: parts[name[1]], assets.joinpath("report.html").read_text(encoding="utf-8")
    )


def main(arguments: list[str]) -> int:
    """The status is 1 if no page could be written."""
    parser = argparse.ArgumentParser(prog="fulmen report", description="Write one web page that compares runs.")
    parser.add_argument("folders", nargs="*", default=["."], metavar="DIR", help="default: the current folder")
    parser.add_argument("-o", "--output", default="report.html", help="default: %(default)s")
    options = parser.parse_args(arguments)
    try:
        page = _page(options.folders)
        with files.atomic_write(options.output) as file:
            file.write(page.encode(errors="replace"))
    except (OSError, ValueError) as error:
        print(f"fulmen report: {error}", file=sys.stderr)
        return 1
    print(f"Wrote {options.output}.")
    return 0
