"""Data parallelism: a replica of the module on each rank, with gradients averaged during the backward pass."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fulmen._torch import private
from fulmen.dialect import current_dialect
from fulmen.names.members import Lent
from fulmen.runtime import buckets
from fulmen.runtime.accelerators import Accelerator
from fulmen.runtime.detour import through
from fulmen.runtime.environments import ClusterEnvironment
from fulmen.runtime.precision import Precision
from fulmen.runtime.registry import Registry
from fulmen.runtime.strategies.ddp_guards import BareBackwardGuard, ThawGuard, follow_thaw
from fulmen.runtime.strategies.parallel import DEFAULT_TIMEOUT, ProcessGroupStrategy
from fulmen.storage.checkpoint_io import CheckpointIO
from fulmen.utilities.exceptions import check_choice
from fulmen.utilities.rank_zero import rank_zero_info

_UNUSED_PARAMETERS = "Expected to have finished reduction in the prior iteration"


class DDPStrategy(ProcessGroupStrategy):
    """`DistributedDataParallel`, which gets any further keyword arguments.

    `start_method` "popen" runs the script again for each rank; "spawn" and "fork" run only the training there.
    """

    strategy_name = "ddp"
    _synced_layers = False
    _bare_backward: BareBackwardGuard | None = None

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        ddp_comm_state: object | None = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        model_averaging_period: int | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
        start_method: str = "popen",
        precision: Precision | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(accelerator, parallel_devices, cluster_environment, checkpoint_io, precision_plugin, precision)
        check_choice("start_method", start_method, ("popen", "spawn", "fork", "forkserver"), ValueError)
        if hasattr(ddp_comm_state, "start_localSGD_iter") != (model_averaging_period is not None):
            raise ValueError("Post-local SGD needs both `model_averaging_period` and a PostLocalSGDState. Give both.")
        self._ddp_kwargs = kwargs
        self._ddp_comm_state, self._ddp_comm_hook = ddp_comm_state, ddp_comm_hook
        self._ddp_comm_wrapper, self._model_averaging_period = ddp_comm_wrapper, model_averaging_period
        self._process_group_backend, self._timeout, self._start_method = process_group_backend, timeout, start_method
        self._finds_unused_by_default = current_dialect().find_unused_parameters
        self._averager: Any = None

    @classmethod
    def register_strategies(cls, strategy_registry: Registry) -> None:
        methods = {"ddp": "popen", "ddp_spawn": "spawn", "ddp_fork": "fork", "ddp_notebook": "fork"}
        for name, method in methods.items():
            kind = DDPSpawnStrategy if method != "popen" and current_dialect().spawn_by_default else cls
            strategy_registry.register(name, kind, f"DDP, started by {method}", start_method=method)
            for finds in (True, False):
                variant = f"{name}_find_unused_parameters_{str(finds).lower()}"
                strategy_registry.register(variant, kind, variant, start_method=method, find_unused_parameters=finds)

    @property
    def is_sharded(self) -> bool:
        """Whether a state dict needs every rank, as that of a `ZeroRedundancyOptimizer` does."""
        return any(hasattr(optimizer, "consolidate_state_dict") for optimizer in self.optimizers)

    @property
    def communicates_in_forward(self) -> bool:
        """Whether batch norm is synced, or a static graph has DDP exchange gradients in every pass."""
        return self.world_size > 1 and (self._layer_sync is not None or bool(self._ddp_kwargs.get("static_graph")))

    @property
    def _wrapper(self) -> Any:
        """The Trainer's `DistributedDataParallel`, while it fits."""
        model = private.uncompiled(self._model)
        return model if isinstance(model, DistributedDataParallel) else None

    # Setting up

    def determine_ddp_device_ids(self) -> list[int] | None:
        """`device_ids` for the wrapper."""
        return None if self.root_device.type == "cpu" else [self.root_device.index]

    def setup_module(self, module: Module) -> Module:
        if self._finds_unused_by_default and not self.precision_plugin.for_fabric:
            self._ddp_kwargs.setdefault("find_unused_parameters", True)
        is_manual = self._hooks is not None and not self._lightning_module.automatic_optimization
        if is_manual and self._ddp_kwargs.get("static_graph"):
            rank_zero_info("Manual optimization has no static graph, so DDP looks for unused parameters in each pass.")
            self._ddp_kwargs.update(static_graph=False, find_unused_parameters=True)
        # The CLI learns which keywords the constructor takes by reading this call.
        wrapper = DistributedDataParallel(module, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)
        buckets.record_order(wrapper)
        hook = self._register_comm_hook(wrapper)
        options = {"device_ids": self.determine_ddp_device_ids(), **self._ddp_kwargs}
        ThawGuard(wrapper, options, (self._ddp_comm_state, hook) if hook else None)
        if is_manual and self.world_size > 1:
            self._bare_backward = BareBackwardGuard(module)
        if self._model_averaging_period is not None:
            from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

            warmup = self._ddp_comm_state.start_localSGD_iter  # type: ignore[union-attr]
            self._averager = PeriodicModelAverager(self._model_averaging_period, warmup)
        return wrapper

    def _register_comm_hook(self, wrapper: DistributedDataParallel) -> Callable[..., Any] | None:
        """Once for each wrapper. Returns the hook."""
        hook = self._ddp_comm_hook
        if hook is None or "_has_comm_hook" in vars(wrapper):
            return None
        hook = self._ddp_comm_wrapper(hook) if self._ddp_comm_wrapper else hook
        wrapper.register_comm_hook(self._ddp_comm_state, hook)
        vars(wrapper)["_has_comm_hook"] = True
        return hook

    _register_ddp_hooks = Lent()

    def _setup_model(self, model: Module) -> Module:
        return self.setup_module(model)

    def configure_ddp(self) -> None:
        """Wrap the Trainer's module."""
        self.model = self._setup_model(self.model)

    def _place_model(self, fitting: bool) -> None:
        if fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        self.model_to_device()
        self._synced_layers = fitting and self._layer_sync is not None
        if fitting:
            self.configure_ddp()
        elif self.world_size > 1 and current_dialect().syncs_weights_for_evaluation:
            # The wrapper would have begun by giving every rank the first one's weights.
            private.broadcast_weights(self.model)

    def teardown(self) -> None:
        if self._bare_backward is not None:
            self._bare_backward.close()
        self.model, self._averager, self._bare_backward = self.lightning_module, None, None
        if self._synced_layers:
            self.model, self._synced_layers = self._layer_sync.revert(self.model), False
        super().teardown()

    # Steps

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().training_step(*args, **kwargs)
        except RuntimeError as error:
            if _UNUSED_PARAMETERS not in str(error):
                raise
            raise RuntimeError(
                "Some parameters of the module had no part in the loss of the last training_step. If that is intended, "
                "use strategy='ddp_find_unused_parameters_true' or DDPStrategy(find_unused_parameters=True)."
            ) from error

    def _step_method(self, name: str) -> Callable[..., Any]:
        module = self._lightning_module
        if (name == "training_step" and module.automatic_optimization) or self._wrapper is None:
            return super()._step_method(name)
        # Evaluation goes around the wrapper, so that a rank with no batch to evaluate holds nobody up.
        return self._manual_step if name == "training_step" else getattr(module, name)

    def _manual_step(self, *args: Any, **kwargs: Any) -> Any:
        module, wrapper = self._lightning_module, self._wrapper

        def step(*args: Any, **kwargs: Any) -> Any:
            output = module.training_step(*args, **kwargs)
            wrapper.require_backward_grad_sync = False  # the step has run its backward passes: DDP must await no more
            return output

        try:
            return through(self._model, module, step)(*args, **kwargs)
        finally:
            wrapper.require_backward_grad_sync = True

    def sync_buffers(self) -> None:
        if (wrapper := self._wrapper) is not None:
            if wrapper.will_sync_module_buffers():
                private.sync_ddp_buffers(wrapper)
            wrapper.require_forward_param_sync = False  # as after a forward without gradients

    def no_backward_sync(self, module: Module) -> AbstractContextManager:
        module = private.uncompiled(module)
        # With a static graph, DDP fails if a pass is left out while it learns the graph.
        can_skip = isinstance(module, DistributedDataParallel) and not module.static_graph
        return module.no_sync() if can_skip else contextlib.nullcontext()  # type: ignore[operator]

    def pre_backward(self, closure_loss: Tensor) -> None:
        if self._bare_backward is not None:
            self._bare_backward.in_manual_backward = True
        if not self._lightning_module.automatic_optimization and self._expects_gradients():
            follow_thaw(wrapper := self._wrapper)
            wrapper.require_forward_param_sync = True
            private.rebuild_ddp_buckets(wrapper)
            searches = wrapper.find_unused_parameters and not wrapper.static_graph
            wrapper.reducer.prepare_for_backward([closure_loss] if searches else [])

    def post_backward(self, closure_loss: Tensor) -> None:
        if self._bare_backward is not None:
            self._bare_backward.in_manual_backward = False

    def _expects_gradients(self) -> bool:
        wrapper = self._wrapper
        return wrapper is not None and wrapper.require_backward_grad_sync and torch.is_grad_enabled()

    def backward_without_loss(self) -> None:
        if not self._expects_gradients():
            return
        wrapper = self._wrapper
        parameters = buckets.trainable(wrapper)
        with self._skipped_step(parameters):
            nothing = buckets.empty_loss(wrapper, parameters[::-1])
            wrapper.reducer.prepare_for_backward([nothing] if wrapper.find_unused_parameters else [])
            self.precision_plugin.pre_backward(nothing, None).backward()

    def sync_gradients(self) -> None:
        if self._wrapper is None or self.world_size == 1:
            return
        self._wrapper.require_forward_param_sync = True  # as after DDP's own exchange: buffers are due next
        parameters = list(self._wrapper.parameters())
        present = self.exchange([parameter.grad is not None for parameter in parameters], "sync_gradients()")
        for parameter, on_ranks in zip(parameters, zip(*present, strict=True), strict=True):
            if any(on_ranks):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradient = parameter.grad.div_(self.world_size)
                dist.all_reduce(dense := gradient if gradient.is_sparse else gradient.contiguous())  # as NCCL needs
                if dense is not gradient:
                    gradient.copy_(dense)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, model: Module | None = None, **kwargs: Any
    ) -> Any:
        if self._bare_backward is not None and self._bare_backward.was_bypassed:
            self.sync_gradients()
        result = super().optimizer_step(optimizer, closure, model, **kwargs)
        if self._averager is not None:
            self._averager.average_parameters(optimizer.param_groups)
        return result


class DDPSpawnStrategy(DDPStrategy):
    """Lightning 1.9's name for `DDPStrategy(start_method="spawn")`."""

    strategy_name = "ddp_spawn"

    def __init__(self, *args: Any, start_method: str = "spawn", **kwargs: Any) -> None:
        super().__init__(*args, start_method=start_method, **kwargs)  # type: ignore[misc]
