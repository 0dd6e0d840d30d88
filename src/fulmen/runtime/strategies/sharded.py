"""What strategies with distributed parameters share: meta-device start-up, and state on any number of ranks."""

import contextlib
import functools
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fulmen._torch.private import convert_tensors, is_dtensor, reset_method
from fulmen.runtime.detour import through
from fulmen.runtime.ranks.background import BackgroundExchange
from fulmen.runtime.sharded_gradients import updating_a_mixture
from fulmen.runtime.state import like, plain_key, plain_state_dict
from fulmen.runtime.strategies.parallel import DEFAULT_TIMEOUT, ProcessGroupStrategy
from fulmen.storage import shards
from fulmen.storage.checkpoint_io import AsyncCheckpointIO, TorchCheckpointIO, wait_for_writes
from fulmen.utilities.apply_func import apply_to_collection
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.rank_zero import rank_zero_warn
from fulmen.utilities.types import PathLike


def own_tensors(module: Module) -> list[tuple[str, Tensor]]:
    """The parameters and buffers that belong to a module itself, not to its children."""
    return [*module.named_parameters(recurse=False, remove_duplicate=False), *module.named_buffers(recurse=False)]


def materialise(modules: Iterable[Module], device: torch.device) -> None:
    """Give memory and, through `reset_parameters`, values to tensors on the meta device. Ties are kept."""
    todo = [(module, own_tensors(module)) for module in modules]
    made: dict[int, Tensor] = {}
    uninitialised = set()
    for module, tensors in todo:
        if not any(tensor.is_meta for _, tensor in tensors):
            continue
        module._apply(lambda it: torch.empty_like(it, device=device) if it.is_meta else it, recurse=False)
        for name, tensor in tensors:
            setattr(module, name, made.setdefault(id(tensor), getattr(module, name)))
        if reset := reset_method(module):
            reset()
        else:
            uninitialised.add(type(module).__name__)
    if uninitialised:
        names = ", ".join(sorted(uninitialised))
        rank_zero_warn(f"{names} left the meta device with no values. Load a checkpoint, or add reset_parameters().")


def fsdp_units(module: Module) -> list[Any]:
    """The parts of a module that `fully_shard` manages."""
    from torch.distributed.fsdp import FSDPModule

    return [part for part in module.modules() if isinstance(part, FSDPModule)]


def reshard(module: Module) -> None:
    """Drop the gathered parameters that a forward pass has left, so that `parameters()` gives the shards."""
    for unit in fsdp_units(module):
        unit.reshard()


class ShardedStrategy(ProcessGroupStrategy):
    """Parameters are DTensors. A checkpoint is one ordinary file or a folder of shards, and either loads anywhere."""

    is_sharded = communicates_in_forward = True
    restore_checkpoint_after_setup = True
    allows_inference_mode = False
    _saves_shards = False

    def _configure_launcher(self) -> None:
        io = self.checkpoint_io
        io = io.checkpoint_io if type(io) is AsyncCheckpointIO else io  # type: ignore[assignment]
        if self._saves_shards and type(io) is not TorchCheckpointIO:
            raise MisconfigurationException(
                f"torch.distributed.checkpoint writes sharded checkpoints, so {type(io).__name__} would"
                " go unused. Remove the plugin, or have the strategy save full checkpoints."
            )
        if self.precision_plugin.changes_layers:
            raise MisconfigurationException(
                f"{type(self.precision_plugin).__name__} does not work with {type(self).__name__}, which cannot shard"
                " quantised weights. Use strategy='ddp'."
            )
        super()._configure_launcher()

    def module_to_device(self, module: Module) -> None:
        """Does nothing: a module may fit on its device only once it is sharded."""

    def _move_plain_tensors(self, module: Module) -> None:
        """Move all that is not sharded to the device, metric objects too. Offloaded shards stay on the host."""
        convert_tensors(module, lambda tensor: tensor if is_dtensor(tensor) else tensor.to(self.root_device))

    def _optimizers_to(self, device: torch.device) -> None:
        """Does nothing: optimizers are built after the sharding, and keep their state beside each shard."""

    def tensor_init_context(self, empty_init: bool | None = None) -> AbstractContextManager:  # type: ignore[override]
        if self.precision_plugin.for_fabric:
            return super().tensor_init_context(empty_init)
        return self.module_init_context(empty_init)

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Create modules in the precision, in host memory or, with `empty_init`, on the meta device."""
        place = torch.device("meta") if empty_init else contextlib.nullcontext()
        with place, self.precision_plugin.module_init_context():
            yield

    @contextlib.contextmanager
    def no_backward_sync(self, module: Module) -> Iterator[None]:
        units = fsdp_units(module)
        for unit in units:
            unit.set_requires_gradient_sync(False, recurse=False)
        try:
            yield
        finally:
            for unit in units:
                unit.set_requires_gradient_sync(True, recurse=False)

    def block_backward_sync(self) -> AbstractContextManager:
        """The Trainer syncs each backward pass, since holding gradients back would keep them whole on every rank."""
        return contextlib.nullcontext()

    def _place_model(self, fitting: bool) -> None:
        module = self.lightning_module
        if not getattr(module, "_is_distributed", False):  # it stays so from one run to the next
            self.setup_module(self._layer_sync.apply(module) if self._layer_sync else module)
            module._is_distributed = True
        self._root_is_unit = module in fsdp_units(module)

    def _step_method(self, name: str) -> Callable[..., Any]:
        module = self.lightning_module
        method = getattr(module, name)
        # A root that FSDP shards gathers its parameters when its forward begins.
        return through(self.model, module, method) if self._root_is_unit else method

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, model: Module | None = None, **kwargs: Any
    ) -> Any:
        is_mixture = len(set(map(type, self.precision_plugin.main_params(optimizer)))) > 1
        with updating_a_mixture(closure) if is_mixture else contextlib.nullcontext(closure) as closure:
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    def backward_without_loss(self) -> None:
        if self.meet("a step without a loss") is None:
            raise RuntimeError(
                f"training_step returned None on rank {self.global_rank} but not on every rank. With sharded parameters"
                " the others' backward pass needs this one: skip on all ranks, or return a loss multiplied by zero."
            )

    def teardown(self) -> None:
        reshard(self.lightning_module or Module())  # so that the next run's optimizers get the shards
        super().teardown()

    # State

    def _for_saving(self, state: Any) -> Any:
        """Shards as they are, or whole tensors in the first rank's host memory."""

        def whole(tensor: Any) -> Tensor:
            if not is_dtensor(tensor):
                return tensor
            gathered = tensor.to(self.root_device).full_tensor()
            return gathered.cpu() if self.is_global_zero else torch.empty_like(gathered, device="meta")

        return state if self._saves_shards or self._keeps_shards else apply_to_collection(state, Tensor, whole)

    def get_module_state_dict(self, module: Module) -> dict[str, Any]:
        state = plain_state_dict(module)
        state.update(self._for_saving(state))  # in place, for the sake of `_metadata`
        return state

    def get_optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return self._for_saving(optimizer.state_dict())

    def load_module_state_dict(self, module: Module, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        targets = plain_state_dict(module)
        pairs = {key: targets[plain_key(key)] for key in state_dict if isinstance(targets.get(plain_key(key)), Tensor)}
        state = shards.read(dict(state_dict), {id(state_dict[key]): target for key, target in pairs.items()})
        state.update({key: like(target, state[key]) for key, target in pairs.items()})
        return super().load_module_state_dict(module, state, strict)

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        keys = [key for group in state["param_groups"] for key in group["params"]]
        owners = dict(zip(keys, self.precision_plugin.main_params(optimizer), strict=False))
        saved = {key: entry for key, entry in state["state"].items() if key in owners}
        saved = shards.read(saved, {id(item): owners[key] for key, entry in saved.items() for item in entry.values()})
        fitted = {key: {name: like(owners[key], it) for name, it in entry.items()} for key, entry in saved.items()}
        optimizer.load_state_dict({**state, "state": {**state["state"], **fitted}})

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        given = dict(zip(("path", "state"), args, strict=False)) | kwargs
        path, state = given.get("path"), given.get("state")
        if path is not None and os.path.isdir(path) and isinstance(state, Optimizer):
            raise NotImplementedError(
                f"A lone optimizer cannot be read from the folder {path}. Load it with its module."
            )
        if path is not None and os.path.isdir(path) and (isinstance(state, Module) or not shards.find_folder(path)):
            raise ValueError(f"{path} is a folder, but no sharded checkpoint of a dict of objects. Name a file in it.")
        rest = super().load_checkpoint(*args, **kwargs)
        # The Trainer (and weight averaging) hands these back to us, and each rank then reads only its part of them.
        later = () if self.precision_plugin.for_fabric else ("state_dict", "optimizer_states", "current_model_state")
        return {key: value if key in later else shards.read(value) for key, value in rest.items()}

    def _restore(self, obj: Any, saved: Any, strict: bool) -> None:
        super()._restore(obj, saved if isinstance(obj, (Module, Optimizer)) else shards.read(saved), strict)

    def _write(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any) -> None:
        if not self._saves_shards:
            super()._write(self._for_saving(checkpoint), path, storage_options)
        elif storage_options is not None:
            raise TypeError(f"A sharded checkpoint has no use for storage_options={storage_options!r}. Leave it out.")
        elif isinstance(io := self.checkpoint_io, AsyncCheckpointIO):
            exchange = BackgroundExchange(self.broadcast(secrets.token_hex(8)), self._timeout or DEFAULT_TIMEOUT)
            with exchange.telling_failures():
                io._save_with(self._write_in_background, checkpoint, path, exchange)
        else:
            shards.save(checkpoint, path, self.global_rank, self.exchange)

    def _write_in_background(self, checkpoint: dict[str, Any], path: PathLike, exchange: BackgroundExchange) -> None:
        write_tensors = functools.partial(shards.write_by_exchange, exchange.rank, exchange)
        with exchange.telling_failures():
            shards.save(checkpoint, path, exchange.rank, exchange, write_tensors)

    def _read(self, path: PathLike, weights_only: bool | None) -> dict[str, Any]:
        wait_for_writes(self.checkpoint_io)
        folder = shards.find_folder(path)
        if folder is None:
            return super()._read(path, weights_only)
        return shards.open_lazily(folder, weights_only, self.global_rank, self.world_size, self.exchange)
