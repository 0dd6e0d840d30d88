"""Values as a checkpoint holds them."""

from typing import Any

import torch
from torch import Tensor

from fulmen._torch.private import is_dtensor
from fulmen.utilities.apply_func import apply_to_collection

_PLAIN = (Tensor, int, float, str, bool, type(None))


def host_copy(data: Any) -> Any:
    """A copy on the host that later steps cannot change."""
    return apply_to_collection(data, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))


def has_finite_weights(module: torch.nn.Module) -> bool:
    """Whether this rank's parameters are finite and its buffers hold no NaN. A mask or an observer may be infinite."""
    verdicts: dict[torch.device, list[Tensor]] = {}
    for tensor in (*module.parameters(), *module.buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            continue
        local = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()  # type: ignore[attr-defined]
        is_dense = type(local) is Tensor and local.layout is torch.strided and not local.is_meta and local.numel() > 0
        if is_dense and local.is_floating_point() and local.element_size() > 1:
            every = tuple(range(local.ndim))  # torch_xla reduces over no dimension unless they are named
            ends = torch.stack([local.amin(every), local.amax(every)])  # unlike `isfinite`, these allocate nothing
            is_good = ends.isfinite() if isinstance(tensor, torch.nn.Parameter) else ~ends.isnan()
            verdicts.setdefault(local.device, []).append(is_good)
    return all(bool(torch.stack(on_device).cpu().all()) for on_device in verdicts.values())


def is_storable(data: Any) -> bool:
    """Whether this is made of nothing but what a weights-only load reads."""
    if type(data) in (list, tuple, dict):
        return all(map(is_storable, [*data.keys(), *data.values()] if isinstance(data, dict) else data))
    return type(data) in _PLAIN
