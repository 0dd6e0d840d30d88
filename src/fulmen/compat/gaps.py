"""Compares what a project takes from Lightning with what fulmen has, and works out which dialect it needs."""

import functools
import inspect
import operator
import pathlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fulmen.compat.uses import Subclass, Use, Uses
from fulmen.core.module import LightningModule
from fulmen.dialect import LAST_RELEASES
from fulmen.legacy.end_hooks import SUCCESSORS
from fulmen.legacy.older import table as older
from fulmen.names import inventory, members, paths, stand_ins
from fulmen.names.inventory import Span
from fulmen.runtime.unsupported import Unsupported
from fulmen.trainer.checks import FLAGS_OF_19
from fulmen.trainer.trainer import Trainer

_ANY, _OLD = Span("1.0", "9"), Span("1.0", "1.9")
_PIN = re.compile(
    r"(?<![\w.-])(?:pytorch[-_])?lightning(?:\[[\w,-]+\])?[\s\"'(=]*?((?:(?:[<>=!~]=|[<>])\s*[\d.*]+\w*,?\s*)+)"
)
_BOUNDS = {"<": operator.lt, "<=": operator.le, "==": operator.eq}


class Gap(NamedTuple):
    """`kind` is "missing" if an import fails, "unusable", "ignored" for an override, or "member"."""

    file: str
    line: int
    kind: str
    text: str


class _Found(NamedTuple):
    """Where a dotted name leads. `path` is as much of it as names a module, or something in a module."""

    path: str
    span: Span | None  # None if no release has it
    row: paths.Row | None = None
    works: bool = True
    rest: tuple[str, ...] = ()


def _nearest(dialect: str) -> str:
    return max(dialect, "1.9")


def _look_up(dotted: str, dialect: str) -> _Found:
    path, *parts = dotted.split(".")
    span = _ANY
    for index, part in enumerate(parts):
        place, path = paths.split(path) or "", f"{path}.{part}"
        below, entry = paths.split(path) or "", inventory.find(place or "pytorch", part, _nearest(dialect))
        if (listed := inventory.module_span(below)) or below in paths.table():
            span = listed or _OLD
            if below not in paths.table() and not span.meets_major(dialect):
                return _Found(path, span, works=False)
        elif row := paths.find(place, part):
            span = entry.span if entry else _OLD if row.only_in_1_9 else span
            return _Found(path, span, row, rest=tuple(parts[index + 1 :]))
        elif entry is not None:
            return _Found(path, entry.span, works=stand_ins.works(entry))
        else:
            return _Found(path, span if part.startswith("__") else None, works=part.startswith("__"))
    return _Found(path, span)


def _loaded(found: _Found) -> Any:
    """Our object, or None if there is none or it needs a package that is not installed."""
    try:
        return found.row and found.row.load()
    except ImportError:
        return None


def _bases(subclass: Subclass, uses: Uses, dialect: str, seen: tuple[Subclass, ...] = ()) -> Iterator[type]:
    """Our classes that one of the project's is built on, through its other classes too."""
    for base in subclass.bases:
        if base.partition(".")[0] in paths.ROOTS:
            yield from filter(inspect.isclass, [_loaded(_look_up(base, dialect))])
            continue
        named = [it for it in uses.classes if it.name == base.rpartition(".")[2] and it is not subclass]
        if len(named) == 1 and named[0] not in seen:
            yield from _bases(named[0], uses, dialect, (*seen, subclass))


def _newest_pinned(requirements: str) -> str:
    """The newest dialect that a project's upper bounds on Lightning allow."""
    bounds = [it for pin in _PIN.findall(requirements) for it in re.findall(r"(<=|<|==|~=)\s*(\d+(?:\.\d+)*)", pin)]

    def allows(release: tuple[int, ...], sign: str, text: str) -> bool:
        bound = tuple(map(int, text.split(".")))
        if sign == "~=":
            return release[: len(bound) - 1] <= bound[:-1]
        return _BOUNDS[sign](release, (*bound, 0, 0)[:3]) if sign != "==" else release[: len(bound[:2])] <= bound[:2]

    minors = [(*map(int, release.split(".")[:2]), 0) for release in LAST_RELEASES]
    allowed = [it for it in minors if all(allows(it, *bound) for bound in bounds)]
    return "{}.{}".format(*max(allowed, default=(1, 0)))


def _evidence(uses: Uses, dialect: str) -> list[tuple[Use, Span]]:
    """What the project uses that only some releases have."""
    spans = [(use, _look_up(use.name, dialect).span) for use in uses.names]
    old_flags = [use for use in uses.trainer_flags if use.name in (*FLAGS_OF_19, *older.FLAGS)]
    modules = [it for it in uses.classes if LightningModule in _bases(it, uses, dialect)]
    old_hooks = [
        use
        for module in modules
        for use in module.methods
        if use.name in SUCCESSORS
        and use.name.endswith("epoch_end")
        and all(it.name != use.name for it in module.members)
    ]
    return [(use, span) for use, span in spans if span] + [(use, _OLD) for use in (*old_flags, *old_hooks)]


def needed_dialect(uses: Uses, requirements: str) -> tuple[str, str]:
    """The newest dialect that fits best, and why no newer one does."""
    pinned, newest = _newest_pinned(requirements), LAST_RELEASES[-1][:3]

    def misfits(dialect: str) -> list[Use]:
        return [use for use, span in _evidence(uses, dialect) if not span.covers(_nearest(dialect))]

    allowed = [it[:3] for it in reversed(LAST_RELEASES) if "1.9" <= it[:3] <= pinned] or [pinned]
    dialect = min(allowed, key=lambda it: len({use.name for use in misfits(it)}))
    if dialect == pinned:
        return ("2", "") if dialect == newest else (dialect, "its requirements allow no later Lightning")
    use = next(it for it in misfits(allowed[allowed.index(dialect) - 1]) if it not in misfits(dialect))
    return dialect, f"{use.file}:{use.line} uses `{use.name}`, which later releases lack"


@functools.cache
def _source(cls: type) -> str:
    return "".join(pathlib.Path(inspect.getfile(it)).read_text("utf-8") for it in cls.__mro__ if members.is_ours(it))


def _lacks_member(cls: type, name: str, dialect: str) -> bool:
    """Whether Lightning's instances have a member that ours neither inherit nor assign."""
    tables = [members.of_lightning(it, kind) for it in members.counterparts(cls) for kind in ("methods", "attributes")]
    if not any(name in table and table[name].covers(_nearest(dialect)) for table in tables):
        return False
    return not any(name in vars(it) for it in cls.__mro__) and not re.search(
        rf"self\.{name}\b|\n    {name}:", _source(cls)
    )


def _name_gaps(uses: Uses, dialect: str) -> Iterator[Gap]:
    for file, line, name, how in uses.names:
        found = _look_up(name, dialect)
        ours = _loaded(found)
        if found.span is None:
            yield Gap(file, line, "missing", f"`{found.path}` is neither in fulmen nor in a Lightning from 1.9 on.")
        elif not found.works and not found.span.meets_major(dialect):
            yield Gap(file, line, "missing", f"`{found.path}` imports only with `--dialect {found.span.last}`.")
        elif how == "used" and (not found.works or (inspect.isclass(ours) and issubclass(ours, Unsupported))):
            yield Gap(file, line, "unusable", f"`{found.path}` imports, but raises when it is used.")
        elif found.rest and inspect.isclass(ours) and _lacks_member(ours, found.rest[0], dialect):
            yield Gap(file, line, "member", f"fulmen's {ours.__name__} has no `{found.rest[0]}`.")


def _class_gaps(uses: Uses, dialect: str) -> Iterator[Gap]:
    own = uses.assigned | {method.name for it in uses.classes for method in it.methods}
    for subclass in uses.classes:
        for base in set(_bases(subclass, uses, dialect)):
            for file, line, name, _ in subclass.methods:
                if way := members.ignored_override(base, name, _nearest(dialect)):
                    yield Gap(file, line, "ignored", f"fulmen never calls `{subclass.name}.{name}`. Use {way}.")
            for file, line, name, _ in subclass.members:
                if name not in own and _lacks_member(base, name, dialect):
                    yield Gap(file, line, "member", f"fulmen's {base.__name__} has no `{name}`.")


def _trainer_gaps(uses: Uses, dialect: str) -> Iterator[Gap]:
    trainer = Trainer(accelerator="cpu", logger=False)
    for file, line, chain, _ in uses.on_trainer:
        owner: object = trainer
        for name in chain.split("."):
            if name not in uses.assigned and _lacks_member(type(owner), name, dialect) and not hasattr(owner, name):
                yield Gap(file, line, "member", f"fulmen's {type(owner).__name__} has no `{name}`.")
            if not (name.endswith(("_loop", "_connector")) or name == "strategy") or not hasattr(owner, name):
                break
            owner = getattr(owner, name)


def find_gaps(uses: Uses, dialect: str) -> list[Gap]:
    """Each thing that fulmen lacks, at the first line in each file that needs it."""
    dialect = LAST_RELEASES[-1][:3] if dialect == "2" else dialect
    found = sorted([*_name_gaps(uses, dialect), *_class_gaps(uses, dialect), *_trainer_gaps(uses, dialect)])
    return sorted({(gap.file, gap.text): gap for gap in reversed(found)}.values())
