"""Which ranks read different samples. Ranks that split a model between them read the same ones, which count once."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.nn import Module

T = TypeVar("T")


class DataGroup(NamedTuple):
    """This rank, and one rank for each other share of the data. Together they see each sample once."""

    ranks: Sequence[int] = range(1)  # their global ranks, in the order of the shares
    rank: int = 0  # which share is this rank's

    @property
    def size(self) -> int:
        """The number of shares."""
        return len(self.ranks)

    def members_of(self, everyones: Sequence[T]) -> list[T]:
        """Of a list with an item from every rank of the job, those from this group."""
        return [item for rank, item in enumerate(everyones) if rank in self.ranks]


def _gather_among(members: DataGroup, tensor: Tensor, group: Any = None) -> list[Tensor]:
    from torchmetrics.utilities.distributed import gather_all_tensors

    return members.members_of(gather_all_tensors(tensor, group))


def confine_metrics(module: Module, members: DataGroup) -> list[Any]:
    """Have a module's torchmetrics objects add up only this group's states. Returns those that were changed."""
    metric_class = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    metrics: list[Any] = [it for it in module.modules() if isinstance(it, metric_class)]
    metrics = [it for it in metrics if it.dist_sync_fn is None and it.process_group is None]
    for metric in metrics:  # a function and no process group, which would keep the module from being copied
        metric.dist_sync_fn = functools.partial(_gather_among, members)
    return metrics
