"""Reading the files that the CSV and TensorBoard loggers write, ours or Lightning's."""

import contextlib
import csv
import itertools
import os
import struct
from typing import Any

from fulmen.storage.secrets import mask_settings

Curves = dict[str, tuple[list[float], list[float]]]  # for each metric, its steps and its values
_EVENTS = "events.out.tfevents"
_MOST_BYTES, _MOST_VALUES = 2**20, 10_000


def holds_logs(names: list[str]) -> bool:
    return any(name in ("metrics.csv", "hparams.yaml") or name.startswith(_EVENTS) for name in names)


def read_curves(folder: str) -> Curves:
    names = sorted(os.listdir(folder))
    if "metrics.csv" in names:
        return _from_csv(os.path.join(folder, "metrics.csv"))
    curves: Curves = {}
    for name in names:
        if name.startswith(_EVENTS):
            _add_events(os.path.join(folder, name), curves)
    return curves


def _from_csv(path: str) -> Curves:
    with open(path, encoding="utf-8-sig", newline="") as file:
        first = next((line for line in file if line.strip(" ,;\t\r\n")), "")
        separator = max(",;\t", key=first.count)  # a spreadsheet may have saved it again
        header, rows = next(csv.reader([first], delimiter=separator), []), list(csv.reader(file, delimiter=separator))
    # The CSV logger puts a quote before a name that a spreadsheet would take for a formula.
    columns = dict(zip((name.strip().removeprefix("'") for name in header), itertools.zip_longest(*rows), strict=False))
    steps = next((columns.pop(name) for name in list(columns) if name.lower() == "step"), None)
    if columns and steps is None:
        raise ValueError(f"{path} has no 'step' column")
    curves: Curves = {}
    for name, cells in columns.items():
        texts = (list(itertools.compress(steps or (), cells)), list(filter(None, cells)))
        with contextlib.suppress(ValueError, TypeError, AttributeError):  # a column of text
            numbers = [
                list(map(float, it if separator == "," else (cell.replace(",", ".") for cell in it))) for it in texts
            ]
            curves |= {name: (numbers[0], numbers[1])} if numbers[1] else {}
    return curves


def _add_events(path: str, curves: Curves) -> None:
    """TensorBoard's own reader checks each record in pure Python, which takes ten times as long as parsing it."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
    except ModuleNotFoundError:
        raise ValueError("reading TensorBoard's files needs fulmen's 'tensorboard' extra") from None
    with open(path, "rb") as file:
        end = os.path.getsize(path)
        while (
            len(head := file.read(12)) == 12 and file.tell() + (length := struct.unpack_from("<Q", head)[0]) + 4 <= end
        ):
            event = Event.FromString(file.read(length + 4)[:-4])
            for value in event.summary.value:
                if value.HasField("simple_value") and value.tag != "hp_metric":
                    steps, values = curves.setdefault(value.tag, ([], []))
                    steps.append(float(event.step))
                    values.append(value.simple_value)


def read_hparams(folder: str) -> dict[str, Any]:
    """`hparams.yaml` as plain data. It is read as a tree of nodes, so no object is built whatever its tags say."""
    import yaml

    if not os.path.exists(path := os.path.join(folder, "hparams.yaml")):
        return {}
    if os.path.getsize(path) > _MOST_BYTES:
        raise ValueError(f"{path} is larger than {_MOST_BYTES} bytes")
    with open(path, "rb") as file:
        tree = yaml.compose(file, yaml.SafeLoader)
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
