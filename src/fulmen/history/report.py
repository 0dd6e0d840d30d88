"""The report: one page that holds its data, its style and its scripts, and so needs no network."""

import html
import importlib.resources
import itertools
import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy

from fulmen.history import scores, search, settings
from fulmen.history.logs import Curve
from fulmen.history.runs import Found, Run
from fulmen.history.text import cell, count
from fulmen.storage.secrets import mask_settings

_STRETCHES = 400
_SCRIPTS = ("view.js", "axes.js", "curves.js", "effects.js", "table.js", "main.js")


def _thinned(curve: Curve) -> dict[str, list[float | None]]:
    """A long curve keeps the lowest and highest point of each stretch, so that no spike is lost, and its gaps.

    The stretches' means go along for smoothing, which the extremes alone would bias.
    """
    x, y = numpy.array(curve[0]), numpy.array(curve[1])
    y[~numpy.isfinite(y)] = numpy.nan
    if len(y) <= 2 * _STRETCHES:
        return {"x": _numbers(x), "y": _numbers(y)}
    length = -(-len(y) // _STRETCHES)
    starts = numpy.arange(0, len(y), length)
    rows = numpy.pad(y, (0, -len(y) % length), "edge").reshape(-1, length)
    gaps = numpy.isnan(rows)
    places = [numpy.where(gaps, math.inf, rows).argmin(1), numpy.where(gaps, -math.inf, rows).argmax(1)]
    places.append(numpy.where(gaps.any(1), gaps.argmax(1), places[0]))
    kept = numpy.unique(numpy.concatenate([[0, len(y) - 1], *(starts + it for it in places)]))
    is_known = ~numpy.isnan(y)
    known, sum_x, sum_y = (numpy.add.reduceat(numpy.where(is_known, it, 0), starts) for it in (1.0, x, y))
    mean_x, mean_y = (it[known > 0] / known[known > 0] for it in (sum_x, sum_y))
    parts = {"x": x[kept], "y": y[kept], "meanX": mean_x.round(), "meanY": mean_y}
    return {name: _numbers(part) for name, part in parts.items()}


def _numbers(array: numpy.ndarray) -> list[float | None]:
    return [
        None if not math.isfinite(it) else int(it) if it.is_integer() else float(f"{it:.6g}") for it in array.tolist()
    ]


def _setting(value: object) -> object:
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 2**53
    return value if is_number or value is None else cell(value)[:300]


def _marks(run: Run, logged_per_step: float) -> list[tuple[str, float]]:
    marks = [("resumed", step) for step in run.resumed_at]
    marks += [("diverged", run.diverged_at)] if run.diverged_at is not None else []
    marks += [(run.status, run.step or 0)] if run.status in ("failed", "dead", "interrupted", "stalled") else []
    marks += [("checkpoint", run.checkpoint_step)] if run.checkpoint_step is not None else []
    return [(what, round(step * logged_per_step)) for what, step in marks]


def _metric(name: str, runs: list[Run]) -> dict[str, object]:
    is_whole = any(name in run.metrics and name not in run.of_one_batch for run in runs)
    kind = "gauge" if scores.is_gauge(name) else "whole" if is_whole else "batch"
    return {"name": name, "mode": search.mode_among(runs, name), "kind": kind}


def _data(found: Sequence[Found]) -> dict[str, Any]:
    """Users' names are never keys of an object, where JavaScript gives some of them a meaning."""
    curves = [{name: _thinned(curve) for name, curve in read.items()} for _, read in search.read_all(found)]
    if any(kept := [not each.run.is_empty for each in found]):
        found, curves = list(itertools.compress(found, kept)), list(itertools.compress(curves, kept))
    runs = [each.run for each in found]
    tables = [mask_settings(run.settings) for run in runs]
    (folder, labels), swept, score = search.labels_of(runs), settings.swept(tables), search.ranking_metric(runs)
    names = dict.fromkeys(itertools.chain(filter(None, [score]), *curves, *(run.metrics for run in runs)))
    hparams = [settings.flat(run.hparams) for run in runs if run.hparams]
    shared = {name: cell(it)[:300] for table in hparams[:1] for name, it in table.items() if name not in swept}
    rows = [
        {
            "name": label,
            "path": run.path,
            "status": run.status,
            "state": run.state,
            "step": run.step,
            "notes": [*filter(None, [run.error]), *run.problems],
            "checkpoint": run.checkpoint,
            "settings": [_setting(table.get(name)) for name in swept],
            "values": [[name, value, run.measured_at.get(name)] for name, value in run.metrics.items()],
            "curves": list(own.items()),
            "marks": _marks(run, each.logged_per_step),
        }
        for each, run, label, table, own in zip(found, runs, labels, tables, curves, strict=True)
    ]
    return {
        "title": f"{count(len(runs), 'run')} in {folder}",
        "score": score,
        "metrics": [_metric(name, runs) for name in names],
        "settings": list(swept.values()),
        "shared": [[name, value] for name, value in shared.items() if not name.startswith("_")],
        "runs": rows,
    }


def page_of(found: Sequence[Found]) -> str:
    def asset(name: str) -> str:
        return importlib.resources.files("fulmen.history").joinpath(f"page/{name}").read_text(encoding="utf-8")

    data = _data(found)
    parts = {
        "TITLE": html.escape(data["title"]),
        "STYLE": asset("page.css"),
        "DATA": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # so that no text can end the script
        "SCRIPT": "\n".join(map(asset, _SCRIPTS)),
    }
    # All in one pass, so that nothing in a part is taken for a placeholder.
    return re.sub(r"@([A-Z]+)@", lambda name: parts[name[1]], asset("page.html"))
