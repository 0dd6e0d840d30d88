"""One process and one program for all XLA devices. The compiler splits the work and adds the collectives."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fulmen.runtime.accelerators import Accelerator
from fulmen.runtime.precision import Precision
from fulmen.runtime.recompute import check_policy, select_modules
from fulmen.runtime.xla import backend
from fulmen.runtime.xla.base import XLABase
from fulmen.runtime.xla.plugins import XLACheckpointIO, to_host
from fulmen.storage import shards
from fulmen.storage.checkpoint_io import CheckpointIO
from fulmen.utilities.apply_func import leaves
from fulmen.utilities.exceptions import MisconfigurationException, check_choice
from fulmen.utilities.types import PathLike


class XLASPMDStrategy(XLABase):
    """Splits each batch over all XLA devices; with `shard_parameters`, the parameters and optimizer state too.

    The loader's batch size is that of all devices together. `debug` has torch_xla explain each compilation.
    """

    strategy_name = "xla_spmd"
    parallel_devices: Any = None
    _mesh: Any = None

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        shard_parameters: bool = False,
        debug: bool = False,
        precision: Precision | None = None,
    ) -> None:
        backend.check_installed()
        super().__init__(accelerator, checkpoint_io, precision_plugin, precision)
        self.shard_parameters, self.debug = shard_parameters, debug

    @property
    def root_device(self) -> torch.device:
        """The one device that stands for all. Asking for it starts XLA, as Fabric needs no launch here."""
        if self._mesh is None:
            wanted = len(self.parallel_devices)
            with backend.cpu_devices(wanted):
                mesh = backend.start_spmd()
            if mesh.size() != backend.device_count():
                raise RuntimeError("strategy='xla_spmd' runs on one machine, and this is a pod. Use strategy='xla'.")
            if mesh.size() != wanted:
                raise RuntimeError(f"strategy='xla_spmd' uses all {mesh.size()} devices, not {wanted}. Ask for all.")
            self._mesh = mesh
            self._take_device()
        return torch.device("xla", 0)

    def setup_environment(self) -> None:
        self._mesh = None  # each run takes the devices anew
        super().setup_environment()

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        """Move a nested batch, and split each tensor along its first dimension if the devices divide that evenly."""
        batch = super().batch_to_device(batch, device, dataloader_idx)
        self._split_rows(batch)
        return batch

    def _split_rows(self, data: Any) -> None:
        for tensor in leaves(data):
            if tensor.is_xla and tensor.ndim and self._divides(len(tensor)):
                backend.shard(tensor, self._mesh, 0)

    def setup_module(self, module: Module) -> Module:
        for parameter in module.parameters():
            self._shard_weights(parameter)
        return module

    def load_module_state_dict(self, module: Module, state_dict: Any, strict: bool = True) -> Any:
        result = super().load_module_state_dict(module, state_dict, strict)
        XLASPMDStrategy.setup_module(self, module)
        return result

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        super().load_optimizer_state(optimizer, state)
        for parameter, values in optimizer.state.items():
            for tensor in leaves(values):
                if tensor.shape == parameter.shape:
                    self._shard_weights(tensor)

    def _shard_weights(self, tensor: Tensor) -> None:
        """Along the first dimension that the devices divide evenly. Without one, each device keeps all of it."""
        if self.shard_parameters and tensor.device.type == "xla":
            even = [index for index, size in enumerate(tensor.shape) if self._divides(size)]
            if even:
                backend.shard(tensor, self._mesh, even[0])

    def _divides(self, size: int) -> bool:
        return size >= self._mesh.size() > 1 and size % self._mesh.size() == 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mesh": None}


class XLAFSDPStrategy(XLASPMDStrategy):
    """`XLASPMDStrategy(shard_parameters=True)`, with Lightning's options. It splits every parameter.

    A module that `auto_wrap_policy` picks has its outputs split like the batch, and finishes its backward pass before
    the next begins, so that the compiler need not hold its whole parameters for longer. One process writes the
    checkpoint, so saving is sequential with or without `sequential_save`.
    """

    strategy_name = "xla_fsdp"

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Precision | None = None,
        auto_wrap_policy: Any = None,
        activation_checkpointing_policy: Any = None,
        state_dict_type: str = "full",
        sequential_save: bool = False,
    ) -> None:
        check_choice("state_dict_type", state_dict_type, ("full", "sharded"), ValueError)
        check_policy("auto_wrap_policy", auto_wrap_policy)
        check_policy("activation_checkpointing_policy", activation_checkpointing_policy)
        super().__init__(accelerator, checkpoint_io, precision, shard_parameters=True)
        self._parallel_devices, self._state_dict_type = parallel_devices, state_dict_type
        self._wrap_policy, self._recompute_policy = auto_wrap_policy, activation_checkpointing_policy
        self._undo = contextlib.ExitStack()

    def _configure_launcher(self) -> None:
        if self._state_dict_type == "sharded" and type(self.checkpoint_io) is not XLACheckpointIO:
            raise MisconfigurationException(
                f"state_dict_type='sharded' writes a folder itself, so {type(self.checkpoint_io).__name__} would go "
                "unused. Remove the plugin, or use state_dict_type='full'."
            )

    def setup_module(self, module: Module) -> Module:
        for part in select_modules(module, self._recompute_policy):
            self._undo.enter_context(backend.recomputing(part))
        for unit in select_modules(module, self._wrap_policy):
            self._undo.enter_context(unit.register_forward_hook(self._split_outputs))
            self._undo.enter_context(backend.backward_barrier(unit))
        return super().setup_module(module)

    def _split_outputs(self, unit: Module, inputs: Any, outputs: Any) -> None:
        self._split_rows(outputs)

    def teardown(self) -> None:
        self._undo.close()  # the module goes back to the host, where these hooks would fail
        super().teardown()

    def _write(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any) -> None:
        if self._state_dict_type == "full":
            super()._write(checkpoint, path, storage_options)
        elif storage_options is not None:
            raise TypeError(f"A sharded checkpoint has no use for storage_options={storage_options!r}. Leave it out.")
        else:
            shards.save(to_host(checkpoint), path, 0, self.exchange)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_undo": contextlib.ExitStack()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        XLAFSDPStrategy.__init__(self)  # for the fields that a pickle of the first release lacks
        vars(self).update(state)
