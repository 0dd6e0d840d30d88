"""What every XLA strategy does, and the one for a single device.

XLA tensors are lazy: operations are traced until the graph is ended, which compiles it once for each distinct graph
and starts it. These strategies end the graph once a batch, and read nothing back themselves.
"""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from fulmen._torch.private import tensor_tables
from fulmen.runtime.accelerators import Accelerator
from fulmen.runtime.precision import Precision
from fulmen.runtime.registry import Registry
from fulmen.runtime.state import following_parameters
from fulmen.runtime.strategies.base import SingleDeviceStrategy, Strategy
from fulmen.runtime.xla import backend, register_xla_strategies
from fulmen.runtime.xla.accelerator import XLAAccelerator
from fulmen.runtime.xla.loader import device_loader
from fulmen.runtime.xla.plugins import XLACheckpointIO, XLAPrecision, to_host
from fulmen.storage.checkpoint_io import CheckpointIO
from fulmen.utilities.types import PathLike


@contextlib.contextmanager
def keeping_ties(module: Module) -> Iterator[None]:
    """A move to or from XLA makes a new tensor for each use of a shared one. Share them again."""
    uses = defaultdict(list)
    for owner in module.modules():
        for table in tensor_tables(owner):
            for name, tensor in table.items():
                if tensor is not None:
                    uses[id(tensor)].append((table, name))
    yield
    for (first_table, first_name), *others in uses.values():
        for table, name in others:
            table[name] = first_table[first_name]  # type: ignore[assignment]


class XLABase(Strategy):
    """The base of the XLA strategies."""

    default_checkpoint_io = XLACheckpointIO
    _default_precision = XLAPrecision
    allows_inference_mode: Any = False  # lazy tensors need the version counters that it leaves out
    runs_on_xla = True
    debug = False
    _has_set_debug = False
    _in_step = False
    _batch_has_ended = False

    @classmethod
    def register_strategies(cls, strategy_registry: Registry) -> None:
        register_xla_strategies(strategy_registry, cls)

    def _take_device(self, index: int | None = None) -> torch.device:
        if self.debug and "PT_XLA_DEBUG" not in os.environ:  # torch_xla reads it once, before its first graph
            os.environ["PT_XLA_DEBUG"], self._has_set_debug = "1", True
        return backend.take_device(index)

    def module_to_device(self, module: Module) -> None:
        with keeping_ties(module):
            module.to(self.root_device)

    def _place_model(self, fitting: bool) -> None:
        self.model_to_device()
        self.model = self.setup_module(self.model)

    def process_dataloader(self, dataloader: object) -> Any:
        """Only the loader can tell where the steps of Fabric's evaluation and accumulation end."""
        return device_loader(dataloader, self, may_copy_ahead=False) if self.precision.for_fabric else dataloader

    def teardown(self) -> None:
        module = self.lightning_module
        if module is not None and any(it.is_xla for it in (*module.parameters(), *module.buffers())):
            backend.end_graph()  # or each tensor would be computed by a graph of its own
            module._device = torch.device("cpu")  # or the move would probe XLA, with one more compilation
            with following_parameters(module, self.optimizers), keeping_ties(module):
                for optimizer in self.optimizers:
                    optimizer.state.update({key: to_host(state) for key, state in optimizer.state.items()})
                module._apply(lambda tensor: backend.read(tensor) if tensor.is_xla else tensor)
        super().teardown()
        if self._has_set_debug:
            os.environ.pop("PT_XLA_DEBUG", None)
            self._has_set_debug = False

    # Where graphs end

    def _end_step(self) -> None:
        backend.end_graph()
        self._batch_has_ended = True

    def end_of_batch(self) -> None:
        """End the graph, unless the batch's step has. What followed that step then joins the next graph."""
        if not self._batch_has_ended:
            backend.end_graph()
        self._batch_has_ended = False

    def _step_method(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._run_step, name, super()._step_method(name))

    def _run_step(self, name: str, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._in_step = True
        try:
            output = step(*args, **kwargs)
        finally:
            self._in_step = False
        if name != "training_step" or not self.lightning_module.automatic_optimization:
            self._end_step()
        return output

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:  # type: ignore[override]
        with self.no_backward_sync(self.model):
            yield
        if not self._in_step:  # a batch that only accumulates
            self._end_step()

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, model: Module | None = None, **kwargs: Any
    ) -> Any:
        result = super().optimizer_step(optimizer, closure, model, **kwargs)
        if not self._in_step:  # as it is in manual optimization, where the whole step is one graph
            self._end_step()
        return result

    # Files

    def _write(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any) -> None:
        """Every machine keeps a copy, as those of a pod need not share a disk."""
        if backend.has_started():  # the caller of replicas must stay able to launch them again
            backend.end_graph()  # on every replica, since the graph may hold a collective
        if self.local_rank == 0:
            self.checkpoint_io.save_checkpoint(to_host(checkpoint), path, storage_options=storage_options)

    def remove_checkpoint(self, filepath: PathLike) -> None:
        """Delete a checkpoint, on the first replica of each machine."""
        if self.local_rank == 0:
            self.checkpoint_io.remove_checkpoint(filepath)


class SingleDeviceXLAStrategy(XLABase, SingleDeviceStrategy):
    """One XLA device, given by its index, in the calling process. `debug` has torch_xla explain each compilation."""

    strategy_name = "single_xla"
    _is_taken = False

    def __init__(
        self,
        device: str | int | torch.device = 0,
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        debug: bool = False,
        precision: Precision | None = None,
    ) -> None:
        backend.check_installed()
        named = torch.device("xla", device) if isinstance(device, int) else torch.device(device)
        if named.type != "xla":
            raise ValueError(f"{type(self).__name__} takes an XLA device or its index, not device={device!r}.")
        super().__init__(torch.device("xla", named.index or 0), accelerator, checkpoint_io, precision_plugin, precision)
        self.debug = debug

    @property
    def parallel_devices(self) -> Any:
        return [self._root_device]

    @property
    def root_device(self) -> torch.device:
        """The device. Asking for it starts XLA, as Fabric needs no launch for one device."""
        if not self._is_taken:
            index = self._root_device.index
            with backend.cpu_devices(max(index + 1, XLAAccelerator.auto_device_count())):
                present = backend.device_count()
            if index >= present:
                raise RuntimeError(f"There is no device {self._root_device}: XLA has started here with {present}.")
            self._take_device(index)
            self._is_taken = True
        return self._root_device

    def setup_environment(self) -> None:
        self._is_taken = False  # another run may have chosen another device since
        super().setup_environment()


SingleTPUStrategy = SingleDeviceXLAStrategy
