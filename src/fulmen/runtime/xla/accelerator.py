"""Finding TPUs, without importing torch_xla and without the network."""

import contextlib
import glob
import os
import pathlib
from typing import Any

import torch

from fulmen.dialect import current_dialect
from fulmen.runtime.accelerators import Accelerator
from fulmen.runtime.xla import backend
from fulmen.utilities.imports import is_installed
from fulmen.utilities.rank_zero import rank_zero_info

PCI_DEVICES = "/sys/bus/pci/devices"
_GOOGLE = "0x1ae0"
_CORES_BY_PCI_ID = {"0x0027": 2, "0x005e": 1, "0x0062": 1, "0x0063": 1, "0x006f": 1}  # v2 and v3, v4, v5p, v5e, v6e


def tpu_cores() -> int:
    """The TPU devices on this machine's PCI bus."""
    cores = 0
    for folder in map(pathlib.Path, glob.glob(f"{PCI_DEVICES}/*")):
        with contextlib.suppress(OSError):
            if (folder / "vendor").read_text().strip() == _GOOGLE:
                cores += _CORES_BY_PCI_ID.get((folder / "device").read_text().strip(), 0)
    return cores


class XLAAccelerator(Accelerator):
    """TPUs, or with `PJRT_DEVICE=CPU` XLA's CPU client. `devices` is 1, all of them, or one index such as [2]."""

    def __init__(self) -> None:
        backend.check_installed()

    def check_available(self, error: type[Exception]) -> None:
        if backend.on_cpu_client():
            rank_zero_info("PJRT_DEVICE=CPU is set, so this runs on XLA's CPU client and not on a TPU.")
        elif not self.is_available():
            raise error(
                f"{type(self).__name__} finds no device here. Use accelerator='cpu' or 'auto', or set PJRT_DEVICE=CPU "
                "to try XLA's CPU client."
            )

    def get_device_stats(self, device: str | torch.device) -> dict[str, Any]:
        return backend.memory_stats(device)

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> int | list[int]:
        parsed, present = devices, XLAAccelerator.auto_device_count()
        if isinstance(devices, str):
            with contextlib.suppress(ValueError):
                parsed = [int(part) for part in devices.split(",") if part.strip()] if "," in devices else int(devices)
        any_number = backend.on_cpu_client()  # it makes as many devices as it is asked for
        first = int(current_dialect().tpu_index_from_one)
        if type(parsed) is int:
            if parsed in (-1, 1, present) or (any_number and parsed > 0):
                return present if parsed == -1 else parsed
        elif not isinstance(parsed, (list, tuple)) or any(type(index) is not int for index in parsed):
            raise TypeError(f"On TPUs, devices={devices!r} must be a count, or a list with one index.")
        elif len(parsed) == 1 and parsed[0] >= first and (any_number or parsed[0] < first + present):
            return list(parsed)
        raise ValueError(
            f"devices={devices!r} cannot be met. XLA runs on 1 device, on all {present}, or on one chosen as "
            f"[{first}] to [{first + present - 1}]."
        )

    @staticmethod
    def get_parallel_devices(devices: int | list[int]) -> list[torch.device]:
        devices = XLAAccelerator.parse_devices(devices)
        indices = range(devices) if isinstance(devices, int) else [devices[0] - current_dialect().tpu_index_from_one]
        return [torch.device("xla", index) for index in indices]

    @staticmethod
    def auto_device_count() -> int:
        return int(os.environ.get("CPU_NUM_DEVICES", 1)) if backend.on_cpu_client() else tpu_cores()

    @staticmethod
    def is_available() -> bool:
        """Whether there is a TPU to use. The CPU client does not count, so that nothing picks it unasked."""
        return not backend.on_cpu_client() and is_installed("torch_xla") and tpu_cores() > 0

    @staticmethod
    def name() -> str:
        return "tpu"
