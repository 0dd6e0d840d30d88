"""What `Fabric.setup` hands back: stand-ins for a module and an optimizer that go through the strategy."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fulmen._torch.private import child_table, uncompiled
from fulmen._torch.shortcuts import zero_grad
from fulmen.fabric.drift import DriftWatch, Replica
from fulmen.fabric.loader import _FabricDataLoader
from fulmen.runtime.detour import through
from fulmen.runtime.precision import Precision
from fulmen.runtime.state import plain_state_dict
from fulmen.runtime.strategies.base import Strategy
from fulmen.utilities.apply_func import apply_to_collection, leaves

backward_passes: list[None] = []  # one item for each `fabric.backward` in progress; autograd's threads read it


class _FabricOptimizer:
    """An optimizer whose steps go through the strategy. It is an instance of the original's class too."""

    def __init__(self, optimizer: Optimizer, strategy: Strategy, callbacks: list[Any] | None = None) -> None:
        vars(self).update(_optimizer=optimizer, _strategy=strategy, _callbacks=[] if callbacks is None else callbacks)
        vars(self)["_drift"] = None
        object.__setattr__(self, "__class__", _optimizer_class(type(optimizer)))  # type: ignore[arg-type]

    @property
    def optimizer(self) -> Optimizer:
        """The original."""
        return self._optimizer

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Step, then call `on_after_optimizer_step` on Fabric's callbacks."""
        if closure is not None:
            kwargs["closure"] = closure
        drift: DriftWatch | None = self._drift
        suspects = drift.before_step() if drift is not None and drift.comparisons_left and closure is None else None
        result = self._strategy.optimizer_step(self._optimizer, **kwargs)
        if drift is not None and suspects is not None:
            drift.after_step(*suspects)
        for callback in self._callbacks:
            if callable(hook := getattr(callback, "on_after_optimizer_step", None)):
                hook(strategy=self._strategy, optimizer=self._optimizer)
        return result

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Clear the gradients."""
        if args or kwargs:
            self._optimizer.zero_grad(*args, **kwargs)
        else:
            zero_grad(self._optimizer)

    def state_dict(self) -> dict[str, Any]:
        """The state, as the strategy would save it."""
        return self._strategy.get_optimizer_state(self._optimizer)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the original's state."""
        self._strategy.load_optimizer_state(self._optimizer, state_dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A scheduler replaces `step` with a function that calls ours.
        if name == "step" or name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._optimizer, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _FabricOptimizer, (self._optimizer, self._strategy, self._callbacks)


@functools.cache
def _optimizer_class(original: type) -> type:
    return type(f"Fabric{original.__name__}", (_FabricOptimizer, original), {})


def _refuse_bare_backward(gradient: Tensor) -> None:
    if not backward_passes:
        raise RuntimeError("This strategy or precision has a part in the backward pass. Call `fabric.backward(loss)`.")


def _needs_fabric_backward(strategy: Strategy) -> bool:
    kind, steps = type(strategy.precision), ("pre_backward", "backward", "post_backward")
    own_steps = any(getattr(kind, step) is not getattr(Precision, step) for step in steps)
    return own_steps or type(strategy).backward is not Strategy.backward


class _SettingOrMethod:
    """A method of `Module`, unless the original has a setting of that name, as in `self.type = "mean"`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        own = {} if wrapper is None else vars(wrapper._original_module)
        is_setting = self.name in own and not callable(own[self.name])
        return own[self.name] if is_setting else getattr(Module, self.name).__get__(wrapper, owner)


class _FabricModule(Module):
    """A module whose forward goes through the strategy's wrapper, in the precision. Attributes are the original's."""

    if not TYPE_CHECKING:
        type, half, float, double, bfloat16, cpu, cuda, xpu, compile, apply = (_SettingOrMethod() for _ in range(10))

    def __init__(self, forward_module: Module, strategy: Strategy, original_module: Module | None = None) -> None:
        super().__init__()
        original = uncompiled(forward_module) if original_module is None else original_module
        child_table(self)["_forward_module"] = forward_module
        del vars(self)["training"]
        vars(self).update(
            _forward_module=forward_module,  # here too, where finding it costs nothing
            _original_module=original,
            _strategy=strategy,
            _replica=Replica(original),
            _forward_methods={"training_step", "validation_step", "test_step", "predict_step"},
            _is_plain=type(strategy.precision) is Precision and not _needs_fabric_backward(strategy),
            _is_wrapped=uncompiled(forward_module) is not uncompiled(original) or strategy.wraps_in_place,
        )

    @property
    def module(self) -> Any:
        """The original."""
        return self._original_module

    @property
    def device(self) -> torch.device:
        """Where the parameters are."""
        return next((parameter.device for parameter in self.parameters()), self._strategy.root_device)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the floating-point parameters."""
        dtypes = (parameter.dtype for parameter in self.parameters() if parameter.is_floating_point())
        return next(dtypes, torch.get_default_dtype())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Cast the inputs, run the module in the precision's context, and cast the outputs back."""
        self._replica.has_run = True
        if self._is_plain:
            return self._forward_module(*args, **kwargs)
        precision = self._strategy.precision
        args, kwargs = precision.convert_input((args, kwargs))
        with precision.forward_context():
            output = self._forward_module(*args, **kwargs)
        output = precision.convert_output(output)
        if _needs_fabric_backward(self._strategy):
            for tensor in leaves(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(_refuse_bare_backward)
        return output

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_replica": Replica(state["_original_module"]), **state})

    def mark_forward_method(self, method: str | Callable[..., Any]) -> None:
        """Have a method, given by name or as it is, run through the strategy's wrapper as `forward` does."""
        if not isinstance(method, str) and not inspect.ismethod(method):
            raise TypeError(f"mark_forward_method takes a method or its name, not {method!r}.")
        name = method if isinstance(method, str) else method.__name__
        if name == "forward":
            raise ValueError("`forward` goes through the wrapper already. Mark other methods only.")
        if not inspect.ismethod(getattr(self._original_module, name, None)):
            raise AttributeError(f"{type(self._original_module).__name__} has no method {name!r} to mark.")
        self._forward_methods.add(name)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The original's state, with no wrapper's prefix in the keys."""
        original = self._original_module
        return original.state_dict(*args, **kwargs) if args or kwargs else plain_state_dict(original)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, **kwargs: Any) -> Any:  # type: ignore[override]
        """Restore the original."""
        if kwargs:
            return self._original_module.load_state_dict(state_dict, strict, **kwargs)
        return self._strategy.load_module_state_dict(self._original_module, state_dict, strict)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        """As part of a larger module, whose loading walks down through the wrappers."""
        path = next(name for name, module in self.named_modules() if module is self._original_module)
        for key in [key for key in state_dict if key.startswith(prefix)]:
            state_dict[f"{prefix}{path}.{key.removeprefix(prefix)}"] = state_dict.pop(key)

    def __getattr__(self, name: str) -> Any:
        if "_original_module" not in vars(self):  # while being unpickled
            raise AttributeError(name)
        value = getattr(self._original_module, name)
        if not inspect.ismethod(value) or name.startswith("__"):
            return value
        routed = self._forward_module is not self._original_module or self._is_wrapped
        if name in self._forward_methods and routed:
            call: Any = through(self, self._original_module, value)
        elif self._is_wrapped:
            call = functools.partial(self._call_outside_forward, name, value)
        else:
            return value
        # Still a method, so that it can be passed to `mark_forward_method`.
        return type(value)(functools.wraps(value.__func__)(lambda _, *a, **k: call(*a, **k)), value.__self__)

    def _call_outside_forward(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def refuse(*_: Any) -> None:
            raise RuntimeError(
                f"{type(self._original_module).__name__}.{name}() runs layers outside the strategy's wrapper, where "
                f"ranks are not kept in step. Call `model.mark_forward_method({name!r})` once, after `fabric.setup`."
            )

        handles = [module.register_forward_pre_hook(refuse, prepend=True) for module in self._original_module.modules()]
        try:
            return method(*args, **kwargs)
        finally:
            for handle in handles:
                handle.remove()

    def __setattr__(self, name: str, value: Any) -> None:
        is_setting = name in vars(vars(self).get("_original_module", self)) and not callable(value)
        if name in vars(self) or (hasattr(Module, name) and not is_setting):
            vars(self)[name] = value
        else:
            setattr(self._original_module, name, value)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._original_module.register_buffer(name, tensor, persistent)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        self._original_module.register_parameter(name, param)

    def add_module(self, name: str, module: Module | None) -> None:
        self._original_module.add_module(name, module)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            del vars(self)[name]
        else:
            delattr(self._original_module, name)


def is_wrapped(obj: object) -> bool:
    """Whether Fabric has set up this module, optimizer or loader."""
    return isinstance(uncompiled(obj), (_FabricModule, _FabricOptimizer, _FabricDataLoader))


def unwrap(obj: Any) -> Any:
    """The original behind one of Fabric's stand-ins; anything else as it is."""
    inner = uncompiled(obj)
    if isinstance(inner, _FabricModule):
        return uncompiled(inner.module)
    if isinstance(obj, _FabricOptimizer):
        return obj.optimizer
    return obj._dataloader if isinstance(obj, _FabricDataLoader) else obj


def _unwrap_objects(collection: Any) -> Any:
    """A nested collection with every stand-in replaced by its original."""
    return apply_to_collection(collection, (Module, _FabricOptimizer, _FabricDataLoader), unwrap)
