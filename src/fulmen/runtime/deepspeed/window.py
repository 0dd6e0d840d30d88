"""The gradients that an engine has added up since its last step. Its own checkpoints leave them out.

DeepSpeed has no public way to them between two steps, so this reads the buffers of each stage, as of release 0.20.
"""

from typing import Any

import torch
from torch import Tensor

# The sets in which an optimizer notes the parameters that have a gradient in this window.
_SETS = ("_offload_boundary_param_ids", "_offload_accumulated_param_ids", "_offload_unpublished_param_ids")


def is_known(engine: Any) -> bool:
    """Whether all of the window is in the buffers that we know."""
    optimizer, stage = engine.optimizer, engine.zero_optimization_stage()
    if getattr(engine, "managed_gradient_accumulation", lambda: True)():
        return False
    if stage == 3:
        return hasattr(optimizer, "grad_partitions_flat_buffers") and hasattr(optimizer, _SETS[0])
    if stage == 0:
        return not hasattr(optimizer, "fp32_groups_gradients_flat")
    has_own_type = optimizer.gradient_accumulation_dtype != optimizer.dtype
    return hasattr(optimizer, "all_grad_tensors") and not has_own_type


def gradients_in(engine: Any) -> dict[str, Tensor]:
    """This rank's part of them."""
    optimizer = engine.optimizer
    found = {f"grad/{index}": it.grad for index, it in enumerate(engine.module.parameters())}
    for group, tensors in getattr(optimizer, "all_grad_tensors", {}).items():
        found |= {f"reduced/{group}/{index}": it for index, it in enumerate(tensors or ())}
    found |= {f"host/{group}": it for group, it in enumerate(getattr(optimizer, "accumulated_grads_in_cpu", ()))}
    found |= {f"partition/{dtype}": it for dtype, it in getattr(optimizer, "grad_partitions_flat_buffers", {}).items()}
    for name in (name for name in _SETS if hasattr(optimizer, name)):
        found[name] = torch.tensor([it - _first_id(engine) for it in getattr(optimizer, name)], dtype=torch.int64)
    return {name: it for name, it in found.items() if it is not None}


def _first_id(engine: Any) -> int:
    """Stage 3 numbers parameters on from those of the earlier engines in this process."""
    return min(getattr(it, "ds_id", 0) for it in engine.module.parameters())


def put_back(engine: Any, saved: dict[str, Tensor]) -> None:
    optimizer, parameters = engine.optimizer, list(engine.module.parameters())
    buffers = {f"partition/{dtype}": it for dtype, it in getattr(optimizer, "grad_partitions_flat_buffers", {}).items()}
    for name, tensor in saved.items():
        kind, *place = name.split("/")
        if kind == "grad":
            parameters[int(place[0])].grad = tensor.to(engine.device, copy=True)
        elif kind == "reduced":
            group = optimizer.all_grad_tensors[int(place[0])] = optimizer.all_grad_tensors.get(int(place[0])) or []
            group.append(tensor.to(engine.device, copy=True))
        elif kind == "host":
            optimizer.accumulated_grads_in_cpu[int(place[0])] = tensor.clone()
        elif kind == "partition":
            buffers[name].copy_(tensor)
        else:
            getattr(optimizer, name).update((tensor + _first_id(engine)).tolist())
