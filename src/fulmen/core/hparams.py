"""Remembering the arguments that an object was built with."""

import contextlib
import copy
import dataclasses
import sys
from argparse import Namespace
from collections.abc import Iterator, MutableMapping, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, ClassVar

from torch.nn import Module

from fulmen.dialect import current_dialect
from fulmen.storage.secrets import entries
from fulmen.utilities.exceptions import did_you_mean
from fulmen.utilities.parsing import AttributeDict, collect_init_args
from fulmen.utilities.rank_zero import rank_zero_warn

_given: ContextVar[tuple[type, dict[str, Any]] | None] = ContextVar("given_hyperparameters", default=None)


@contextlib.contextmanager
def given_hyperparameters(cls: type, hparams: dict[str, Any]) -> Iterator[None]:
    """Within the block, an object of this class records `hparams` instead of the arguments it was built with."""
    token = _given.set((cls, hparams))
    try:
        yield
    finally:
        _given.reset(token)


def _constructor_arguments(obj: Any, frame: FrameType) -> dict[str, Any]:
    if (given := _given.get()) is not None and type(obj) is given[0]:
        return given[1]
    if dataclasses.is_dataclass(obj):
        return {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj) if field.init}
    calls = collect_init_args(frame, [], classes=(type(obj), HyperparametersMixin))
    return {name: value for arguments in calls for name, value in arguments.items()}


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and (first == second) is True)


def save_hyperparameters(
    obj: Any,
    *args: Any,
    ignore: Sequence[str] | str | None = None,
    frame: FrameType | None = None,
    given_hparams: dict[str, Any] | None = None,
) -> None:
    """Record constructor arguments on `obj`, as `HyperparametersMixin.save_hyperparameters` describes."""
    if len(args) == 1 and not isinstance(args[0], str) and not args[0]:
        return
    ignored = [ignore] if isinstance(ignore, str) else list(ignore or ())
    arguments = _constructor_arguments(obj, frame or sys._getframe(1)) if given_hparams is None else given_hparams
    arguments = {name: value for name, value in arguments.items() if name not in ignored}
    whole = next((arg for arg in args if not isinstance(arg, str)), None)
    if whole is not None:
        hparams = whole
        obj._hparams_name = next((name for name, it in arguments.items() if _is_same(it, whole)), obj._hparams_name)
    else:
        for name in args:
            if name not in arguments and name not in ignored:
                raise KeyError(f"{name!r} is no argument of {type(obj).__name__}.{did_you_mean(name, arguments)}")
        hparams = {name: arguments[name] for name in args or arguments if name in arguments}
        obj._hparams_name = "kwargs" if hparams else None
    obj._set_hparams(hparams)
    obj.remove_ignored_hparams(ignored)
    for name, value in entries(obj._hparams) or ():
        if type(value) in (dict, list):
            vars(obj).setdefault("_hparams_shared", {})[name] = value
        if isinstance(value, Module):
            rank_zero_warn(f"Checkpoints will hold the module {name!r} twice. Pass `ignore=[{name!r}]` to avoid that.")
    obj._hparams_initial = copy.deepcopy(obj._hparams)


def note_constructors_changes(obj: Any) -> None:
    """Before the first run, find the dicts and lists among the arguments that the constructor has gone on to change.

    It would change them again on loading: an option that it popped would be missing, and a size that it put into a
    list would be there twice.
    """
    initial = vars(obj).get("_hparams_initial", {})
    for name, value in vars(obj).pop("_hparams_shared", {}).items():
        if obj.hparams.get(name) is value and name in initial and _layout(value) != _layout(initial[name]):
            vars(obj).setdefault("_hparams_changed", {})[name] = _layout(value)


def hparams_to_rebuild(obj: Any) -> dict[str, Any]:
    """A dict of hyperparameters, without the constructor's own changes. Those made during a run stay."""
    hparams, changed = dict(obj.hparams), vars(obj).get("_hparams_changed", {})
    for name in changed.keys() & hparams.keys():
        if _layout(hparams[name]) == changed[name]:
            hparams[name] = _as_given(hparams[name], obj._hparams_initial[name])
    return hparams


def _layout(value: Any) -> Any:
    """Keys and lengths, which can be compared whatever the values are."""
    if type(value) is dict:
        return {key: _layout(item) for key, item in value.items()}
    return list(map(_layout, value)) if type(value) is list else None


def _as_given(value: Any, given: Any) -> Any:
    if type(value) is type(given) is dict:
        return given | {key: _as_given(item, given.get(key)) for key, item in value.items()}
    if type(value) is type(given) is list:
        return list(map(_as_given, value, given)) if len(value) == len(given) else given
    return value


class HyperparametersMixin:
    """Gives a class `save_hyperparameters` and `hparams`."""

    __jit_unused_properties__: ClassVar[list[str]] = ["hparams", "hparams_initial"]
    _hparams_name: str | None = None
    _hparams: Any

    def __init__(self) -> None:
        super().__init__()
        self._log_hyperparams = False

    def save_hyperparameters(
        self,
        *args: Any,
        ignore: Sequence[str] | str | None = None,
        frame: FrameType | None = None,
        logger: bool = True,
    ) -> None:
        """Put the constructor's arguments in `hparams`, and so in checkpoints and (with `logger`) in logs.

        With names, only those are kept. With a dict, Namespace or config, its items are. Repeated calls merge.
        """
        self._log_hyperparams = logger
        save_hyperparameters(self, *args, ignore=ignore, frame=frame or sys._getframe(1))

    def remove_ignored_hparams(self, ignore_list: list[str]) -> None:
        """Drop hyperparameters that an earlier call, such as a base class's, recorded."""
        for name in ignore_list:
            if name in self.hparams:
                del self.hparams[name]

    def _set_hparams(self, hparams: Any) -> None:
        hparams = vars(hparams) if isinstance(hparams, Namespace) else hparams
        if not isinstance(hparams, MutableMapping):
            raise ValueError(f"Hyperparameters must be a dict or a Namespace, not {type(hparams).__name__}.")
        if isinstance(hparams, dict) and isinstance(self.hparams, dict):
            self.hparams.update(hparams)
        else:
            self._hparams = AttributeDict(hparams) if isinstance(hparams, dict) else hparams

    @property
    def hparams(self) -> Any:
        """The hyperparameters, by key or by attribute. They can be changed."""
        if "_hparams" not in vars(self):
            self._hparams = AttributeDict()
        return self._hparams

    @hparams.setter
    def hparams(self, values: Any) -> None:
        if not current_dialect().old_hooks:  # programs for Lightning 1.2 and older assign them
            raise AttributeError("`hparams` cannot be assigned. Call `self.save_hyperparameters(values)`.")
        values = vars(values) if isinstance(values, Namespace) else values
        self._hparams = AttributeDict(values) if isinstance(values, dict) else values
        self._hparams_initial, self._hparams_name, self._log_hyperparams = copy.deepcopy(self._hparams), "hparams", True

    @property
    def hparams_initial(self) -> Any:
        """A copy of the hyperparameters as they were saved."""
        return copy.deepcopy(vars(self).get("_hparams_initial", AttributeDict()))
