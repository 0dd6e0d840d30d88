"""Timing hooks and the loops' parts for a profiler. Without one, none of this is on the loop's path."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from fulmen.core.callback import Callback
from fulmen.core.datamodule import LightningDataModule
from fulmen.core.module import LightningModule
from fulmen.data.feed import Feed
from fulmen.profilers.profiler import PassThroughProfiler
from fulmen.trainer.context import RunContext

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def _label(owner: Any) -> str:
    if isinstance(owner, Callback):
        return f"[Callback]{owner.state_key}"
    kind = next((it.__name__ for it in (LightningModule, LightningDataModule) if isinstance(owner, it)), "Strategy")
    return f"[{kind}]{type(owner).__name__}"


def timed(profiler: Any, action: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with profiler.profile(action):
            return function(*args, **kwargs)

    return call


def _timed_finder(profiler: Any, find: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """A replacement for `Hooks.find` whose hooks report to the profiler."""

    def find_timed(owner: Any, name: str) -> Any:
        hook = find(owner, name)
        return hook and timed(profiler, f"{_label(owner)}.{name}", hook)

    return find_timed


@contextlib.contextmanager
def profiled(trainer: Trainer, context: RunContext) -> Iterator[None]:
    """Report hooks, epochs, batches and saves to the profiler for the length of a run."""
    parts = [
        (trainer.fit_loop, "advance", "run_training_epoch"),
        (trainer.fit_loop.epoch_loop.train_step, "train", "run_training_batch"),
        (trainer, "save_checkpoint", "save_checkpoint"),
    ]
    parts = [part for part in parts if part[1] not in vars(part[0])]  # a patch of the user's stays as it is
    context.hooks.find, context.hooks.skipped = _timed_finder(trainer.profiler, context.hooks.find), frozenset()
    for owner, name, action in parts:
        setattr(owner, name, timed(trainer.profiler, action, getattr(owner, name)))
    try:
        yield
    finally:
        for owner, name, _ in parts:
            delattr(owner, name)


def time_fetches(context: RunContext, feed: Feed, action: str) -> None:
    """Report the waits for a feed's batches, if there is a profiler."""
    if not isinstance(profiler := context.settings.profiler, PassThroughProfiler):
        vars(feed)["_pull"] = timed(profiler, action, feed._pull)
