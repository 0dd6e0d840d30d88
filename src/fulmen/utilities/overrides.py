"""Finding out what user code defines."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])

# Both hold functions, not names: an override or a patch is another function, and so is never mistaken for ours.
DEFAULT_HOOKS: set[Any] = set()
_IGNORING_BATCH: set[Any] = set()


def default_hook(method: Method) -> Method:
    """Mark a method that does nothing, or only passes its call on. The step saves time by not calling such a one."""
    DEFAULT_HOOKS.add(method)
    return method


def is_default(method: Any) -> bool:
    """Whether a bound method is one that `default_hook` has marked."""
    return getattr(method, "__func__", None) in DEFAULT_HOOKS


def ignores_batch(method: Method) -> Method:
    """Mark an `on_train_batch_end` that uses neither `outputs` nor `batch`, so that resuming need not restore them."""
    _IGNORING_BATCH.add(method)
    return method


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


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, also where an annotation names something that only type checkers import."""
    if sys.version_info < (3, 14):
        return inspect.signature(function)
    import annotationlib

    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


@functools.lru_cache(maxsize=1024)
def _parameters(function: Callable[..., Any], bound: bool) -> tuple[inspect.Parameter, ...]:
    parameters = tuple(signature_of(function).parameters.values())
    return (
        parameters[1:] if bound and parameters and parameters[0].kind < inspect.Parameter.VAR_POSITIONAL else parameters
    )


def parameters_of(method: Callable[..., Any]) -> tuple[inspect.Parameter, ...]:
    """A method's parameters after `self`. Cached by function, so that a patched hook is analysed afresh."""
    if inspect.ismethod(method):
        return _parameters(method.__func__, True)
    return tuple(signature_of(method).parameters.values())


def positional_names(method: Callable[..., Any]) -> list[str]:
    """The names of the parameters that can be passed by position."""
    return [parameter.name for parameter in parameters_of(method) if parameter.kind < parameter.VAR_POSITIONAL]


def accepts(method: Callable[..., Any], count: int) -> bool:
    """Whether a method can be given this many positional arguments."""
    variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters_of(method))
    return variadic or len(positional_names(method)) >= count


def may_use_batch(listener: Any) -> bool:
    """Whether a module or a callback has an `on_train_batch_end` of its own that is not marked `ignores_batch`."""
    function = getattr(listener.on_train_batch_end, "__func__", None)
    return is_overridden("on_train_batch_end", listener) and function not in _IGNORING_BATCH


def accepted(method: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """The keyword arguments to give an override: those that it takes, and all that are set."""
    parameters = parameters_of(method)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    names = {parameter.name for parameter in parameters}
    return {name: value for name, value in options.items() if takes_any or name in names or value is not None}
