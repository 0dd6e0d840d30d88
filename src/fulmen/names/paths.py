"""Reads `paths.txt`, the table from Lightning's import paths to our modules. It imports those only on demand."""

import contextlib
import functools
import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# A place is an import path without its root: "pytorch.callbacks" under both `lightning` and `pytorch_lightning`.
ROOTS = ("pytorch_lightning", "lightning", "lightning_fabric")
_PLACE_OF_ROOT = {
    "lightning": "",
    "pytorch_lightning": "pytorch",
    "lightning_fabric": "fabric",
    "fulmen.pytorch": "pytorch",
    "fulmen.fabric": "fabric",
}


class Row(NamedTuple):
    """Lightning defines `name` at `place`. We have it as `attribute` of the module `fulmen.<home>`."""

    place: str
    name: str
    home: str
    attribute: str
    only_in_1_9: bool

    def load(self) -> Any:
        return getattr(importlib.import_module(f"fulmen.{self.home}"), self.attribute)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For loading our modules, which makes no garbage. A collection then walks all of torch's objects for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def table() -> dict[str, dict[str, Row]]:
    """Return the rows by place and name. Every parent of a place is a place too."""
    places: dict[str, dict[str, Row]] = {}
    only_in_1_9, release = False, os.environ.get("FULMEN_DIALECT") or "2"
    with open(os.path.join(os.path.dirname(__file__), "paths.txt"), encoding="utf-8") as file:
        lines = [words for line in file if (words := line.partition("#")[0].split())]
    for words in lines:
        if words == ["[1.9]"]:
            only_in_1_9 = True
            continue
        overrules = words[0].startswith("<")
        if overrules and release >= words.pop(0)[1:]:
            continue
        for place in dict.fromkeys(words[0].replace("*", root) for root in ("pytorch", "fabric")):
            place = parent = place.strip(".")
            rows = places.setdefault(place, {})
            while (parent := parent.rpartition(".")[0]) not in places:
                places[parent] = {}
            for word in words[2:]:
                name, _, attribute = word.partition("=")
                if overrules or name not in rows:
                    rows[name] = Row(place, name, words[1], attribute or name, only_in_1_9)
    return places


def is_1_x() -> bool:
    """Whether the dialect is that of a Lightning before 2.0."""
    return os.environ.get("FULMEN_DIALECT", "").startswith("1.")


def split(module: str) -> str | None:
    """Return the place of a module under one of Lightning's roots, or None for any other module."""
    for root, place in _PLACE_OF_ROOT.items():
        if module == root or module.startswith(f"{root}."):
            return (place + module[len(root) :]).strip(".")
    return None


def module_name(place: str, root: str) -> str:
    """The import path of a place, in the naming that `root` belongs to."""
    side, dot, rest = place.partition(".")
    if root in ("lightning", "fulmen"):
        return f"{root}.{place}"
    return ("pytorch_lightning" if side == "pytorch" else "lightning_fabric") + dot + rest


@functools.cache
def exports(place: str) -> dict[str, Row]:
    """Return what a module defines and, for a subpackage, the public names of the modules under it."""
    rows = dict(table().get(place, {}))
    for other, names in table().items() if "." in place else ():
        if other.startswith(f"{place}."):
            rows = names | rows
    return rows


def find(place: str, name: str) -> Row | None:
    """Return the row for `name` at `place`.

    People also import a name from modules that merely use it, so a module below the top level offers every name,
    from its own side of Lightning first.
    """
    if name in table().get(place, ()):
        return table()[place][name]
    rows = _rows_by_name().get(name, []) if "." in place else []
    return max(rows, key=lambda row: _shared_depth(row.place, place), default=None)


def lightning_path(module: str, attribute: str) -> tuple[str, str] | None:
    """Return the module and name under which Lightning has one of our classes or functions."""
    home = module.removeprefix("fulmen.")
    if home == module:
        return None
    homes = ("strategies", "plugins", "accelerators") if home.startswith("runtime.") else ()
    rows = [
        row
        for row in _rows_by_name().get(attribute, [])
        if row.attribute == attribute and (f"{home}.".startswith(f"{row.home}.") or row.home in homes)
    ]
    if not rows:
        return None
    # The first row is where the current dialect defines it.
    is_1_9 = is_1_x()
    side, _, rest = max(rows, key=lambda row: row.only_in_1_9 == is_1_9).place.partition(".")
    if is_1_9 or "pytorch_lightning" in sys.modules or "lightning_fabric" in sys.modules:
        return f"{'pytorch_lightning' if side == 'pytorch' else 'lightning_fabric'}.{rest}", attribute
    return f"lightning.{side}.{rest}", attribute


def _shared_depth(first: str, second: str) -> list[bool]:
    return [a == b for a, b in zip(first.split("."), second.split("."), strict=False)]


@functools.cache
def _rows_by_name() -> dict[str, list[Row]]:
    by_name: dict[str, list[Row]] = {}
    for place, rows in table().items():
        for name, row in rows.items() if "." in place else ():
            by_name.setdefault(name, []).append(row)
    return by_name


@functools.cache
def rows_of(attribute: str) -> list[Row]:
    """The rows that lead to our classes or functions of this name."""
    return [row for rows in _rows_by_name().values() for row in rows if row.attribute == attribute]


def names_of_lightning(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for one of our modules: it gives the rest of what Lightning has at the same path."""
    place = module.replace("fulmen", "pytorch", 1)

    def fetch(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if f"{place}.{name}" in table():
            return importlib.import_module(f"{module}.{name}")
        row = exports(place).get(name) or exports(place.replace("pytorch", "fabric", 1)).get(name)
        if row is None or f"fulmen.{row.home}.{row.attribute}" == f"{module}.{name}":
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return row.load()

    return fetch
