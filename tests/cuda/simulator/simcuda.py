"""The Python half of the simulated CUDA: the `torch._C` functions that a CUDA build has. `torch.cuda` runs on them.

Run this file to build the C++ half. Then any program gets devices from `SIMCUDA_DEVICES=2 PYTHONPATH=this/folder`.
"""

import ctypes
import importlib.metadata
import importlib.util
import itertools
import os
import subprocess
import time
import types
import zlib
from pathlib import Path

_SOURCE = Path(__file__).resolve().with_name("simcuda.cpp")
_MEMORY = int(os.environ.get("SIMCUDA_MEMORY") or 16 * 2**30)
_library = _kernels = torch = None


def syncs():
    """How often this process has made the host wait for a device."""
    return _figure("syncs")[0]


def races():
    """How often a stream read, or was handed, memory that another stream might still have been using."""
    return _figure("races")[0]


def late_copies():
    """How many copies to the host did not block. On a GPU, their values are there only after the next wait."""
    return _figure("late_copies")[0]


def _figure(name):
    return _library.simcuda_figure(name.encode())


def _set(name, value, index=0):
    _figure(name)[index] = value


def _visible():
    present, listed = range(int(os.environ["SIMCUDA_DEVICES"])), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [str(index) for index in present]
    return len(names if listed is None else list(itertools.takewhile(names.__contains__, listed.split(","))))


def library_path():
    """The compiled half, for this torch and this source."""
    version, digest = importlib.metadata.version("torch"), zlib.crc32(_SOURCE.read_bytes())
    return _SOURCE.parent / "build" / f"simcuda-{version}-{digest:08x}.so"


def build():
    """Compile the C++ half against the installed torch, unless that is done."""
    path, torch_folder = library_path(), importlib.util.find_spec("torch").submodule_search_locations[0]
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-O0", "-shared", "-fPIC"]
        libraries = [f"-L{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*compiler, "-isystem", f"{torch_folder}/include", _SOURCE, "-o", draft, *libraries], check=True)
        draft.rename(path)


def load(torch_folder):
    """Before torch is imported: register the device type."""
    global _library
    path = library_path()
    if not path.exists():
        raise ImportError(f"The simulated CUDA is not built for this torch. Run: python {_SOURCE.with_suffix('.py')}")
    ctypes.CDLL(f"{torch_folder}/lib/libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
    ctypes.CDLL(f"{torch_folder}/lib/libtorch_cpu.so")
    _library = ctypes.CDLL(str(path))
    _library.simcuda_figure.restype = ctypes.POINTER(ctypes.c_int64)
    _set("devices", _visible())
    _set("limit", _MEMORY)
    _library.simcuda_register_device()


def _ask_the_driver():
    """The number of devices. Asking this way makes CUDA unusable in later forks; asking NVML does not."""
    if not _figure("started")[0]:
        _set("devices", _visible())
        _set("started", 1)
    return _figure("devices")[0]


def _start():
    if not _ask_the_driver():
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda.default_generators = tuple(torch.ops.simcuda.generator(index) for index in range(_ask_the_driver()))


def _exchange_device(index):
    if index < 0:
        return -1
    torch.cuda._lazy_init()
    if index >= _figure("devices")[0]:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return _library.simcuda_exchange_device(index)


def _current_stream(index):
    stream = torch._C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _memory_stats(index):
    pools = {"all": {"current": _figure("used")[index], "peak": _figure("peak")[index]}}
    return dict.fromkeys(("allocated_bytes", "reserved_bytes", "active_bytes"), pools)


def _scatter(tensor, devices, sizes, dim, streams):
    parts = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    return [part.to(device, non_blocking=True) for part, device in zip(parts, devices, strict=False)]


def bind():
    """Before `torch.cuda` is imported: add the functions that it looks for."""
    global torch
    import torch

    class StreamBase(torch._C.Stream):
        def __new__(cls, priority=0, **known):
            torch.cuda._lazy_init()
            return super().__new__(cls, **(known or {"device": "cuda"}), priority=priority)

        cuda_stream = property(lambda self: self.stream_id)

    class EventBase(torch._C.Event):
        def __new__(cls, external=False, **options):
            return super().__new__(cls, "cuda", **options)

        cuda_event = property(id)

        def record(self, stream):
            self.recorded_at = time.perf_counter()  # kernels run at once
            super().record(stream)

        def elapsed_time(self, later):
            return 1000 * (later.recorded_at - self.recorded_at)

    functions = {
        "init": _start,
        "getDeviceCount": _ask_the_driver,
        "isInBadFork": lambda: bool(_figure("bad_fork")[0]),
        "getDevice": lambda: _library.simcuda_exchange_device(-1),
        "setDevice": _exchange_device,
        "exchangeDevice": _exchange_device,
        "maybeExchangeDevice": lambda index: _exchange_device(index),  # the compiler needs two functions
        "getCurrentStream": _current_stream,
        "getCurrentRawStream": lambda index: _current_stream(index)[0],
        "getDefaultStream": lambda index: (0, index, 1),
        "setStream": lambda **stream: torch._C._accelerator_setStream(torch.Stream(**stream)),
        "isCurrentStreamCapturing": lambda: False,
        "synchronize": lambda: torch.ops.simcuda.synchronize(),
        "set_sync_debug_mode": lambda mode: _set("sync_mode", mode),
        "get_sync_debug_mode": lambda: _figure("sync_mode")[0],
        "memoryStats": _memory_stats,
        "resetPeakMemoryStats": lambda index: _set("peak", _figure("used")[index], index),
        "setMemoryFraction": lambda fraction, index: _set("limit", int(fraction * _MEMORY)),
        "getArchFlags": lambda: "sm_80",
        "canDeviceAccessPeer": lambda one, other: True,
        **dict.fromkeys(
            ("emptyCache", "clearCublasWorkspaces", "resetAccumulatedMemoryStats", "sleep"), lambda *_: None
        ),
    }
    vars(torch._C).update(
        {f"_cuda_{name}": function for name, function in functions.items()},
        _has_cuda=True,
        _CudaStreamBase=StreamBase,
        _CudaEventBase=EventBase,
        _CUDAGraph=type("_CUDAGraph", (), {}),
        _graph_pool_handle=None,
        _cudart=types.SimpleNamespace(cudaMemGetInfo=lambda index: (_MEMORY - _figure("used")[index], _MEMORY)),
        _nccl_version=lambda: 2 << 32 | 28 << 16,
        _nccl_version_suffix=lambda: b"",
        _scatter=_scatter,
        _gather=lambda parts, dim, to: torch.cat([part.to("cpu" if to == -1 else to) for part in parts], dim),
        _broadcast_coalesced=lambda tensors, devices, size: [[it.to(to).detach() for it in tensors] for to in devices],
    )


def finish():
    """After torch is imported: add the kernels, storages and NCCL."""
    global _kernels
    import simcuda_kernels

    _kernels = simcuda_kernels.register()
    _library.simcuda_register_kernels()
    torch.cuda._device_count_nvml = _visible
    torch.cuda._get_device_properties = lambda index: types.SimpleNamespace(
        name="Simulated GPU", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1
    )
    _add_storages()
    _add_nccl()


def _add_storages():
    base = torch._C.StorageBase

    def new(cls, *args, device=None, **kwargs):
        if device is not None and torch.device(device).type == "cuda":
            return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()
        return base.__new__(cls, *args, **kwargs, **({} if device is None else {"device": device}))

    def resize_(self, size):
        torch.ops.simcuda.resize(self, size) if self.is_cuda else base.resize_(self, size)
        return self

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(new), resize_


def _add_nccl():
    c10d = torch.distributed.distributed_c10d

    class ProcessGroupNCCL(c10d.ProcessGroupGloo):
        """Gloo on the loopback, registered for CUDA tensors only. Like NCCL, it ignores GLOO_SOCKET_IFNAME."""

        Options = types.SimpleNamespace

        def __init__(self, store, rank, size, wanted):
            options = c10d.ProcessGroupGloo._Options()
            options._devices, options._timeout = [self.create_device(hostname="127.0.0.1")], wanted._timeout
            super().__init__(store, rank, size, options)

    def split_group(parent_pg=None, split_ranks=(), **_):
        return c10d.new_subgroups_by_enumeration(split_ranks)[0]

    c10d._NCCL_AVAILABLE, c10d._get_split_source = True, lambda group: None
    c10d.ProcessGroupNCCL = torch.distributed.ProcessGroupNCCL = ProcessGroupNCCL
    torch.distributed.split_group = torch.distributed.device_mesh.split_group = split_group


if __name__ == "__main__":
    build()
