"""Reads `inventory.txt`, the list of every name in every module of Lightning 1.9 and 2.x.

It is large, and is read only for a name that `paths.txt` lacks. Its first part says what each name is: the name, a kind
and a detail. A name with several meanings is numbered, as in `log/1`. Its second part has the modules: a place, a span
of releases, and the names that the module has in those. A dot stands for the module itself.
"""

import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

from fulmen.dialect import current_dialect


class Span(NamedTuple):
    """The first and the last release that have something, such as "1.9" and "2.3"."""

    first: str
    last: str

    def covers(self, release: str) -> bool:
        return self.first <= release <= self.last

    def meets_major(self, release: str) -> bool:
        return self.first[0] <= release[0] <= self.last[0]


class Entry(NamedTuple):
    """What a name in one of Lightning's modules is."""

    name: str
    kind: str
    detail: str
    span: Span


def current_release() -> str:
    """The release in the inventory that is nearest to the dialect."""
    return current_dialect().lightning_version[:3]


def read_rows(file_name: str) -> Iterator[list[str]]:
    """The columns of each line of a generated table. An empty line gives one empty column."""
    with open(os.path.join(os.path.dirname(__file__), file_name), encoding="utf-8") as file:
        yield from (line.rstrip("\n").split("\t") for line in file if not line.startswith("#"))


@functools.cache
def _table() -> tuple[dict[str, list[str]], dict[str, list[tuple[Span, list[str]]]]]:
    rows = read_rows("inventory.txt")
    meanings = {name: meaning for name, *meaning in iter(rows.__next__, [""])}
    modules: dict[str, list[tuple[Span, list[str]]]] = {}
    for place, span, words in rows:
        modules.setdefault(place, []).append((Span(*span.split("-")), words.split()))
    return meanings, modules


def places() -> list[str]:
    """Every module, without its root."""
    return list(_table()[1])


def module_span(place: str) -> Span | None:
    """The releases that have a module, if any does."""
    return next((span for span, words in _table()[1].get(place, ()) if "." in words), None)


def entries(place: str) -> list[Entry]:
    """All that a module has in any release."""
    meanings, modules = _table()
    return [
        Entry(word.partition("/")[0], meanings[word][0], "".join(meanings[word][1:]), span)
        for span, words in modules.get(place, ())
        for word in words
        if word != "."
    ]


def find(place: str, name: str, release: str) -> Entry | None:
    """What a name is in a release, or else in the nearest one that has it."""
    found = [entry for entry in entries(place) if entry.name == name]
    return max(found, key=lambda it: (it.span.covers(release), it.span.meets_major(release), it.span), default=None)
