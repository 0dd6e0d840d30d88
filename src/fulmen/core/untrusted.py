"""Parsing a checkpoint's hyperparameters as a config, without importing or building whatever they name."""

import contextlib
import importlib
import inspect
import sys
import typing
from collections.abc import Iterable, Iterator
from typing import Any

from fulmen.core.datamodule import LightningDataModule
from fulmen.names import paths
from fulmen.storage import known
from fulmen.utilities.overrides import signature_of


class _Gate:
    """Lets through the parts of a model, and what the program's own signatures and config ask for."""

    def __init__(self, classes: Iterable[Any], allowed_paths: set[str]) -> None:
        self.allowed_paths = allowed_paths
        self.bases: set[type] = {LightningDataModule}
        self.defaults: list[Any] = []
        self.admitted: list[Any] = []
        self.refused: list[str] = []
        classes = list(classes)
        # A model's parts are often in modules of its package that nothing has imported yet.
        self.packages = {cls.__module__.partition(".")[0] for cls in classes} - {"fulmen", "torch"}
        for cls in classes:
            self.admit(cls)

    def admit(self, value: Any) -> None:
        """Trust what this class's constructors ask for: their defaults, and subclasses of their annotations."""
        if any(value is it for it in self.admitted):
            return
        self.admitted.append(value)
        self.defaults.append(value)
        for function in [vars(it).get("__init__") for it in value.__mro__] if isinstance(value, type) else [value]:
            if not inspect.isfunction(function):
                continue
            for parameter in signature_of(function).parameters.values():
                self.defaults.append(parameter.default)
                self._admit_annotation([parameter.annotation, type(parameter.default)])
            with contextlib.suppress(Exception):  # annotations that are text may name what only a type checker sees
                self._admit_annotation(list(typing.get_type_hints(function).values()))

    def _admit_annotation(self, annotation: Any) -> None:
        for part in annotation if isinstance(annotation, list) else typing.get_args(annotation):
            self._admit_annotation(part)
        cls = typing.get_origin(annotation) or annotation
        is_specific = isinstance(cls, type) and cls.__module__.partition(".")[0] not in sys.stdlib_module_names
        if is_specific and not known.is_model_part(cls) and not getattr(cls, "_is_protocol", False):
            self.bases.add(cls)
            self.admit(cls)

    def find(self, path: str) -> Any:
        """What a path names, or None if that is not allowed."""
        root, _, name = path.partition(".")
        module = path.rpartition(".")[0]
        if (root in self.packages or paths.split(module)) and not any(it.startswith("__") for it in name.split(".")):
            with contextlib.suppress(ImportError):
                getattr(importlib.import_module(module), path.rpartition(".")[2], None)
        found = known.already_imported(module, path.rpartition(".")[2]) or known.already_imported(root, name)
        is_asked_for = isinstance(found, type) and issubclass(found, tuple(self.bases))
        return found if is_asked_for or known.is_model_part(found) or any(found is it for it in self.defaults) else None


@contextlib.contextmanager
def only_known_classes(config: Any, classes: Iterable[Any], users_config: Any = None) -> Iterator[None]:
    """While jsonargparse works on `config`, refuse any import path but those of known classes and functions.

    A path can hide in a string that is itself parsed, or stand as a short name, so looking through the config is not
    enough. Every path meets one function of jsonargparse's, which is replaced here.
    """
    typehints: Any = importlib.import_module("jsonargparse._typehints")
    original, gate = typehints.import_object, _Gate(classes, set(_texts(users_config)))

    def import_object(path: Any, *args: Any, **kwargs: Any) -> Any:
        is_path = isinstance(path, str) and "." in path
        if is_path and path not in gate.allowed_paths and gate.find(path) is None:
            gate.refused.append(path)
            raise ImportError(f"{path} is not allowed")
        found = original(path, *args, **kwargs)
        gate.admit(found)
        return found

    typehints.import_object = import_object
    try:
        yield
    except (Exception, SystemExit):
        if not gate.refused:
            raise
        raise _refusal(gate.refused[0]) from None
    finally:
        typehints.import_object = original
    if left_unbuilt := set(gate.refused) & set(_texts(config, "class_path")):
        raise _refusal(min(left_unbuilt))


def _refusal(path: str) -> ValueError:
    return ValueError(
        f"The checkpoint's hyperparameters name {path}, which is not imported or is no known part of a model, so it"
        f" could run any code. {known.how_to_allow(path)}"
    )


def _texts(value: Any, under: str | None = None, key: Any = None) -> Iterator[str]:
    """The strings in a nested config, or only those under one key."""
    value = value.as_dict() if hasattr(type(value), "as_dict") else value
    if isinstance(value, str) and under in (None, key):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, under, name)
