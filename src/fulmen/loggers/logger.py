"""The interface that the Trainer and Fabric log through, and what the backends have in common."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import weakref
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from fulmen.names.members import Lent
from fulmen.storage import files
from fulmen.utilities.rank_zero import rank_zero_only

if TYPE_CHECKING:
    from fulmen.pytorch.callbacks import ModelCheckpoint

Params = Mapping[str, Any] | Namespace | None


class FabricLogger(ABC):
    """Holds all of `Logger`. Packages name both among their bases, as Lightning's Trainer and Fabric each have one."""

    LOGGER_JOIN_CHAR = "-"
    _prefix: str | None = ""

    @property
    @abstractmethod
    def name(self) -> str | None:
        """The experiment's name."""

    @property
    @abstractmethod
    def version(self) -> int | str | None:
        """The run's number or id within the experiment."""

    @property
    def save_dir(self) -> str | None:
        """The folder that holds all experiments, or None when nothing is stored locally."""
        return None

    @property
    def root_dir(self) -> str | None:
        """The folder that holds this experiment's runs, if there is one."""
        return None

    @property
    def log_dir(self) -> str | None:
        """The folder of this run, if there is one."""
        return None

    @property
    def group_separator(self) -> str:
        """The character that groups related names in the backend's display."""
        return "/"

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record named values for one step."""

    @abstractmethod
    def log_hyperparams(self, params: dict[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        """Record the run's settings."""

    def log_graph(self, model: Module, input_array: Tensor | None = None) -> None:  # noqa: B027
        """Record the model's graph, where the backend can show one."""

    def save(self) -> None:  # noqa: B027
        """Write out whatever is buffered."""

    def finalize(self, status: str) -> None:
        """End the run; `status` is "success", "failed" or "finished"."""
        self.save()

    def after_save_checkpoint(self, checkpoint_callback: ModelCheckpoint) -> None:  # noqa: B027
        """Called each time a `ModelCheckpoint` has written a file."""

    def _prefixed(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        return add_prefix(metrics, self._prefix, self.LOGGER_JOIN_CHAR)


class Logger(FabricLogger):
    """Base of every logger. A subclass gives `name`, `version`, `log_metrics` and `log_hyperparams`."""


def _ignore(*args: Any, **kwargs: Any) -> None:
    return None


class DummyExperiment:
    """Accepts any call and does nothing; stands in for the backend's client on ranks that do not log."""

    nop = staticmethod(_ignore)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):  # pickle and copy probe for these
            raise AttributeError(name)
        return _ignore

    def __getitem__(self, index: Any) -> DummyExperiment:
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        pass


class DummyLogger(DummyExperiment, Logger):
    """A logger that discards everything, so that code written for a real one still runs."""

    name = version = ""

    @property
    def experiment(self) -> DummyExperiment:
        """A client that accepts any call."""
        return self.__dict__.setdefault("_experiment", DummyExperiment())

    def log_metrics(self, *args: Any, **kwargs: Any) -> None:
        """Discard the values."""

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Discard the settings."""


def rank_zero_experiment(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make an `experiment` getter return the real client on rank 0 and a silent stand-in elsewhere."""

    @functools.wraps(fn)
    def experiment(self: Any) -> Any:
        return fn(self) if rank_zero_only.rank == 0 else DummyExperiment()

    return experiment


class FolderLogger(Logger):
    """A logger whose runs live in `save_dir/name/version_N`. Fabric programs call the first part `root_dir`."""

    NAME_HPARAMS_FILE = "hparams.yaml"
    _named_root_dir = False
    _claim: weakref.finalize[..., Any] | None = None  # removes the file that keeps our version from other jobs

    _fs, _save_dir = Lent(), Lent()

    def __init__(self, save_dir: Any, root_dir: Any, name: str | None, version: int | str | None, prefix: str) -> None:
        super().__init__()
        if (save_dir is None) == (root_dir is None):
            raise TypeError(f"{type(self).__name__} needs one folder: pass either `save_dir` or `root_dir`.")
        self._named_root_dir = save_dir is None
        self._root_dir: str = os.fspath(root_dir if save_dir is None else save_dir)
        self._name = name or ""
        self._version, self._picks_version = version, version is None
        self._prefix = prefix
        self._experiment: Any = None

    @property
    def name(self) -> str:
        return self._name

    @property
    def version(self) -> int | str:
        if self._version is None:
            self._version = self._claimed(self._get_next_version())
        elif self._claim is not None and files.exists(os.path.join(self._versions_folder, f"version_{self._version}")):
            self._claim()
            self._claim = None
        return self._version

    @property
    def _versions_folder(self) -> str:
        return os.path.expanduser(os.path.join(self.save_dir, self.name)) or "."

    def _claimed(self, first: int) -> int:
        """The first version from this one on that no other job has, or is about to make.

        A hidden file holds the place until the folder is there, since a program may want to make that itself.
        """
        folder = self._versions_folder
        for version in itertools.count(first) if rank_zero_only.rank == 0 and isinstance(first, int) else ():
            with contextlib.suppress(OSError):
                files.makedirs(folder)
            try:
                files.open_file(claim := os.path.join(folder, f".version_{version}.claim"), "xb").close()
            except FileExistsError:
                continue
            except Exception:  # the folder is read-only, or its filesystem cannot create a file exclusively
                break
            if not files.exists(os.path.join(folder, f"version_{version}")):
                self._claim = weakref.finalize(self, _give_up, claim, os.getpid())
                return version
            files.remove(claim)
        return first

    @property
    def save_dir(self) -> str:
        return self._root_dir

    @property
    def root_dir(self) -> str:
        return self.save_dir if self._named_root_dir else os.path.join(self.save_dir, self.name)

    @property
    def log_dir(self) -> str:
        run = self.version if isinstance(self.version, str) else f"version_{self.version}"
        return os.path.expanduser(os.path.join(self.save_dir, self.name, run))

    def _get_next_version(self) -> int:
        folder = self._versions_folder
        names = files.listdir(folder) if files.exists(folder) else []
        numbers = (name.removeprefix("version_") for name in names if name.startswith("version_"))
        return max((int(number) for number in numbers if number.isdecimal()), default=-1) + 1

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_experiment": None, "_claim": None}


def _give_up(claim: str, owner: int) -> None:
    if owner == os.getpid():  # and not a fork of it
        with contextlib.suppress(OSError):
            files.remove(claim)


def add_prefix(metrics: Mapping[str, Any], prefix: str | None, separator: str) -> Mapping[str, Any]:
    """The same values, each name behind `prefix` if there is one."""
    return {f"{prefix}{separator}{name}": value for name, value in metrics.items()} if prefix else metrics


def convert_params(params: Params) -> dict[str, Any]:
    """Hyperparameters in any accepted form, as a dict."""
    return dict(vars(params) if isinstance(params, Namespace) else params or {})


def flatten_dict(params: Mapping[Any, Any], delimiter: str = "/", parent_key: str = "") -> dict[str, Any]:
    """Nested settings on one level: `{"a": {"b": 1}}` becomes `{"a/b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in params.items():
        name = f"{parent_key}{delimiter}{key}" if parent_key else str(key)
        if isinstance(value, Namespace):
            value = vars(value)
        elif is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in fields(value)}
        elif isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        flat |= flatten_dict(value, delimiter, name) if isinstance(value, Mapping) else {name: value}
    return flat


def to_python(value: Any) -> Any:
    """A one-element tensor or a NumPy scalar as a Python number; anything else unchanged."""
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else value
    return value.item() if getattr(value, "shape", None) == () else value


def sanitize_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as numbers, booleans and strings, which every backend can store."""
    plain = {name: to_python(value) for name, value in params.items()}
    return {name: value if type(value) in (bool, int, float, str) else str(value) for name, value in plain.items()}


def storable(value: Any) -> Any:
    """A setting in a form that JSON can hold: functions and classes by name, other objects as text."""
    value = to_python(vars(value) if isinstance(value, Namespace) else value)
    if isinstance(value, Mapping):
        return {str(key): storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable(item) for item in value]
    return value if isinstance(value, bool | int | float | str | None) else getattr(value, "__name__", str(value))


def merge_dicts(
    dicts: Iterable[Mapping], agg_key_funcs: Mapping | None = None, default_func: Callable | None = None
) -> dict:
    """Combine dicts key by key, with the function in `agg_key_funcs`, else `default_func`, else the mean."""
    dicts = list(dicts)
    merged: dict[Any, Any] = {}
    for key in dict.fromkeys(key for each in dicts for key in each):
        values = [each[key] for each in dicts if each.get(key) is not None]
        combine = (agg_key_funcs or {}).get(key)
        if values and isinstance(values[0], Mapping):
            merged[key] = merge_dicts(values, combine, default_func)
        elif values:
            combine = combine or default_func
            merged[key] = combine(values) if combine else sum(values) / len(values)
    return merged
