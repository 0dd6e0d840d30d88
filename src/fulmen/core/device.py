"""A module that knows its device and dtype."""

import contextlib
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module


class DeviceDtypeModuleMixin(Module):
    """Follows every `to`, `cuda`, `half` and the like, also when it has no parameters or a parent is moved."""

    __jit_unused_properties__: ClassVar[list[str]] = ["device", "dtype"]

    def __init__(self) -> None:
        super().__init__()
        self._dtype = torch.get_default_dtype()
        self._device = torch.get_default_device()

    @property
    def device(self) -> torch.device:
        """Where the module was last moved."""
        return self._device

    @property
    def dtype(self) -> torch.dtype:
        """What the module was last cast to."""
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        raise RuntimeError(f"Assigning `dtype` would cast nothing. Call `module.to({dtype})`.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # `torch.load(map_location=...)` moves tensors, but leaves a pickled `torch.device` as it was.
        with contextlib.suppress(AttributeError):  # a child that refers to its parent may not be whole yet
            devices = [tensor.device for tensor in (*self.parameters(), *self.buffers())]
            if devices and self._device not in devices and self._device.type != "cpu":
                self._device = devices[0]

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        # A probe shows what the conversion does, whichever method asked for it. A meta tensor could not be moved.
        try:
            probe = torch.empty(0, dtype=self._dtype, device="cpu" if self._device.type == "meta" else self._device)
        except (AssertionError, RuntimeError):  # the module was pickled on a kind of device that this machine lacks
            probe = torch.empty(0, dtype=self._dtype, device="cpu")
        probe = fn(probe)
        self._dtype, self._device = probe.dtype, probe.device
        return super()._apply(fn, *args, **kwargs)
