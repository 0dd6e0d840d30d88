"""Objects for the names that Lightning has and `paths.txt` lacks, so that no such name stops an import.

Type aliases, constants, flags, enums and exceptions are made from the inventory, and work. A class or a function can
be an annotation, a base class or a decorator, and raises when it is used.
"""

import ast
import builtins
import enum
import functools
import importlib
import importlib.util
import logging
import operator
import re
import sys
import types
import typing
from typing import Any, NoReturn

from fulmen.names import members, paths
from fulmen.names.inventory import Entry

_REFUSING_KINDS = ("class", "interface", "function", "object")
_COMPARISONS = {"GREATER_EQUAL": operator.ge, "GREATER": operator.gt, "EQUAL": operator.eq, "LESS": operator.lt}
_COMPARISONS |= {"LESS_EQUAL": operator.le, "LESSER_EQUAL": operator.le}
_VERSION_FLAG = re.compile(rf"_([A-Z_]+?)_({'|'.join(_COMPARISONS)})_(\d+(?:_\d+)*)")
_LOWER_BOUND = re.compile(r"([\w.-]+)(?:\[\w+\])?\s*(?:>=?\s*([\d.]+))?")


class NotProvidedError(NotImplementedError):
    """The program uses a part of Lightning that fulmen does not have."""


def _refuse(name: str) -> NoReturn:
    raise NotProvidedError(
        f"`{name}` is a part of Lightning that fulmen lacks: it can be imported, but not used."
        " `fulmen check PATH_OR_PACKAGE` lists all such uses, and fulmen's docs/packages.md#private-names has more."
    )


def refuses(value: object) -> bool:
    """Whether this is a stand-in that raises when it is used."""
    return "_only_imports" in getattr(value, "__dict__", ())


def _function(name: str) -> Any:
    def stand_in(*args: object, **kwargs: object) -> object:
        if len(args) == 1 and not kwargs and isinstance(args[0], types.FunctionType):  # it decorates, during an import
            return functools.wraps(args[0])(_function(name))
        _refuse(name)

    stand_in.__name__ = stand_in.__qualname__ = name.rpartition(".")[2]
    vars(stand_in)["_only_imports"] = True
    return stand_in


def _refusing_method(name: str) -> types.FunctionType:
    return lambda *args, **kwargs: _refuse(name)  # type: ignore[return-value]


def _class(place: str, name: str, is_interface: bool) -> type:
    """An interface has no constructor to miss, so a subclass of it can be built."""

    def construct(self: object, *args: object, **kwargs: object) -> None:
        if type(self) is cls or not is_interface:
            _refuse(name)
        super(cls, self).__init__(*args, **kwargs)

    known = members.of_lightning(f"{place.partition('.')[0]}.{name}", "methods")
    body = {method: _refusing_method(f"{name}.{method}") for method in known}
    generic = {"__class_getitem__": classmethod(types.GenericAlias), "__module__": f"fulmen.{place}"}
    cls: Any = type(name, (), {**body, **generic, "__init__": construct, "_only_imports": True})
    return cls


class _Unusable:
    """Stands for a registry, a table or another object with contents of Lightning's own."""

    def __init__(self, name: str) -> None:
        self._only_imports = name

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._use()

    def _use(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse(self._only_imports)

    __bool__ = __call__ = __contains__ = __getitem__ = __setitem__ = __iter__ = __len__ = __str__ = _use


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version.partition("+")[0])))


def _installed_version(package: str) -> tuple[int, ...] | None:
    from importlib import metadata

    if package == "python":
        return sys.version_info[:3]
    return next((_numbers(it.version) for it in metadata.distributions(name=package)), None)


def _is_met(requirement: str) -> bool:
    match = _LOWER_BOUND.match(requirement)
    assert match is not None
    if (version := _installed_version(match[1])) is not None:
        return version >= _numbers(match[2] or "")
    return importlib.util.find_spec(match[1].partition(".")[0].replace("-", "_")) is not None


def _flag(name: str) -> bool | None:
    """What a flag's name asks about this machine. None if the name does not tell."""
    if match := _VERSION_FLAG.fullmatch(name):
        version, bound = _installed_version(match[1].lower()), _numbers(match[3])
        return version is not None and _COMPARISONS[match[2]](version[: len(bound)], bound)
    if match := re.fullmatch(r"_(\w+)_AVAILABLE", name):
        return _is_met(match[1].lower()) or None
    return None


def _named(path: str) -> Any:
    """What a dotted name in a type's text stands for."""
    import pkgutil

    if path.partition(".")[0] in ("pytorch", "fabric"):
        return pkgutil.resolve_name(":".join(f"fulmen.{path}".rsplit(".", 1)))
    if "." in path:
        return pkgutil.resolve_name(path)
    return (vars(types) | vars(typing) | vars(builtins)).get(path, Any)


def _type(node: ast.expr) -> Any:
    """The type that an expression such as `typing.Union[str, pathlib.Path]` writes."""
    match node:
        case ast.Subscript(value, index):
            return _type(value)[_type(index)]
        case ast.Tuple(items) | ast.List(items):
            return (tuple if isinstance(node, ast.Tuple) else list)(map(_type, items))
        case ast.BinOp(left, _, right):
            return typing.Union[_type(left), _type(right)]  # noqa: UP007
        case ast.Constant(value):
            return value
        case ast.Name() | ast.Attribute():
            try:
                return _named(ast.unparse(node))
            except (ImportError, AttributeError):  # an optional package's
                return Any
    return Any  # a forward reference, or a type variable


@functools.cache
def _defined(kind: str, detail: str) -> Any:
    """One object for a class or a function, from whichever module it is imported."""
    path, _, rest = detail.partition(" ")
    place, _, name = path.partition(":")
    module = f"fulmen.{place}"
    if kind == "exception":
        return type(name, (vars(builtins)[rest],), {"__module__": module})
    if kind == "enum":
        values = ast.literal_eval(rest)
        base = str if all(isinstance(it, str) for it in values.values()) else None
        return enum.Enum(name, values, module=module, type=base)  # type: ignore[misc]
    if kind == "dict":
        return type(name, (dict,), {"__module__": module})
    return _function(name) if kind == "function" else _class(place, name, is_interface=kind == "interface")


def _ours(entry: Entry) -> paths.Row | None:
    """Our own object, where a module has imported it under another name."""
    place, _, name = entry.detail.partition(" ")[0].partition(":")
    return paths.find(place, name) if name and entry.kind in (*_REFUSING_KINDS, "exception", "enum", "dict") else None


def works(entry: Entry) -> bool:
    """Whether what `make` gives can be used, and not only imported."""
    return entry.kind not in _REFUSING_KINDS or _ours(entry) is not None


def make(entry: Entry, module: str, root: str) -> Any:
    """The object for a name in `module`. `root` is the package under which Lightning's other modules are found."""
    name, kind, detail, _ = entry
    if row := _ours(entry):
        return row.load()
    match kind:
        case "import":
            source, _, attribute = detail.partition(":")
            try:
                imported = importlib.import_module(source)
                return getattr(imported, attribute) if attribute else imported
            except (ImportError, AttributeError):  # another package's, which is not installed or has dropped it
                return _class("pytorch", name, is_interface=False)
        case "module":
            return importlib.import_module(paths.module_name(detail, root))
        case "requirement":
            return _flag(name) if _VERSION_FLAG.fullmatch(name) else _is_met(detail)
        case "value":
            value = ast.literal_eval(detail) if detail[:2] != "{*" else set(ast.literal_eval(detail[2:-1]))
            flag = _flag(name) if isinstance(value, bool) else None
            return value if flag is None else flag
        case "alias":
            return _type(ast.parse(re.sub(r"<[^>]*>", "typing.Any", detail), mode="eval").body)
        case "variable":
            return typing.TypeVar(name)
        case "logger":
            return logging.getLogger(module)
        case "cache":
            return paths.table()["fabric.utilities.rank_zero"]["WarningCache"].load()()
        case "object":
            return _Unusable(name)
    return _defined(kind, detail)
