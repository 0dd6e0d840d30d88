"""Calling a strategy or a precision plugin whose `backward` or `optimizer_step` takes 1.9's index of the optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from fulmen.legacy.batches import BatchRunner
from fulmen.utilities.overrides import positional_names

_METHODS = ("backward", "optimizer_step")


def _taking_index(cls: type) -> list[str]:
    return [name for name in _METHODS if {"optimizer_idx", "opt_idx"} & set(positional_names(getattr(cls, name)))]


def _strategy_forms(theirs: Any, ours: Any, step: BatchRunner) -> dict[str, tuple[Any, Any]]:
    def old_backward(self: Any, closure_loss: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return theirs.backward(self, closure_loss, optimizer, step.index, *args, **kwargs)

    def backward(self: Any, closure_loss: Any, optimizer: Any, optimizer_idx: Any, *args: Any, **kwargs: Any) -> Any:
        return ours.backward(self, closure_loss, optimizer, *args, **kwargs)

    def old_step(self: Any, optimizer: Any, closure: Any, *args: Any, **kwargs: Any) -> Any:
        return theirs.optimizer_step(self, optimizer, step.index_of(optimizer), closure, *args, **kwargs)

    def optimizer_step(self: Any, optimizer: Any, opt_idx: int, closure: Any, *args: Any, **kwargs: Any) -> Any:
        return ours.optimizer_step(self, optimizer, closure, *args, **kwargs)

    return {"backward": (old_backward, backward), "optimizer_step": (old_step, optimizer_step)}


def _precision_forms(theirs: Any, ours: Any, step: BatchRunner) -> dict[str, tuple[Any, Any]]:
    def old_backward(self: Any, tensor: Any, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return theirs.backward(self, tensor, model, optimizer, step.index, *args, **kwargs)

    def backward(self: Any, tensor: Any, model: Any, optimizer: Any, optimizer_idx: Any, *args: Any, **kw: Any) -> Any:
        return ours.backward(self, tensor, model, optimizer, *args, **kw)

    def old_step(self: Any, optimizer: Any, model: Any, closure: Any, **kwargs: Any) -> Any:
        return theirs.optimizer_step(self, optimizer, model, step.index_of(optimizer), closure, **kwargs)

    def optimizer_step(self: Any, optimizer: Any, model: Any, optimizer_idx: int, closure: Any, **kwargs: Any) -> Any:
        return ours.optimizer_step(self, optimizer, model=model, closure=closure, **kwargs)

    return {"backward": (old_backward, backward), "optimizer_step": (old_step, optimizer_step)}


@contextlib.contextmanager
def _given_index(owner: Any, forms: Any, step: BatchRunner) -> Iterator[None]:
    """Put the user's class between two of ours: one adds the index, and one takes it out of a call to `super()`."""
    theirs = type(owner)
    if not (names := _taking_index(theirs)):
        yield
        return
    ours = next(it for it in theirs.__mro__ if all(hasattr(it, name) for name in _METHODS) and not _taking_index(it))
    methods, looks = forms(theirs, ours, step), {"__module__": theirs.__module__, "__qualname__": theirs.__qualname__}
    below = type(ours.__name__, (ours,), {name: methods[name][1] for name in names})
    owner.__class__ = type(theirs.__name__, (theirs, below), {name: methods[name][0] for name in names} | looks)
    try:
        yield
    finally:
        owner.__class__ = theirs


@contextlib.contextmanager
def passing_optimizer_index(strategy: Any, step: BatchRunner) -> Iterator[None]:
    """For the length of a run."""
    with _given_index(strategy, _strategy_forms, step), _given_index(strategy.precision_plugin, _precision_forms, step):
        yield
