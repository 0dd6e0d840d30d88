"""Telling whether a weight has changed, without keeping a copy of it."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from fulmen._torch.private import is_dtensor
from fulmen.runtime.state import plain_key

Fingerprint = Mapping[str, Any]
_CHUNK = 2**22


def fingerprint(tensor: Any, dtype: torch.dtype) -> Fingerprint:
    """It is the same on any device and however the tensor is sharded. Every rank must ask for that of a sharded one."""
    tensor = tensor.detach()
    if is_dtensor(tensor):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    if tensor.device.type == "xla":  # each shape's chunks would be compiled
        tensor = tensor.cpu()
    checksum = 0
    for chunk in tensor.as_subclass(Tensor).reshape(-1).split(_CHUNK):
        checksum = zlib.crc32(chunk.to("cpu", dtype).contiguous().view(torch.uint8).numpy(), checksum)
    return {"dtype": dtype, "shape": list(tensor.shape), "crc32": checksum}


def matches(tensor: Any, saved: Fingerprint) -> bool:
    """Whether a tensor has the fingerprint, once it is cast to that one's dtype."""
    is_readable = isinstance(tensor, Tensor) and not is_lazy(tensor) and not tensor.is_meta
    return is_readable and fingerprint(tensor, saved["dtype"]) == saved


def parameters_by_name(module: Module) -> dict[str, Parameter]:
    """With the names that a checkpoint has for them. A tied one is there under each."""
    return {plain_key(name): it for name, it in module.named_parameters(remove_duplicate=False)}


def _fingerprints(parameters: Mapping[str, Parameter], floats: torch.dtype | None) -> dict[str, Fingerprint]:
    built = {name: it for name, it in parameters.items() if not is_lazy(it) and not it.is_meta}
    dense = {name: it for name, it in built.items() if not it.is_sparse and it.numel()}
    dtypes = {it: (floats if it.is_floating_point() else None) or it.dtype for it in dense.values()}
    by_tensor = {it: fingerprint(it, dtype) for it, dtype in dtypes.items()}
    return {name: by_tensor[it] for name, it in dense.items()}


def of_all(module: Module, floats: torch.dtype | None = None) -> dict[str, Fingerprint]:
    """Those of a module's dense parameters that hold values, as they will be once `floats` is their dtype."""
    return _fingerprints(parameters_by_name(module), floats)


def of_frozen(module: Module) -> dict[str, Fingerprint]:
    """As `of_all`, for the parameters that take no gradients."""
    return _fingerprints({name: it for name, it in parameters_by_name(module).items() if not it.requires_grad}, None)
