"""One process that splits each batch over its GPUs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel, Module

from fulmen.runtime.accelerators import Accelerator
from fulmen.runtime.precision import Precision
from fulmen.runtime.strategies.base import Strategy
from fulmen.runtime.strategies.dp_logging import HeldLogs
from fulmen.runtime.strategies.parallel import ParallelStrategy
from fulmen.storage.checkpoint_io import CheckpointIO
from fulmen.utilities.apply_func import apply_to_collection
from fulmen.utilities.overrides import default_hook, is_overridden


class _StepAsForward(Module):
    """`DataParallel` copies the module to each GPU, so the step must be looked up on the copy."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module, self.logs = module, HeldLogs(module)  # the copies share the second

    def forward(self, step: str, *args: Any, **kwargs: Any) -> Any:
        device: Any = self.module.device
        if self.module is not self.logs.module:  # a copy, in a thread whose current device is its own
            device = torch.device("cuda", torch.cuda.current_device())
            for part in self.module.modules():
                if "_device" in vars(part):
                    vars(part)["_device"] = device
            self.logs.take_over(self.module, device.index, args[:1])
        output = getattr(self.module, step)(*args, **kwargs)
        # Only tensors with a first dimension can be gathered.
        return apply_to_collection(
            output, (Tensor, int, float), lambda x: torch.atleast_1d(torch.as_tensor(x).to(device))
        )


class DataParallelStrategy(ParallelStrategy):
    """`torch.nn.DataParallel`. It is slower than DDP, and here for programs that depend on it."""

    strategy_name = "dp"
    distributed_sampler_kwargs = None
    barrier, broadcast, all_gather = Strategy.barrier, Strategy.broadcast, Strategy.all_gather
    gather_ragged = Strategy.gather_ragged

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(accelerator, parallel_devices, None, checkpoint_io, precision_plugin, precision)

    def default_environment(self) -> None:
        return None

    def setup_module(self, module: Module) -> Module:
        return DataParallel(module, [device for device in self.parallel_devices if device.type != "cpu"])

    def _place_model(self, fitting: bool) -> None:
        self.model_to_device()
        self._steps = _StepAsForward(self.model)
        self.model = self.setup_module(self._steps)

    def _step_method(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._run_step, name)

    def _run_step(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        output = self.model(name, *args, **kwargs)
        self._steps.logs.release(self.root_device)
        # A `*_step_end` hook wants each GPU's part. Without one, the parts of a loss or a metric are averaged.
        if name == "predict_step" or is_overridden(f"{name}_end", self.lightning_module):
            return output
        return getattr(self, f"{name}_end")(output)

    def training_step_end(self, output: Any) -> Any:
        """The step's output, with the mean of the GPUs' losses."""
        if isinstance(output, dict):
            return output | {"loss": self.reduce(output["loss"])} if "loss" in output else output
        return self.reduce(output)

    def validation_step_end(self, output: Any) -> Any:
        """The mean of the GPUs' outputs."""
        return self.reduce(output)

    test_step_end = validation_step_end

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if self._hooks is not None and self._hooks.has_transfer_hooks():
            return super().batch_to_device(batch, device, dataloader_idx)
        return batch  # the wrapper sends each GPU its part

    @default_hook
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """The mean over the GPUs' parts of each tensor in a collection."""
        return apply_to_collection(tensor, Tensor, lambda parts: parts.float().mean().to(parts.dtype))

    def teardown(self) -> None:
        self.model = self.lightning_module
        super().teardown()
