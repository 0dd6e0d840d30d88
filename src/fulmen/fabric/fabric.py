"""Fabric: the Trainer's runtime, for a loop that you write yourself."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fulmen._torch.private import is_compiled, uncompiled
from fulmen.data.repeats import Watch
from fulmen.data.samplers import distribute
from fulmen.data.splits import check_same_split
from fulmen.dialect import current_dialect
from fulmen.fabric.drift import DriftWatch, Replicas
from fulmen.fabric.loader import _FabricDataLoader, resume_together
from fulmen.fabric.shares import ExactShare
from fulmen.fabric.wrappers import (
    _FabricModule,
    _FabricOptimizer,
    backward_passes,
    is_wrapped,
    unwrap,
)
from fulmen.names.foreign import refuse_real_lightning
from fulmen.names.members import refuse_ignored_overrides
from fulmen.runtime import buckets
from fulmen.runtime.accelerators import Accelerator
from fulmen.runtime.ranks.control import compare_with_others
from fulmen.runtime.resolve import resolve
from fulmen.runtime.state import collect_state, following_parameters, restore_state
from fulmen.runtime.strategies.base import Strategy
from fulmen.runtime.strategies.ddp import DDPStrategy
from fulmen.utilities.apply_func import apply_to_collection, move_data_to_device, read_scalars
from fulmen.utilities.exceptions import check_choice
from fulmen.utilities.imports import entry_point_callbacks
from fulmen.utilities.overrides import accepted, parameters_of, signature_of
from fulmen.utilities.rank_zero import rank_zero_deprecation, rank_zero_warn
from fulmen.utilities.seed import pl_worker_init_function, seed_everything
from fulmen.utilities.types import PathLike

if TYPE_CHECKING:
    from torch.distributed import ReduceOp


class _Default(str):
    """Tells a flag that was left out from an explicit "auto", which Lightning 1.9 treats differently."""


_AUTO = _Default("auto")
_NUMBER_DTYPES = {bool: torch.uint8, int: torch.int32, float: torch.float32}


def _as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, (list, tuple)) else [] if items is None else [items]


def _stand_ins(state: Any, kind: type) -> list[Any]:
    """The set-up objects of one kind, at any depth of a checkpoint's state."""
    found: list[Any] = []
    collect_state(dict(state or {}), found.append)
    return [it for it in map(uncompiled, found) if isinstance(it, kind)]


class Fabric:
    """Runs your own training loop on any devices, in any precision. The hardware flags are the Trainer's.

    `callbacks` are any objects with methods for `call` to find; `loggers` receive what `log` and `log_dict` get.
    """

    def __init__(
        self,
        accelerator: str | Accelerator | None = _AUTO,
        strategy: str | Strategy | None = "auto",
        devices: list[int] | str | int | None = "auto",
        num_nodes: int = 1,
        precision: str | int | None = None,
        plugins: Any = None,
        callbacks: Any = None,
        loggers: Any = None,
    ) -> None:
        accelerator = None if accelerator is _AUTO else accelerator
        refuse_real_lightning(accelerator=accelerator, strategy=strategy, plugins=plugins)
        self._strategy = resolve(accelerator, strategy, devices, num_nodes, precision, plugins, for_fabric=True)
        self._precision = self._strategy.precision
        self._callbacks = _as_list(callbacks) + entry_point_callbacks("lightning.fabric.callbacks_factory")
        self._loggers = _as_list(loggers)
        self._launched = False
        parts = (self, self._strategy, self._precision, self._strategy.accelerator, *self._loggers)
        refuse_ignored_overrides(parts, side="fabric")
        if type(self).run is not Fabric.run:
            self.run = functools.partial(self._launch, type(self).run)  # type: ignore[method-assign]
        if os.environ.get("LT_CLI_USED") == "1":  # `fulmen run` has started the ranks
            self._launch(None)

    @property
    def accelerator(self) -> Accelerator:
        """The kind of device in use."""
        return self._strategy.accelerator

    @property
    def strategy(self) -> Strategy:
        """The strategy in use."""
        return self._strategy

    @property
    def device(self) -> torch.device:
        """The device of this process."""
        return self._strategy.root_device

    @property
    def global_rank(self) -> int:
        """This process's number in the job."""
        return self._strategy.global_rank

    @property
    def local_rank(self) -> int:
        """This process's number on its machine."""
        return self._strategy.local_rank

    @property
    def node_rank(self) -> int:
        """This machine's number."""
        return self._strategy.node_rank

    @property
    def world_size(self) -> int:
        """The number of processes on all machines."""
        return self._strategy.world_size

    @property
    def is_global_zero(self) -> bool:
        """Whether this is the first process of the job."""
        return self._strategy.is_global_zero

    @functools.cached_property
    def _replicas(self) -> Replicas:
        return Replicas()

    @property
    def loggers(self) -> list[Any]:
        """All loggers."""
        return self._loggers

    @property
    def logger(self) -> Any:
        """The first logger."""
        if not self._loggers:
            raise IndexError("This Fabric has no logger. Pass one as Fabric(loggers=...).")
        return self._loggers[0]

    # Launching

    def launch(self, function: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Start the ranks. With a function, call `function(fabric, *args, **kwargs)` on each and return its result."""
        if type(self).run is not Fabric.run:
            raise TypeError(f"{type(self).__name__} has a run() method, which launches by itself. Call that instead.")
        if function is None and getattr(self._strategy.launcher, "returns_results", False):
            raise TypeError("Spawned and forked ranks need a function to run: call `fabric.launch(function)`.")
        if function is not None and not (callable(function) and signature_of(function).parameters):
            raise TypeError(f"launch() takes a function whose first parameter is the Fabric, not {function!r}.")
        return self._launch(function, *args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Override this in a subclass; calling it then launches the ranks and runs it on each."""

    def _launch(self, function: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        self._launched = True
        if self._strategy.launcher is None:
            return self._run_on_rank(function, args, kwargs)
        return self._strategy.launcher.launch(self._run_on_rank, function, args, kwargs)

    def _run_on_rank(self, function: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
        self._strategy.setup_environment()
        return None if function is None else function(self, *args, **kwargs)

    def _require_launch(self) -> None:
        if not self._launched and self._strategy.launcher is not None:
            raise RuntimeError(f"{type(self._strategy).__name__} has no ranks yet. Call `fabric.launch()` first.")

    # Setting up

    def setup(
        self,
        module: Module,
        *optimizers: Optimizer,
        scheduler: Any = None,
        move_to_device: bool = True,
        _reapply_compile: bool = True,
    ) -> Any:
        """Cast, move and wrap a module and its optimizers. Returns stand-ins to use from here on, in that order."""
        self._check_unwrapped(module, *optimizers)
        original = uncompiled(module)
        with following_parameters(original, optimizers):
            inner = self._precision.convert_module(original if _reapply_compile else module)
            if move_to_device:
                self._strategy.module_to_device(inner)
            inner, stepped, scheduler = self._wrap(inner, list(optimizers), scheduler)
        if is_compiled(module) and _reapply_compile:
            # The context holds the arguments that the user gave to `torch.compile`.
            inner = module if inner is original else module.dynamo_ctx(inner)  # type: ignore[operator]
        wrapper = _FabricModule(inner, self._strategy, original)
        self._replicas.add(wrapper._replica)
        wrapped = list(map(self._stand_in_for, stepped))
        if hasattr(original, "_fabric"):  # a LightningModule
            original.fabric, original._fabric_optimizers = self, wrapped
            if not any(callback is original for callback in self._callbacks):
                self._callbacks.append(original)
        self.call("on_after_setup", fabric=self, module=wrapper)
        return (wrapper, *wrapped, *([] if scheduler is None else [scheduler])) if optimizers else wrapper

    def _stand_in_for(self, optimizer: Optimizer) -> _FabricOptimizer:
        stand_in = _FabricOptimizer(optimizer, self._strategy, self._callbacks)
        if isinstance(self._strategy, DDPStrategy) and self.world_size > 1:
            stand_in._drift = DriftWatch(optimizer, self._replicas)
        return stand_in

    def _wrap(self, module: Module, optimizers: list[Optimizer], scheduler: Any) -> Any:
        if not optimizers:
            return self._strategy.setup_module(module), [], scheduler
        if scheduler is None:  # older strategies neither take nor return one
            return (*self._strategy.setup_module_and_optimizers(module, optimizers)[:2], None)
        return self._strategy.setup_module_and_optimizers(module, optimizers, scheduler)

    def setup_module(self, module: Module, move_to_device: bool = True, _reapply_compile: bool = True) -> Any:
        """`setup` for a module alone. Build its optimizers afterwards, and pass them to `setup_optimizers`."""
        return self.setup(module, move_to_device=move_to_device, _reapply_compile=_reapply_compile)

    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        """Stand-ins for optimizers whose module is set up already."""
        self._check_unwrapped(*optimizers)
        if any(parameter.is_meta for optimizer in optimizers for parameter in self._precision.main_params(optimizer)):
            raise RuntimeError("An optimizer holds parameters on the meta device. Build it after `setup_module`.")
        wrapped = [self._stand_in_for(self._strategy.setup_optimizer(each)) for each in optimizers]
        return wrapped[0] if len(wrapped) == 1 else tuple(wrapped)

    def setup_dataloaders(
        self,
        *dataloaders: DataLoader,
        use_distributed_sampler: bool = True,
        move_to_device: bool = True,
        replace_sampler: bool = True,
    ) -> Any:
        """Stand-ins that give each rank its share and move each batch. `replace_sampler` is the 1.9 name."""
        self._check_unwrapped(*dataloaders, needs_ranks=not current_dialect().old_constructors)
        strategy, wrapped = self._strategy, []
        for loader in dataloaders:
            if not isinstance(loader, DataLoader):
                raise TypeError(f"setup_dataloaders takes torch's DataLoader, not {type(loader).__name__}.")
            ranks = strategy.distributed_sampler_kwargs if use_distributed_sampler and replace_sampler else None
            exact = ExactShare.if_needed(loader, ranks, strategy, self._replicas)
            loader = distribute(loader, ranks, mode="padded") if exact is None else exact.loader
            if ranks is not None and ranks["num_replicas"] > 1:
                compare = functools.partial(compare_with_others, "the split of the data")
                check_same_split([loader], compare, "pass `use_distributed_sampler=False`")
            if loader.worker_init_fn is None and os.environ.get("PL_SEED_WORKERS") == "1":
                loader.worker_init_fn = functools.partial(pl_worker_init_function, rank=self.global_rank)
            device = self.device if move_to_device else None
            wrapped.append(_FabricDataLoader(strategy.process_dataloader(loader), device))
            wrapped[-1]._rank_and_world, wrapped[-1]._exact = (self.global_rank, self.world_size), exact
            if use_distributed_sampler and replace_sampler:
                wrapped[-1]._watch = Watch.if_needed(loader, ranks["rank"] if ranks and self.world_size > 1 else None)
        return wrapped[0] if len(wrapped) == 1 else wrapped

    def _check_unwrapped(self, *objects: Any, needs_ranks: bool = True) -> None:
        if needs_ranks:
            self._require_launch()
        if not objects:
            raise ValueError("There is nothing to set up: pass at least one optimizer or loader.")
        if done := [obj for obj in objects if is_wrapped(obj)]:
            raise ValueError(f"This {type(unwrap(done[0])).__name__} is set up already. Pass each object only once.")

    def init_module(self, empty_init: bool | None = None) -> AbstractContextManager:
        """Create modules on the device and in the precision. `empty_init` skips their random initialisation."""
        self._require_launch()
        return self._strategy.module_init_context(empty_init=empty_init)

    def init_tensor(self) -> AbstractContextManager:
        """Create tensors on the device and in the precision."""
        return self._strategy.tensor_init_context()

    def sharded_model(self) -> AbstractContextManager:
        """Lightning 1.9's forerunner of `init_module`."""
        rank_zero_deprecation("`sharded_model()` has a successor that does more: `init_module()`.")
        return self._strategy.model_sharded_context()

    def to_device(self, obj: Any) -> Any:
        """Move a module, a tensor or a nested collection to this process's device."""
        if not isinstance(obj, Module):
            return move_data_to_device(obj, self.device)
        self.accelerator.setup_device(self.device)
        self._strategy.module_to_device(obj)
        return obj

    # Steps

    def backward(self, tensor: Tensor, *args: Any, model: Any = None, **kwargs: Any) -> None:
        """Use this in place of `tensor.backward(*args, **kwargs)`."""
        module = None if model is None else uncompiled(uncompiled(model)._forward_module)
        backward_passes.append(None)
        try:
            self._strategy.backward(tensor, module, *args, **kwargs)
        finally:
            backward_passes.pop()

    def clip_gradients(
        self,
        module: Module,
        optimizer: Optimizer,
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor | None:
        """Clamp gradients to `clip_val`, or scale them to `max_norm` and return their norm before that."""
        module, optimizer = unwrap(module), unwrap(optimizer)
        if max_norm is not None and clip_val is None:
            return self._strategy.clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)
        if clip_val is None or max_norm is not None:
            raise ValueError(f"Give exactly one of clip_val={clip_val} and max_norm={max_norm}.")
        self._strategy.clip_gradients_value(module, optimizer, clip_val)
        return None

    def autocast(self) -> AbstractContextManager:
        """The precision's context, for work outside a set-up module's forward."""
        return self._precision.forward_context()

    def no_backward_sync(self, module: Module, enabled: bool = True) -> AbstractContextManager:
        """Keep gradients local while accumulating. Both the forward and the backward go inside the block."""
        wrapper = uncompiled(module)
        if not isinstance(wrapper, _FabricModule):
            raise TypeError("no_backward_sync takes the module that `fabric.setup` returned, not the original.")
        inner = uncompiled(wrapper._forward_module)
        return self._strategy.no_backward_sync(inner) if enabled else contextlib.nullcontext()

    # Collectives. Every rank must call these, in the same order.

    def barrier(self, name: str | None = None) -> None:
        """Wait for every rank."""
        self._require_launch()
        self._strategy.barrier(name=name)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Rank `src`'s picklable object, on every rank."""
        self._require_launch()
        return self._strategy.broadcast(obj, src=src)

    def all_gather(self, data: Tensor | dict | list | tuple, group: Any = None, sync_grads: bool = False) -> Any:
        """Each tensor or number of a collection from every rank, stacked. One device adds no dimension."""
        return self._on_tensors(data, self._strategy.all_gather, group=group, sync_grads=sync_grads)

    def all_reduce(
        self, data: Tensor | dict | list | tuple, group: Any = None, reduce_op: "ReduceOp | str | None" = "mean"
    ) -> Any:
        """Each tensor or number of a collection, combined over the ranks. Tensors change in place."""
        return self._on_tensors(data, self._strategy.all_reduce, group=group, reduce_op=reduce_op)

    def gather_ragged(self, data: Any) -> Any:
        """For each tensor of a collection, a list with every rank's, whatever their shapes."""
        return self._on_tensors(data, self._strategy.gather_ragged)

    def gather_objects(self, obj: Any) -> list[Any]:
        """Every rank's picklable object, in rank order."""
        self._require_launch()
        return self._strategy.exchange(obj, "gather_objects()")

    def _on_tensors(self, data: Any, collective: Callable[..., Any], **options: Any) -> Any:
        def apply(value: Any) -> Any:
            tensor = torch.as_tensor(value, dtype=_NUMBER_DTYPES.get(type(value)), device=self.device)
            return collective(tensor, **options)

        self._require_launch()
        arrays = (sys.modules["numpy"].ndarray, sys.modules["numpy"].number) if "numpy" in sys.modules else ()
        return apply_to_collection(data, (Tensor, *_NUMBER_DTYPES, *arrays), apply)

    @contextlib.contextmanager
    def rank_zero_first(self, local: bool = False) -> Iterator[None]:
        """Run the block on the first rank (with `local`, of each machine), and then on the others."""
        first = (self.local_rank if local else self.global_rank) == 0
        if not first:
            self.barrier()
        yield
        if first:
            self.barrier()
        self.barrier()

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on the first process of each machine."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    # Checkpoints

    def save(
        self, path: str | Path | None = None, state: Any = None, filter: Mapping[str, Any] | None = None, **legacy: Any
    ) -> None:
        """Save a dict of modules, optimizers, set-up loaders, other stateful objects and plain values, at any depth.

        Call it on every rank. `filter` maps a key of `state` to a function `(name, value) -> keep`.
        Lightning 1.9's `save(content, filepath)` works too, and waits for no other rank.
        """
        waits = isinstance(path, (str, os.PathLike))
        if not waits:
            path, state = legacy.pop("filepath", state), legacy.pop("content", path)
        if legacy or not isinstance(state, Mapping):
            raise TypeError(f"save takes a path and a dict; it got {type(state).__name__} and the options {[*legacy]}.")
        if filter is not None and not (isinstance(filter, Mapping) and all(map(callable, filter.values()))):
            raise TypeError(f"filter={filter!r} must map keys of the state to functions `(name, value) -> bool`.")
        for key in filter or ():
            check_choice("A key of filter", key, state, ValueError)
        orders = [buckets.recorded_order(module._forward_module) for module in _stand_ins(state, _FabricModule)]
        state = collect_state(dict(state), functools.partial(self._savable, orders))
        if "state" in signature_of(self._strategy.save_checkpoint).parameters:
            self._strategy.save_checkpoint(path=path, state=state, filter=filter)
        else:
            self._strategy.save_checkpoint(collect_state(state, self._strategy._state_of), path)
        if waits:
            self.barrier()

    def _savable(self, gradient_orders: list[list[int]], obj: Any) -> Any:
        if not isinstance(obj, _FabricDataLoader):
            return unwrap(obj)
        state = obj.state_dict()
        ranks = self._strategy.exchange(state["ranks"][0], "fabric.save()")
        return state | {"ranks": ranks, "gradient_orders": gradient_orders}

    def load(
        self,
        path: str | Path | None = None,
        state: Any = None,
        strict: bool = True,
        *,
        weights_only: bool | None = None,
        **legacy: Any,
    ) -> dict[str, Any]:
        """Restore `state` in place, at any depth, and return what else the checkpoint holds (all, without `state`)."""
        path = legacy.pop("filepath", path)
        if legacy or not (state is None or isinstance(state, Mapping)):
            raise TypeError("load takes a path and a dict of objects. To restore a single one, use `load_raw`.")
        originals = collect_state(dict(state or {}), lambda it: it if isinstance(it, _FabricDataLoader) else unwrap(it))
        rest = self._load(path, weights_only, None if state is None else originals, strict)
        restore_state(state, originals, lambda *_: None)  # plain values were restored in the copy
        if loaders := _stand_ins(state, _FabricDataLoader):
            resume_together(loaders)
            for module, order in zip(_stand_ins(state, _FabricModule), loaders[0]._gradient_orders, strict=False):
                buckets.restore_order(uncompiled(module._forward_module), order)
        if state is not None:
            self.barrier()
        return rest

    def load_raw(
        self, path: PathLike, obj: Module | Optimizer, strict: bool = True, *, weights_only: bool | None = None
    ) -> None:
        """Restore one module or optimizer from a file that holds nothing but its `state_dict`."""
        if not isinstance(obj, (Module, Optimizer)):
            raise TypeError(f"load_raw restores a module or an optimizer, not {type(obj).__name__}. See `load`.")
        self._load(path, weights_only, unwrap(obj), strict)

    def _load(self, path: PathLike, weights_only: bool | None, state: Any, strict: bool) -> dict[str, Any]:
        load = self._strategy.load_checkpoint
        if "checkpoint_path" in signature_of(load).parameters or (state is None and not accepted(load, state=None)):
            return load(path, **accepted(load, state=state, weights_only=weights_only))  # a strategy for 1.9
        return load(path=path, state=state, strict=strict, **accepted(load, weights_only=weights_only))

    # Callbacks and loggers

    def call(self, hook_name: str, *args: Any, **kwargs: Any) -> None:
        """Call a method on every callback that has it, with those of the keyword arguments that it takes."""
        for callback in self._callbacks:
            hook = getattr(callback, hook_name, None)
            if callable(hook):
                names = {None if each.kind is each.VAR_KEYWORD else each.name for each in parameters_of(hook)}
                hook(*args, **{name: value for name, value in kwargs.items() if name in names or None in names})
            elif hook is not None:
                rank_zero_warn(f"{type(callback).__name__}.{hook_name} is not a method, so it is skipped.")

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        """Send one number, or one-element tensor, to every logger."""
        self.log_dict({name: value}, step)

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Send several values to every logger."""
        if self._loggers:  # reading a tensor makes the host wait for the device
            metrics = read_scalars(metrics)
        for logger in self._loggers:
            logger.log_metrics(metrics=metrics, step=step)

    @staticmethod
    def seed_everything(seed: int | None = None, workers: bool | None = None, verbose: bool = True) -> int:
        """`seed_everything`, with `workers` on unless it is turned off."""
        return seed_everything(seed, workers is not False, verbose)
