"""Lightning's free functions for process groups. A strategy's own collectives also check that the ranks agree."""

import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler


class DistributedSamplerWrapper(DistributedSampler):
    """Gives this rank its share of what another sampler yields."""

    def __init__(self, sampler: Any, *args: Any, **kwargs: Any) -> None:
        self.sampler = sampler
        super().__init__(range(len(sampler)), *args, **kwargs)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        drawn = list(self.sampler)
        return (drawn[position] for position in super().__iter__())

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if callable(getattr(self.sampler, "set_epoch", None)):
            self.sampler.set_epoch(epoch)


class UnrepeatedDistributedSampler(DistributedSampler):
    """A `DistributedSampler` without padding: some ranks get one sample fewer."""

    def __len__(self) -> int:
        return len(range(self.rank, len(self.dataset), self.num_replicas))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return iter(list(super().__iter__())[: len(self)])


class UnrepeatedDistributedSamplerWrapper(DistributedSamplerWrapper, UnrepeatedDistributedSampler):
    """Gives this rank its share of what another sampler yields, without padding."""


def distributed_available() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_default_process_group_backend_for_device(device: torch.device) -> str:
    return dist.Backend.default_device_backend_map.get(device.type, "gloo")


def gather_all_tensors(result: Tensor, group: Any = None) -> list[Tensor]:
    """Return every rank's tensor. Their shapes may differ."""
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, result.detach().cpu(), group)
    return [tensor.to(result.device) for tensor in gathered]


def all_gather_ddp_if_available(tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
    if not distributed_available():
        return tensor
    from torch.distributed.nn.functional import all_gather

    with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
        return torch.stack(all_gather(tensor.contiguous(), group or dist.group.WORLD))


class AllGatherGrad:
    """`AllGatherGrad.apply(tensor)` stacks every rank's tensor, and gradients flow back to each."""

    @staticmethod
    def apply(tensor: Tensor, group: Any = None) -> Tensor:
        return all_gather_ddp_if_available(tensor, group, sync_grads=True)


def sync_ddp(result: Tensor, group: Any = None, reduce_op: Any = None) -> Tensor:
    """Reduce in place: a sum unless `reduce_op` says otherwise."""
    operation = (reduce_op or "sum") if not isinstance(reduce_op, str) else reduce_op.lower()
    is_mean = isinstance(operation, str) and operation in ("mean", "avg")
    if isinstance(operation, str):
        operation = getattr(dist.ReduceOp, "SUM" if is_mean else operation.upper())
    dist.all_reduce(result, operation, group)
    return result.copy_(result / dist.get_world_size(group)) if is_mean else result


def sync_ddp_if_available(result: Tensor, group: Any = None, reduce_op: Any = None) -> Tensor:
    return sync_ddp(result, group, reduce_op) if distributed_available() else result


def is_shared_filesystem(strategy: Any, path: Any = None, timeout: int = 3) -> bool:
    """Whether every rank sees a file that rank 0 puts in `path`. Call it on all ranks."""
    if getattr(strategy, "world_size", 1) == 1:
        return True
    folder = strategy.broadcast(os.path.abspath(path or "."))
    if not strategy.reduce_boolean_decision(os.path.exists(folder), all=False):
        raise FileNotFoundError(f"No rank has {folder!r}.")
    if not strategy.reduce_boolean_decision(os.path.exists(folder)):
        return False
    folder = folder if os.path.isdir(folder) else os.path.dirname(folder)
    with tempfile.NamedTemporaryFile(dir=folder if strategy.is_global_zero else None) as probe:
        name, deadline = strategy.broadcast(probe.name), time.monotonic() + timeout
        while not os.path.exists(name) and time.monotonic() < deadline:
            time.sleep(0.05)
        return strategy.reduce_boolean_decision(os.path.exists(name))


def register_ddp_comm_hook(
    model: Any, ddp_comm_state: Any = None, ddp_comm_hook: Any = None, ddp_comm_wrapper: Any = None
) -> None:
    if ddp_comm_hook is not None:
        model.register_comm_hook(ddp_comm_state, ddp_comm_wrapper(ddp_comm_hook) if ddp_comm_wrapper else ddp_comm_hook)
