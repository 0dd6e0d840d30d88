"""Calling a module's other methods through the wrapper around it, such as DDP's, which knows only `forward`."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.nn import Module


def _unbound(method: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A function and its leading arguments. A bound method is new each time, which torch 2.9 would compile anew."""
    return (method.__func__, (method.__self__,)) if type(method) is MethodType else (method, ())


class _Detour:
    """Takes the place of a module's `forward` for one call, and runs another method instead."""

    def __init__(self, module: Module, method: Callable[..., Any]) -> None:
        self.attributes, self.own_forward = vars(module), vars(module).get("forward")
        self.real_forward, self.forward_owner = _unbound(module.forward)
        self.method, self.method_owner = _unbound(method)
        self.taken = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.taken:
            return self.real_forward(*self.forward_owner, *args, **kwargs)
        self.taken = True
        if not torch.compiler.is_compiling():  # the compiler would not notice the change
            self.end()
        return self.method(*self.method_owner, *args, **kwargs)

    def end(self) -> None:
        self.attributes.pop("forward", None)
        if self.own_forward is not None:
            self.attributes["forward"] = self.own_forward


def through(wrapper: Module, module: Module, method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of `module`, to be run as if it were the forward of the wrapper around it, which has work to do then."""

    def call(*args: Any, **kwargs: Any) -> Any:
        detour = _Detour(module, method)
        detour.attributes["forward"] = detour.forward
        try:
            return wrapper(*args, **kwargs)
        finally:
            detour.end()

    return call
