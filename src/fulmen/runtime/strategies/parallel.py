"""What all strategies with several ranks share: ranks, collectives, and joining a process group."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen.runtime.accelerators import Accelerator
from fulmen.runtime.environments import ClusterEnvironment, detect_environment
from fulmen.runtime.launchers import MultiprocessingLauncher, SubprocessLauncher
from fulmen.runtime.precision import Precision
from fulmen.runtime.ranks import shutdown, transport
from fulmen.runtime.ranks.control import DEFAULT_TIMEOUT, Control
from fulmen.runtime.ranks.flags import PolledFlags
from fulmen.runtime.ranks.gather import gather_on_first
from fulmen.runtime.strategies.base import Strategy
from fulmen.runtime.strategies.data_group import DataGroup
from fulmen.storage.checkpoint_io import CheckpointIO
from fulmen.utilities.exceptions import check_choice
from fulmen.utilities.overrides import default_hook
from fulmen.utilities.rank_zero import rank_zero_only, rank_zero_warn
from fulmen.utilities.seed import reset_seed

if TYPE_CHECKING:
    from torch.distributed import ReduceOp

    from fulmen.trainer.trainer import Trainer

_SECONDS_TO_MEET = 30
_REDUCTIONS = ("mean", "avg", "sum", "product", "min", "max", "band", "bor", "bxor")


def _in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _with_rows(tensor: Tensor, rows: int) -> Tensor:
    """The tensor with its rows repeated until there are `rows`; zeros if it has none."""
    if len(tensor) == rows:
        return tensor
    if len(tensor) == 0:
        return torch.cat([tensor, tensor.new_zeros(rows, *tensor.shape[1:])])
    return tensor[torch.arange(rows, device=tensor.device) % len(tensor)]


def _shape_error(name: str, descriptions: list[Any]) -> RuntimeError:
    listed = "; ".join(f"rank {rank} has {shape} {dtype}" for rank, (shape, dtype) in enumerate(descriptions))
    return RuntimeError(f"The ranks disagree about the tensor for {name}: {listed}. See `gather_ragged`.")


class ParallelStrategy(Strategy):
    """The base of every strategy with several ranks. Its collectives use the default process group."""

    _layer_sync: Any = None

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(accelerator, checkpoint_io, precision_plugin, precision)
        self.parallel_devices = parallel_devices
        self.cluster_environment = cluster_environment

    @property
    def parallel_devices(self) -> Any:
        """One device for each rank on this machine."""
        return self._parallel_devices

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device] | None) -> None:
        self._parallel_devices = devices

    @property
    def root_device(self) -> torch.device:
        devices = self.parallel_devices
        return devices[self.local_rank if len(devices) > 1 else 0]

    @property
    def num_processes(self) -> int:
        """The number of ranks on this machine."""
        return len(self.parallel_devices or ())

    @property
    def global_rank(self) -> int:
        """This process's number in the job."""
        return self.cluster_environment.global_rank() if self.cluster_environment else 0

    @property
    def local_rank(self) -> int:
        """This process's number on its machine."""
        return self.cluster_environment.local_rank() if self.cluster_environment else 0

    @property
    def node_rank(self) -> int:
        """This machine's number."""
        return self.cluster_environment.node_rank() if self.cluster_environment else 0

    @property
    def world_size(self) -> int:
        """The number of ranks on all machines."""
        return self.cluster_environment.world_size() if self.cluster_environment else 1

    @property
    def data_group(self) -> DataGroup:
        """Every rank, unless a subclass splits the model between some."""
        return DataGroup(range(self.world_size), self.global_rank)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any] | None:
        """The arguments of the sampler that gives each rank its share, or None for no sampler."""
        group = self.data_group
        return {"num_replicas": group.size, "rank": group.rank}

    def default_environment(self) -> ClusterEnvironment | None:
        """The environment to use when none is given."""
        return detect_environment()

    def set_world_ranks(self) -> None:
        """Tell the environment the rank and size that the flags imply."""
        if self.cluster_environment is not None:
            self.cluster_environment.set_global_rank(self.node_rank * self.num_processes + self.local_rank)
            self.cluster_environment.set_world_size(self.num_nodes * self.num_processes)
        rank_zero_only.rank = self.global_rank

    def setup(self, trainer: "Trainer") -> None:
        if self._control is None:  # a subclass has made the process group itself
            self._open_control()
        if self._control is not None and self._control.watchdog is None:
            self._poll_flags(trainer)
        super().setup(trainer)

    def _poll_flags(self, trainer: Any) -> None:
        """Where no watchdog can pass flags on, exchange them in the steps that write a row of logs."""
        interval = (trainer.log_every_n_steps or 50) * trainer.accumulate_grad_batches
        self.flags = PolledFlags(self.exchange, interval, self.flags.pending)

    def on_exception(self, exception: BaseException) -> None:
        # The program may yet catch it. If this rank gets stuck instead, the watchdog's message names the cause.
        if control := self._control:
            control.error = shutdown.one_line(exception)
            is_timeout = isinstance(exception, RuntimeError) and re.search(
                "timed? ?out|in time", str(exception), re.IGNORECASE
            )
            if is_timeout and control.watchdog and (stall := control.watchdog.who_is_awaited()):
                exception.args = (f"{exception}\n{stall}", *exception.args[1:])

    def teardown(self) -> None:
        if (control := self._control) and control.watchdog:
            control.watchdog.end_run()
        if self.cluster_environment is not None:
            self.cluster_environment.teardown()
        super().teardown()

    # Collectives. Before the launch, and in the process that spawned the ranks, they act as on a single rank.

    @property
    def _control(self) -> Control | None:
        return Control.current() if self.world_size > 1 else None

    def _open_control(self, timeout: timedelta | None = None) -> None:
        if self.world_size > 1 and _in_process_group():
            control = Control.open(self.root_device, timeout)
            control.exchange(None, "the start of a run")
            control.error = None
            if control.watchdog:
                control.watchdog.begin_run(has_known_end=self.lightning_module is not None)
                self.flags.connect(control.watchdog, f"flags/{control.calls}")

    @property
    def collective_count(self) -> int:
        """Collectives so far, the program's own included. It grows whenever this rank communicates."""
        control = self._control
        return control.collective_count if control else 0

    @property
    def programs_collective_count(self) -> int:
        control = self._control
        return control.calls if control and self.is_sharded else self.collective_count

    @property
    def allows_inference_mode(self) -> bool:
        """False on gloo, whose threads cannot write to inference tensors."""
        return not (_in_process_group() and f"{self.root_device.type}:gloo" in dist.get_backend_config())

    def exchange(self, obj: Any, tag: str = "exchange") -> list[Any]:
        if control := self._control:
            return control.exchange(obj, tag)
        if self.world_size > 1 and _in_process_group():
            return Control.open(self.root_device).exchange(obj, tag)
        if type(self).broadcast is not ParallelStrategy.broadcast and not isinstance(self, ProcessGroupStrategy):
            return [self.broadcast(obj, rank) for rank in range(self.world_size)]  # a subclass's own transport
        return [obj]

    def meet(self, key: str, obj: Any = None, timeout: float | None = None) -> list[Any] | None:
        control = self._control
        if timeout is None:  # only the first rank can do anything alone, so the others wait for it however slow it is
            timeout = _SECONDS_TO_MEET if self.is_global_zero and not self.is_sharded else math.inf
        return control.meet(key, obj, timeout) if control else [obj] if self.world_size == 1 else None

    def awaited_in(self, tag: str) -> bool | None:
        return control.awaited_in(tag) if (control := self._control) else None

    def barrier(self, name: str | None = None) -> None:
        self.exchange(None, "barrier()")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._from_rank(obj, src) if _in_process_group() else obj

    def _from_rank(self, obj: Any, src: int) -> Any:
        if not 0 <= src < self.world_size:
            raise ValueError(f"broadcast(src={src}) names no rank: there are {self.world_size}.")
        return self.exchange(obj if self.global_rank == src else None, f"broadcast(src={src})")[src]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self.exchange(bool(decision), "reduce_boolean_decision()")
        return False not in decisions if all else True in decisions

    @default_hook
    def reduce(self, tensor: Any, group: Any = None, reduce_op: "ReduceOp | str | None" = "mean") -> Any:
        """Combine a tensor over the ranks, in place. `reduce_op` is a `ReduceOp` or its name; None sums.

        The mean of whole numbers does not fit in their tensor, so it is returned as a new one, of floats.
        """
        if not isinstance(tensor, Tensor) or not _in_process_group():
            return tensor
        operation = "sum" if reduce_op is None else reduce_op.lower() if isinstance(reduce_op, str) else reduce_op
        if isinstance(operation, str):
            check_choice("reduce_op", operation, _REDUCTIONS, ValueError)
        if group is None or group is dist.group.WORLD:
            descriptions = self.exchange((tuple(tensor.shape), str(tensor.dtype)), "all_reduce()")
            if len({(torch.Size(shape).numel(), dtype) for shape, dtype in descriptions}) > 1:
                raise _shape_error("all_reduce()", descriptions)
        return self._all_reduce(tensor, group, operation)

    def reduce_scalars(self, tensor: Tensor, reduce_op: str) -> Tensor:
        if getattr(self.reduce, "__func__", None) is not ParallelStrategy.reduce:  # a subclass's own transport
            return self.reduce(tensor, reduce_op=reduce_op)
        return self._all_reduce(tensor, None, reduce_op) if _in_process_group() else tensor

    def _all_reduce(self, tensor: Tensor, group: Any, operation: Any) -> Tensor:
        average = operation in ("mean", "avg") if isinstance(operation, str) else operation == dist.ReduceOp.AVG
        if average or isinstance(operation, str):
            operation = getattr(dist.ReduceOp, "SUM" if average else operation.upper())
        data = self._for_backend(tensor.detach(), group).contiguous()
        if average and data.dtype is torch.bool:  # their sum would be an "or"
            data = data.long()
        dist.all_reduce(data, operation, group)
        result = data / dist.get_world_size(group) if average else data
        tensor.detach().copy_(result)
        return tensor if result.dtype is tensor.dtype else result.to(tensor.device)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Every rank's tensor, stacked. Where first dimensions differ, the shorter tensors repeat their rows."""
        if not _in_process_group():
            return tensor
        if group is None or group is dist.group.WORLD:
            descriptions = self.exchange((tuple(tensor.shape), str(tensor.dtype)), "all_gather()")
            if len({(len(shape), shape[1:], dtype) for shape, dtype in descriptions}) > 1:
                raise _shape_error("all_gather()", descriptions)
            if len(set(descriptions)) > 1:
                rank_zero_warn(
                    "all_gather() got different numbers of rows from the ranks, and repeats rows to make them fit. "
                    "To count each row once, use `gather_ragged`."
                )
                tensor = _with_rows(tensor, max(shape[0] for shape, _ in descriptions))
        data = self._for_backend(tensor, group)
        if sync_grads:
            from torch.distributed.nn.functional import all_gather

            return torch.stack(all_gather(data.contiguous(), group or dist.group.WORLD)).to(tensor.device)
        return _gather_equal(data, group).to(tensor.device)

    def gather_ragged(self, tensor: Tensor) -> list[Tensor]:
        if not _in_process_group():
            return [tensor]
        descriptions = self.exchange((tuple(tensor.shape), tensor.dtype), "gather_ragged()")
        sizes = [torch.Size(shape).numel() for shape, _ in descriptions]
        # A rank with nothing to give often has `torch.empty(0)`, whatever dtype the others have.
        dtypes = {dtype for (_, dtype), size in zip(descriptions, sizes, strict=True) if size} or {tensor.dtype}
        if len(dtypes) > 1:
            raise _shape_error("gather_ragged()", descriptions)
        flat = self._for_backend(tensor.detach(), None).flatten().to(dtypes.pop())
        rows = _gather_equal(_with_rows(flat, max(sizes)), None).to(tensor.device)
        return [row[:size].reshape(shape) for row, size, (shape, _) in zip(rows, sizes, descriptions, strict=True)]

    def _for_backend(self, tensor: Tensor, group: Any) -> Tensor:
        """The tensor on this rank's device, if it is on the host and the backend, like NCCL, takes none from there."""
        return tensor.to(transport.device_for_backend(self.root_device, group)) if tensor.is_cpu else tensor


def _gather_equal(tensor: Tensor, group: Any) -> Tensor:
    gathered = tensor.new_empty((dist.get_world_size(group), *tensor.shape), requires_grad=False)
    if tensor.numel():
        dist.all_gather(list(gathered.unbind()), tensor.detach().contiguous(), group)
    return gathered


class ProcessGroupStrategy(ParallelStrategy):
    """One process for each device, launched if need be and joined in a `torch.distributed` process group."""

    is_distributed = True
    _start_method = "popen"
    _process_group_backend: str | None = None
    _timeout: timedelta | None = DEFAULT_TIMEOUT
    _lone_group_is_ours = False

    @property
    def process_group_backend(self) -> str | None:
        """The backend that was asked for or, once the ranks have joined, the one in use."""
        return self._process_group_backend

    def _configure_launcher(self) -> None:
        if self._start_method == "popen" or self.cluster_environment.creates_processes_externally:
            self._launcher = SubprocessLauncher(self)
            self._launcher.is_interactive_compatible = (
                self.num_processes == 1 or self.cluster_environment.creates_processes_externally
            )
        else:
            self._launcher = MultiprocessingLauncher(self, self._start_method)

    def setup_environment(self) -> None:
        super().setup_environment()
        self.setup_distributed()

    def setup_distributed(self) -> None:
        """Join the other ranks. A process group that exists already is used as it is."""
        self._setup_distributed()

    def _setup_distributed(self) -> None:
        """The name under which subclasses of Fabric's strategies, and of `ModelParallelStrategy`, override it."""
        if not self.precision_plugin.for_fabric:
            reset_seed()
        self.set_world_ranks()
        if dist.is_initialized():
            self._adopt_process_group()
        else:
            self._init_process_group()
        self._process_group_backend = self._process_group_backend or dist.get_backend()
        self._open_control(None if self._timeout == DEFAULT_TIMEOUT else self._timeout)

    def _gather_for_writer(self, tensors: dict[str, Tensor]) -> list[Any]:
        return gather_on_first(tensors, self.exchange, self.root_device)

    def release_lone_group(self) -> None:
        """Close the one-rank group of an earlier run, if it would be in the way of this one."""
        in_the_way = self.world_size > 1 or self._start_method != "popen"
        if in_the_way and self._lone_group_is_ours and dist.is_initialized() and dist.get_world_size() == 1:
            dist.destroy_process_group()

    @contextlib.contextmanager
    def _skipped_step(self, parameters: list[Any]) -> Iterator[None]:
        """Around a backward pass of zeros: if no rank had any gradient, take the zeros away again.

        The ranks that skip count themselves in the store. The exchange of gradients ends only once all ranks have
        joined it, so a count that is read after it is complete. Without a store, the zeros stay.
        """
        control: Any = self._control
        skipped_here = all(parameter.grad is None for parameter in parameters)
        key = f"skipped/{control.position()}" if skipped_here and control and control.store else None
        if key:
            control.store.add(key, 1)
        yield
        if key and self.root_device.type != "cpu":
            torch.accelerator.synchronize()
        if (skipped_here and control is None) or (key and control.store.add(key, 0) == self.world_size):
            for parameter in parameters:
                parameter.grad = None

    def _adopt_process_group(self) -> None:
        if self.world_size not in (1, dist.get_world_size()):
            raise RuntimeError(
                f"`devices` and `num_nodes` make {self.world_size} ranks, but this process is already in a group of "
                f"{dist.get_world_size()}. Use one number throughout the program."
            )
        self.cluster_environment.set_world_size(dist.get_world_size())
        self.cluster_environment.set_global_rank(dist.get_rank())
        rank_zero_only.rank = self.global_rank

    def _get_process_group_backend(self) -> str:
        return self._process_group_backend or default_backend(self.root_device)

    def _init_process_group(self) -> None:
        device, timeout, environment = self.root_device, self._timeout or DEFAULT_TIMEOUT, self.cluster_environment
        rank, size = self.global_rank, self.world_size
        if rank >= size:
            raise ValueError(
                f"The environment makes this process rank {rank}, but `devices` and `num_nodes` make only {size} ranks."
            )
        if size == 1 and hasattr(dist, "HashStore"):
            store: Any = dist.HashStore()
        else:
            os.environ.update(MASTER_ADDR=environment.main_address, MASTER_PORT=str(environment.main_port))
            store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
            store = transport.fresh_namespace(store, rank, size, timeout)
        backend = self._get_process_group_backend()
        bound = device if device.type == "cuda" and backend == "nccl" else None
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=bound)
        ProcessGroupStrategy._lone_group_is_ours = size == 1
        shutdown.at_exit(_destroy_process_group, priority=20)


def default_backend(device: torch.device) -> str:
    """torch's backend for a kind of device, or gloo in a build that lacks it, such as one for Windows without NCCL."""
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    return backend if dist.is_backend_available(backend) else "gloo"


def _destroy_process_group() -> None:
    # After a failure the other ranks may never do their part, which NCCL would wait for.
    if dist.is_initialized() and shutdown.fatal_error() is None:
        dist.destroy_process_group()
