"""Reading the files that the CSV and TensorBoard loggers write, ours or Lightning's."""

import csv
import functools
import itertools
import math
import mmap
import os
import re
import struct
from typing import Any

from fulmen.storage.secrets import mask_settings

Curve = tuple[list[float], list[float]]  # steps and values
Curves = dict[str, Curve]
_EVENTS = "events.out.tfevents"
_MOST_BYTES, _MOST_VALUES = 2**20, 10_000
_SHALLOW_BYTES = 4096  # libyaml has no limit on nesting, so it gets only files that are too small to exhaust its stack

# A record of an event file that holds one number, as every writer lays it out. Searching for these takes a fifth of
# the time that parsing each record with protobuf does, and needs no TensorBoard.
_SCALAR_EVENT = rb"""(?sx)
    \0{6} .{4}                                 # the upper bytes of the record's length, and their checksum
    \x09 .{8}                                  # Event.wall_time
    (?: \x10 ([\x80-\xff]{0,9} [\0-\x7f]) )?   # Event.step, which is left out if it is 0
    \x2a [\x80-\xff]? [\0-\x7f]                # Event.summary, and its length
    \x0a [\x80-\xff]? [\0-\x7f]                # Summary.value
    \x0a [\x80-\xff]? [\0-\x7f] ([^\0-\x08\x0e-\x1f]+)   # Value.tag
    \x15 (.{4})                                # Value.simple_value
"""


def holds_logs(names: list[str]) -> bool:
    return any(name in ("metrics.csv", "hparams.yaml") or name.startswith(_EVENTS) for name in names)


def read_curves(folder: str, problems: list[str]) -> Curves:
    """In the order of logging. What had to be left out is added to `problems`."""
    names = sorted(os.listdir(folder))
    if "metrics.csv" in names:
        return _from_csv(os.path.join(folder, "metrics.csv"), problems)
    curves: Curves = {}
    for name in names:
        if name.startswith(_EVENTS):
            extend(curves, _from_events(os.path.join(folder, name)))
    return curves


def extend(curves: Curves, later: Curves) -> None:
    for name, (steps, values) in later.items():
        before = curves.get(name)
        curves[name] = (before[0] + steps, before[1] + values) if before else (steps, values)


def in_order(curve: Curve) -> Curve:
    """A run that resumes or goes back logs some steps again, and those take the place of the earlier ones."""
    if curve[0] == sorted(curve[0]):
        return curve
    steps: list[float] = []
    values: list[float] = []
    for step, value, following in zip(*curve, [*curve[0][1:], 0], strict=True):
        if steps and step < steps[-1]:
            if step == following == 0:  # another Trainer has evaluated, and logged to the same folder
                continue
            while steps and steps[-1] >= step:
                del steps[-1], values[-1]
        steps.append(step)
        values.append(value)
    return steps, values


def _from_csv(path: str, problems: list[str]) -> Curves:
    with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
        first = next((line for line in file if line.strip(" ,;\t\r\n")), "")
        separator = max(",;\t", key=first.count)  # a spreadsheet may have saved it again
        header, rows = next(csv.reader([first], delimiter=separator), []), list(csv.reader(file, delimiter=separator))
    # The CSV logger puts a quote before a name that a spreadsheet would take for a formula.
    columns = dict(zip((name.strip().removeprefix("'") for name in header), itertools.zip_longest(*rows), strict=False))
    step_cells = next((columns.pop(name) for name in list(columns) if name.lower() == "step"), None)
    if columns and step_cells is None:
        raise ValueError(f"{path} has no 'step' column")
    curves: Curves = {}
    for name, cells in columns.items():
        texts = list(itertools.compress(step_cells or (), cells)), list(filter(None, cells))
        try:
            curve = list(map(float, texts[0])), list(map(float, texts[1]))
            if not math.isfinite(sum(curve[0])):
                raise ValueError
        except (ValueError, TypeError):
            curve, unread = _cell_by_cell(*texts, has_decimal_commas=separator != ",")
            if curve[0] and unread:  # a column of text is no problem
                problems.append(f"{path}: cells of {name!r} that are left out, as they hold no number: {unread}")
        curves |= {name: curve} if curve[0] else {}
    return curves


def _cell_by_cell(steps: list[str | None], cells: list[str], has_decimal_commas: bool) -> tuple[Curve, int]:
    curve: Curve = ([], [])
    unread = 0
    for pair in zip(steps, cells, strict=True):
        try:
            step, value = (float(str(it).replace(",", ".") if has_decimal_commas else str(it)) for it in pair)
        except ValueError:
            step = value = math.nan
        if math.isfinite(step):
            curve[0].append(step)
            curve[1].append(value)
        else:
            unread += bool(pair[1].strip())
    return curve, unread


def _from_events(path: str) -> Curves:
    if not os.path.getsize(path):
        return {}
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        events = re.findall(_SCALAR_EVENT, data)
    by_tag: dict[bytes, list[tuple[bytes, bytes, bytes]]] = {}
    for event in events:
        by_tag.setdefault(event[1], []).append(event)
    by_tag.pop(b"hp_metric", None)
    curves: Curves = {}
    for tag, found in by_tag.items():
        steps, _, values = zip(*found, strict=True)
        numbers = struct.unpack(f"<{len(values)}f", b"".join(values))
        curves[tag.decode(errors="replace")] = list(map(_varint, steps)), list(numbers)
    return curves


@functools.lru_cache(2**17)
def _varint(data: bytes) -> float:
    number = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data))
    return float(number - 2**64 if number >= 2**63 else number)


def read_hparams(folder: str) -> dict[str, Any]:
    """`hparams.yaml` as plain data. It is read as a tree of nodes, so no object is built whatever its tags say."""
    import yaml

    if not os.path.exists(path := os.path.join(folder, "hparams.yaml")):
        return {}
    if os.path.getsize(path) > _MOST_BYTES:
        raise ValueError(f"{path} is larger than {_MOST_BYTES} bytes")
    with open(path, "rb") as file:
        is_quick = yaml.__with_libyaml__ and os.path.getsize(path) <= _SHALLOW_BYTES
        tree = yaml.compose(file, yaml.CSafeLoader if is_quick else yaml.SafeLoader)
    constructor, budget = yaml.constructor.SafeConstructor(), itertools.count()

    def plain(node: Any) -> Any:
        if next(budget) > _MOST_VALUES:  # aliases can make a small file expand without bound
            raise ValueError(f"{path} holds more than {_MOST_VALUES} values")
        if isinstance(node, yaml.MappingNode):
            return {str(plain(key)): plain(value) for key, value in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) for item in node.value]
        is_value = node.tag.removeprefix("tag:yaml.org,2002:") in ("int", "float", "bool", "null")
        return constructor.construct_object(node) if is_value else node.tag.partition("python/name:")[2] or node.value

    found = {} if tree is None else plain(tree)
    return mask_settings(found) if isinstance(found, dict) else {}
