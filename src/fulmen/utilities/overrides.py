"""Finding out what user code defines."""

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any


def _underlying(method: Any) -> Any:
    method = getattr(method, "__func__", method)
    while isinstance(method, functools.partial):
        method = method.func
    return inspect.unwrap(method) if inspect.isfunction(method) else method


def is_overridden(method_name: str, instance: object | None = None, parent: type | None = None) -> bool:
    """Whether `instance` has its own version of a method. A method set to None counts as not overridden.

    `parent` defaults to the fulmen base class that declares the method.
    """
    if instance is None:
        return False
    if parent is None:
        ours = [cls for cls in instance.__class__.__mro__ if vars(cls).get("_declares_hooks")]
        if not ours:
            raise ValueError(f"{type(instance).__name__} is no module, data module or callback: pass `parent`.")
        parent = ours[0]
    method = getattr(instance, method_name, None)
    if method is None:
        return False
    if not hasattr(parent, method_name):
        raise ValueError(f"{parent.__name__} has no method {method_name!r} that could be overridden.")
    return _underlying(method) is not _underlying(getattr(parent, method_name))


@functools.lru_cache(maxsize=1024)
def _parameters(function: Callable[..., Any], bound: bool) -> tuple[inspect.Parameter, ...]:
    parameters = tuple(inspect.signature(function).parameters.values())
    return (
        parameters[1:] if bound and parameters and parameters[0].kind < inspect.Parameter.VAR_POSITIONAL else parameters
    )


def parameters_of(method: Callable[..., Any]) -> tuple[inspect.Parameter, ...]:
    """A method's parameters after `self`. Cached by function, so that a patched hook is analysed afresh."""
    if inspect.ismethod(method):
        return _parameters(method.__func__, True)
    return tuple(inspect.signature(method).parameters.values())


def positional_names(method: Callable[..., Any]) -> list[str]:
    """The names of the parameters that can be passed by position."""
    return [parameter.name for parameter in parameters_of(method) if parameter.kind < parameter.VAR_POSITIONAL]


def accepts(method: Callable[..., Any], count: int) -> bool:
    """Whether a method can be given this many positional arguments."""
    variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters_of(method))
    return variadic or len(positional_names(method)) >= count


def may_read_argument(method: Callable[..., Any], position: int) -> bool:
    """False only if the method's own code never mentions its argument at this position."""
    code = getattr(getattr(method, "__func__", None), "__code__", None)
    if code is None:
        return True
    if position + 1 < code.co_argcount:
        name = code.co_varnames[position + 1]
    elif code.co_flags & inspect.CO_VARARGS:
        name = code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
    else:
        return True
    mentions = (instruction.argval for instruction in dis.get_instructions(code))
    return name in code.co_cellvars or any(name in (it if isinstance(it, tuple) else (it,)) for it in mentions)
