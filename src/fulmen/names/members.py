"""The private members of Lightning's classes: those that we lend to subclasses, and overrides that we would not call.

`members.txt` lists them: a class, "methods" or "attributes", a span of releases, and the names. It is read only for a
program whose subclasses have methods that ours lack.
"""

import functools
import inspect
import itertools
import types
from collections.abc import Iterable
from typing import Any

from fulmen.names import inventory, paths
from fulmen.names.inventory import Span

_OUR_PACKAGES = ("fulmen", *paths.ROOTS)  # under the alias, our classes have Lightning's module paths
_METHODS = (types.FunctionType, types.MethodType, functools.partial, property, staticmethod, classmethod)
# By a word in the name of Lightning's class: what a subclass can override instead.
_PUBLIC_WAYS = {
    "Loop": "the loop's `run` or `advance`, or a callback's hooks",
    "Connector": "the Trainer's arguments, or a callback's `setup`",
    "Trainer": "`fit`, `validate`, `test` or `predict`, or a callback's hooks",
    "Fabric": "`launch`, `setup` or `setup_dataloaders`",
    "ModelCheckpoint": "`format_checkpoint_name`, a hook such as `on_validation_end`, or a `CheckpointIO` plugin",
    "RichProgressBar": "`configure_columns`, `get_metrics` or the bar's hooks",
    "ProgressBar": "`init_train_tqdm`, `get_metrics` or the bar's hooks",
    "Strategy": "`setup_environment`, `setup`, `configure_ddp` or `teardown`",
    "Logger": "`experiment`, `log_metrics` or `finalize`",
    "Precision": "`convert_module`, `forward_context` or `optimizer_step`",
    "": "the class's public methods and hooks",
}


class Lent:
    """A member that only other packages use. Its code is in `compat/members.py`, which loads at its first use."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.source, self.name = paths.Row("", "", "compat.members", owner.__name__, False), name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return vars(self.source.load())[self.name].__get__(instance, owner)


@functools.cache
def _table() -> dict[tuple[str, str], dict[str, Span]]:
    table: dict[tuple[str, str], dict[str, Span]] = {}
    for cls, kind, span, names in inventory.read_rows("members.txt"):
        table.setdefault((cls, kind), {}).update(dict.fromkeys(names.split(), Span(*span.split("-"))))
    return table


def of_lightning(cls: str, kind: str) -> dict[str, Span]:
    """The "methods" or "attributes" of a class such as "pytorch.Trainer", each with the releases that have it."""
    return _table().get((cls, kind), {})


def is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _OUR_PACKAGES


def counterparts(cls: type, side: str = "pytorch") -> list[str]:
    """Lightning's classes that a class and its bases stand for. Where both have one, `side` is pytorch or fabric."""
    found: list[str] = []
    for base in filter(is_ours, cls.__mro__):
        names = {f"{row.place.partition('.')[0]}.{row.name}" for row in paths.rows_of(base.__name__)}
        found += sorted([name for name in names if name.startswith(side)] or names)
    return found


def is_called(cls: type, name: str) -> bool:
    """Whether one of our classes among the bases has a method, and does not only lend it."""
    ours = [vars(base)[name] for base in cls.__mro__ if is_ours(base) and name in vars(base)]
    return bool(ours) and not isinstance(ours[0], Lent) and not hasattr(cls, "is_never_called")


def ignored_override(cls: type, name: str, release: str, side: str = "pytorch") -> str | None:
    """If that release would call a method of this name on `cls`, and we would not: what to use instead."""
    if is_called(cls, name):
        return None
    for theirs in counterparts(cls, side):
        span = of_lightning(theirs, "methods").get(name)
        if span is not None and span.covers(release):
            return next(way for word, way in _PUBLIC_WAYS.items() if word in theirs)
    return None


def _own_methods(part: object) -> dict[str, str]:
    """The methods that a program has given an object, by its class or by assignment, and the class that has each."""
    owners = list(itertools.takewhile(lambda it: not is_ours(it), type(part).__mro__))
    return {
        name: owner.__name__ if inspect.isclass(owner) else type(owner).__name__
        for owner in (*reversed(owners), *([part] if hasattr(part, "__dict__") else []))
        for name, value in vars(owner).items()
        if isinstance(value, _METHODS) and not name.endswith("__") and not _is_our_function(value)
    }


def _is_our_function(value: object) -> bool:
    function = value.func if isinstance(value, functools.partial) else value
    return (getattr(function, "__module__", None) or "").startswith("fulmen.")


def refuse_ignored_overrides(parts: Iterable[object], side: str = "pytorch") -> None:
    """Stop a run in which Lightning would call a method of the program's, and we would not."""
    for part in (it for it in parts if any(map(is_ours, type(it).__mro__))):
        for name, owner in _own_methods(part).items():
            if way := ignored_override(type(part), name, inventory.current_release(), side):
                raise NotImplementedError(
                    f"`{owner}.{name}` overrides a method from Lightning's insides that fulmen never calls, so it would"
                    f" have no effect. Use {way}. If it is a helper of your own, rename it."
                )
