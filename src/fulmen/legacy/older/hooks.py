"""Calling the hooks that Lightning removed between 1.0 and 1.8, and today's hooks in their older signatures."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fulmen.callbacks import Callback, Checkpoint, ModelCheckpoint
from fulmen.core.hooks import Hooks19
from fulmen.legacy.older import table
from fulmen.trainer.context import RunContext
from fulmen.utilities.apply_func import apply_to_collection
from fulmen.utilities.overrides import accepts, parameters_of, positional_names

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

Hook = Callable[..., Any]
_EPOCH_ENDS = [f"on_{stage}_epoch_end" for stage in ("train", "validation", "test")]
_REPORTING = ("training_step", "training_epoch_end", "validation_epoch_end", "test_epoch_end")
_TRANSFERS = {"transfer_batch_to_device": 3, "on_before_batch_transfer": 2, "on_after_batch_transfer": 2}


def _removed(*args: Any, **kwargs: Any) -> None:
    """A removed hook in a base class, for a subclass that calls `super()`."""


def give_bases_removed_hooks() -> None:
    for name in table.CALLED_HOOKS:
        for base in (Callback, Hooks19):
            setattr(base, name, _removed)


def _own(owner: Any, name: str) -> Hook | None:
    hook = getattr(owner, name, None)
    return hook if callable(hook) and getattr(hook, "__func__", None) is not _removed else None


def _required(hook: Hook) -> int:
    return sum(it.default is it.empty and it.kind < it.VAR_POSITIONAL for it in parameters_of(hook))


class _Relay(Callback):
    """Stands among the callbacks for one run, and has only the hooks that it is given."""

    def __init__(self, name: str, calls: Mapping[str, list[Hook]]) -> None:
        self.name = name
        vars(self).update({hook: functools.partial(self._call_all, its) for hook, its in calls.items() if its})

    @property
    def state_key(self) -> str:
        return self.name

    def _call_all(self, calls: list[Hook], trainer: Trainer, module: Any, *args: Any, **kwargs: Any) -> None:
        for call in calls:
            call(*args)


class RemovedHooks:
    """One run's removed hooks and flags. A program that has none gets no relay, and so pays nothing."""

    def __init__(self, trainer: Trainer, context: RunContext) -> None:
        self.trainer, self.context, self.module = trainer, context, context.hooks.module
        self.flags = context.options.flags_of_19
        self.outputs: dict[str, list[Any]] = {name: [] for name in _EPOCH_ENDS if self._wants_outputs(name)}

    def _owners(self) -> list[tuple[Any, tuple[Any, ...]]]:
        """The callbacks and the module, each with the arguments that its hooks begin with."""
        return [*((it, (self.trainer, self.module)) for it in self.trainer.callbacks), (self.module, ())]

    def _wants_outputs(self, name: str) -> bool:
        return any(_required(hook) > len(leading) for it, leading in self._owners() if (hook := _own(it, name)))

    @contextlib.contextmanager
    def engaged(self) -> Iterator[None]:
        for name, successor in table.REFUSED_HOOKS.items():
            if _own(self.module, name):
                raise RuntimeError(f"Lightning has removed `{name}`, and fulmen cannot call it. Use {successor}.")
        for logger, name in itertools.product(self.trainer.loggers, table.REFUSED_LOGGER_METHODS):
            if name in dir(type(logger)):
                raise RuntimeError(f"Lightning has removed `{name}`, and fulmen never calls it. Use `log_metrics`.")
        self._apply_flags()
        before, after = self._calls(table.HOOKS_BEFORE), self._calls(table.HOOKS_AFTER)
        after["on_exception"] = [functools.partial(_if_keyboard, call) for call in after["on_exception"]]
        if self.flags.get("terminate_on_nan"):
            before["on_before_backward"] = [functools.partial(_require_finite, "The loss")]
            before["on_train_batch_end"] = [self._check_parameters]
        if self.flags.get("flush_logs_every_n_steps"):
            after["on_train_batch_end"].append(self._flush_if_due)
        for name, outputs in self.outputs.items():
            before[name.replace("_end", "_start")].append(outputs.clear)
            before.setdefault(name.replace("epoch", "batch"), []).append(functools.partial(_keep, outputs))
        trainer, relays = self.trainer, (_Relay("removed hooks before", before), _Relay("removed hooks after", after))
        first, last = ([relay] if len(vars(relay)) > 1 else [] for relay in relays)
        savers = [it for it in trainer.callbacks if isinstance(it, Checkpoint)]
        if first or last:
            trainer.callbacks = [
                *first,
                *(it for it in trainer.callbacks if not isinstance(it, Checkpoint)),
                *last,
                *savers,
            ]
        try:
            yield
        finally:
            trainer.callbacks[:] = [it for it in trainer.callbacks if not isinstance(it, _Relay)]

    def _calls(self, removed_hooks: Mapping[str, list[str]]) -> dict[str, list[Hook]]:
        def bound(name: str) -> list[Hook]:
            found = [(hook, leading) for owner, leading in self._owners() if (hook := _own(owner, name))]
            for hook, leading in found:
                if _required(hook) > len(leading):
                    raise RuntimeError(
                        f"`{name}` is a hook that Lightning has removed, but with other arguments. Rename it."
                    )
            return [functools.partial(_without_rest, hook, leading) for hook, leading in found]

        return {hook: [call for name in names for call in bound(name)] for hook, names in removed_hooks.items()}

    def _apply_flags(self) -> None:
        trainer = self.trainer
        for name in table.MODULE_ATTRIBUTES:
            for owner in (self.module, trainer.datamodule) if self.flags.get(name) is not None else ():
                if hasattr(owner, name):
                    setattr(owner, name, self.flags[name])
        for saver in trainer.callbacks if self.flags.get("weights_save_path") else ():
            if isinstance(saver, ModelCheckpoint) and saver.dirpath is None:
                run = [] if (logger := trainer.logger) is None else [str(logger.name), f"version_{logger.version}"]
                saver.dirpath = os.path.join(self.flags["weights_save_path"], *run, "checkpoints")

    def _check_parameters(self, *_: Any) -> None:
        for name, parameter in self.module.named_parameters():
            _require_finite(f"The parameter {name}", parameter)

    def _flush_if_due(self, *_: Any) -> None:
        if self.context.progress.total_batches % self.flags["flush_logs_every_n_steps"] == 0:
            self.context.flush_loggers()

    # Older signatures

    def changed_hooks(self) -> list[str]:
        reporting = _REPORTING if self.context.dialect.logged_keys else ()
        return [*self.outputs, *_TRANSFERS, *reporting, "on_save_checkpoint", "on_load_checkpoint"]

    def adapted(self, owner: Any, name: str, hook: Any) -> Any:
        """A hook of today's name, callable with today's arguments."""
        if hook is None:
            return None
        is_callback = isinstance(owner, Callback) and owner is not self.module
        if name in self.outputs and _required(hook) > 2 * is_callback:
            return lambda *args: hook(*args, self.outputs[name])
        if name in _TRANSFERS and not accepts(hook, _TRANSFERS[name]):
            return lambda *args: hook(*args[:-1])
        if name == "on_save_checkpoint" and is_callback:
            return functools.partial(_save_state, owner, hook)
        if name == "on_load_checkpoint" and is_callback and _takes_own_state(hook):
            return functools.partial(_load_state, owner, hook)
        if name in _REPORTING:
            return functools.partial(self._log_result, name, hook)
        return hook

    def _log_result(self, name: str, hook: Hook, *args: Any) -> Any:
        """Until 1.2, steps and epoch ends reported values by returning them."""
        result = hook(*args)
        if not isinstance(result, Mapping):
            return result
        logged, shown = (dict(result.get(key) or {}) for key in self.context.dialect.logged_keys)
        plain = (
            {} if name == "training_step" else {key: it for key, it in result.items() if not isinstance(it, Mapping)}
        )
        for key, value in (plain | shown | logged).items():
            if isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.numel() == 1):
                is_logged = key in logged or (key in plain and name != "training_epoch_end")
                self.module.log(key, value, prog_bar=key in shown, logger=None if is_logged else False)
        return None if name == "training_epoch_end" else result


def _without_rest(hook: Hook, leading: tuple[Any, ...], *_: Any) -> None:
    hook(*leading)


def _if_keyboard(call: Hook, error: BaseException) -> None:
    if isinstance(error, KeyboardInterrupt):
        call()


def _keep(outputs: list[Any], output: Any, *_: Any) -> None:
    outputs.append(apply_to_collection(output, Tensor, Tensor.detach))


def _require_finite(subject: str, tensor: Tensor) -> None:
    if not tensor.isfinite().all():
        raise ValueError(f"{subject} holds NaN or infinity, so terminate_on_nan=True ends the fit.")


def _save_state(callback: Callback, hook: Hook, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
    """Until 1.7, a callback returned its state from `on_save_checkpoint`."""
    state = hook(trainer, module, checkpoint) if accepts(hook, 3) else hook(trainer, module)
    if state is not None:
        checkpoint["callbacks"][callback.state_key] = state


def _takes_own_state(hook: Hook) -> bool:
    return not accepts(hook, 3) or positional_names(hook)[2:] == ["callback_state"]


def _load_state(callback: Callback, hook: Hook, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
    states = checkpoint["callbacks"]
    if state := states.get(callback.state_key, states.get(type(callback).__name__)):
        hook(trainer, module, state) if accepts(hook, 3) else hook(state)
