"""Kinds of device: how many there are, how `devices=` names them, and what they report."""

import contextlib
import os
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch

from fulmen.runtime.registry import Registry
from fulmen.utilities.exceptions import BadValueError, MisconfigurationException
from fulmen.utilities.imports import require

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


class Accelerator(ABC):
    """A kind of device. Subclass it and add it to `AcceleratorRegistry` to train on new hardware."""

    def check_available(self, error: type[Exception]) -> None:
        """Raise `error` if a run cannot use this kind of device here."""
        if not self.is_available():
            raise error(f"{type(self).__name__} finds no device here. Use accelerator='cpu' or 'auto'.")

    def setup_device(self, device: torch.device) -> None:  # noqa: B027
        """Make `device` the current one in this process."""

    def setup(self, trainer: "Trainer") -> None:  # noqa: B027
        """Prepare for a Trainer's run."""

    def teardown(self) -> None:  # noqa: B027
        """Release what a run held."""

    def get_device_stats(self, device: str | torch.device) -> dict[str, Any]:
        """Figures about a device, for `DeviceStatsMonitor`."""
        raise NotImplementedError(f"{type(self).__name__} reports no statistics: give it a get_device_stats().")

    @staticmethod
    @abstractmethod
    def parse_devices(devices: Any) -> Any:
        """Check the `devices` flag and put it in the form that `get_parallel_devices` takes."""

    @staticmethod
    @abstractmethod
    def get_parallel_devices(devices: Any) -> Any:
        """One device for each process on this machine."""

    @staticmethod
    @abstractmethod
    def auto_device_count() -> int:
        """What `devices="auto"` means."""

    @staticmethod
    @abstractmethod
    def is_available() -> bool:
        """Whether this machine has such a device."""

    @staticmethod
    def name() -> str:
        """The value of `accelerator=` that selects it."""
        return ""

    @classmethod
    def register_accelerators(cls, accelerator_registry: Registry) -> None:
        """Add this class to a registry under its name."""
        accelerator_registry.register(cls.name(), cls, description=cls.__name__)


def get_cpu_stats() -> dict[str, float]:
    """Use of the processor, memory and swap, in percent."""
    psutil = require("psutil")
    return {
        "cpu_vm_percent": psutil.virtual_memory().percent,
        "cpu_percent": psutil.cpu_percent(),
        "cpu_swap_percent": psutil.swap_memory().percent,
    }


class CPUAccelerator(Accelerator):
    """The processor. `devices` counts processes."""

    def setup_device(self, device: torch.device) -> None:
        _check_kind(device, "cpu")

    def get_device_stats(self, device: str | torch.device) -> dict[str, Any]:
        return get_cpu_stats()

    @staticmethod
    def parse_devices(devices: int | str) -> int:
        count = int(devices) if isinstance(devices, str) and devices.strip().isdigit() else devices
        if not isinstance(count, int) or count < 1:
            raise TypeError(f"On the CPU, devices={devices!r} must be a number of processes, such as 1 or 2.")
        return count

    @staticmethod
    def get_parallel_devices(devices: int | str) -> list[torch.device]:
        return [torch.device("cpu")] * CPUAccelerator.parse_devices(devices)

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "cpu"


class CUDAAccelerator(Accelerator):
    """NVIDIA GPUs. `devices` is a count, -1 for all, or indices as a list or a string like "0,2"."""

    def setup_device(self, device: torch.device) -> None:
        _check_kind(device, "cuda")
        try:
            torch.cuda.set_device(device)
        except RuntimeError as error:
            if "forked subprocess" not in str(error):
                raise
            raise RuntimeError(  # torch's advice, to spawn, does not work in a notebook
                "The process that forked this rank had already started CUDA's driver, as a backward pass does, or a "
                "call of `torch.cuda.is_available()` before fulmen is imported. Restart it and launch first, or use "
                "strategy='ddp' in a script."
            ) from error

    def teardown(self) -> None:
        torch.cuda.empty_cache()

    def get_device_stats(self, device: str | torch.device) -> dict[str, Any]:
        return dict(torch.cuda.memory_stats(device))

    @staticmethod
    def set_nvidia_flags(local_rank: int) -> None:
        """Number the GPUs as nvidia-smi does, if CUDA has not started yet."""
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        return _parse_indices(devices, CUDAAccelerator.auto_device_count())

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("cuda", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return torch.cuda.device_count()

    @staticmethod
    def is_available() -> bool:
        # Unlike torch.cuda.is_available(), counting leaves CUDA unstarted, so that the process can still fork.
        return torch.cuda.device_count() > 0

    @staticmethod
    def name() -> str:
        return "cuda"


class MPSAccelerator(Accelerator):
    """The GPU of Apple silicon."""

    def setup_device(self, device: torch.device) -> None:
        _check_kind(device, "mps")

    def get_device_stats(self, device: str | torch.device) -> dict[str, Any]:
        return {f"M1_{name.removeprefix('cpu_')}": value for name, value in get_cpu_stats().items()}

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        return _parse_indices(devices, 1)

    @staticmethod
    def get_parallel_devices(devices: int | str | list[int]) -> list[torch.device]:
        return [torch.device("mps", index) for index in _parse_indices(devices, 1)]

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return torch.backends.mps.is_available() and os.uname().machine == "arm64"

    @staticmethod
    def name() -> str:
        return "mps"


def _check_kind(device: torch.device, kind: str) -> None:
    if device.type != kind:
        raise BadValueError(f"accelerator={kind!r} cannot use the device {device}. Make the two agree.")


def _parse_indices(devices: Any, present: int) -> list[int]:
    indices = devices
    if isinstance(devices, str):
        with contextlib.suppress(ValueError):
            indices = [int(part) for part in devices.split(",") if part.strip()] if "," in devices else int(devices)
    if type(indices) is int:
        indices = list(range(present if indices == -1 else indices))
    if not isinstance(indices, (list, tuple)) or any(type(index) is not int for index in indices):
        raise TypeError(f"devices={devices!r} must be a count, -1 for all, or indices such as [0, 2] or '0,2'.")
    if not indices or len(set(indices)) < len(indices):
        raise MisconfigurationException(f"devices={devices!r} must name at least one device, and each only once.")
    if not set(indices) <= set(range(present)):
        raise MisconfigurationException(
            f"devices={devices!r} asks for GPUs {list(indices)}, and this machine shows {list(range(present))}."
        )
    return list(indices)


def find_usable_cuda_devices(num_devices: int = -1) -> list[int]:
    """Indices of GPUs that accept a tensor right now: `num_devices` of them, or with -1 all that do."""
    present = torch.cuda.device_count()
    if num_devices and max(num_devices, 1) > present:
        raise ValueError(f"num_devices={num_devices} cannot be met: this machine shows {present} CUDA devices.")
    usable: list[int] = []
    for index in range(present):
        if len(usable) == num_devices:
            break
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device=torch.device("cuda", index))
            usable.append(index)
    if len(usable) < num_devices:
        raise RuntimeError(f"num_devices={num_devices} cannot be met: only the CUDA devices {usable} are free.")
    return usable


AcceleratorRegistry = Registry("accelerator")
"""The names that `accelerator=` takes. `register(name, cls)` adds one."""
CPUAccelerator.register_accelerators(AcceleratorRegistry)
CUDAAccelerator.register_accelerators(AcceleratorRegistry)
MPSAccelerator.register_accelerators(AcceleratorRegistry)
for _name in ("tpu", "xla"):
    AcceleratorRegistry.register(_name, "fulmen.runtime.xla.accelerator:XLAAccelerator", "XLAAccelerator")
