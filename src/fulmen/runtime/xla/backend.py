"""Every call to torch_xla. Another library for TPUs would replace this module and nothing else."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from fulmen.utilities.imports import is_installed, require
from fulmen.utilities.seed import DEVICE_GENERATORS

_thread = threading.local()  # replicas may be threads, each with a device of its own


class Place(NamedTuple):
    """Where a replica stands in the job."""

    global_rank: int = 0
    local_rank: int = 0
    node_rank: int = 0
    world_size: int = 1


def _xla(module: str = "") -> Any:
    return require(f"torch_xla.{module}".rstrip("."), "xla")


def check_installed() -> None:
    """Raise the error that names the extra if torch_xla is missing. If it is there, it is not imported yet."""
    if not is_installed("torch_xla"):
        _xla()


def on_cpu_client() -> bool:
    """Whether the environment asks for XLA's CPU client in place of a TPU."""
    return os.environ.get("PJRT_DEVICE") == "CPU"


def has_started() -> bool:
    """Whether this process has used an XLA device."""
    return "torch_xla" in sys.modules and _xla()._XLAC._xla_runtime_is_initialized()


@contextlib.contextmanager
def cpu_devices(count: int) -> Iterator[None]:
    """If the CPU client starts within the block, it has this many devices."""
    before = os.environ.get("CPU_NUM_DEVICES")
    os.environ["CPU_NUM_DEVICES"] = str(count)
    try:
        yield
    finally:
        os.environ.pop("CPU_NUM_DEVICES") if before is None else os.environ.update(CPU_NUM_DEVICES=before)


# Devices and graphs


def take_device(index: int | None = None) -> torch.device:
    """Make a device this thread's own: the one with that index, or the one that it was launched with."""
    device = _xla().device(index)
    if device not in vars(_thread).setdefault("seeded", set()):
        _thread.seeded.add(device)
        xm = _xla("core.xla_model")
        xm.set_rng_state(torch.initial_seed())  # `torch.manual_seed` does not reach XLA
        DEVICE_GENERATORS["xla"] = (xm.get_rng_state, xm.set_rng_state, xm.set_rng_state)
    # Autograd's own thread would not know its replica, and is missing if a CPU backward pass came before XLA.
    torch.autograd.set_multithreading_enabled(False)
    return device


def device_count() -> int:
    """The devices that this process holds."""
    return _xla("runtime").addressable_runtime_device_count()


@contextlib.contextmanager
def _same_random_state() -> Iterator[None]:
    """XLA reseeds whenever a graph ends. Undoing that makes a resumed run draw what an unbroken one does."""
    xm = _xla("core.xla_model")
    state = xm.get_rng_state()
    try:
        yield
    finally:
        xm.set_rng_state(state)


def end_graph() -> None:
    """Start executing all that has been traced, without waiting for it."""
    with _same_random_state():
        _xla().sync(reset_scope=False)  # a profiler's scope may be open


def memory_stats(device: str | torch.device) -> dict[str, int]:
    """Bytes of device memory. The CPU client keeps no count."""
    return {} if on_cpu_client() else dict(_xla("core.xla_model").get_memory_info(device))


def device_loader_class() -> type:
    """`MpDeviceLoader`."""
    return _xla("distributed.parallel_loader").MpDeviceLoader


def copied_ahead(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """The batches, fetched and copied to the device by background threads. It ends no graph but after the last."""
    loader = _xla("distributed.parallel_loader").ParallelLoader(batches, [device], batches_per_execution=sys.maxsize)
    on_device, end = loader.per_device_loader(device), object()
    try:
        while True:
            with _same_random_state():
                batch = next(on_device, end)
            if batch is end:
                return
            yield batch
    finally:
        loader.close()


# Replicas


def launcher() -> Callable[[Callable[[int], None]], None]:
    """A function that calls another on each device of this machine, in threads of forked processes, and waits."""
    return functools.partial(_xla().launch, start_method="fork")


def read_first_value() -> None:
    """Have torch_xla set up its count of the operations that it leaves to the CPU, such as `item()`.

    It does so without a lock, and may crash if two threads get there together. So replicas call this in turn.
    """
    torch.zeros(1, device="cpu").to(_xla().device()).item()


def place() -> Place:
    """This replica's ranks."""
    xr = _xla("runtime")
    return Place(xr.global_ordinal(), xr.local_ordinal(), xr.host_index(), xr.world_size())


def sum_over_replicas(tensors: list[Tensor], scale: float = 1.0) -> None:
    """Trace an all-reduce, in place."""
    _xla("core.xla_model").all_reduce("sum", tensors, scale=scale)


def concatenate_replicas(tensor: Tensor) -> Tensor:
    """Trace an all-gather along the first dimension."""
    return _xla("core.xla_model").all_gather(tensor)


# SPMD


def start_spmd() -> Any:
    """Put this process in SPMD mode, for good, and return a one-dimensional mesh of the job's devices."""
    xr = _xla("runtime")
    if not xr.is_spmd():
        xr.use_spmd()
    count = xr.global_runtime_device_count()
    return _xla("distributed.spmd").Mesh(list(range(count)), (count,), ("devices",))


def _is_split(tensor: Tensor) -> bool:
    return "devices=" in _xla()._XLAC._get_xla_sharding_spec(tensor)


def read(tensor: Tensor) -> Tensor:
    """A copy on the host. A split tensor is joined there: `cpu()` would compile a graph for that on every call."""
    if not _is_split(tensor):
        return tensor.detach().cpu()
    end_graph()
    _xla("core.xla_model").wait_device_ops()
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    for part in _xla("distributed.spmd").XLAShardedTensor(tensor.detach()).local_shards:
        whole[part.indices if part.indices is ... else tuple(part.indices)] = part.unpadded_data
    return whole


def shard(tensor: Tensor, mesh: Any, dimension: int) -> None:
    """Split a tensor over the mesh, in place, unless it is split already."""
    if not _is_split(tensor):
        spec = tuple("devices" if index == dimension else None for index in range(tensor.ndim))
        _xla("distributed.spmd").mark_sharding(tensor, mesh, spec)


@contextlib.contextmanager
def recomputing(module: Module) -> Iterator[None]:
    """Within the block, a module's activations are computed again in the backward pass.

    With torch's own `checkpoint`, the compiler would notice the repeated work and keep the first result instead.
    """
    attributes = vars(module)
    before = dict(attributes)
    _xla("distributed.fsdp.utils").checkpoint_module(module)
    added = {name for name, value in attributes.items() if value is not before.get(name)}
    try:
        yield
    finally:
        for name in added:
            attributes.update({name: before[name]}) if name in before else attributes.pop(name)


def backward_barrier(module: Module) -> Any:
    """Have the compiler finish a module's gradients before it goes on. Returns the handle of the hook."""

    def hook(module: Module, input_gradients: Any, _: Any) -> None:
        gradients = [*(parameter.grad for parameter in module.parameters()), *input_gradients]
        if tensors := [gradient for gradient in gradients if gradient is not None]:
            _xla("core.xla_model").optimization_barrier_(tensors)

    return module.register_full_backward_hook(hook)


def profiler() -> Any:
    """The module with `start_server` and `Trace`."""
    return _xla("debug.profiler")


if hasattr(os, "register_at_fork"):  # a data-loading worker must not touch its parent's device
    os.register_at_fork(after_in_child=lambda: DEVICE_GENERATORS.pop("xla", None))
