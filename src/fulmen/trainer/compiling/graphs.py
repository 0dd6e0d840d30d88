"""The functions that `compile="step"` turns into graphs. They take tensors in, and touch no `.grad`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulmen.trainer.compiling.rules import NUMBERS, Rule, State
from fulmen.trainer.step.outputs import Outputs, split_loss

Gradients = list[Tensor | None]  # one for each parameter
Groups = list[tuple[int, tuple[bool, ...]]]  # how many of the parameters each group has, and its switches


def forward_and_backward(
    step: Callable[..., Any], arguments: tuple[Any, ...], parameters: list[Tensor], device_type: str
) -> tuple[Outputs, Gradients]:
    loss, outputs = split_loss(step(*arguments))
    if loss is None:
        return outputs, [None] * len(parameters)
    outputs["loss"] = loss
    with torch.autocast(device_type, enabled=False):
        found = torch.autograd.grad(loss, parameters, allow_unused=True)
    # Autograd may give two parameters one tensor, or a view of one number. Each needs its own, to be added to.
    gradients: Gradients = [
        None if it is None else torch.empty_like(of).copy_(it) for it, of in zip(found, parameters, strict=True)
    ]
    return _detached(outputs), gradients


def _detached(value: Any) -> Any:
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_detached(item) for item in value])
    return value.detach() if isinstance(value, Tensor) else value


def clip_and_update(
    gradients: Gradients,
    parameters: list[Tensor],
    states: list[State],
    rule: Rule,
    groups: Groups,
    numbers: Tensor,
    clipping: str | None,
) -> Gradients:
    """`numbers` holds the clipping limit, and then each group's. Returns the clipped gradients."""
    with torch.no_grad():
        gradients, start = _clipped(gradients, clipping, numbers[0]), 0
        for index, (count, switches) in enumerate(groups):
            own = [numbers[1 + index * NUMBERS + offset] for offset in range(NUMBERS)]
            for place in range(start, start + count):
                if (gradient := gradients[place]) is not None:
                    rule.update(parameters[place], gradient, states[place], own, switches)
            start += count
    return gradients


def _clipped(gradients: Gradients, clipping: str | None, limit: Tensor) -> Gradients:
    present = [it for it in gradients if it is not None]
    if clipping is None or not present:
        return gradients
    if clipping == "value":
        return [None if it is None else torch.minimum(torch.maximum(it, -limit), limit) for it in gradients]
    wide = [it if it.dtype is torch.float64 else it.float() for it in present]
    norm = sum([it.square().sum() for it in wide]) ** 0.5
    factor = (limit / (norm + 1e-6)).clamp(max=1)  # as `clip_grad_norm_` has it
    return [None if it is None else it * factor for it in gradients]


def whole_step(
    step: Callable[..., Any], arguments: tuple[Any, ...], device_type: str, parameters: list[Tensor], *update: Any
) -> tuple[Outputs, Gradients]:
    outputs, gradients = forward_and_backward(step, arguments, parameters, device_type)
    return outputs, clip_and_update(gradients, parameters, *update)
