"""The strategy interface, which is also all that one device needs.

The Trainer and Fabric drive the same classes. A strategy never imports the Trainer: it reaches
the few hooks that run inside its methods through `StrategyHooks`.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from fulmen._torch import shortcuts
from fulmen.runtime.accelerators import Accelerator
from fulmen.runtime.detour import through
from fulmen.runtime.precision import NO_CONTEXT, Precision, clip_by_norm
from fulmen.runtime.ranks.flags import Flags
from fulmen.runtime.registry import Registry
from fulmen.runtime.strategies.collectives import Collectives
from fulmen.runtime.strategies.saving import Saving
from fulmen.storage.checkpoint_io import CheckpointIO, WrappingCheckpointIO
from fulmen.utilities.apply_func import apply_to_collection, move_data_to_device
from fulmen.utilities.overrides import default_hook

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


class _SkipInitialisation(TorchFunctionMode):
    """Leaves new parameters as the memory was, for a module that a checkpoint will fill."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"] if "tensor" in kwargs else args[0]
        return func(*args, **kwargs)


class StrategyHooks(Protocol):
    """The Trainer's hooks that run inside a strategy's methods."""

    def on_all(self, name: str, *args: Any) -> Any: ...

    def are_defaults(self, *hooks: Any) -> bool: ...

    def move_batch(self, batch: Any, device: Any, loader_idx: int) -> Any: ...

    def has_transfer_hooks(self) -> bool: ...


class Strategy(Collectives, Saving):
    """Places a module on its devices, runs its steps, and saves and loads its state."""

    # Defaults live on the class, so that a subclass can turn any of them into a property.
    global_rank: Any = 0
    local_rank: Any = 0
    node_rank: Any = 0
    world_size: Any = 1
    num_nodes: Any = 1
    cluster_environment: Any = None
    distributed_sampler_kwargs: Any = None
    _default_precision: type[Precision] = Precision
    collective_count: Any = 0
    is_distributed: Any = False
    allows_inference_mode: Any = True
    wraps_in_place = False  # whether `setup_module` hooks into the module's own forward, as sharding does
    is_sharded: Any = False  # whether state dicts need every rank
    communicates_in_forward: Any = False  # whether each training pass needs every rank, even if it syncs no gradients
    holds_gradients: Any = False  # whether an engine keeps them, so that they are not in each parameter's `grad`
    restore_checkpoint_after_setup: Any = False
    lightning_restore_optimizer: Any = True
    handles_gradient_accumulation: Any = False  # if so, `optimizer_step` gets every batch, and decides when to update
    adds_no_gradient = False  # set for a filler step, whose backward pass only keeps this rank in step with others
    _hooks: StrategyHooks | None = None  # set by the Trainer

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        precision: Precision | None = None,
    ) -> None:
        self.accelerator: Any = accelerator
        self._checkpoint_io = checkpoint_io
        self._precision_plugin: Any = precision_plugin or precision
        self._launcher: Any = None
        self._lightning_module: Any = None
        self._model: Any = None
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.flags = Flags()

    @property
    def launcher(self) -> Any:
        """What starts the other processes, if anything has to."""
        return self._launcher

    @property
    def checkpoint_io(self) -> CheckpointIO:
        """What reads and writes checkpoint files."""
        if self._checkpoint_io is None:
            self._checkpoint_io = self.default_checkpoint_io()
        elif isinstance(self._checkpoint_io, WrappingCheckpointIO):
            self._checkpoint_io.checkpoint_io = self.default_checkpoint_io()  # fills only an empty wrapper
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    @property
    def precision_plugin(self) -> Precision:
        """The precision plugin. Fabric's name for it is `precision`."""
        return self._precision_plugin or self._default_precision()

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision) -> None:
        self._precision_plugin = plugin

    precision = precision_plugin

    @property
    def root_device(self) -> torch.device:
        """The device of this process."""
        raise NotImplementedError(f"{type(self).__name__} must say where it runs: give it a root_device property.")

    @property
    def parallel_devices(self) -> Any:
        """The devices in use on this machine."""
        return [self.root_device]

    @property
    def is_global_zero(self) -> bool:
        """Whether this is the first process of the whole job."""
        return self.global_rank == 0

    @property
    def lightning_module(self) -> Any:
        """The Trainer's module, without wrappers."""
        return self._lightning_module

    @property
    def model(self) -> Any:
        """The Trainer's module, inside this strategy's wrapper if it has one."""
        return self._lightning_module if self._model is None else self._model

    @model.setter
    def model(self, model: Module | None) -> None:
        self._model = model

    @classmethod
    def register_strategies(cls, strategy_registry: Registry) -> None:
        """Add names for this class to a registry."""

    # Setting up

    def _configure_launcher(self) -> None:
        """Runs once `resolve` has filled in devices and environment."""

    def setup_environment(self) -> None:
        """Take the device, and join the other processes."""
        self.accelerator.setup_device(self.root_device)

    def connect(self, model: Module) -> None:
        """Attach the Trainer's module."""
        self._lightning_module = self._model = model

    def setup(self, trainer: "Trainer") -> None:
        """Cast, move and, for fitting, wrap the Trainer's module and build its optimizers."""
        if self._hooks is None:  # the program has connected the module by hand
            trainer._connect(self.lightning_module)
        self.accelerator.setup(trainer)
        self.model = self.precision_plugin.convert_module(self.model)
        self._place_model(fitting=trainer.state.fn == "fit")
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _place_model(self, fitting: bool) -> None:
        self.model_to_device()

    def setup_optimizers(self, trainer: "Trainer") -> None:
        """Build the Trainer's optimizers and schedulers."""
        self.optimizers, self.lr_scheduler_configs = trainer._build_optimizers()
        self._optimizers_to(self.root_device)

    def setup_precision_plugin(self) -> None:
        """Let the precision plugin replace the module, optimizers or schedulers."""
        connected = self.precision_plugin.connect(self.model, self.optimizers, self.lr_scheduler_configs)
        self.model, self.optimizers, self.lr_scheduler_configs = connected

    def model_to_device(self) -> None:
        """Move the Trainer's module to this process's device."""
        self.module_to_device(self.model)

    def module_to_device(self, module: Module) -> None:
        """Move a module to this process's device."""
        module.to(self.root_device)

    def setup_module(self, module: Module) -> Module:
        """Wrap or shard a module."""
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Adapt an optimizer to the modules that `setup_module` returns."""
        return optimizer

    def setup_module_and_optimizers(
        self, module: Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> tuple[Module, list[Optimizer], Any]:
        """Set up a module together with optimizers that already hold its parameters."""
        return self.setup_module(module), [self.setup_optimizer(optimizer) for optimizer in optimizers], scheduler

    def process_dataloader(self, dataloader: object) -> Any:
        """Wrap a loader for this strategy."""
        return dataloader

    @default_hook
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        """Move a nested batch; under the Trainer, with `transfer_batch_to_device` and `on_after_batch_transfer`."""
        if self._hooks is None:
            return move_data_to_device(batch, device or self.root_device)
        return self._hooks.move_batch(batch, device or self.root_device, dataloader_idx)

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Create tensors on the device and in the precision. `empty_init` skips random initialisation."""
        skip = _SkipInitialisation() if empty_init else contextlib.nullcontext()
        with self.root_device, self.precision_plugin.tensor_init_context(), skip:
            yield

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Create modules on the device and in the precision."""
        with self.precision_plugin.module_init_context(), Strategy.tensor_init_context(self, empty_init):
            yield

    def model_sharded_context(self) -> AbstractContextManager:
        """The context of `configure_model`."""
        return NO_CONTEXT

    def teardown(self) -> None:
        """Bring the module and the optimizers' state back to the CPU, and release the plugins."""
        if self.lightning_module is not None and not self.restore_checkpoint_after_setup:
            self._optimizers_to(torch.device("cpu"))
            self.lightning_module.cpu()
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    def _optimizers_to(self, device: torch.device) -> None:
        if self.root_device.type == "cpu":
            return
        for optimizer in self.optimizers:
            for state in optimizer.state.values():
                if isinstance(state, dict):
                    # Optimizers choose for themselves where the step count lives.
                    moved = {key: value for key, value in state.items() if key != "step"}
                    state.update(apply_to_collection(moved, Tensor, Tensor.to, device))

    # Steps

    def _step_method(self, name: str) -> Callable[..., Any]:
        """What runs one of the module's steps: the method itself, or a way to it through this strategy's wrapper."""
        module, model = self._lightning_module, self._model
        method = getattr(module, name)
        return method if model is module or model is None else through(model, module, method)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `training_step` in the precision's context, through the wrapper."""
        with self.precision_plugin.train_step_context():
            return self._step_method("training_step")(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `validation_step` in the precision's context."""
        with self.precision_plugin.val_step_context():
            return self._step_method("validation_step")(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `test_step` in the precision's context."""
        with self.precision_plugin.test_step_context():
            return self._step_method("test_step")(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `predict_step` in the precision's context."""
        with self.precision_plugin.predict_step_context():
            return self._step_method("predict_step")(*args, **kwargs)

    def post_training_step(self) -> None:
        """Runs after `training_step`; in automatic optimization, before the backward pass."""

    def sync_buffers(self) -> None:
        """Give every rank the first one's buffers, ahead of an evaluation."""

    def no_backward_sync(self, module: Module) -> AbstractContextManager:
        """Keep the gradients of a set-up module local within the block."""
        return NO_CONTEXT

    def block_backward_sync(self) -> AbstractContextManager:
        """Keep the gradients of the Trainer's module local within the block."""
        return self.no_backward_sync(self.model)

    def pre_backward(self, closure_loss: Tensor) -> None:
        """Runs before the Trainer's backward pass."""

    def backward(self, tensor: Any = None, module: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Compute gradients, through the precision plugin.

        Fabric passes `(tensor, module)`. The Trainer passes `(closure_loss, optimizer)`, with None for the optimizer in
        manual optimization.
        """
        if kwargs:
            tensor, module = kwargs.pop("closure_loss", tensor), kwargs.pop("optimizer", module)
        precision, hooks, trained = self.precision_plugin, self._hooks, self._lightning_module
        if hooks is None:
            scaled = precision.pre_backward(tensor, module)
            precision.backward(tensor if scaled is None else scaled, module, *args, **kwargs)
            return precision.post_backward(tensor, module)
        if module is trained:  # a call from the module's own `backward`, which the lines below would call again
            return Precision.backward(precision, tensor, None, *args, **kwargs)
        if self.adds_no_gradient:
            tensor = tensor * 0
        self.pre_backward(tensor)
        tensor = precision.pre_backward(tensor, trained)
        hooks.on_all("on_before_backward", tensor)
        if args or kwargs or not hooks.are_defaults(precision.backward, trained.backward):
            precision.backward(tensor, trained, module, *args, **kwargs)
        else:  # all that those two would do
            shortcuts.backward(tensor)
        precision.post_backward(tensor, trained)
        hooks.on_all("on_after_backward")
        self.post_backward(tensor)
        return tensor

    def post_backward(self, closure_loss: Tensor) -> None:
        """Runs after the Trainer's backward pass."""

    def held_gradients(self) -> dict[str, Tensor] | None:
        """With `holds_gradients`: this rank's of the open accumulation window, or None if they cannot be had."""
        return None

    def load_held_gradients(self, gradients: dict[str, Tensor]) -> None:
        """Put back what `held_gradients` gave."""

    def backward_without_loss(self) -> None:
        """Take part in this step's gradient exchange without adding a gradient."""

    def sync_gradients(self) -> None:
        """Average the gradients that were accumulated under `block_backward_sync`."""

    @default_hook
    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, model: Module | None = None, **kwargs: Any
    ) -> Any:
        """Step an optimizer, through the precision plugin."""
        precision = self.precision_plugin
        if not precision.for_fabric:
            model = self._lightning_module if model is None else model
            return precision.optimizer_step(optimizer, model=model, closure=closure, **kwargs)
        if closure is not None:
            kwargs["closure"] = closure
        return precision.optimizer_step(optimizer, **kwargs)

    def clip_gradients(self, optimizer: Optimizer, clip_val: float, algorithm: str = "norm") -> None:
        """Clip by "norm" or by "value", through the precision plugin."""
        self.precision_plugin.clip_gradients(optimizer, clip_val, algorithm)

    def clip_gradients_norm(
        self,
        module: Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        """Unscale, then clip by norm. Returns the norm before clipping."""
        self.precision.unscale_gradients(optimizer)
        return clip_by_norm(self.precision.main_params(optimizer), max_norm, norm_type, error_if_nonfinite)

    def clip_gradients_value(self, module: Module, optimizer: Optimizer, clip_val: float) -> None:
        """Unscale, then clamp."""
        self.precision.unscale_gradients(optimizer)
        self.precision.clip_grad_by_value(optimizer, clip_val)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> Any:
        """Runs after the module's hook of this name."""

    def on_train_start(self) -> None:
        """Runs after the module's hook of this name, as do the other start and end hooks."""

    on_train_end = on_validation_start = on_validation_end = on_train_start
    on_test_start = on_test_end = on_predict_start = on_predict_end = on_train_start

    def on_exception(self, exception: BaseException) -> None:
        """Runs when this rank's run fails."""


class SingleDeviceStrategy(Strategy):
    """One process on one device."""

    strategy_name = "single_device"

    def __init__(
        self,
        device: str | int | torch.device = "cpu",
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(accelerator, checkpoint_io, precision_plugin, precision)
        self._root_device = torch.device(device)

    # Each batch reads this, and an `attrgetter` is quicker than a function of ours.
    root_device: Any = property(attrgetter("_root_device"), doc="The device of this process.")
