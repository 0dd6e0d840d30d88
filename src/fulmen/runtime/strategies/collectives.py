"""How ranks talk to each other, in the form for one process. `ParallelStrategy` overrides it for several."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from fulmen.runtime.strategies.data_group import DataGroup
from fulmen.utilities.overrides import default_hook

if TYPE_CHECKING:
    from torch.distributed import ReduceOp


class Collectives:
    """The part of `Strategy` that communicates."""

    @property
    def data_group(self) -> DataGroup:
        """The ranks that read different samples. Samplers share the data out among them, and metrics add them up."""
        return DataGroup()

    @property
    def programs_collective_count(self) -> int:
        """A count that grows when a step communicates of its own accord, and not when a sharded layer does."""
        return 0

    def barrier(self, name: str | None = None) -> None:
        """Wait for every rank."""

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Rank `src`'s object, on every rank."""
        return obj

    def exchange(self, obj: Any, tag: str = "exchange") -> list[Any]:
        """Every rank's picklable object, in rank order. Ranks that give different tags get an error."""
        return [obj]

    def meet(self, key: str, obj: Any = None, timeout: float | None = None) -> list[Any] | None:
        """Like `exchange` if every rank calls it with this key. If one does not, the callers get None."""
        return [obj]

    def _gather_for_writer(self, tensors: dict[str, Tensor]) -> list[Any]:
        """Every rank's host tensors, on each rank that writes checkpoints. Another may get None for all but its own."""
        return self.exchange(tensors, "saving gradients")

    def awaited_in(self, tag: str) -> bool | None:
        """Whether other ranks' next collective is the exchange with this tag. None if no rank can say."""
        return None

    @default_hook
    def reduce(self, tensor: Any, group: Any = None, reduce_op: "ReduceOp | str | None" = "mean") -> Any:
        """Combine a tensor over the ranks."""
        return tensor

    def reduce_scalars(self, tensor: Tensor, reduce_op: str) -> Tensor:
        """`reduce` over all ranks, for a tensor that has the same shape on each. The ranks do not compare shapes."""
        return self.reduce(tensor, reduce_op=reduce_op)

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Fabric's name for `reduce`."""
        return self.reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Every rank's tensor, stacked along a new first dimension. One device adds no dimension."""
        return tensor

    def gather_ragged(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor, whatever their shapes, in rank order."""
        return [tensor]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Whether all ranks say yes; with `all=False`, whether any does."""
        return decision
