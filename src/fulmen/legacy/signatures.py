"""Calling hooks that are written with Lightning 1.9's parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.optim import LBFGS

from fulmen.legacy.batches import BatchRunner
from fulmen.legacy.end_hooks import EndHooks
from fulmen.legacy.older.hooks import RemovedHooks
from fulmen.trainer.checks import ARGUMENTS_IN_2, BATCH_HOOK_ARGUMENTS, has_signature_of_19
from fulmen.utilities.overrides import accepts, is_overridden, parameters_of

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

Hook = Callable[..., Any]


class Adapters:
    """Each method takes a hook in its 1.9 form and then the arguments that the loop passes today."""

    def __init__(self, trainer: Trainer, step: BatchRunner, end_hooks: EndHooks, removed: RemovedHooks | None) -> None:
        self.trainer, self.step, self.end_hooks, self.removed = trainer, step, end_hooks, removed
        self._has_older_forms = frozenset(() if removed is None else removed.changed_hooks())
        self._verdicts: dict[Any, bool] = {}

    def find(self, owner: Any, name: str) -> Any:
        """A replacement for `Hooks.find`."""
        hook = self._adapted(owner, name)
        if name in self._has_older_forms:
            hook = self.removed.adapted(owner, name, hook)  # type: ignore[union-attr]
        return self.end_hooks.after(name, hook) if owner is self.end_hooks.module else hook

    def _adapted(self, owner: Any, name: str) -> Any:
        hook = getattr(owner, name)
        if hook is None or name not in _ADAPTED or not getattr(owner, "_declares_hooks", False):
            return hook
        key = (getattr(hook, "__func__", hook), name)
        if key not in self._verdicts:
            self._verdicts[key] = is_overridden(name, owner) and self._is_old(owner, name, hook)
        if not self._verdicts[key]:
            return hook
        if name in BATCH_HOOK_ARGUMENTS:
            count = BATCH_HOOK_ARGUMENTS[name] + 2 * (owner is not self.trainer.lightning_module)
            return lambda *args: hook(*args, 0) if len(args) == count else hook(*args)
        return lambda *args, **kwargs: getattr(self, name)(hook, *args, **kwargs)

    def _is_old(self, owner: Any, name: str, hook: Hook) -> bool:
        """A hook that takes `*args` could be of either kind, so there the dialect decides."""
        leading = 2 * (owner is not self.trainer.lightning_module)
        if has_signature_of_19(name, hook, leading):
            return True
        if not self.trainer.dialect.old_hooks or name.startswith("on_train_batch"):
            return False
        return accepts(hook, leading + {**ARGUMENTS_IN_2, **BATCH_HOOK_ARGUMENTS}[name] + 1 + (name == "backward"))

    def on_before_optimizer_step(self, hook: Hook, *args: Any) -> None:
        hook(*args, self.step.index_of(args[-1]))

    optimizer_zero_grad = on_before_optimizer_step

    def optimizer_step(self, hook: Hook, epoch: int, batch_idx: int, optimizer: Any, closure: Any) -> None:
        facts = {"on_tpu": self.trainer.strategy.root_device.type == "xla", "using_lbfgs": isinstance(optimizer, LBFGS)}
        names = {it.name for it in parameters_of(hook)}
        if not any(it.kind is it.VAR_KEYWORD for it in parameters_of(hook)):
            facts = {name: value for name, value in facts.items() if name in names}
        if "using_native_amp" in names:
            facts["using_native_amp"] = "mixed" in self.trainer.precision_plugin.precision
        hook(epoch, batch_idx, optimizer, self.step.index_of(optimizer), closure, **facts)

    def backward(self, hook: Hook, loss: Any, *args: Any, **kwargs: Any) -> None:
        index = self.step.index
        hook(loss, None if index is None else self.trainer.optimizers[index], index, *args, **kwargs)

    def lr_scheduler_step(self, hook: Hook, scheduler: Any, metric: Any) -> None:
        hook(scheduler, self.step.index_of(scheduler.optimizer), metric)

    def configure_gradient_clipping(self, hook: Hook, optimizer: Any, **settings: Any) -> None:
        hook(optimizer, self.step.index_of(optimizer), **settings)

    def on_predict_epoch_end(self, hook: Hook, *args: Any) -> None:
        hook(*args, self.trainer.predict_loop._predictions)


_ADAPTED = frozenset((*ARGUMENTS_IN_2, *BATCH_HOOK_ARGUMENTS)) - {"training_step"}
