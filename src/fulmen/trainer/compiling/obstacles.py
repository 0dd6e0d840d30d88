"""What must run between the parts of a step, and so splits its graph.

Hooks can be patched at any time, so these are asked at every step.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from fulmen._torch.private import has_gradient_hooks, steps_plainly
from fulmen.core.callback import Callback
from fulmen.core.module import LightningModule
from fulmen.runtime.precision import MixedPrecision, Precision
from fulmen.runtime.strategies.base import Strategy
from fulmen.trainer.compiling.rules import RULES
from fulmen.trainer.context import RunContext
from fulmen.utilities.overrides import DEFAULT_HOOKS

_ALSO_STOCK: dict[type, type] = {Precision: MixedPrecision}  # its methods do nothing more while it has no scaler


class _Methods:
    """Finds which of some methods an object has its own version of, in one call if it has none."""

    def __init__(self, base: type, names: str) -> None:
        self.names = names.split()
        self.stock = {
            getattr(it, name) for it in (base, _ALSO_STOCK.get(base, base)) for name in self.names
        } | DEFAULT_HOOKS
        self.functions = attrgetter(*(f"{name}.__func__" for name in [*self.names, self.names[0]]))  # always a tuple

    def first_of(self, owner: Any) -> str | None:
        try:
            if self.stock.issuperset(self.functions(owner)):
                return None
        except AttributeError:  # one is no method, but None or a function that was assigned to the object
            pass
        for name in self.names:
            method = getattr(owner, name, None)
            if method is not None and getattr(method, "__func__", None) not in self.stock:
                return f"`{type(owner).__name__}.{name}`"
        return None


class Obstacles(NamedTuple):
    before_backward: str | None = None
    before_update: str | None = None
    to_clipping: str | None = None


class _Table:
    """The methods of one kind of object that are obstacles, by where they run."""

    def __init__(self, base: type, *names: str) -> None:
        self.all, self.by_place = _Methods(base, " ".join(names)), [it and _Methods(base, it) for it in names]


_AFTER_BACKWARD = "on_before_zero_grad on_after_backward on_before_optimizer_step"
_STRATEGY = _Table(
    Strategy, "training_step post_training_step backward pre_backward post_backward", "", "clip_gradients"
)
_PRECISION = _Table(
    Precision,
    "pre_backward backward post_backward",
    "unscale_gradients",
    "clip_gradients clip_grad_by_norm clip_grad_by_value main_params",
)
_CALLBACK = _Table(Callback, "on_before_backward", _AFTER_BACKWARD, "")
_MODULE = _Table(
    LightningModule,
    "on_before_backward backward",
    f"{_AFTER_BACKWARD} optimizer_zero_grad",
    "configure_gradient_clipping clip_gradients",
)
_NONE = Obstacles()


def find(context: RunContext, parameters: list[Tensor]) -> Obstacles:
    strategy, precision, module = context.strategy, context.strategy.precision_plugin, context.hooks.module
    owners = [(strategy, _STRATEGY), (precision, _PRECISION), (module, _MODULE)]
    owners += [(callback, _CALLBACK) for callback in context.settings.callbacks]
    found = _NONE
    for owner, table in owners:
        if table.all.first_of(owner) is not None:
            own = (methods.first_of(owner) if methods else None for methods in table.by_place)
            found = Obstacles(*(earlier or new for earlier, new in zip(found, own, strict=True)))
    if strategy.world_size > 1 or strategy.model is not module:
        return found._replace(before_backward=f"the exchange of gradients under {type(strategy).__name__}")
    if isinstance(precision, MixedPrecision) and precision.scaler is not None:
        return found._replace(before_backward="loss scaling")
    if context.hooks.skipped is not DEFAULT_HOOKS:
        return found._replace(before_backward="the profiler")
    if context.options.detect_anomaly:
        return found._replace(before_backward="detect_anomaly")
    return found._replace(before_backward="a hook on a parameter") if has_gradient_hooks(parameters) else found


def to_update(optimizer: Any) -> str | None:
    """Why the optimizer's own `step` must run."""
    if type(optimizer) not in RULES:
        return f"{type(optimizer).__name__} is none of {', '.join(kind.__name__ for kind in RULES)}"
    if not steps_plainly(optimizer):
        return "the optimizer's `step` has a hook or a patch"
    for group in optimizer.param_groups:
        if group.get("differentiable") or (group.get("dampening") and group["momentum"]):
            return "the optimizer is differentiable or has dampening"
    return None
