"""Floating-point formats: what is cast, when, and how gradients are scaled and clipped."""

import contextlib
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import LBFGS, Optimizer

from fulmen._torch.private import convert_tensors, has_dtensor, is_unscaled
from fulmen._torch.shortcuts import clip_norm, step_with
from fulmen.dialect import current_dialect
from fulmen.runtime.sharded_gradients import clip_shards_by_norm, unscale_shards
from fulmen.utilities.apply_func import apply_to_collection
from fulmen.utilities.exceptions import BadValueError, MisconfigurationException, check_choice
from fulmen.utilities.overrides import default_hook, is_default

NO_CONTEXT = contextlib.nullcontext()  # one for all, as making one would add to every step
SHORT_NAMES = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
DTYPES = {
    "64-true": torch.float64,
    "32-true": torch.float32,
    "16-true": torch.float16,
    "16-mixed": torch.float16,
    "bf16-true": torch.bfloat16,
    "bf16-mixed": torch.bfloat16,
}
_PARAMETERS_OF = operator.itemgetter("params")


def cast_floats(data: Any, dtype: torch.dtype) -> Any:
    """A nested collection with its floating-point tensors in `dtype`."""
    return apply_to_collection(data, Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


_dtypes_to_restore: list[torch.dtype] = []  # one stack for all threads, as replicas may leave in any order
_switching_dtype = threading.Lock()


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Create floating-point tensors in `dtype` within the block."""
    with _switching_dtype:
        _dtypes_to_restore.append(torch.get_default_dtype())
        torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        with _switching_dtype:
            torch.set_default_dtype(_dtypes_to_restore.pop())


def clip_by_norm(
    parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """`clip_grad_norm_`, also where gradients are sharded over one device mesh or several."""
    parameters = list(parameters)
    if has_dtensor(parameters):
        return clip_shards_by_norm(parameters, max_norm, norm_type, error_if_nonfinite)
    if error_if_nonfinite:
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)
    return clip_norm(parameters, float(max_norm), float(norm_type))


def _backward(tensor: Tensor, *args: Any, **kwargs: Any) -> None:
    tensor.backward(*args, **kwargs)


def _step(optimizer: Any, closure: Callable[[], Any]) -> Any:
    """The Trainer's closure says how its pass steps an optimizer: a compiled one does that in a graph."""
    return getattr(closure, "step_optimizer", step_with)(optimizer, closure)


class Precision:
    """32-bit training, and the base of every precision plugin."""

    precision: str = "32-true"
    changes_layers = False  # whether `convert_module` changes what a state dict holds, and so must precede loading one
    _scales_in_backward = False  # for a program that drives the plugin itself, and never calls `pre_backward`
    for_fabric = False  # set by `resolve`: Fabric casts around each forward, the Trainer around the whole step

    def connect(self, model: Module, optimizers: list[Optimizer], lr_schedulers: list[Any]) -> tuple[Any, Any, Any]:
        """A chance to replace the Trainer's module, optimizers and schedulers once all exist."""
        return model, optimizers, lr_schedulers

    def convert_module(self, module: Module) -> Module:
        """Cast the parameters."""
        return module

    def convert_input(self, data: Any) -> Any:
        """Cast a batch, or a forward's arguments."""
        return data

    def convert_output(self, data: Any) -> Any:
        """Cast what a forward returns to Fabric's caller."""
        return data

    def tensor_init_context(self) -> AbstractContextManager:
        """The context in which new tensors get this precision."""
        return NO_CONTEXT

    def module_init_context(self) -> AbstractContextManager:
        """The context in which new modules get this precision."""
        return self.tensor_init_context()

    def forward_context(self) -> AbstractContextManager:
        """The context of every forward pass."""
        return NO_CONTEXT

    def train_step_context(self) -> AbstractContextManager:
        """The context of one kind of step; the other three are alike."""
        return self.forward_context()

    val_step_context = test_step_context = predict_step_context = train_step_context

    def pre_backward(self, tensor: Tensor, module: Module | None) -> Any:
        """The tensor to differentiate in place of the loss."""
        return tensor

    @default_hook
    def backward(self, tensor: Tensor, model: Module | None = None, *args: Any, **kwargs: Any) -> None:
        """Compute gradients. The Trainer passes its optimizer first among `args`, and has its module compute them."""
        if kwargs:
            kwargs.pop("optimizer", None)
        if self.for_fabric:
            tensor.backward(*args, **kwargs)
            return
        if args and (args[0] is None or isinstance(args[0], Optimizer)):
            args = args[1:]
        if self._scales_in_backward and not hasattr(model, "_call_backward"):
            tensor = self.scaler.scale(tensor)  # type: ignore[attr-defined]
        getattr(model, "_call_backward", _backward)(tensor, *args, **kwargs)

    def post_backward(self, tensor: Tensor, module: Module | None) -> Any:
        """Runs once the gradients exist."""
        return tensor

    @default_hook
    def optimizer_step(
        self, optimizer: Optimizer, model: Module | None = None, closure: Callable[[], Any] | None = None, **kwargs: Any
    ) -> Any:
        """Step the optimizer, which calls the closure."""
        if closure is None:
            return optimizer.step(**kwargs)
        return optimizer.step(closure=closure, **kwargs) if kwargs else _step(optimizer, closure)

    def main_params(self, optimizer: Optimizer) -> Iterator[Tensor]:
        """The parameters that an optimizer updates."""
        return itertools.chain.from_iterable(map(_PARAMETERS_OF, optimizer.param_groups))

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        """Undo loss scaling. A second call within one step does nothing."""

    def clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm"
    ) -> None:
        """Clip by "norm" or by "value"; a `clip_val` of 0 turns clipping off."""
        if clip_val > 0:
            clip = self.clip_grad_by_value if gradient_clip_algorithm == "value" else self.clip_grad_by_norm
            clip(optimizer, clip_val)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        """Clamp each element of each gradient."""
        for parameter in self.main_params(optimizer):
            if parameter.grad is not None:
                parameter.grad.detach().clamp_(-float(clip_val), float(clip_val))

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        """Scale all gradients so that their joint 2-norm is at most `clip_val`."""
        clip_by_norm(self.main_params(optimizer), clip_val)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add to a Trainer's checkpoint."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Read from a Trainer's checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    def teardown(self) -> None:
        """Release what a run held."""


class _LongAndShort(str):
    """A precision's name that also equals its name in Lightning 1.9, which programs branch on."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, SHORT_NAMES.get(str(other), other)) is True

    def __ne__(self, other: object) -> bool:
        return not self == other


def answer_to_short_name(plugin: Precision) -> None:
    """In the 1.9 dialect, have `plugin.precision == "bf16"` hold for "bf16-mixed", and so on."""
    if current_dialect().short_precision_names and plugin.precision in SHORT_NAMES.values():
        vars(plugin)["precision"] = _LongAndShort(plugin.precision)


class _TruePrecision(Precision):
    """Parameters, inputs and new tensors all take one dtype."""

    def convert_module(self, module: Module) -> Module:
        dtype = DTYPES[self.precision]
        if not any(tensor.is_complex() for tensor in (*module.parameters(), *module.buffers())):
            return module.to(dtype=dtype)
        return convert_tensors(module, lambda it: cast_floats(it, dtype))  # `to` would drop the imaginary parts

    def convert_input(self, data: Any) -> Any:
        return cast_floats(data, DTYPES[self.precision])

    def convert_output(self, data: Any) -> Any:
        return cast_floats(data, torch.get_default_dtype())

    def tensor_init_context(self) -> AbstractContextManager:
        return default_dtype(DTYPES[self.precision])

    def forward_context(self) -> AbstractContextManager:
        return self.tensor_init_context()


class DoublePrecision(_TruePrecision):
    """Everything in float64."""

    precision = "64-true"

    def convert_module(self, module: Module) -> Module:
        return module.double()


class HalfPrecision(_TruePrecision):
    """Everything in float16 ("16-true") or bfloat16 ("bf16-true")."""

    def __init__(self, precision: str = "16-true") -> None:
        check_choice("precision", precision, ("16-true", "bf16-true"), ValueError)
        self.precision = precision


class MixedPrecision(Precision):
    """Float32 parameters under `torch.autocast`. "16-mixed" also scales the loss, with `scaler` if given."""

    def __init__(self, precision: str | int, device: str, scaler: torch.amp.GradScaler | None = None) -> None:
        self.precision = SHORT_NAMES.get(str(precision), str(precision))
        check_choice("precision", self.precision, ("16-mixed", "bf16-mixed"), ValueError)
        if scaler is not None and self.precision == "bf16-mixed":
            raise BadValueError("bfloat16 has float32's range and needs no scaler. Leave `scaler` out.")
        self.device = device
        self._device_type = torch.device(device).type
        self._caches_casts = current_dialect().autocast_cache
        if scaler is None and self.precision == "16-mixed":
            scaler = torch.amp.GradScaler(self._device_type)
        self.scaler, self._scales_in_backward = scaler, scaler is not None
        answer_to_short_name(self)

    def autocast_context_manager(self) -> torch.autocast:
        """The autocast context that forward passes run in."""
        # A cached cast made under no_grad would cut the parameter out of the graph for the rest of the step.
        cache = self._caches_casts or self.for_fabric
        return torch.autocast(self._device_type, dtype=DTYPES[self.precision], cache_enabled=cache)

    def forward_context(self) -> AbstractContextManager:
        return self.autocast_context_manager()

    def convert_input(self, data: Any) -> Any:
        return cast_floats(data, DTYPES[self.precision]) if self.for_fabric else data

    def convert_output(self, data: Any) -> Any:
        return cast_floats(data, torch.get_default_dtype())

    def pre_backward(self, tensor: Tensor, module: Module | None) -> Any:
        self._scales_in_backward = False
        return tensor if self.scaler is None else self.scaler.scale(tensor)

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        if self.scaler is None or not self.scaler.is_enabled() or not self._has_gradients(optimizer):
            return
        if is_unscaled(self.scaler, optimizer):  # the user may have called `scaler.unscale_` already
            return
        if has_dtensor(self.main_params(optimizer)):
            unscale_shards(self.scaler, optimizer, self.main_params(optimizer))
        else:
            self.scaler.unscale_(optimizer)

    def optimizer_step(
        self, optimizer: Optimizer, model: Module | None = None, closure: Callable[[], Any] | None = None, **kwargs: Any
    ) -> Any:
        if self.scaler is None:
            plain_step = super().optimizer_step
            if closure is None or kwargs or not is_default(plain_step):
                return plain_step(optimizer, model, closure, **kwargs)
            return _step(optimizer, closure)  # all that it would do
        if isinstance(optimizer, LBFGS):
            error = TypeError if self.for_fabric else MisconfigurationException
            raise error("LBFGS calls its closure many times a step, which loss scaling forbids. Use 'bf16-mixed'.")
        loss = None if closure is None else closure()
        if not self._has_gradients(optimizer):
            return loss
        if has_dtensor(self.main_params(optimizer)):  # or the scaler's `step` would unscale them in its own way
            self.unscale_gradients(optimizer)
        result = self.scaler.step(optimizer, **kwargs)
        self.scaler.update()
        return loss if result is None else result

    def _has_gradients(self, optimizer: Optimizer) -> bool:
        return any(parameter.grad is not None for parameter in self.main_params(optimizer))

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scaler is None else self.scaler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler is not None:
            self.scaler.load_state_dict(state_dict)


def precision_for(name: str, device_type: str, scaler: torch.amp.GradScaler | None = None) -> Precision:
    """The plugin for one of the names in `DTYPES`."""
    check_choice("precision", name, DTYPES, ValueError)
    if name.endswith("-mixed"):
        return MixedPrecision(name, device_type, scaler)
    if scaler is not None:
        raise ValueError(f"precision={name!r} does not scale the loss. Leave `scaler` out.")
    return Precision() if name == "32-true" else DoublePrecision() if name == "64-true" else HalfPrecision(name)


class FSDPPrecision(Precision):
    """Sharded modules need no precision plugin of their own, so this builds the ordinary one."""

    def __new__(cls, precision: str, scaler: torch.amp.GradScaler | None = None) -> Any:
        return precision_for(precision, "cuda" if torch.cuda.device_count() else "cpu", scaler)
