"""Accelerators, and the registry of their names."""

from typing import TYPE_CHECKING

from fulmen.names.paths import names_of_lightning
from fulmen.runtime.accelerators import (
    Accelerator,
    AcceleratorRegistry,
    CPUAccelerator,
    CUDAAccelerator,
    MPSAccelerator,
    find_usable_cuda_devices,
)
from fulmen.runtime.xla.accelerator import XLAAccelerator

ACCELERATOR_REGISTRY = AcceleratorRegistry

__all__ = [
    "ACCELERATOR_REGISTRY",
    "Accelerator",
    "AcceleratorRegistry",
    "CPUAccelerator",
    "CUDAAccelerator",
    "MPSAccelerator",
    "XLAAccelerator",
    "find_usable_cuda_devices",
]


if not TYPE_CHECKING:
    __getattr__ = names_of_lightning(__name__)
