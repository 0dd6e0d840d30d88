"""Calls that each step makes: shorter on a version of torch that we have tested, and else as torch has them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

__all__ = ["IS_TESTED", "backward", "clip_norm", "divide", "step_with", "without_profiler_range", "zero_grad"]

# Add a version only once the whole test suite has passed on it, and `shorter.py` has been read against its source.
TESTED_VERSIONS = ("2.9", "2.13")
IS_TESTED = ".".join(torch.__version__.split(".")[:2]) in TESTED_VERSIONS

if IS_TESTED:
    from fulmen._torch.shorter import backward, clip_norm, divide, step_with, without_profiler_range, zero_grad
else:

    def backward(loss: Tensor) -> None:
        loss.backward()

    def divide(loss: Tensor, count: int) -> Tensor:
        return loss / count

    def clip_norm(parameters: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def zero_grad(optimizer: Optimizer) -> None:
        optimizer.zero_grad()

    def step_with(optimizer: Any, closure: Callable[[], Any]) -> Any:
        return optimizer.step(closure=closure)

    def without_profiler_range(iterator: Iterator[Any]) -> Iterator[Any]:
        return iterator
