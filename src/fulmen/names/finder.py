"""Serves Lightning's modules. They hold no code: each name is fetched from fulmen on first use.

A name that `paths.txt` lacks is looked up in the inventory, and gets a stand-in.
"""

import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from typing import Any

from fulmen.dialect import current_dialect
from fulmen.names import paths, stored
from fulmen.names.paths import ROOTS

# Projects take `rank_zero_only` from this module, and count on Lightning's import to set its rank.
_RANK_OF_UTILITIES = "lightning_utilities.core.rank_zero"

_served_roots: set[str] = set()
_renamed_modules: set[str] = set()
_own_module_of: dict[type, str] = {}


def _place(module: str) -> str:
    """As `paths.split`, and `fulmen.loops` stands for `fulmen.pytorch.loops`."""
    place = paths.split(module)
    return module.replace("fulmen", "pytorch", 1) if place is None else place


def _is_listed(module: str) -> bool:
    """Whether a release of the dialect's major version has this module. Programs try one version's paths first."""
    from fulmen.names import inventory

    span = inventory.module_span(paths.split(module) or "")
    return span is not None and span.meets_major(inventory.current_release())


class _Finder:
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname.startswith("fulmen."):
            # Our own modules come first. In a wheel, a folder with no `__init__.py` holds only stubs for editors.
            own = importlib.machinery.PathFinder.find_spec(fullname, path or [])
            if own is not None and own.origin is not None:
                return own
            is_known = _place(fullname) in paths.table() or stored.is_old_module(fullname) or _is_listed(fullname)
            return _spec(fullname) if is_known else None
        if fullname == _RANK_OF_UTILITIES and any(map(is_served, ROOTS)):
            return _telling_the_rank(importlib.machinery.PathFinder.find_spec(fullname, path))
        if fullname.partition(".")[0] not in _served_roots:
            return None
        if paths.split(fullname) in paths.table() or _is_listed(fullname):
            return _spec(fullname)
        # `importlib.util.find_spec` is a question, and expects None where an import deserves an explanation.
        if sys._getframe(2).f_globals["__name__"] == "importlib.util":
            return None
        raise ModuleNotFoundError(_lacking(*fullname.rsplit(".", 1)))

    def create_module(self, spec: ModuleSpec) -> None:
        """A plain module will do, and cloudpickle knows no other kind."""

    def exec_module(self, module: types.ModuleType) -> None:
        if _place(module.__name__) not in paths.table() and stored.is_old_module(module.__name__):
            vars(module).update(__getattr__=functools.partial(stored.find_class, module.__name__))
            return
        vars(module).update(
            __getattr__=functools.partial(_fetch, module),
            __dir__=lambda: sorted({*vars(module), *_public_names(module.__name__)}),
        )
        if module.__name__ in ROOTS:
            _rename_classes(again=True)
            _tell_utilities_the_rank()
        if paths.split(module.__name__) == "pytorch":  # programs fetch this one from `sys.modules`
            importlib.import_module(f"{module.__name__}.utilities.rank_zero")


_finder = _Finder()


def _tell_utilities_the_rank() -> None:
    if _RANK_OF_UTILITIES in sys.modules:
        ours = paths.table()["fabric.utilities.rank_zero"]["rank_zero_only"].load()
        ours.rank = ours.rank


def _telling_the_rank(spec: Any) -> ModuleSpec | None:
    """Set the rank as soon as the module has run. To import it ourselves would slow every program's start."""
    if spec is not None:
        run = spec.loader.exec_module

        def run_and_tell(module: types.ModuleType) -> None:
            run(module)
            _tell_utilities_the_rank()

        spec.loader.exec_module = run_and_tell
    return spec


def install(roots: Iterable[str]) -> None:
    """Serve these packages and all modules under them, and Lightning's paths under `fulmen`."""
    _served_roots.update(roots)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def take_over(root: str) -> None:
    """Replace the stub module that is being imported as `root`."""
    install(ROOTS if root in ROOTS else ())
    module = sys.modules[root] = importlib.util.module_from_spec(_spec(root))
    _finder.exec_module(module)


def attribute(module: str, name: str) -> Any:
    """Return what Lightning has as `name` in `module`: a submodule, or one of our objects."""
    place = _place(module)
    if f"{place}.{name}".strip(".") in paths.table():
        return importlib.import_module(f"{module}.{name}")
    if name == "__version__" and "." not in place:
        dialect = current_dialect()
        return dialect.older_release or dialect.lightning_version
    row = paths.find(place, name)
    if row is None and name.startswith("__"):
        raise AttributeError(name)
    with paths.collector_paused():
        value = _stand_in(module, name) if row is None else row.load()
        _rename_classes()
    return value


def _stand_in(module: str, name: str) -> Any:
    from fulmen.names import inventory, stand_ins

    if _is_listed(f"{module}.{name}"):
        return importlib.import_module(f"{module}.{name}")
    entry = inventory.find(_place(module) or "pytorch", name, inventory.current_release())
    if entry is None or not (stand_ins.works(entry) or entry.span.meets_major(inventory.current_release())):
        raise AttributeError(_lacking(module, name))
    return stand_ins.make(entry, module, root=module.partition(".")[0])


def is_served(root: str) -> bool:
    """Whether one of Lightning's packages is imported, and is ours."""
    return getattr(sys.modules.get(root), "__loader__", None) is _finder


def _public_names(module: str) -> list[str]:
    rows, is_old = paths.exports(_place(module)).values(), paths.is_1_x()
    return [row.name for row in rows if (is_old or not row.only_in_1_9) and not row.name.startswith("_")]


def _can_import(module: str, name: str) -> bool:
    try:
        attribute(module, name)
    except ImportError:  # it needs an optional package
        return False
    return True


def _fetch(module: types.ModuleType, name: str) -> Any:
    if name == "__all__":
        return [name for name in _public_names(module.__name__) if _can_import(module.__name__, name)]
    vars(module)[name] = attribute(module.__name__, name)
    return vars(module)[name]


def _spec(name: str) -> ModuleSpec:
    """Every module is a package, so that a failed `from ... import` comes to the finder for an explanation."""
    return ModuleSpec(name, _finder, origin="fulmen", is_package=True)  # type: ignore[arg-type]


def _lacking(module: str, name: str) -> str:
    import difflib

    from fulmen.names import inventory

    place = _place(module)
    entry = inventory.find(place, name, inventory.current_release())
    if span := inventory.module_span(f"{place}.{name}") or (entry and entry.span):
        return (
            f"fulmen stands in for Lightning {inventory.current_release()} here, which has no `{module}.{name}`."
            f" Lightning {span.last} has it: start the program with `fulmen run --dialect {span.last}`."
        )
    children = [other.rpartition(".")[2] for other in paths.table() if other.rpartition(".")[0] == place]
    nearest = difflib.get_close_matches(name, [*paths.exports(place), *children], n=1, cutoff=0.8)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else "No Lightning from 1.9 on has it either."
    return f"fulmen, which stands in for Lightning here, does not provide `{module}.{name}`. {hint}"


def _rename_classes(again: bool = False) -> None:
    """Give our classes Lightning's module paths, which pickles record and other packages' allow-lists expect."""
    if not any(map(is_served, ROOTS)):
        return
    classes = dict(_own_module_of) if again else {}
    for name in [name for name in sys.modules.copy() if name.startswith("fulmen.") and name not in _renamed_modules]:
        if not getattr(sys.modules[name].__spec__, "_initializing", False):
            _renamed_modules.add(name)
            members = vars(sys.modules[name]).values()
            classes |= {cls: name for cls in members if isinstance(cls, type) and cls.__module__ == name}
    for cls, name in classes.items():
        if path := paths.lightning_path(name, cls.__name__):
            _own_module_of[cls] = name
            # `inspect` and `typing` look up a class's source and its annotations' names in its module.
            own, alias = vars(sys.modules[name]), vars(importlib.import_module(path[0]))
            place = paths.split(path[0]) or ""
            for key in ("__file__", *own) if "__annotations__" in vars(cls) else ("__file__",):
                if key == "__file__" or not (key[0] == "_" or paths.find(place, key)):
                    alias.setdefault(key, own[key])
            first_line = vars(cls).get("__firstlineno__")
            cls.__module__ = path[0]
            if first_line is not None:  # since Python 3.13, `inspect.getsource` needs it, and renaming drops it
                cls.__firstlineno__ = first_line  # type: ignore[attr-defined]
