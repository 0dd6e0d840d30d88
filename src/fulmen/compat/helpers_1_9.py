"""Functions and enumerations that only Lightning 1.9 has, and that fulmen itself has no use for."""

import math
import sys
from abc import ABC
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fulmen.data.sizes import sized_len
from fulmen.runtime.accelerators import CPUAccelerator, find_usable_cuda_devices
from fulmen.trainer.trainer import Trainer
from fulmen.tuner.tuning import Tuner
from fulmen.utilities.apply_func import apply_to_collection, convert_tensors_to_scalars, map_children
from fulmen.utilities.enums import LightningEnum


class AMPType(LightningEnum):
    APEX = "apex"
    NATIVE = "native"


class PrecisionType(LightningEnum):
    HALF = "16"
    FLOAT = "32"
    FULL = "64"
    BFLOAT = "bf16"
    MIXED = "mixed"

    @classmethod
    def supported_types(cls) -> list[str]:
        return [member.value for member in cls]

    @classmethod
    def supported_type(cls, precision: str | int) -> bool:
        return str(precision) in cls.supported_types()


class TransferableDataType(ABC):  # noqa: B024
    """`isinstance` is true of anything that has a `to` method."""

    @classmethod
    def __subclasshook__(cls, subclass: type) -> bool:
        return callable(getattr(subclass, "to", None)) if cls is TransferableDataType else NotImplemented


def apply_to_collections(
    data1: Any, data2: Any, dtype: Any, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Apply `function` to the pairs of items at the same places in two collections of one shape."""
    if data1 is None or data2 is None:
        return apply_to_collection(data2 if data1 is None else data1, dtype, function, *args, **kwargs)
    if isinstance(data1, dtype):
        return function(data1, data2, *args, **kwargs)
    partners: list[Any] = []
    map_children({key: data2[key] for key in data1} if isinstance(data1, Mapping) else data2, partners.append)
    return map_children(data1, lambda it: apply_to_collections(it, partners.pop(0), dtype, function, *args, **kwargs))


def from_numpy(value: Any, device: Any) -> Tensor:
    return torch.from_numpy(value).to(device)


def to_dtype_tensor(value: Any, dtype: torch.dtype, device: Any) -> Tensor:
    return torch.tensor(value, dtype=dtype, device=device)


def flatten_dict(source: dict[str, Any], result: dict[str, Any] | None = None) -> dict[str, Any]:
    result = {} if result is None else result
    for name, value in source.items():
        result |= flatten_dict(value) if isinstance(value, dict) else {name: value}
    return result


def get_len(dataloader: Any) -> float:
    length = sized_len(dataloader)
    return math.inf if length is None else length


def metrics_to_scalars(metrics: Any) -> Any:
    return convert_tensors_to_scalars(metrics)


def print_nan_gradients(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.grad is not None and parameter.grad.isnan().any():
            print(f"The gradient of {name} holds NaN: {parameter.grad}", file=sys.stderr)


def detect_nan_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            print_nan_gradients(model)
            raise ValueError(f"The parameter {name} holds NaN or infinite values.")


def parse_cpu_cores(cpu_cores: Any) -> int:
    return CPUAccelerator.parse_devices(cpu_cores)


def determine_root_gpu_device(gpus: list[Any] | None) -> Any:
    return None if gpus is None else gpus[0]


def pick_multiple_gpus(nb: int) -> list[int]:
    return find_usable_cuda_devices(nb)


def pick_single_gpu(exclude_gpus: list[int]) -> int:
    for index in find_usable_cuda_devices(-1):
        if index not in exclude_gpus:
            return index
    raise RuntimeError(f"No GPU is usable, apart from the excluded {exclude_gpus}.")


def lr_find(trainer: Trainer, model: Any, *args: Any, **kwargs: Any) -> Any:
    return Tuner(trainer).lr_find(model, None, None, None, trainer.datamodule, "fit", *args, **kwargs)


def scale_batch_size(trainer: Trainer, model: Any, *args: Any, **kwargs: Any) -> int | None:
    return Tuner(trainer).scale_batch_size(model, None, None, None, trainer.datamodule, "fit", *args, **kwargs)
