"""A module that knows its device and dtype."""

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

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        # A probe shows what the conversion does, whichever method asked for it. A meta tensor could not be moved.
        device = "cpu" if self._device.type == "meta" else self._device
        probe = fn(torch.empty(0, dtype=self._dtype, device=device))
        self._dtype, self._device = probe.dtype, probe.device
        return super()._apply(fn, *args, **kwargs)
