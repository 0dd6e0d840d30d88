"""Checkpoints that leave out frozen weights, and hold a fingerprint of each to notice another base."""

import zlib
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from fulmen._torch.private import is_dtensor
from fulmen.runtime.state import plain_key, plain_state_dict
from fulmen.utilities.rank_zero import rank_zero_warn

KEY = "frozen_weights"
_STATES = ("state_dict", "current_model_state")  # the second is that of weight averaging
_CHUNK = 2**22


def _fingerprint(tensor: Any, dtype: torch.dtype) -> dict[str, Any]:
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


def fingerprints(module: Module) -> dict[str, Any]:
    """Those of a module's frozen parameters, by name."""
    frozen = {name: it for name, it in module.named_parameters(remove_duplicate=False) if not it.requires_grad}
    by_tensor = {it: _fingerprint(it, it.dtype) for it in dict.fromkeys(frozen.values())}
    return {plain_key(name): by_tensor[parameter] for name, parameter in frozen.items()}


def checksums(module: Module) -> dict[str, int]:
    """One for each of a module's dense parameters, to notice that they have changed."""
    usable = (
        it for it in module.named_parameters() if not is_lazy(it[1]) and not it[1].is_meta and not it[1].is_sparse
    )
    return {name: _fingerprint(it, it.dtype)["crc32"] for name, it in usable if it.numel()}


def thawed(module: Module, names: Container[str]) -> dict[str, Tensor]:
    """Host copies of those of the named parameters that now take gradients. Every rank must ask for a sharded one."""
    found = {plain_key(name): it for name, it in module.named_parameters(remove_duplicate=False) if it.requires_grad}
    chosen: dict[str, Any] = {name: it.detach() for name, it in found.items() if name in names}
    return {name: (it.full_tensor() if is_dtensor(it) else it).to("cpu", copy=True) for name, it in chosen.items()}


def put_back(checkpoint: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
    """Undo `leave_out` for these weights, which the module no longer has as they were."""
    for name in weights.keys() & checkpoint.get(KEY, {}).keys():
        del checkpoint[KEY][name]
        for key in filter(checkpoint.__contains__, _STATES):
            checkpoint[key][name] = weights[name]


def _owner(key: str, names: Mapping[str, Any]) -> str | None:
    """The parameter that a state's key belongs to. A quantised one has further keys below its name."""
    while key and key not in names:
        key = key.rpartition(".")[0]
    return key or None


def leave_out(checkpoint: dict[str, Any], module: Module, base: Mapping[str, Any]) -> None:
    """Drop the weights that still are as in `base`. One that was trained for a while, or averaged into, stays."""
    unchanged = {name: it for name, it in fingerprints(module).items() if base.get(name) == it}
    for state in filter(None, map(checkpoint.get, _STATES)):
        for key in [key for key in state if _owner(key, unchanged)]:
            del state[key]
    checkpoint[KEY] = unchanged


def fill_in(checkpoint: dict[str, Any], module: Module, path: Any, strict: bool) -> None:
    """Complete a checkpoint with the module's own frozen weights, after checking that they are the ones left out."""
    if not (left_out := checkpoint.get(KEY)):
        return
    own = plain_state_dict(module)
    present = {name: saved for name, saved in left_out.items() if name in own}
    quantised = [name for name, it in present.items() if it["dtype"].is_floating_point != own[name].is_floating_point()]
    if quantised:
        rank_zero_warn(f"{path} cannot be checked against {len(quantised)} frozen weights: only one side is quantised.")
    differing = [
        name
        for name, saved in left_out.items()
        if name not in own or (name not in quantised and _fingerprint(own[name], saved["dtype"]) != saved)
    ]
    if differing:
        names = ", ".join(differing[:8]) + ", ..." * (len(differing) > 8)
        problem = (
            f"{path} holds only trained weights, and was saved on another base than this module's. Of the frozen"
            f" weights, {len(differing)} are missing or differ: {names}."
        )
        if strict:
            raise RuntimeError(f"{problem} Load the same base first, or set `strict_loading = False` to go on anyway.")
        rank_zero_warn(problem)
    for state in (checkpoint[key] for key in _STATES if key in checkpoint):
        state.update({key: value for key, value in own.items() if _owner(key, present)})
