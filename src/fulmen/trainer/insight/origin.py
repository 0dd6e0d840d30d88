"""Running a step again under observation, to find where a value that is not finite began."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fulmen.trainer.insight.monitor import largest
from fulmen.utilities.apply_func import leaves

_FINE, _INFINITE, _NAN = range(3)
_WORDS = {_INFINITE: "an infinite value", _NAN: "NaN"}


def _level(data: Any) -> int:
    value = largest(list(leaves(data)), torch.device("cpu"))
    return _NAN if value.isnan() else _INFINITE if value.isinf() else _FINE


def named_tensors(data: Any, name: str = "batch") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in a batch, with the expression that leads to it."""
    if isinstance(data, (Mapping, list, tuple)):
        for key, item in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from named_tensors(item, f"{name}[{key!r}]")
    else:
        yield from ((name, tensor) for tensor in leaves(data))


def in_the_input(batch: Any, level: int = _NAN) -> str | None:
    name = next((name for name, tensor in named_tensors(batch) if _level(tensor) == level), None)
    return name and f"It was in the input already: {name} holds {_WORDS[level]}."


class _Observer:
    """Sees each layer's inputs and outputs, and each operation of the backward pass."""

    def __init__(self) -> None:
        self.suspects: list[tuple[int, str]] = []
        self.running: list[tuple[str, int]] = [("`training_step` itself", _FINE)]
        self.in_backward: str | None = None
        self._nodes: set[Any] = set()

    def enter(self, label: str, layer: Module, args: Any, kwargs: Any) -> None:
        self.watch_backward((args, kwargs))
        level = _level((args, kwargs))
        if level == _NAN and not self.suspects:
            self.suspects.append((level, f"It began as NaN in {self.running[-1][0]}, on the way to {label}."))
        self.running.append((label, level))

    def leave(self, layer: Module, args: Any, output: Any) -> None:
        self.watch_backward(output)
        (label, before), after = self.running.pop(), _level(output)
        if after > before:
            own = [name for name, it in layer.named_parameters(recurse=False) if _level(it) == _NAN]
            cause = f"whose {own[0]} holds NaN" if own else "which was given nothing of the kind"
            self.suspects.append((after, f"It began as {_WORDS[after]} in {label}, {cause}."))
        elif after < before == _INFINITE:  # the layer copes with it, as softmax does with a mask
            self.suspects = [it for it in self.suspects if it[0] == _NAN]

    def watch_backward(self, data: Any) -> None:
        """Operations that lead to these tensors, and are not watched yet, belong to the running layer."""
        todo = [tensor.grad_fn for tensor in leaves(data)]
        while todo:
            if (node := todo.pop()) is not None and node not in self._nodes:
                self._nodes.add(node)
                node.register_hook(functools.partial(self._after_operation, node.name(), self.running[-1][0]))
                todo += [earlier for earlier, _ in node.next_functions]

    def _after_operation(self, operation: str, label: str, computed: Any, received: Any) -> None:
        if self.in_backward is None and (level := _level(computed)) > _level(received):
            self.in_backward = f"It began as {_WORDS[level]} in the backward pass of {label}, in {operation}."


def find_origin(module: Module, batch: Any, forward: Callable[[], Tensor | None]) -> str | None:
    """One sentence on where it began, or None if this rank sees nothing. `forward` returns the step's loss."""
    observer = _Observer()
    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for name, layer in module.named_modules():
            if name and not isinstance(layer, torch.jit.ScriptModule):
                enter = functools.partial(observer.enter, f"the layer `{name}` ({type(layer).__name__})")
                hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(observer.leave))
        loss = forward()
        hooks.close()
        if loss is not None and loss.requires_grad:
            observer.watch_backward(loss)
            loss.backward()
    if not (level := _level(loss)):
        return observer.in_backward and (in_the_input(batch, _NAN) or observer.in_backward)
    in_a_layer = observer.suspects[0][1] if observer.suspects else None
    in_the_loss = (
        f"It began as {_WORDS[level]} in `training_step` itself, where it computes the loss from finite outputs."
    )
    # An infinite input may be a mask, so it is blamed only if no layer made an infinite value.
    is_from_infinite = observer.suspects and observer.suspects[0][0] == _INFINITE
    infinite_input = None if is_from_infinite else in_the_input(batch, _INFINITE)
    return in_the_input(batch, _NAN) or infinite_input or in_a_layer or in_the_loss
