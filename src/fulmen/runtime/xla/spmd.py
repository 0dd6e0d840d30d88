"""One process and one program for all XLA devices. The compiler splits the work and adds the collectives."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fulmen.runtime.accelerators import Accelerator
from fulmen.runtime.precision import Precision
from fulmen.runtime.xla import backend
from fulmen.runtime.xla.base import XLABase
from fulmen.storage.checkpoint_io import CheckpointIO
from fulmen.utilities.apply_func import leaves
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.rank_zero import rank_zero_warn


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
        for tensor in leaves(batch):
            if tensor.is_xla and tensor.ndim and self._divides(len(tensor)):
                backend.shard(tensor, self._mesh, 0)
        return batch

    def setup_module(self, module: Module) -> Module:
        for parameter in module.parameters():
            self._shard_weights(parameter)
        return module

    def load_module_state_dict(self, module: Module, state_dict: Any, strict: bool = True) -> Any:
        result = super().load_module_state_dict(module, state_dict, strict)
        self.setup_module(module)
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
    """Lightning's name for `XLASPMDStrategy(shard_parameters=True)`. It splits every parameter."""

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
        if activation_checkpointing_policy is not None:
            raise MisconfigurationException(
                "XLAFSDPStrategy has no activation_checkpointing_policy. Call `torch_xla.utils.checkpoint.checkpoint` "
                "in those layers' forward."
            )
        if auto_wrap_policy is not None:
            rank_zero_warn(
                f"XLAFSDPStrategy(auto_wrap_policy={auto_wrap_policy!r}) has no effect: every parameter is split, and "
                "the compiler decides when to gather it. Leave the argument out."
            )
        if state_dict_type != "full" or sequential_save:
            rank_zero_warn("XLAFSDPStrategy always writes one whole checkpoint, from its one process.")
        super().__init__(accelerator, checkpoint_io, precision, shard_parameters=True)
        self._parallel_devices = parallel_devices
