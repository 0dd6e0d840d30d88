"""Optional dependencies."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fulmen.names.paths import names_of_lightning


def is_installed(name: str) -> bool:
    """Whether a top-level package could be imported. It is not imported."""
    if name in sys.modules:
        return sys.modules[name] is not None
    return importlib.util.find_spec(name) is not None


def require(name: str, extra: str | None = None) -> ModuleType:
    """Import an optional module, or say what to install."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        package = name.partition(".")[0]
        fix = (
            f"install fulmen's {extra!r} extra (`pip install '.[{extra}]'` in its checkout)" if extra else "install it"
        )
        raise ModuleNotFoundError(f"This needs {package}, which is missing ({error}): {fix}.", name=package) from error


@functools.cache
def _entry_points(group: str) -> list[Any]:
    from importlib import metadata

    return list(metadata.entry_points(group=group))


def entry_point_callbacks(group: str) -> list[Any]:
    """New callbacks from the factories that installed packages list under an entry-point group."""
    made = [entry.load()() for entry in _entry_points(group)]
    return [callback for result in made for callback in (result if isinstance(result, (list, tuple)) else [result])]


def on_first_use(package: str, homes: dict[str, str]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, which import each name from its submodule when it is asked for."""
    members = vars(sys.modules[package])

    def fetch(name: str) -> Any:
        if name in homes.values():
            return importlib.import_module(f"{package}.{name}")
        if name not in homes:
            return names_of_lightning(package)(name)
        return members.setdefault(name, getattr(importlib.import_module(f"{package}.{homes[name]}"), name))

    return fetch, lambda: sorted({*members, *homes})


if not TYPE_CHECKING:
    __getattr__ = names_of_lightning(__name__)
