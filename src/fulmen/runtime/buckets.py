"""The layout of DDP's gradient buckets, which an exact resume has to restore.

DDP lays them out anew after its first exchange, in the order in which the gradients came. On three or more ranks, a
gradient's place in its bucket decides the order in which the ranks' values are added, and so how the sum rounds.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel


def trainable(module: Module) -> list[Any]:
    """The parameters that get gradients."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def empty_loss(module: Module, parameters: list[Any]) -> Any:
    """A zero whose backward pass gives the parameters zero gradients, in the order of the list."""
    sparse = {id(part.weight) for part in module.modules() if getattr(part, "sparse", None) is True}

    def no_rows(parameter: Tensor) -> Tensor:
        if id(parameter) in sparse:
            return torch.nn.functional.embedding(parameter.new_empty(0, dtype=torch.long), parameter, sparse=True)
        return parameter.flatten()[:0]

    return sum(no_rows(parameter).sum().real.float() for parameter in reversed(parameters))


def record_order(wrapper: DistributedDataParallel) -> None:
    """Note the order of the gradients in the wrapper's first exchange. The hooks go once they have run."""
    if wrapper.process_group.size() < 3 or wrapper.find_unused_parameters or wrapper.static_graph:
        return
    order: list[int] = vars(wrapper).setdefault("_gradient_order", [])
    owner = weakref.ref(wrapper)

    def note(index: int, _: Tensor) -> None:
        if getattr(owner(), "require_backward_grad_sync", True):
            order.append(index)
            handles[index].remove()

    hooks = enumerate(trainable(wrapper))
    handles = [parameter.register_post_accumulate_grad_hook(functools.partial(note, i)) for i, parameter in hooks]


def recorded_order(model: Module) -> list[int]:
    """What `record_order` has noted; nothing for any other module."""
    return list(getattr(model, "_gradient_order", ()))


def restore_order(model: Any, order: list[int]) -> None:
    """On every rank: let a new wrapper's first exchange be one of zeros, in the recorded order."""
    parameters = trainable(model)
    if getattr(model, "_gradient_order", None) != [] or sorted(order) != list(range(len(parameters))):
        return
    gradients = [parameter.grad for parameter in parameters]
    model.zero_grad()
    model.reducer.prepare_for_backward([])
    with torch.enable_grad():
        empty_loss(model, [parameters[index] for index in order]).backward()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
