"""A CSV file that only grows, by rows and by columns."""

import contextlib
import csv
import io
import itertools
import operator
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fulmen.storage import files

_TIDY_REWRITES = 8  # how often new columns may cost a pass over all rows, before they go at the header's end
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')
_CELL = re.compile("(,*)([^,]+)")
_LINE_END = b"\r\n"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula; distinct cells stay distinct."""
    return f"'{cell}" if cell.lstrip("' \n").startswith(_FORMULA_STARTS) else cell


def _encode(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def _line(cells: Iterable[tuple[int, Any]], width: int) -> bytes:
    """A row from its cells that are not empty, with their positions. The others cost next to nothing."""
    pieces, position = [], 0
    for index, value in sorted(cells, key=operator.itemgetter(0)):
        text = "" if value is None else str(value)
        cell = (
            _encode([[text]])[: -len(_LINE_END)]
            if _NEEDS_QUOTES.search(text)
            else text.encode(errors="backslashreplace")
        )
        pieces += [b"," * (index - position), cell]
        position = index
    return b"".join(pieces) + b"," * (width - 1 - position) + _LINE_END


def _sparse_rows(lines: Iterator[str]) -> Iterator[list[tuple[int, str]]]:
    """What `_line` takes, for each row that is not empty. The csv module would build every empty cell."""
    for line in lines:
        if '"' in line:  # the row may go on in the next lines
            yield [it for it in enumerate(next(csv.reader(itertools.chain([line], lines)))) if it[1]]
        elif found := _CELL.findall(line.rstrip(",\r\n")):
            yield list(zip(itertools.accumulate(len(gap) for gap, _ in found), (it for _, it in found), strict=True))


class Table:
    """Rows are appended in one write, and a change of columns replaces the file atomically.

    If new columns keep coming, that would take ever longer. The header then gets empty lines below it to grow into,
    and earlier rows stay short, until `finish`.
    """

    def __init__(self, path: str) -> None:
        self.local = files.is_local(path)
        self.path = files.local_path(path) if self.local else path
        self.columns: dict[str, int] = {}  # each one's position
        self.pending: list[dict[str, Any]] = []
        self.size = -1  # as we last left it; any other size means a torn write or another writer
        self.pid = os.getpid()
        self.rewrites, self.is_ragged = 0, False
        self.header_size = self.room = 0  # in bytes: the header, and the empty lines below it

    def add(self, row: dict[str, Any]) -> None:
        self._forget_parents_rows()
        self.pending.append(row)

    def flush(self) -> None:
        self._forget_parents_rows()
        if not self.pending:
            return
        rows = [{as_text(str(name)): value for name, value in row.items()} for row in self.pending]
        new = sorted({name for row in rows for name in row if name not in self.columns})
        may_append = self.local and self.size >= 0 and (not new or self.rewrites >= _TIDY_REWRITES)
        if not (may_append and self._append(rows, new)):
            self._rewrite(rows)
        self.pending.clear()

    def finish(self) -> None:
        self.flush()
        if self.is_ragged:
            self._rewrite([])

    def finish_if_possible(self) -> None:
        if (self.pending or self.is_ragged) and (not self.local or os.path.isdir(os.path.dirname(self.path))):
            with contextlib.suppress(OSError, RuntimeError):  # the interpreter may be shutting down
                self.finish()

    def _forget_parents_rows(self) -> None:
        if self.pid != os.getpid():  # after a fork, the parent still writes what it had buffered
            self.pid, self.is_ragged = os.getpid(), False
            self.pending.clear()

    def _lines(self, rows: Iterable[Mapping[str, Any]]) -> bytes:
        columns = self.columns
        return b"".join(_line(((columns[name], it) for name, it in row.items()), len(columns)) for row in rows)

    def _append(self, rows: list[dict[str, Any]], new: list[str]) -> bool:
        try:
            if os.path.getsize(self.path) != self.size:
                return False
            if new:
                self._widen(new)
            with open(self.path, "ab") as file:
                self.size += file.write(self._lines(rows))
        except OSError:  # a mounted bucket cannot append; any other trouble shows again in the rewrite
            return False
        return True

    def _widen(self, new: list[str]) -> None:
        names = b"," + _encode([new])
        growth = len(names) - len(_LINE_END)
        if growth > self.room:
            self._make_room(self.header_size + growth)
        with open(self.path, "r+b", buffering=0) as file:
            file.seek(self.header_size - len(_LINE_END))
            file.write(names)
        self.header_size, self.room, self.is_ragged = self.header_size + growth, self.room - growth, True
        self.columns.update({name: len(self.columns) + index for index, name in enumerate(new)})

    def _make_room(self, size: int) -> None:
        with files.atomic_write(self.path) as target, open(self.path, "rb") as source:
            target.write(source.read(self.header_size) + b"\n" * size)
            shutil.copyfileobj(source, target)
        self.size, self.room = self.size + size, self.room + size

    def _stored_lines(self) -> Iterator[str]:
        if files.exists(self.path):
            with files.open_file(self.path) as file:
                # A line with no end is what a killed writer left: its last number may be cut short.
                yield from (line.decode("utf-8-sig", "replace") for line in file if line.endswith(b"\n"))

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self.size, self.rewrites = -1, self.rewrites + 1
        stored = self._stored_lines()
        names = next(filter(None, csv.reader(stored)), [])
        self.columns = {name: index for index, name in enumerate(sorted(set(names).union(*rows)))}
        places = [self.columns[name] for name in names]
        with files.atomic_write(self.path) as file:
            size = self.header_size = file.write(_encode([self.columns]))
            for row in _sparse_rows(stored):
                cells = ((places[index], cell) for index, cell in row if index < len(places))
                size += file.write(_line(cells, len(self.columns)))
            size += file.write(self._lines(rows))
        self.size, self.room, self.is_ragged = size, 0, False
