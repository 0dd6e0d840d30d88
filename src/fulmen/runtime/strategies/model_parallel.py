"""Tensor parallelism and FSDP on a two-dimensional device mesh, applied by the user's own function."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch.nn import Module

from fulmen.runtime.strategies.data_group import DataGroup, confine_metrics
from fulmen.runtime.strategies.parallel import DEFAULT_TIMEOUT
from fulmen.runtime.strategies.sharded import ShardedStrategy, materialise
from fulmen.utilities.overrides import is_overridden


class ModelParallelStrategy(ShardedStrategy):
    """Builds a mesh with the dimensions "data_parallel" and "tensor_parallel"; you apply torch's parallelisms on it.

    Do that in `parallelize_fn(module, device_mesh)` for Fabric, and in the module's `configure_model`, with
    `self.device_mesh`, for the Trainer. By default data is split between machines and tensors within each.
    """

    _confined_metrics: Sequence[Any] = ()

    def __init__(
        self,
        parallelize_fn: Callable[[Module, Any], Module] | None = None,
        data_parallel_size: int | str = "auto",
        tensor_parallel_size: int | str = "auto",
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
    ) -> None:
        super().__init__()
        if parallelize_fn is not None and not callable(parallelize_fn):  # the Trainer's form begins with the sizes
            tensor_parallel_size = data_parallel_size if tensor_parallel_size == "auto" else tensor_parallel_size
            parallelize_fn, data_parallel_size = None, parallelize_fn
        self._parallelize_fn, self._sizes = parallelize_fn, (data_parallel_size, tensor_parallel_size)
        self._saves_shards = save_distributed_checkpoint
        self._process_group_backend, self._timeout = process_group_backend, timeout
        self._device_mesh: Any = None

    @property
    def device_mesh(self) -> Any:
        """The mesh of all ranks."""
        if self._device_mesh is None:
            raise RuntimeError("The device mesh exists only once the ranks are launched.")
        return self._device_mesh

    def _mesh_shape(self) -> tuple[int, int]:
        data, tensor = self._sizes
        if tensor == "auto":
            tensor = self.num_processes if data == "auto" else self.world_size // int(data)
        data = self.world_size // int(tensor) if data == "auto" else data
        if int(data) * int(tensor) != self.world_size:
            raise RuntimeError(
                f"data_parallel_size={data} times tensor_parallel_size={tensor} must be the number of ranks, "
                f"{self.world_size}."
            )
        return int(data), int(tensor)

    @property
    def data_group(self) -> DataGroup:
        """Ranks that split tensors between them all read the same data."""
        _, tensor = self._mesh_shape()
        return DataGroup(range(self.global_rank % tensor, self.world_size, tensor), self.global_rank // tensor)

    def setup_environment(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        super().setup_environment()
        if self._device_mesh is None:
            names = ("data_parallel", "tensor_parallel")
            self._device_mesh = init_device_mesh(self.root_device.type, self._mesh_shape(), mesh_dim_names=names)
        if self.lightning_module is not None:
            self.lightning_module._device_mesh = self._device_mesh

    def setup_module(self, module: Module) -> Module:
        if self._parallelize_fn is not None:
            module = self._parallelize_fn(module, self.device_mesh)
            if not isinstance(module, Module):
                raise TypeError(f"parallelize_fn must return the module, and it returned {module!r}.")
        elif self.precision_plugin.for_fabric or not is_overridden("configure_model", module):
            raise TypeError(
                "ModelParallelStrategy leaves it to you to shard the module: pass `parallelize_fn` for Fabric, or "
                "define `configure_model` for the Trainer."
            )
        materialise(module.modules(), self.root_device)
        self._move_plain_tensors(module)
        self._confine_metrics(module)
        return module

    def _place_model(self, fitting: bool) -> None:
        super()._place_model(fitting)
        self._confine_metrics(self.lightning_module)  # a module that an earlier run has sharded is not set up again

    def _confine_metrics(self, module: Module) -> None:
        if self.data_group.size < self.world_size:
            self._confined_metrics = [*self._confined_metrics, *confine_metrics(module, self.data_group)]

    def teardown(self) -> None:
        for metric in self._confined_metrics:
            metric.dist_sync_fn = None
        self._confined_metrics = ()
        super().teardown()
