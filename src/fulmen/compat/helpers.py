"""Functions that programs import from Lightning, and that fulmen itself has no use for."""

import contextlib
import importlib
import inspect
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen._torch import private
from fulmen.data.sizes import sized_len
from fulmen.loggers.logger import storable
from fulmen.runtime.accelerators import CUDAAccelerator, MPSAccelerator
from fulmen.utilities.apply_func import apply_to_collection, move_data_to_device
from fulmen.utilities.imports import require

# Our loader reads old checkpoints as they are, so there is nothing to patch in.
pl_legacy_patch = contextlib.nullcontext
_COMPILED_METHODS = ("forward", "training_step", "validation_step", "test_step", "predict_step")
_GPU_UNITS = {
    "utilization.gpu": "%",
    "memory.used": "MB",
    "memory.free": "MB",
    "utilization.memory": "%",
    "fan.speed": "%",
    "temperature.gpu": "°C",
    "temperature.memory": "°C",
}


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
        "deepspeed": lambda _: importlib.util.find_spec("deepspeed") is not None,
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


def has_len_all_ranks(
    dataloader: object,
    strategy: Any,
    allow_zero_length_dataloader_with_multiple_devices: Any = False,
    *,
    model: Any = None,
) -> bool:
    """Whether the loader has a length. In Lightning 1.9 the third argument is a module that holds the switch."""
    given = allow_zero_length_dataloader_with_multiple_devices if model is None else model
    may_be_empty = getattr(given, "allow_zero_length_dataloader_with_multiple_devices", given)
    length = sized_len(dataloader)
    if length is None:
        return False
    total = strategy.reduce(torch.tensor(length, device=strategy.root_device), reduce_op="sum")
    if total and not length and not may_be_empty:
        raise RuntimeError(f"The {type(dataloader).__name__} is empty on this rank, but not on all of them.")
    return True


def parse_gpu_ids(gpus: Any, include_cuda: bool = False, include_mps: bool = False) -> list[int] | None:
    if not gpus or gpus == "0":
        return None
    on_mps = include_mps and MPSAccelerator.is_available()
    return (MPSAccelerator if on_mps else CUDAAccelerator).parse_devices(gpus)


def do_nothing_closure() -> None:
    return None


def num_cuda_devices() -> int:
    return torch.cuda.device_count()


def is_cuda_available() -> bool:
    return torch.cuda.device_count() > 0


def get_nvidia_gpu_stats(device: Any) -> dict[str, float]:
    """One GPU's load, memory, fan and temperatures, as nvidia-smi reports them. A figure that it lacks is 0."""
    if shutil.which("nvidia-smi") is None:
        raise FileNotFoundError("nvidia-smi is not on PATH.")
    index = private.device_index(device)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    command = ["nvidia-smi", f"--query-gpu={','.join(_GPU_UNITS)}", "--format=csv,nounits,noheader"]
    row = subprocess.check_output([*command, f"--id={visible.split(',')[index] if visible else index}"], text=True)
    figures = [float(cell) if cell.strip().replace(".", "").isdigit() else 0.0 for cell in row.split(",")]
    return {f"{name} ({unit})": figure for (name, unit), figure in zip(_GPU_UNITS.items(), figures, strict=True)}


def check_finite_loss(loss: Tensor | None) -> None:
    if loss is not None and not loss.isfinite().all():
        raise ValueError(f"The loss is {loss}, which is not finite.")


def find_shared_parameters(module: nn.Module) -> list[list[str]]:
    """The names of each parameter that has several."""
    names: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return [group for group in names.values() if len(group) > 1]


def set_shared_parameters(module: nn.Module, shared_params: list[list[str]]) -> nn.Module:
    """Tie each group of names to the parameter of its first."""
    for first, *others in shared_params:
        for owner, _, leaf in (name.rpartition(".") for name in others):
            setattr(module.get_submodule(owner), leaf, module.get_parameter(first))
    return module


def from_compiled(model: Any) -> Any:
    """The module inside `torch.compile`'s wrapper, with its steps compiled."""
    if not hasattr(model, "dynamo_ctx"):
        raise ValueError(f"`from_compiled` takes what `torch.compile` returned, not a {type(model).__name__}.")
    module = private.uncompiled(model)
    vars(module).update({name: model.dynamo_ctx(getattr(module, name)) for name in _COMPILED_METHODS})
    return module


def to_uncompiled(model: Any) -> Any:
    """Undo `torch.compile` and `from_compiled`."""
    module = private.uncompiled(model)
    for name in _COMPILED_METHODS:
        if private.is_compiled_function(vars(module).get(name)):
            delattr(module, name)
    return module


def get_torchvision_model(model_name: str, **kwargs: Any) -> nn.Module:
    return require("torchvision.models").get_model(model_name, **kwargs)


def sanitize_callable_params(params: dict[str, Any]) -> dict[str, Any]:
    """Settings with each class and function replaced by its name."""
    return {name: getattr(value, "__name__", None) if callable(value) else value for name, value in params.items()}


def convert_json_serializable(params: dict[str, Any]) -> dict[str, Any]:
    return {name: storable(value) for name, value in params.items()}


def is_dir(fs: Any, path: Any, strict: bool = False) -> bool:
    """Whether the path is a folder. An object store has none, so there any path but a file's may be one."""
    is_object_store = not strict and not {"s3", "s3a", "gs", "gcs", "abfs", "az"}.isdisjoint(_as_tuple(fs.protocol))
    return not fs.isfile(path) if is_object_store else fs.isdir(path)


def _as_tuple(protocol: str | tuple[str, ...]) -> tuple[str, ...]:
    return (protocol,) if isinstance(protocol, str) else protocol


@contextlib.contextmanager
def jit_is_scripting() -> Iterator[None]:
    """Our modules can be scripted as they are, so the block needs nothing."""
    yield


def cli_lightning_logo() -> None:
    """Lightning's examples begin by printing its logo. We print no banner."""
