"""Clipping, unscaling and applying gradients that are spread over ranks, perhaps beside plain ones.

These work on each rank's local part, and communicate on the mesh's device. torch's own functions would refuse the
mixture with plain tensors, and would hand NCCL the host tensors of offloaded shards.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from fulmen._torch.private import is_dtensor, unscale_tensors


def _local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor


def _gradients(parameters: Iterable[Tensor]) -> list[Any]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def clip_shards_by_norm(
    parameters: Iterable[Tensor], max_norm: float, norm_type: float, error_if_nonfinite: bool
) -> Tensor:
    """`clip_grad_norm_` for gradients on one device mesh or several."""
    gradients, by_layout = _gradients(parameters), defaultdict(list)
    for gradient in gradients:
        if is_dtensor(gradient) and any(placement.is_partial() for placement in gradient.placements):
            gradient = gradient.full_tensor()  # the norm of a sum does not follow from those of its terms
        layout = (gradient.device_mesh, gradient.placements) if is_dtensor(gradient) else (None, ())
        by_layout[layout].append(_local(gradient))
    norms = [_norm_over_ranks(parts, mesh, how, norm_type) for (mesh, how), parts in by_layout.items()]
    total = torch.nn.utils.get_total_norm(norms, norm_type, error_if_nonfinite)
    total = total.to(gradients[0].dtype.to_real()) if gradients else total
    factor, shards = (max_norm / (total + 1e-6)).clamp(max=1.0), [_local(gradient) for gradient in gradients]
    factors = {device: factor.to(device) for device in {shard.device for shard in shards}}
    for shard in shards:
        shard.mul_(factors[shard.device])
    return total


def _norm_over_ranks(parts: list[Tensor], mesh: Any, placements: Any, norm_type: float) -> Tensor:
    filled = [part for part in parts if part.numel()]  # the last ranks may have nothing of a small parameter
    norm = torch.nn.utils.get_total_norm(filled or [parts[0].new_zeros(1)], norm_type).double()
    for dimension, placement in enumerate(placements):
        if not placement.is_replicate():
            norms = torch.empty(mesh.size(dimension), 1, dtype=norm.dtype, device=mesh.device_type)
            dist.all_gather(list(norms), norm.to(norms.device).reshape(1), mesh.get_group(dimension))
            norm = torch.linalg.vector_norm(norms, norm_type)
    return norm


def unscale_shards(scaler: Any, optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    """`scaler.unscale_`. An overflow in any rank's shard makes all ranks skip the update."""
    gradients = _gradients(parameters)
    overflowed = unscale_tensors(scaler, optimizer, [_local(gradient) for gradient in gradients])
    for mesh in dict.fromkeys(gradient.device_mesh for gradient in gradients if is_dtensor(gradient)):
        for group in mesh.get_all_groups():
            dist.all_reduce(overflowed, dist.ReduceOp.MAX, group)


@contextlib.contextmanager
def updating_a_mixture(closure: Callable[[], Any] | None) -> Iterator[Callable[[], Any] | None]:
    """Let an optimizer's step take plain parameters for replicated ones. Yields the closure to pass to that step.

    On a GPU, optimizers update all their parameters in one operator, which otherwise refuses the mixture. The closure
    keeps torch's strict rule, since in a forward pass a plain tensor beside a sharded one is likely a mistake.
    """
    from torch.distributed.tensor.experimental import implicit_replication

    def strict_closure() -> Any:
        lenient.close()
        loss = closure()  # type: ignore[misc]
        lenient.enter_context(implicit_replication())
        return loss

    with contextlib.ExitStack() as lenient:
        lenient.enter_context(implicit_replication())
        yield closure and strict_closure
