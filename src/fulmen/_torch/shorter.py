"""Shorter forms of torch's own code, for the versions that `shortcuts.py` lists. Import them from there.

Each gives way to torch's as soon as a library has patched that, or a profiler or a hook needs it.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from logging import DEBUG
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable, graph, profiler
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.overrides import has_torch_function_unary


def _if_unpatched(function: Any) -> Any:
    """The function if it is torch's own, else an object that equals nothing. A library may have patched it by now."""
    return function if getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.") else object()


# Gradients

_STOCK_BACKWARD = (_if_unpatched(Tensor.backward), _if_unpatched(torch.autograd.backward))
_STOCK_RUN = _if_unpatched(torch.autograd._engine_run_backward)


@functools.lru_cache(maxsize=64)
def _constant(number: float) -> Tensor:
    """On the CPU, torch would make a tensor of a Python number and cast that, in each operation."""
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=torch.float32, device="cpu")


def backward(loss: Tensor) -> None:
    """`loss.backward()`. For a plain scalar, it leaves out the layers that only sort out the possible arguments."""
    if (
        type(loss) is not Tensor
        or is_dynamo_compiling()
        or (Tensor.backward, torch.autograd.backward) != _STOCK_BACKWARD
        or has_torch_function_unary(loss)
        or loss.ndim
        or not (loss.requires_grad and loss.dtype.is_floating_point)
    ):
        loss.backward()
        return
    run: Any = torch.autograd._engine_run_backward
    # Torch's last layer logs the graph if asked to, and hands Python's context variables to the devices' threads.
    if loss.is_cpu and run is _STOCK_RUN and not (torch.cuda.is_initialized() or graph.log.isEnabledFor(DEBUG)):
        run = Variable._execution_engine.run_backward
    run((loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True)


def divide(loss: Tensor, count: int) -> Tensor:
    """`loss / count`."""
    is_plain = type(loss) is Tensor and loss.dtype is torch.float32 and loss.is_cpu
    return loss / (_constant(count) if is_plain and not is_dynamo_compiling() else count)


_STOCK_CLIP = _if_unpatched(torch.nn.utils.clip_grad_norm_)


def clip_norm(parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
    """`clip_grad_norm_`, with the same arithmetic. Float32 gradients on the CPU need no sorting by device and dtype."""
    gradients = [gradient for it in parameters if (gradient := it.grad) is not None]
    if (
        not gradients
        or is_dynamo_compiling()
        or torch.nn.utils.clip_grad_norm_ is not _STOCK_CLIP
        or not all(map(_is_plain_gradient, gradients))
    ):
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients, norm_type)), norm_type)
    factor = (norm + _constant(1e-6)).reciprocal_().mul_(_constant(max_norm)).clamp_(max=1.0)
    torch._foreach_mul_(gradients, factor)
    return norm


def _is_plain_gradient(it: Tensor) -> bool:
    is_dense = type(it) is Tensor and it.layout is torch.strided
    return is_dense and it.is_cpu and it.dtype is torch.float32 and not it.requires_grad


# Optimizers

_HOOKED_STEP = Optimizer.profile_hook_step(lambda: None).__code__  # what torch wraps every optimizer's `step` in
_optimizer_module: Any = sys.modules[Optimizer.__module__]
_STOCK_ZERO_GRAD = _if_unpatched(Optimizer.zero_grad)
# torch wraps a class's `step` when it first builds an instance, which may or may not have happened yet.
_STEPS_THAT_BEGIN_WITH_THE_CLOSURE = {
    _if_unpatched(kind.step.__wrapped__ if getattr(kind.step, "hooked", False) else kind.step)  # type: ignore[union-attr]
    for kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop)
}


def zero_grad(optimizer: Optimizer) -> None:
    """What `optimizer.zero_grad()` does, without the profiler range that costs more than the work itself."""
    if getattr(optimizer.zero_grad, "__func__", None) is not _STOCK_ZERO_GRAD or profiler._is_profiler_enabled:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def step_with(optimizer: Any, closure: Callable[[], Any]) -> Any:
    """`optimizer.step(closure=closure)`, without torch's wrapper around it if no profiler or step hook needs that."""
    hooked: Any = getattr(type(optimizer), "step", None)
    patch = optimizer.__dict__.get("step")
    if (
        getattr(hooked, "__code__", None) is not _HOOKED_STEP
        or profiler._is_profiler_enabled
        or (patch is not None and not _only_notes_the_call(patch, hooked))
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _optimizer_module._global_optimizer_pre_hooks
        or _optimizer_module._global_optimizer_post_hooks
    ):
        return optimizer.step(closure=closure)
    if patch is not None:
        optimizer._opt_called = True
    step = hooked.__wrapped__
    if step not in _STEPS_THAT_BEGIN_WITH_THE_CLOSURE or not torch.is_grad_enabled():
        return step(optimizer, closure=closure)
    loss = closure()  # out here, the gradient mode need not be switched off, on and off again around it
    if optimizer.defaults["differentiable"] or is_dynamo_compiling() or not torch.is_grad_enabled():
        step(optimizer)
        return loss
    torch._C._set_grad_enabled(False)  # all that torch's inner wrapper does when nothing is being compiled
    try:
        step.__wrapped__(optimizer)
    finally:
        torch._C._set_grad_enabled(True)
    return loss


def _only_notes_the_call(patch: Any, hooked: Any) -> bool:
    """Whether an instance's own `step` is the one that a learning rate scheduler puts there."""
    return hasattr(patch, "_wrapped_by_lr_sched") and getattr(patch, "__wrapped__", None) is hooked


# Data loaders

_LOADER_ITERATOR: Any = torch.utils.data.dataloader._SingleProcessDataLoaderIter
_STOCK_NEXT = _if_unpatched(_LOADER_ITERATOR.__next__)


class _WithoutRange:
    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator

    def __iter__(self) -> "_WithoutRange":
        return self

    def __next__(self) -> Any:
        if profiler._is_profiler_enabled or _LOADER_ITERATOR.__next__ is not _STOCK_NEXT:
            return next(self.iterator)
        return self.iterator._next_data()


def without_profiler_range(iterator: Iterator[Any]) -> Iterator[Any]:
    """A DataLoader's iterator, less the profiler range around each fetch while no profiler runs.

    Any other iterator is returned as it is, and so is one that has to warn of a stream that outruns its length.
    """
    is_stock = type(iterator) is _LOADER_ITERATOR and iterator._IterableDataset_len_called is None  # type: ignore[attr-defined]
    return _WithoutRange(iterator) if is_stock else iterator
