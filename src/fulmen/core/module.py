"""The module that users subclass: a network, its steps and its optimizers."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fulmen._torch.shortcuts import zero_grad
from fulmen.core import export
from fulmen.core.device import DeviceDtypeModuleMixin
from fulmen.core.hooks import CheckpointHooks, DataHooks, Hooks19, ModelHooks
from fulmen.core.hparams import HyperparametersMixin
from fulmen.core.loading import class_only, load_from_checkpoint
from fulmen.core.logging import LoggingMixin
from fulmen.core.optimizer import LightningOptimizer
from fulmen.data.splitting import split_rows
from fulmen.utilities.apply_func import apply_to_collection
from fulmen.utilities.exceptions import MisconfigurationException, check_choice
from fulmen.utilities.overrides import default_hook, is_overridden
from fulmen.utilities.rank_zero import rank_zero_warn
from fulmen.utilities.types import MAP_LOCATION

if TYPE_CHECKING:
    from typing_extensions import Self

    from fulmen.loggers.logger import Logger
    from fulmen.trainer.trainer import Trainer


class NotAttachedError(RuntimeError, AttributeError):
    """An AttributeError too, so that `hasattr` and tools that walk attributes pass over it."""


def _one_setting(name: str, given: Any, flag: Any) -> Any:
    if given is not None and flag is not None and flag != given:
        raise MisconfigurationException(f"`clip_gradients` got {name}={given!r} and the Trainer {flag!r}. Set one.")
    return flag if given is None else given


class LightningModule(  # type: ignore[misc]
    DeviceDtypeModuleMixin, HyperparametersMixin, LoggingMixin, ModelHooks, DataHooks, CheckpointHooks, Hooks19
):
    """A `torch.nn.Module` that also says how it is trained: define `training_step` and `configure_optimizers`."""

    _declares_hooks = True
    _compiler_ctx = None  # finetuning-scheduler reads it; we compile for the length of a run, and leave no mark
    __jit_unused_properties__: ClassVar[list[str]] = """automatic_optimization current_epoch device device_mesh dtype
    example_input_array fabric global_rank global_step hparams hparams_initial local_rank logger loggers on_gpu
    strict_loading trainer _current_fx_name""".split()  # noqa: SIM905
    CHECKPOINT_HYPER_PARAMS_KEY = "hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "hparams_type"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        HyperparametersMixin.__init__(self)  # `torch.nn.Module` does not pass the call on
        self._trainer: Any = None
        self._fabric: Any = None
        self._fabric_optimizers: list[Any] = []
        self._device_mesh: Any = None
        self._example_input_array: Any = None
        self._automatic_optimization = True
        self._strict_loading: bool | None = None
        self._param_requires_grad_state: dict[Any, bool] = {}

    # What a subclass defines

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(batch, batch_idx)`. Returns the loss, a dict with a "loss", or None to skip the batch."""
        rank_zero_warn(f"{type(self).__name__} defines no `training_step`.")

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(batch, batch_idx)`, and `dataloader_idx` if there are several loaders."""

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(batch, batch_idx)`, and `dataloader_idx` if there are several loaders."""

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(batch, batch_idx)` and returns predictions. By default it calls `forward` on the batch."""
        return self(kwargs["batch"] if "batch" in kwargs else args[0])

    def configure_optimizers(self) -> Any:
        """Return an optimizer, several, `(optimizers, schedulers)`, or dicts with "optimizer" and "lr_scheduler"."""
        rank_zero_warn(f"{type(self).__name__} defines no `configure_optimizers`.")

    def configure_callbacks(self) -> Any:
        """Return callbacks that this module needs. They replace the Trainer's of the same type."""
        return []

    # The parts of an automatic optimization step. The extra arguments are those that Lightning 1.9 passes.

    @default_hook
    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Optimizer | LightningOptimizer, *args: Any, **kwargs: Any
    ) -> None:
        """Step the optimizer with `optimizer_closure`, which runs the training step and the backward pass."""
        given = args[1:] if args and isinstance(args[0], int) else args
        optimizer.step(closure=given[0] if given else kwargs.get("optimizer_closure"))

    @default_hook
    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer, optimizer_idx: int = 0) -> None:
        """Clear the gradients."""
        zero_grad(optimizer)

    @default_hook
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Compute the gradients."""
        if args[1:] and isinstance(args[0], Optimizer | None) and type(args[1]) in (int, type(None)):
            args = args[2:]
        if self._fabric is not None:
            self._fabric.backward(loss, *args, **kwargs)
        else:
            loss.backward(*args, **kwargs)

    def _call_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """How the precision plugin calls `backward`: through the Trainer, which adapts 1.9's signature."""
        backward = self.backward if self._trainer is None else self._trainer._context.hooks.find(self, "backward")
        backward(loss, *args, **kwargs)

    @default_hook
    def configure_gradient_clipping(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """Clip by `gradient_clip_val` and `gradient_clip_algorithm`, which are the Trainer's flags."""
        if args or "optimizer_idx" in kwargs:
            kwargs.pop("optimizer_idx", None)
            args = args[1:] if len(args) == 3 or "gradient_clip_val" in kwargs else args
        self.clip_gradients(optimizer, *args, **kwargs)

    def split_batch(self, batch: Any, micro_batch_size: int) -> list[Any]:
        """Under `Trainer(micro_batch_size=...)`: the parts of a batch, each of at most that many rows."""
        return split_rows(batch, micro_batch_size)

    def lr_scheduler_step(self, scheduler: LRScheduler, metric: Any, *args: Any) -> None:
        """Step a scheduler, with the monitored value if it has one."""
        metric = args[0] if args else metric
        scheduler.step() if metric is None else scheduler.step(metric)

    # Manual optimization

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimizer, or a list if there are several. Only the wrapped ones handle precision and count steps."""
        if self._fabric is not None:
            found = self._fabric_optimizers
        else:
            trainer = self.trainer
            found = trainer._wrapped_optimizers() if use_pl_optimizer else trainer.optimizers
        return found[0] if len(found) == 1 else found

    def lr_schedulers(self) -> Any:
        """The scheduler, a list if there are several, or None."""
        found = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        return found[0] if len(found) == 1 else found or None

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Use in place of `loss.backward()`, so that scaling, gradient exchange and the hooks happen."""
        if self._fabric is not None:
            self._fabric.backward(loss, *args, **kwargs)
        elif self.automatic_optimization:
            raise MisconfigurationException("`manual_backward` needs `self.automatic_optimization = False`.")
        else:
            self.trainer._manual_backward(loss, *args, **kwargs)

    @default_hook
    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip by "norm" or by "value". What is left out comes from the Trainer's flags."""
        if self._fabric is not None:
            kind = "clip_val" if gradient_clip_algorithm == "value" else "max_norm"
            self._fabric.clip_gradients(self, optimizer, **{kind: gradient_clip_val})
            return
        trainer = self.trainer
        value, algorithm = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
        if gradient_clip_val is not value or gradient_clip_algorithm is not algorithm:
            value = _one_setting("gradient_clip_val", gradient_clip_val, value)
            algorithm = _one_setting("gradient_clip_algorithm", gradient_clip_algorithm, algorithm)
        if value is None:
            return
        if not isinstance(value, (int, float)):
            raise TypeError(f"gradient_clip_val={value!r} must be a number.")
        if algorithm:
            check_choice("gradient_clip_algorithm", algorithm := algorithm.lower(), ("norm", "value"))
        strategy, optimizer = trainer.strategy, getattr(optimizer, "_optimizer", optimizer)
        strategy.precision_plugin.unscale_gradients(optimizer)
        strategy.clip_gradients(optimizer, value, algorithm or "norm")

    def toggle_optimizer(self, optimizer: Optimizer | LightningOptimizer, optimizer_idx: int | None = None) -> None:
        """Turn off gradients for the parameters that only other optimizers update, until `untoggle_optimizer`."""
        own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        groups = [group for other in self._fabric_optimizers or self.trainer.optimizers for group in other.param_groups]
        others = {it: it.requires_grad for group in groups for it in group["params"] if it not in own}
        for parameter in others:
            parameter.requires_grad = False
        self._param_requires_grad_state = others

    def untoggle_optimizer(
        self, optimizer: Optimizer | LightningOptimizer | None = None, optimizer_idx: int | None = None
    ) -> None:
        """Undo `toggle_optimizer`."""
        for parameter, required in self._param_requires_grad_state.items():
            parameter.requires_grad = required
        self._param_requires_grad_state = {}

    @contextlib.contextmanager
    def toggled_optimizer(self, optimizer: Optimizer | LightningOptimizer) -> Iterator[None]:
        """`toggle_optimizer` for the length of a block."""
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    # The run that the module is part of

    @property
    def trainer(self) -> Trainer:
        """The Trainer that runs this module, or its Fabric."""
        runner = self._trainer if self._fabric is None else self._fabric
        if runner is None:
            raise NotAttachedError(f"{type(self).__name__} has no Trainer until one runs it.")
        return runner

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        self._share("_trainer", trainer)

    @property
    def fabric(self) -> Any:
        """The Fabric that set this module up, if one did."""
        return self._fabric

    @fabric.setter
    def fabric(self, fabric: Any) -> None:
        self._share("_fabric", fabric)

    def _share(self, name: str, runner: Any) -> None:
        for module in self.modules():
            if isinstance(module, LightningModule):
                setattr(module, name, runner)

    def __getattr__(self, name: str) -> Any:
        if name == "trainer":  # `torch.nn.Module` would report the property itself as missing
            return LightningModule.trainer.fget(self)  # type: ignore[attr-defined]
        return super().__getattr__(name)

    @property
    def current_epoch(self) -> int:
        """The Trainer's epoch, or 0."""
        return 0 if self._trainer is None else self._trainer.current_epoch

    @property
    def global_step(self) -> int:
        """The optimizer steps taken so far, or 0."""
        return 0 if self._trainer is None else self._trainer.global_step

    @property
    def global_rank(self) -> int:
        """This process's number in the whole job."""
        return getattr(self._fabric or self._trainer, "global_rank", 0)

    @property
    def local_rank(self) -> int:
        """This process's number on its machine."""
        return getattr(self._fabric or self._trainer, "local_rank", 0)

    @property
    def loggers(self) -> list[Logger]:
        """The Trainer's loggers."""
        return getattr(self._fabric or self._trainer, "loggers", [])

    @property
    def logger(self) -> Logger | None:
        """The first logger, or None."""
        return next(iter(self.loggers), None)

    @property
    def on_gpu(self) -> bool:
        """Whether the module is on a CUDA device."""
        return self.device.type == "cuda"

    @property
    def device_mesh(self) -> Any:
        """The mesh of `ModelParallelStrategy`, for use in `configure_model`."""
        return self._device_mesh

    @property
    def _current_fx_name(self) -> str | None:
        return None if self._trainer is None else self._trainer._context.hooks.current

    @_current_fx_name.setter
    def _current_fx_name(self, name: str | None) -> None:
        if self._trainer is not None:
            self._trainer._context.hooks.log_as(name)

    @property
    def automatic_optimization(self) -> bool:
        """Set to False to call `manual_backward` and step the optimizers yourself."""
        return self._automatic_optimization

    @automatic_optimization.setter
    def automatic_optimization(self, automatic: bool) -> None:
        self._automatic_optimization = automatic

    @property
    def strict_loading(self) -> bool:
        """Set to False to load checkpoints whose keys differ from the module's."""
        return self._strict_loading is not False

    @strict_loading.setter
    def strict_loading(self, strict: bool) -> None:
        self._strict_loading = strict

    @property
    def example_input_array(self) -> Any:
        """An input for `forward`, used by the summary and by exports. A tuple or dict is spread over its arguments."""
        return self._example_input_array

    @example_input_array.setter
    def example_input_array(self, example: Any) -> None:
        self._example_input_array = example

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on rank 0 only, without breaking the progress bar."""
        bar = getattr(self._trainer, "progress_bar_callback", None)
        if self.global_rank == 0:
            (bar.print if bar is not None and getattr(bar, "is_enabled", False) else print)(*args, **kwargs)

    def all_gather(self, data: Tensor | dict | list | tuple, group: Any = None, sync_grads: bool = False) -> Any:
        """Each tensor or number in `data` from every rank, stacked along a new first dimension."""
        gather = self.trainer.strategy.all_gather

        def gathered(value: Any) -> Tensor:
            return gather(torch.as_tensor(value, device=self.device), group=group, sync_grads=sync_grads)

        arrays = getattr(sys.modules.get("numpy"), "ndarray", Tensor)
        return apply_to_collection(data, (Tensor, int, float, arrays), gathered)

    def _on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        return self._batch_hook("on_before_batch_transfer")(batch, dataloader_idx)

    def _apply_batch_transfer_handler(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        batch = self._batch_hook("transfer_batch_to_device")(batch, device or self.device, dataloader_idx)
        return self._batch_hook("on_after_batch_transfer")(batch, dataloader_idx)

    def _batch_hook(self, name: str) -> Callable[..., Any]:
        datamodule = None if self._trainer is None else self._trainer._context.hooks.datamodule
        return getattr(datamodule if is_overridden(name, datamodule) else self, name)

    # Weights

    def freeze(self) -> Self:
        """Turn off all gradients, and switch to eval mode."""
        return self.requires_grad_(False).eval()

    def unfreeze(self) -> Self:
        """Turn on all gradients, and switch to train mode."""
        return self.requires_grad_(True).train()

    @class_only
    def load_from_checkpoint(
        cls,
        checkpoint_path: str | Path | IO,
        map_location: MAP_LOCATION = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Build the module from a checkpoint's hyperparameters, or those of `hparams_file`, and load its weights.

        `kwargs` override saved arguments. No code from the file runs unless `weights_only` is False.
        """
        return load_from_checkpoint(cls, checkpoint_path, map_location, hparams_file, strict, weights_only, kwargs)

    def to_onnx(self, file_path: str | Path | BytesIO | None = None, input_sample: Any = None, **kwargs: Any) -> Any:
        """Export with `torch.onnx.export`, which gets `kwargs`."""
        return export.to_onnx(self, file_path, input_sample, kwargs)

    def to_torchscript(
        self,
        file_path: str | Path | None = None,
        method: str | None = "script",
        example_inputs: Any = None,
        **kwargs: Any,
    ) -> Any:
        """The module in TorchScript, by "script" or "trace"; saved too if there is a `file_path`."""
        return export.to_torchscript(self, file_path, method, example_inputs, kwargs)

    def to_tensorrt(
        self,
        file_path: str | Path | BytesIO | None = None,
        input_sample: Any = None,
        ir: str = "default",
        output_format: str = "exported_program",
        retrace: bool = False,
        default_device: str | torch.device = "cuda",
        **compile_kwargs: Any,
    ) -> Any:
        """The module compiled by Torch-TensorRT; saved too if there is a `file_path`."""
        saving = {"output_format": output_format, "retrace": retrace}
        return export.to_tensorrt(self, file_path, input_sample, ir, default_device, saving, compile_kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_trainer": None}
