"""Timing hooks for a profiler. Without one, none of this is on the loop's path."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fulmen.core.callback import Callback
from fulmen.core.datamodule import LightningDataModule
from fulmen.core.module import LightningModule

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def _label(owner: Any) -> str:
    if isinstance(owner, Callback):
        return f"[Callback]{owner.state_key}"
    if isinstance(owner, (LightningModule, LightningDataModule)):
        return f"[{'LightningModule' if isinstance(owner, LightningModule) else 'LightningDataModule'}]{type(owner).__name__}"
    return f"[Strategy]{type(owner).__name__}"


def timed(profiler: Any, action: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with profiler.profile(action):
            return function(*args, **kwargs)

    return call


def timed_finder(trainer: Trainer, find: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """A replacement for `Hooks.find` whose hooks report to the profiler."""

    def find_timed(owner: Any, name: str) -> Any:
        hook = find(owner, name)
        return hook and timed(trainer.profiler, f"{_label(owner)}.{name}", hook)

    return find_timed
