"""Functions that programs import from Lightning, and that fulmen itself has no use for."""

import contextlib
import importlib
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.data.sizes import sized_len
from fulmen.runtime.accelerators import CUDAAccelerator, MPSAccelerator
from fulmen.runtime.resolve import resolve
from fulmen.runtime.strategies.parallel import ParallelStrategy
from fulmen.utilities.apply_func import apply_to_collection, convert_tensors_to_scalars, move_data_to_device

# Our loader reads old checkpoints as they are, so there is nothing to patch in.
pl_legacy_patch = contextlib.nullcontext


class _AcceleratorConnector:
    """What Trainer flags resolve to. Packages build one to learn which device "auto" means."""

    def __init__(self, devices: Any = "auto", num_nodes: int = 1, accelerator: Any = "auto", **flags: Any) -> None:
        devices, accelerator = "auto" if devices is None else devices, accelerator or "auto"
        self.strategy = resolve(accelerator=accelerator, devices=devices, num_nodes=num_nodes, **flags)
        self.accelerator: Any = self.strategy.accelerator
        self.is_distributed = isinstance(self.strategy, ParallelStrategy)
        self._accelerator_flag = self.accelerator.name() if isinstance(accelerator, str) else accelerator
        wanted = self.accelerator.auto_device_count() if devices == "auto" else devices
        self._devices_flag = self.accelerator.parse_devices(wanted)


class _NotYetLoadedTensor:
    """Never made: the tensors from `_lazy_load` are real ones, which the system reads in as they are used."""


def _lazy_load(filename: Any) -> Any:
    return torch.load(os.fspath(filename), "cpu", weights_only=True, mmap=True)


def _materialize_meta_tensors(module: nn.Module, device: Any) -> None:
    for part in module.modules():
        if any(tensor.is_meta for tensor in (*part.parameters(recurse=False), *part.buffers(recurse=False))):
            reset = getattr(part, "reset_parameters", None)
            if reset is None:
                raise TypeError(f"{type(part).__name__} needs a `reset_parameters` method to leave the meta device.")
            part.to_empty(device=device, recurse=False)
            reset()


def _runif_reasons(**needs: Any) -> tuple[list[str], dict[str, bool]]:
    """Return the needs of a test that this machine does not meet, and the test's markers."""
    is_met: dict[str, Callable[[Any], Any]] = {
        "min_cuda_gpus": lambda count: torch.cuda.device_count() >= count,
        "min_torch": lambda version: torch.__version__ >= version,
        "max_torch": lambda version: torch.__version__ < version,
        "min_python": lambda version: sys.version_info >= tuple(map(int, version.split("."))),
        "bf16_cuda": lambda _: torch.cuda.is_available() and torch.cuda.is_bf16_supported(),
        "tpu": lambda _: os.environ.get("PJRT_DEVICE") == "TPU",
        "mps": lambda wanted: torch.backends.mps.is_available() == wanted,
        "skip_windows": lambda _: sys.platform != "win32",
        "linux_only": lambda _: sys.platform == "linux",
        "standalone": lambda _: os.environ.get("PL_RUN_STANDALONE_TESTS") == "1",
        "deepspeed": lambda _: False,
        "dynamo": lambda _: importlib.import_module("torch._dynamo").is_dynamo_supported(),
    }
    asked = {name: value for name, value in needs.items() if value or (name == "mps" and value is False)}
    markers: dict[str, bool] = {name: True for name in ("min_cuda_gpus", "tpu", "standalone") if name in asked}
    return [f"{name}={value}" for name, value in asked.items() if not is_met[name](value)], markers


def module_available(module_path: str) -> bool:
    try:
        return bool(importlib.import_module(module_path))
    except ImportError:
        return False


def is_param_in_hook_signature(
    hook_fx: Callable[..., Any], param: str, explicit: bool = False, min_args: int | None = None
) -> bool:
    spec = inspect.getfullargspec(inspect.unwrap(hook_fx))
    names = spec.args[1:]
    return param in names or bool(spec.varargs and not explicit) or (min_args is not None and len(names) >= min_args)


def convert_to_tensors(data: Any, device: Any) -> Any:
    def convert(value: Any) -> Tensor:
        dtype = torch.uint8 if isinstance(value, bool) else torch.int if isinstance(value, int) else None
        return torch.as_tensor(value, dtype=dtype)

    kinds = (int, float, *([sys.modules["numpy"].ndarray] if "numpy" in sys.modules else []))
    return move_data_to_device(apply_to_collection(data, kinds, convert), device)


def optimizer_to_device(optimizer: Optimizer, device: Any) -> None:
    for state in optimizer.state.values():
        state.update(move_data_to_device({name: value for name, value in state.items() if name != "step"}, device))


def optimizers_to_device(optimizers: Iterable[Optimizer], device: Any) -> None:
    for optimizer in optimizers:
        optimizer_to_device(optimizer, device)


def update_hparams(hparams: dict[Any, Any], updates: dict[Any, Any]) -> None:
    for name, value in updates.items():
        if isinstance(value, dict) and name in hparams:
            update_hparams(hparams[name], value)
        else:
            hparams[name] = value


def flatten_dict(source: dict[str, Any], result: dict[str, Any] | None = None) -> dict[str, Any]:
    result = {} if result is None else result
    for name, value in source.items():
        result |= flatten_dict(value) if isinstance(value, dict) else {name: value}
    return result


def get_len(dataloader: Any) -> float:
    length = sized_len(dataloader)
    return math.inf if length is None else length


def has_len_all_ranks(
    dataloader: object, strategy: Any, allow_zero_length_dataloader_with_multiple_devices: bool = False
) -> bool:
    length = sized_len(dataloader)
    if length is None:
        return False
    total = strategy.reduce(torch.tensor(length, device=strategy.root_device), reduce_op="sum")
    if total and not length and not allow_zero_length_dataloader_with_multiple_devices:
        raise RuntimeError(f"The {type(dataloader).__name__} is empty on this rank, but not on all of them.")
    return True


def parse_gpu_ids(gpus: Any, include_cuda: bool = False, include_mps: bool = False) -> list[int] | None:
    if not gpus or gpus == "0":
        return None
    on_mps = include_mps and MPSAccelerator.is_available()
    return (MPSAccelerator if on_mps else CUDAAccelerator).parse_devices(gpus)


def do_nothing_closure() -> None:
    return None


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


def num_cuda_devices() -> int:
    return torch.cuda.device_count()


def is_cuda_available() -> bool:
    return torch.cuda.device_count() > 0
