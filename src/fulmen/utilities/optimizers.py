"""Small operations on optimizers that the Trainer and Fabric share."""

import sys
from collections.abc import Callable
from typing import Any

from torch.autograd import profiler
from torch.optim import Optimizer

_STOCK_ZERO_GRAD = Optimizer.zero_grad
_HOOKED_STEP = Optimizer.profile_hook_step(lambda: None).__code__  # what torch wraps every optimizer's `step` in
_torch: Any = sys.modules[Optimizer.__module__]


def zero_grad(optimizer: Optimizer) -> None:
    """What `optimizer.zero_grad()` does, without the profiler range that costs more than the work itself."""
    if getattr(optimizer.zero_grad, "__func__", None) is not _STOCK_ZERO_GRAD or profiler._is_profiler_enabled:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def step(optimizer: Any, closure: Callable[[], Any]) -> Any:
    """What `optimizer.step(closure=closure)` does, without torch's wrapper if no profiler or step hook needs it."""
    hooked, patch = getattr(type(optimizer), "step", None), optimizer.__dict__.get("step")
    if (
        getattr(hooked, "__code__", None) is not _HOOKED_STEP
        or profiler._is_profiler_enabled
        or (patch is not None and not _only_notes_the_call(patch, hooked))
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _torch._global_optimizer_pre_hooks
        or _torch._global_optimizer_post_hooks
    ):
        return optimizer.step(closure=closure)
    if patch is not None:
        optimizer._opt_called = True
    return hooked.__wrapped__(optimizer, closure=closure)  # type: ignore[union-attr]


def _only_notes_the_call(patch: Any, hooked: Any) -> bool:
    """Whether an instance's own `step` is the one that a learning rate scheduler puts there."""
    return hasattr(patch, "_wrapped_by_lr_sched") and getattr(patch, "__wrapped__", None) is hooked
