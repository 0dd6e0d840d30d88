"""Calling hooks. Each is looked up at every call, so patches and late callbacks work with nothing to invalidate."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from fulmen.core.callback import Callback
from fulmen.utilities.overrides import is_overridden

MODULE = "module"


class Hooks:
    """Calls the hooks of a Trainer's callbacks and module, and knows which is running."""

    __slots__ = ("current", "find", "module", "trainer", "turn", "unfinished")

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.module: Any = None
        self.current: str | None = None
        self.find: Callable[[Any, str], Any] = getattr  # replaced to time hooks, or to adapt old signatures
        self.turn: tuple[Any, list[Any] | None] = (None, None)  # `notify`'s listener, and the order if not the usual
        self.unfinished: list[str] | None = None  # the listeners that an interrupted `notify` had yet to reach

    def on_module(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call the module's hook, and return its result."""
        return self.on(self.module, name, *args, **kwargs)

    def on(self, owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a hook of the module, the data module or the strategy, and return its result."""
        hook = self.find(owner, name)
        if hook is None:
            return None
        outer, self.current = self.current, name
        result = hook(*args, **kwargs)
        self.current = outer
        return result

    def on_callbacks(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Call each callback's hook."""
        trainer, module, find = self.trainer, self.module, self.find
        outer, self.current = self.current, name
        for callback in trainer.callbacks:
            if (hook := find(callback, name)) is not None:
                hook(trainer, module, *args, **kwargs)
        self.current = outer

    def on_all(self, name: str, *args: Any) -> Any:
        """Call each callback's hook and then the module's, and return the module's result."""
        trainer, module, find = self.trainer, self.module, self.find
        outer, self.current = self.current, name
        arguments = (trainer, module, *args)
        for callback in trainer.callbacks:
            if (hook := find(callback, name)) is not None:
                hook(*arguments)
        result = None if (hook := find(module, name)) is None else hook(*args)
        self.current = outer
        return result

    def notify(self, name: str, *args: Any, order: list[Any] | None = None) -> None:
        """`on_all` for a hook that saves checkpoints: a resumed run calls just the listeners that were left."""
        trainer, module, find = self.trainer, self.module, self.find
        listeners = [*trainer.callbacks, module] if order is None else order
        if self.unfinished is not None:
            listeners = [it for it in listeners if hasattr(it, "always_listens") or self.label(it) in self.unfinished]
            self.unfinished = None
        outer, self.current = self.current, name
        for listener in listeners:
            if (hook := find(listener, name)) is not None:
                self.turn = (listener, listeners)
                hook(*args) if listener is module else hook(trainer, module, *args)
        self.turn, self.current = (None, None), outer

    def waiting(self, name: str) -> list[Any]:
        """The listeners with a hook of their own that the running `notify` has not reached."""
        listener, listeners = self.turn
        later = listeners[[id(it) for it in listeners].index(id(listener)) + 1 :] if listeners else []
        return [it for it in later if not hasattr(it, "always_listens") and is_overridden(name, it)]

    def label(self, listener: Any) -> str:
        """A name that finds the same listener in another process."""
        if not isinstance(listener, Callback):
            return MODULE
        seen: Counter[str] = Counter()
        for callback in self.trainer.callbacks:
            seen[callback.state_key] += 1
            if callback is listener:
                break
        return f"{listener.state_key}#{seen[listener.state_key]}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Hooks, (None,), (None, {"trainer": self.trainer, "module": self.module})
