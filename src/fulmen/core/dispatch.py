"""Calling hooks. Each is looked up at every call, so patches and late callbacks work with nothing to invalidate."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Set
from operator import attrgetter
from types import MethodType
from typing import Any

from fulmen.core.callback import Callback
from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.overrides import DEFAULT_HOOKS, is_overridden

MODULE = "module"
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class _FunctionGetters(dict[str, Callable[[Any], Any]]):
    """For each hook's name, what gets the function behind an object's method of that name, in one quick call.

    It raises AttributeError if the hook is no method, but None or a function that was assigned to the object.
    """

    def __missing__(self, name: str) -> Callable[[Any], Any]:
        return self.setdefault(name, attrgetter(f"{name}.__func__"))


_FUNCTION_OF = _FunctionGetters()
_TRANSFER_FUNCTIONS = attrgetter(*(f"{name}.__func__" for name in TRANSFER_HOOKS))


class Hooks:
    """Calls the hooks of a Trainer's callbacks, module and data module, and knows which is running.

    Others read `current`, `turn` and `unfinished`, but only this class changes them. An error leaves them as they
    were when it was raised, so that its note and a last save can tell where that was.
    """

    __slots__ = ("current", "datamodule", "find", "module", "skipped", "trainer", "turn", "unfinished")

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.module: Any = None
        self.datamodule: Any = None  # the one that this run was given, whereas `trainer.datamodule` outlives a run
        self.reset()

    def reset(self) -> None:
        """Forget what the last run left."""
        self.current: str | None = None
        self.find: Callable[[Any, str], Any] = getattr  # replaced to time hooks, or to adapt old signatures
        self.skipped: Set[Any] = DEFAULT_HOOKS  # emptied by a profiler, whose report lists these too
        self.turn: tuple[Any, list[Any] | None] = (None, None)  # the listener that `notify` is at, and all of them
        self.unfinished: list[str] | None = None  # the listeners that an interrupted `notify` had yet to reach

    def are_defaults(self, *hooks: Any) -> bool:
        """Whether all these methods are ours as we wrote them, so that the caller may go on to what they would do."""
        for hook in hooks:  # noqa: SIM110, as a generator would take three times as long
            if type(hook) is not MethodType or hook.__func__ not in self.skipped:
                return False
        return True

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

    def run_as(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """Call what stands in for the hook of this name, so that `self.log` and errors take it for that hook."""
        outer, self.current = self.current, name
        result = function(*args)
        self.current = outer
        return result

    def log_as(self, name: str | None) -> None:
        """For a program that calls a hook by hand, and names it first as Lightning asks."""
        self.current = name

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Around code that catches the errors of its hooks: afterwards, none of those counts as running."""
        outer = self.current
        yield
        self.current = outer

    @contextlib.contextmanager
    def interlude(self) -> Iterator[None]:
        """Around a whole loop that runs within a hook. The hooks that were under way go on afterwards."""
        outer, self.unfinished = (self.current, self.turn, self.unfinished, self.datamodule), None
        try:
            yield
        finally:
            self.current, self.turn, self.unfinished, self.datamodule = outer

    def on_callbacks(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Call each callback's hook."""
        for callback in self.trainer.callbacks:
            self.on(callback, name, self.trainer, self.module, *args, **kwargs)

    def on_all(self, name: str, *args: Any) -> Any:
        """Call each callback's hook and then the module's, and return the module's result."""
        function_of, skipped = _FUNCTION_OF[name], self.skipped
        for callback in self.trainer.callbacks:
            try:
                if function_of(callback) in skipped:
                    continue
            except AttributeError:
                pass
            self.on(callback, name, self.trainer, self.module, *args)
        try:
            if function_of(self.module) in skipped:
                return None
        except AttributeError:
            pass
        return self.on(self.module, name, *args)

    # Hooks in which checkpoints are saved. A listener is a callback or the module.

    def notify(self, name: str, *args: Any, order: list[Any] | None = None) -> None:
        """Like `on_all`, but notes whose turn it is. A run that resumes from here calls only those who came later."""
        trainer, module, function_of, skipped = self.trainer, self.module, _FUNCTION_OF[name], self.skipped
        listeners = [*trainer.callbacks, module] if order is None else order
        if self.unfinished is not None:
            listeners = [it for it in listeners if hasattr(it, "always_listens") or self.label(it) in self.unfinished]
            self.unfinished = None
        outer, self.current = self.current, name
        for listener in listeners:
            try:
                if function_of(listener) in skipped:
                    continue
            except AttributeError:
                pass
            if (hook := self.find(listener, name)) is not None:
                self.turn = (listener, listeners)
                hook(*args) if listener is module else hook(trainer, module, *args)
        self.turn, self.current = (None, None), outer

    def leave_all(self) -> None:
        """The fit goes on elsewhere, after an exception has left the hooks that were running."""
        self.current, self.turn, self.unfinished = None, (None, None), None

    def resume_with(self, labels: list[str] | None) -> None:
        """Have the next `notify` call only the listeners with these labels; with None, all."""
        self.unfinished = labels

    def pass_over_failed(self, name: str) -> None:
        """After a listener has raised in `notify`: have the next one go on with those that came after it."""
        self.unfinished, self.current = [self.label(it) for it in self.waiting(name)], None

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

    # Hooks that change a batch on its way to the device

    def transfer_owner(self, name: str) -> Any:
        """Who has a version of one of `TRANSFER_HOOKS`: the data module, else the module, else None."""
        for owner in (self.module,) if self.datamodule is None else (self.datamodule, self.module):
            try:
                if _FUNCTION_OF[name](owner) not in DEFAULT_HOOKS:
                    return owner
            except AttributeError:
                if getattr(owner, name, None) is not None:
                    return owner
        return None

    def has_transfer_hooks(self) -> bool:
        """Whether any of `TRANSFER_HOOKS` is not ours. Each batch asks, so all are looked up in one call."""
        try:
            functions = _TRANSFER_FUNCTIONS(self.module)
            functions += () if self.datamodule is None else _TRANSFER_FUNCTIONS(self.datamodule)
        except AttributeError:
            return any(self.transfer_owner(name) is not None for name in TRANSFER_HOOKS)
        return not DEFAULT_HOOKS.issuperset(functions)

    def move_batch(self, batch: Any, device: Any, loader_idx: int) -> Any:
        """`transfer_batch_to_device`, then `on_after_batch_transfer`."""
        if (owner := self.transfer_owner("transfer_batch_to_device")) is None:
            batch = move_data_to_device(batch, device)
        else:
            batch = self.on(owner, "transfer_batch_to_device", batch, device, loader_idx)
        owner = self.transfer_owner("on_after_batch_transfer")
        return batch if owner is None else self.on(owner, "on_after_batch_transfer", batch, loader_idx)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a strategy is pickled without them, and gets new ones from its Trainer
