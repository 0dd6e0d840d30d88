"""Data parallelism on XLA: a replica of the module on each device, with gradients averaged in the step's graph."""

import contextlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fulmen._torch.private import after_backward
from fulmen.runtime.accelerators import Accelerator
from fulmen.runtime.environments import ClusterEnvironment
from fulmen.runtime.precision import Precision
from fulmen.runtime.strategies.parallel import ParallelStrategy
from fulmen.runtime.xla import backend, collectives
from fulmen.runtime.xla.base import XLABase
from fulmen.runtime.xla.launcher import XLALauncher
from fulmen.runtime.xla.loader import device_loader
from fulmen.runtime.xla.plugins import XLAEnvironment
from fulmen.storage.checkpoint_io import CheckpointIO
from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.exceptions import MisconfigurationException, check_choice
from fulmen.utilities.overrides import default_hook
from fulmen.utilities.seed import reset_seed

if TYPE_CHECKING:
    from torch.distributed import ReduceOp

    from fulmen.trainer.trainer import Trainer


class _GradientAverager:
    """Averages a module's gradients as each backward pass ends, so that hooks and clipping see the average."""

    def __init__(self, module: Module, world_size: int) -> None:
        self.module, self.world_size = module, world_size
        self.enabled, self._is_queued = True, False
        self._changed: set[int] = set()
        for parameter in module.parameters():
            if parameter.is_floating_point() or parameter.is_complex():
                trains = parameter.requires_grad  # a frozen one takes no hook, but may be thawed later
                parameter.requires_grad_().register_post_accumulate_grad_hook(self._note)
                parameter.requires_grad_(trains)

    def _note(self, parameter: Parameter) -> None:
        self._changed.add(id(parameter))
        if self.enabled and not self._is_queued:
            self._is_queued = True
            after_backward(self.average)

    def average(self) -> None:
        parameters = enumerate(self.module.parameters())
        gradients = {index: it.grad for index, it in parameters if id(it) in self._changed and it.grad is not None}
        self._changed, self._is_queued = set(), False
        if gradients:
            what = f"the exchange of {len(gradients)} gradients"
            collectives.sum_over_replicas(list(gradients.values()), what, 1 / self.world_size, names=list(gradients))


class XLAStrategy(XLABase, ParallelStrategy):
    """A replica on each XLA device. With `sync_module_states`, all start from the first one's weights.

    `debug` has torch_xla explain each compilation.
    """

    strategy_name = "xla"
    pads_evaluation = True  # shards of unequal length would be compiled apart
    collective_count: Any = 0

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        debug: bool = False,
        sync_module_states: bool = True,
        precision: Precision | None = None,
    ) -> None:
        backend.check_installed()
        super().__init__(accelerator, parallel_devices, None, checkpoint_io, precision_plugin, precision)
        self.debug, self._sync_module_states = debug, sync_module_states
        self._device: torch.device | None = None
        self._averagers: list[_GradientAverager] = []
        self._samplers_seeded, self._has_failed = 0, False

    @property
    def root_device(self) -> torch.device:
        if self._device is None:
            raise RuntimeError(
                "XLA replicas have no device before their launch. Use it in a hook, or in the function that you pass "
                "to `fabric.launch`."
            )
        return self._device

    @property
    def is_distributed(self) -> bool:
        """Whether this is one of several running replicas."""
        return self._device is not None and self.world_size > 1

    @property
    def is_fitting(self) -> bool:
        """Whether the run is a Trainer's fit, which saves a checkpoint when it is told to stop."""
        return self.lightning_module is not None and self.lightning_module.trainer.state.fn == "fit"

    # Setting up

    def default_environment(self) -> ClusterEnvironment:
        return XLAEnvironment()

    def set_world_ranks(self) -> None:
        if not isinstance(self.cluster_environment, XLAEnvironment):
            name = type(self.cluster_environment).__name__
            raise MisconfigurationException(f"XLA replicas get their ranks from torch_xla. Leave the {name} out.")
        self.cluster_environment.expect(self.num_nodes * self.num_processes)

    def _configure_launcher(self) -> None:
        if self._layer_sync is not None:
            raise MisconfigurationException(
                "XLA replicas cannot sync batch norm. Use strategy='xla_spmd', whose layers see the whole batch."
            )
        self._launcher = XLALauncher(self)

    def join(self) -> None:
        """Become the replica that the calling thread was launched as."""
        self._device = self._take_device()
        self.cluster_environment.join()

    def setup_environment(self) -> None:
        if self.world_size == 1:  # runs in the caller
            index = self.parallel_devices[0].index
            with backend.cpu_devices(index + 1):
                self._device = self._take_device(index)
        super().setup_environment()
        if not self.precision.for_fabric:
            reset_seed()

    def tensor_init_context(self, empty_init: bool | None = None) -> AbstractContextManager:  # type: ignore[override]
        """Before the launch, tensors are made on the CPU."""
        launched = self._device is not None
        return super().tensor_init_context(empty_init) if launched else self.precision.tensor_init_context()

    def setup(self, trainer: "Trainer") -> None:
        if self.is_distributed:
            self._poll_flags(trainer)
        super().setup(trainer)

    def setup_module(self, module: Module) -> Module:
        if not self.is_distributed:
            return module
        if self._sync_module_states:
            tensors = (*module.parameters(), *module.buffers())
            collectives.copy_from_first([it for it in tensors if it.device.type == "xla"])
        self._averagers.append(_GradientAverager(module, self.world_size))
        metric_class = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        for metric in module.modules():
            if isinstance(metric, metric_class) and metric.dist_sync_fn is None:  # it would look for a process group
                vars(metric).update(
                    dist_sync_fn=collectives.gather_ragged, distributed_available_fn=backend.has_started
                )
        return module

    def process_dataloader(self, dataloader: object) -> Any:
        # Each replica takes its stride of what the user's sampler draws. Threads that drew from the one global
        # generator would each get other draws, and so overlapping shares.
        sampler = getattr(getattr(dataloader, "batch_sampler", None), "sampler", getattr(dataloader, "sampler", None))
        source = getattr(sampler, "source", None)
        if self.is_distributed and source is not None and getattr(source, "generator", False) is None:
            source.generator = torch.Generator().manual_seed(getattr(sampler, "seed", 0) + self._samplers_seeded)
            self._samplers_seeded += 1
        return device_loader(dataloader, self, may_copy_ahead=True)

    # Steps

    @contextlib.contextmanager
    def no_backward_sync(self, module: Module) -> Iterator[None]:  # type: ignore[override]
        paused = [it for it in self._averagers if it.enabled and it.module is module]
        for averager in paused:
            averager.enabled = False
        try:
            yield
        finally:
            for averager in paused:
                averager.enabled = True

    def sync_gradients(self) -> None:
        for averager in self._averagers:
            if averager.enabled:
                averager.average()

    backward_without_loss = sync_gradients

    def sync_buffers(self) -> None:
        if self.is_distributed:
            collectives.copy_from_first(list(self.lightning_module.buffers()))

    def on_exception(self, exception: BaseException) -> None:
        self._has_failed = True

    # Collectives

    def exchange(self, obj: Any, tag: str = "exchange") -> list[Any]:
        if not self.is_distributed:
            return [obj]
        self.collective_count += 1
        return collectives.exchange(obj, tag)

    def meet(self, key: str, obj: Any = None, timeout: float | None = None) -> list[Any] | None:
        """Nothing can tell whether the other replicas will come, so all must, unless this one has failed."""
        if self.world_size > 1 and (self._has_failed or not self.is_distributed):
            return None
        return self.exchange(obj, key)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if not self.is_distributed:
            return obj
        received = self._from_rank(obj, src)
        return move_data_to_device(received, obj.device) if isinstance(obj, Tensor) else received

    @contextlib.contextmanager
    def _collective(self, name: str, tensor: Tensor, group: Any) -> Iterator[None]:
        """Within a step, a collective joins the step's graph. Elsewhere it runs now, lest one replica run it alone."""
        if group is not None:
            raise ValueError(f"On XLA, {name} always includes every replica. Leave group={group!r} out.")
        is_lazy = self._in_step or (tensor.requires_grad and torch.is_grad_enabled())
        if not is_lazy and len(set(kinds := self.exchange((tuple(tensor.shape), str(tensor.dtype)), name))) > 1:
            raise RuntimeError(f"The replicas disagree about the tensor for {name}: {kinds}. See `gather_ragged`.")
        self.collective_count += 1
        yield
        if not is_lazy:
            backend.end_graph()

    @default_hook
    def reduce(self, tensor: Any, group: Any = None, reduce_op: "ReduceOp | str | None" = "mean") -> Any:
        """Sum or average a tensor over the replicas, in place. `reduce_op` is a `ReduceOp` or its name; None sums."""
        operation = "sum" if reduce_op is None else str(getattr(reduce_op, "name", reduce_op)).lower()
        check_choice("On XLA, reduce_op", operation, ("sum", "mean", "avg"), ValueError)
        if not self.is_distributed:
            return tensor
        tensor = tensor if isinstance(tensor, Tensor) else torch.tensor(tensor, device=self.root_device)
        with self._collective("all_reduce()", tensor, group), torch.no_grad():
            total = tensor.detach().to(self.root_device).clone()
            collectives.sum_over_replicas([total], "all_reduce()")
            result = total if operation == "sum" else total / self.world_size
            tensor.detach().copy_(result)
        return tensor if result.dtype is tensor.dtype else result.to(tensor.device)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Every replica's tensor, stacked along a new first dimension."""
        if not self.is_distributed:
            return tensor
        with self._collective("all_gather()", tensor, group):
            gathered = collectives.AllGather.apply((tensor if sync_grads else tensor.detach()).to(self.root_device))
        return gathered.to(tensor.device)

    def gather_ragged(self, tensor: Tensor) -> list[Tensor]:
        self.collective_count += self.is_distributed
        return collectives.gather_ragged(tensor) if self.is_distributed else [tensor]


TPUSpawnStrategy = XLAStrategy
