"""Calling `training_step_end`, `validation_epoch_end` and the like, which only Lightning 1.9 has.

A module that was ported to 2.x may keep such a method and call it itself. So under the 2.x dialect, each is watched
until its first call is due, and one that the module has called by then is left to the module.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from fulmen.legacy.notice import notice
from fulmen.trainer.context import RunContext
from fulmen.utilities.overrides import is_overridden
from fulmen.utilities.rank_zero import rank_zero_warn

# Each old hook, and the 2.x hook from which a ported module would call it.
SUCCESSORS = {
    f"{stage}_{old}_end": f"on_{stage.removesuffix('ing')}_{new}_end"
    for stage in ("training", "validation", "test")
    for old, new in (("step", "batch"), ("epoch", "epoch"))
}


def _noting(called: set[str], name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    called.add(name)
    return method(*args, **kwargs)


class EndHooks:
    """The old hooks of one run's module."""

    def __init__(self, context: RunContext, signs: list[str]) -> None:
        self.context, self.module = context, context.hooks.module
        self._names = {name for name in signs if name in SUCCESSORS}
        self._called_by_module: set[str] = set()
        self._postponed: dict[str, tuple[str, Any]] = {}  # by successor: the old hook, and its argument
        self._watched = {} if context.dialect.old_hooks else {name: vars(self.module).get(name) for name in self._names}
        for name in self._watched:
            vars(self.module)[name] = functools.partial(
                _noting, self._called_by_module, name, getattr(self.module, name)
            )

    def __contains__(self, name: str) -> bool:
        return name in self._names and name not in self._called_by_module

    def call(self, name: str, argument: Any) -> Any:
        """Call a hook and return its result. If its successor may be about to call it, wait for that instead."""
        if name in self._watched:
            if name in self and is_overridden(SUCCESSORS[name], self.module):
                self._postponed[SUCCESSORS[name]] = (name, argument)
                return None
            self._stop_watching(name)
        if name not in self:
            return None
        notice(self.context, [name])
        return self.context.hooks.on_module(name, argument)

    def after(self, successor: str, hook: Callable[..., Any]) -> Callable[..., Any]:
        """One of the module's hooks, followed by the call that was postponed until it has run."""
        if successor not in self._postponed:
            return hook

        def both(*args: Any) -> None:
            hook(*args)
            name, argument = self._postponed.pop(successor)
            self._stop_watching(name)
            if self.call(name, argument) is not None and name.endswith("step_end"):
                rank_zero_warn(
                    f"What `{name}` returned for the first batch was not used, as `{successor}` might have been about"
                    " to call it. Start the program with `fulmen run --dialect 1.9` to avoid that."
                )

        return both

    def _stop_watching(self, name: str) -> None:
        vars(self.module).pop(name, None)
        if (assigned := self._watched.pop(name)) is not None:
            vars(self.module)[name] = assigned

    def close(self) -> None:
        for name in list(self._watched):
            self._stop_watching(name)

    def end_step(self, stage: str, output: Any) -> Any:
        """A step's output after `*_step_end`. Without that hook, "dp" averages what its devices returned."""
        changed = self.call(f"{stage}_step_end", output)
        if changed is not None:
            return changed
        reduce = getattr(self.context.strategy, f"{stage}_step_end", None)
        return output if reduce is None else reduce(output)
