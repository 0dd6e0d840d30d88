"""`torch.distributed`'s operations as the methods of an object that owns a group of ranks."""

import datetime
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

Result = TypeVar("Result")
Self = TypeVar("Self", bound="Collective")


class Collective(ABC):
    """Call `setup`, then `create_group`, then the operations, and last `teardown`."""

    def __init__(self) -> None:
        self._group: Any = None

    @property
    def group(self) -> Any:
        """The ranks that take part."""
        if self._group is None:
            raise RuntimeError(f"This {type(self).__name__} has no group yet. Call `create_group()`.")
        return self._group

    @classmethod
    @abstractmethod
    def is_initialized(cls) -> bool:
        """Whether the processes have joined."""

    @classmethod
    @abstractmethod
    def init_group(cls, **kwargs: Any) -> None:
        """Join the other processes."""

    @classmethod
    @abstractmethod
    def new_group(cls, **kwargs: Any) -> Any:
        """A group among the processes."""

    @classmethod
    @abstractmethod
    def destroy_group(cls, group: Any) -> None:
        """Close a group."""

    def setup(self: Self, **kwargs: Any) -> Self:
        """Join the other processes, unless that has been done."""
        if not self.is_initialized():
            self.init_group(**kwargs)
        return self

    def create_group(self: Self, **kwargs: Any) -> Self:
        """Make this object's group. Every process must call it."""
        if self._group is not None:
            raise RuntimeError(f"This {type(self).__name__} has a group already. Make another object for a second.")
        self._group = self.new_group(**kwargs)
        return self

    def teardown(self: Self) -> Self:
        """Close the group."""
        if self._group is None:
            raise RuntimeError(f"This {type(self).__name__} has no group to close.")
        self.destroy_group(self._group)
        self._group = None
        return self


def _unchanged(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    return tensor


class SingleDeviceCollective(Collective):
    """The operations for one process, which give back what they are given."""

    rank, world_size = 0, 1
    broadcast = all_reduce = reduce = recv = staticmethod(_unchanged)

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def is_initialized(cls) -> bool:
        return True

    @classmethod
    def init_group(cls, **kwargs: Any) -> None:
        pass

    @classmethod
    def new_group(cls, **kwargs: Any) -> Any:
        return object()

    @classmethod
    def destroy_group(cls, group: Any) -> None:
        pass

    def all_gather(self, tensor_list: list[Tensor], tensor: Tensor, **kwargs: Any) -> list[Tensor]:
        return [tensor]

    def gather(self, tensor: Tensor, *args: Any, **kwargs: Any) -> list[Tensor]:
        return [tensor]

    def scatter(self, tensor: Tensor, scatter_list: list[Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return scatter_list[0]

    def reduce_scatter(self, output: Tensor, input_list: list[Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return input_list[0]

    def all_to_all(
        self, output_tensor_list: list[Tensor], input_tensor_list: list[Tensor], *args: Any, **kwargs: Any
    ) -> list[Tensor]:
        return input_tensor_list

    def send(self, *args: Any, **kwargs: Any) -> None:
        pass

    barrier = send


class TorchCollective(Collective):
    """Each operation is `torch.distributed`'s, on `group`, and returns what that fills in place."""

    manages_default_group = False  # whether a `setup` joined the processes, so that a `teardown` must part them
    addr_key, port_key = "MASTER_ADDR", "MASTER_PORT"

    @property
    def group(self) -> Any:
        """The ranks that take part: all of them, until `create_group` is called."""
        if self._group is None:
            self._group = dist.GroupMember.WORLD
        return super().group

    @property
    def rank(self) -> int:
        """This process's number in the group."""
        return dist.get_rank(self.group)

    @property
    def world_size(self) -> int:
        """The size of the group."""
        return dist.get_world_size(self.group)

    @classmethod
    def is_available(cls) -> bool:
        return dist.is_available()

    @classmethod
    def is_initialized(cls) -> bool:
        return dist.is_available() and dist.is_initialized()

    @classmethod
    def init_group(cls, **kwargs: Any) -> None:
        dist.init_process_group(**kwargs)

    @classmethod
    def new_group(cls, **kwargs: Any) -> Any:
        return dist.new_group(**kwargs)

    @classmethod
    def destroy_group(cls, group: Any) -> None:
        dist.destroy_process_group(group)

    def setup(self, main_address: str | None = None, main_port: str | None = None, **kwargs: Any) -> "TorchCollective":
        if self.is_initialized():
            return self
        given = {self.addr_key: main_address, self.port_key: main_port}
        lent = {name: str(value) for name, value in given.items() if value is not None and name not in os.environ}
        os.environ.update(lent)
        try:
            self.init_group(**kwargs)
        finally:
            for name in lent:
                del os.environ[name]
        TorchCollective.manages_default_group = True
        return self

    def teardown(self) -> "TorchCollective":
        is_default = self.group is dist.GroupMember.WORLD
        if not is_default or self.manages_default_group:  # one that Fabric made is Fabric's to close
            super().teardown()
        self._group = None
        if self.manages_default_group:
            TorchCollective.manages_default_group = False
            if not is_default and dist.GroupMember.WORLD is not None:
                self.destroy_group(dist.GroupMember.WORLD)
        return self

    @classmethod
    def _convert_to_native_op(cls, op: Any) -> Any:
        if isinstance(op, (dist.ReduceOp, dist.ReduceOp.RedOpType)):
            return op
        if not isinstance(op, str) or not hasattr(dist.ReduceOp, op.upper()):
            raise ValueError(f"op={op!r} must be a `ReduceOp` or its name, such as 'sum' or 'max'.")
        return getattr(dist.ReduceOp, op.upper())

    def _fill(self, result: Result, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Result:
        """Run an operation on the group, and hand back the argument that it writes to."""
        operation(*args, **kwargs, group=self.group)
        return result

    def broadcast(self, tensor: Tensor, src: int) -> Tensor:
        return self._fill(tensor, dist.broadcast, tensor, src)

    def all_reduce(self, tensor: Tensor, op: Any = "sum") -> Tensor:
        return self._fill(tensor, dist.all_reduce, tensor, op=self._convert_to_native_op(op))

    def reduce(self, tensor: Tensor, dst: int, op: Any = "sum") -> Tensor:
        return self._fill(tensor, dist.reduce, tensor, dst, op=self._convert_to_native_op(op))

    def all_gather(self, tensor_list: list[Tensor], tensor: Tensor) -> list[Any]:
        return self._fill(tensor_list, dist.all_gather, tensor_list, tensor)

    def gather(self, tensor: Tensor, gather_list: list[Tensor], dst: int = 0) -> list[Any]:
        return self._fill(gather_list, dist.gather, tensor, gather_list, dst)

    def scatter(self, tensor: Tensor, scatter_list: list[Tensor], src: int = 0) -> Tensor:
        return self._fill(tensor, dist.scatter, tensor, scatter_list, src)

    def reduce_scatter(self, output: Tensor, input_list: list[Tensor], op: Any = "sum") -> Tensor:
        return self._fill(output, dist.reduce_scatter, output, input_list, op=self._convert_to_native_op(op))

    def all_to_all(self, output_tensor_list: list[Tensor], input_tensor_list: list[Tensor]) -> list[Any]:
        return self._fill(output_tensor_list, dist.all_to_all, output_tensor_list, input_tensor_list)

    def send(self, tensor: Tensor, dst: int, tag: int = 0) -> None:
        dist.send(tensor, dst, tag=tag, group=self.group)

    def recv(self, tensor: Tensor, src: int | None = None, tag: int = 0) -> Tensor:
        return self._fill(tensor, dist.recv, tensor, src, tag=tag)

    def all_gather_object(self, object_list: list[Any], obj: Any) -> list[Any]:
        return self._fill(object_list, dist.all_gather_object, object_list, obj)

    def broadcast_object_list(self, object_list: list[Any], src: int, device: Any = None) -> list[Any]:
        return self._fill(object_list, dist.broadcast_object_list, object_list, src, device=device)

    def gather_object(self, obj: Any, object_gather_list: list[Any], dst: int = 0) -> list[Any]:
        return self._fill(object_gather_list, dist.gather_object, obj, object_gather_list, dst)

    def scatter_object_list(
        self, scatter_object_output_list: list[Any], scatter_object_input_list: list[Any], src: int = 0
    ) -> list[Any]:
        return self._fill(
            scatter_object_output_list,
            dist.scatter_object_list,
            scatter_object_output_list,
            scatter_object_input_list,
            src,
        )

    def monitored_barrier(self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False) -> None:
        dist.monitored_barrier(timeout=timeout, wait_all_ranks=wait_all_ranks, group=self.group)

    def barrier(self, device_ids: list[int] | None = None) -> None:
        if self.group != dist.GroupMember.NON_GROUP_MEMBER:
            dist.barrier(group=self.group, device_ids=device_ids)
