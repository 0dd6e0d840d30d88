"""How a strategy gets and restores the state of modules and optimizers, and writes and reads checkpoints."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from fulmen.runtime.ranks import shutdown
from fulmen.runtime.state import collect_state, load_plain_state_dict, missing_state, plain_state_dict, restore_state
from fulmen.storage import shards
from fulmen.storage.checkpoint_io import CheckpointIO, TorchCheckpointIO, load_through
from fulmen.utilities.types import PathLike


class Saving:
    """The part of `Strategy` that saves and loads."""

    _keeps_shards = False
    checkpoint_io: Any
    default_checkpoint_io: type[CheckpointIO] = TorchCheckpointIO
    is_global_zero: Any
    lightning_module: Any
    optimizers: list[Any]

    def get_module_state_dict(self, module: Module) -> dict[str, Any]:
        """A module's state, with no wrapper's prefix in the keys."""
        return plain_state_dict(module)

    def load_module_state_dict(self, module: Module, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load what `get_module_state_dict` returned, under any strategy."""
        return load_plain_state_dict(module, state_dict, strict)

    def get_optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """An optimizer's state."""
        if hasattr(optimizer, "consolidate_state_dict"):  # ZeRO, which gathers onto rank 0
            optimizer.consolidate_state_dict()
            return optimizer.state_dict() if self.is_global_zero else {}
        return optimizer.state_dict()

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """Load what `get_optimizer_state` returned, under any strategy."""
        optimizer.load_state_dict(state)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The state of the Trainer's module."""
        return self.get_module_state_dict(self.lightning_module)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Restore the Trainer's module from a checkpoint."""
        self.load_module_state_dict(self.lightning_module, checkpoint["state_dict"], strict)

    @contextlib.contextmanager
    def keeping_shards(self) -> Iterator[None]:
        """Within the block, state dicts are for this rank to load again, so shards are not gathered for a writer."""
        self._keeps_shards = True
        try:
            yield
        finally:
            self._keeps_shards = False

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The state of one of the Trainer's optimizers."""
        return self.get_optimizer_state(optimizer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Restore the Trainer's optimizers from a checkpoint."""
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            self.load_optimizer_state(optimizer, state)

    def save_checkpoint(
        self,
        checkpoint: Any = None,
        filepath: Any = None,
        storage_options: Any = None,
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
        *,
        path: PathLike | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the Trainer's `(checkpoint, filepath)`, or Fabric's `(path, state)` of live objects."""
        if isinstance(checkpoint, (str, os.PathLike)):
            path, state = checkpoint, filepath if state is None else state
        if state is not None:
            checkpoint, filepath = collect_state(dict(state), self._state_of), path
            for key, keep in (filter or {}).items():
                if isinstance(checkpoint[key], Mapping):
                    checkpoint[key] = {name: value for name, value in checkpoint[key].items() if keep(name, value)}
                    if not checkpoint[key]:
                        del checkpoint[key]
        with shutdown.postponed():
            self._write(checkpoint, filepath, storage_options)

    def load_checkpoint(
        self, path: Any = None, state: Any = None, strict: bool = True, weights_only: bool | None = None, **alias: Any
    ) -> dict[str, Any]:
        """Read a checkpoint. Given Fabric's `state`, restore that in place and return only the rest."""
        if isinstance(state, bool):  # the Trainer's form: (checkpoint_path, weights_only)
            state, weights_only = None, state
        path = alias["checkpoint_path"] if path is None else path
        saved = self._read(path, weights_only)
        if isinstance(state, (Module, Optimizer)):
            self._restore(state, saved, strict)
            return {}
        if not state:
            return saved
        if strict and (problems := missing_state(state, saved)):
            raise KeyError(f"{path} does not fit the state. {' '.join(problems)} Pass strict=False to skip those.")
        return restore_state(state, saved, functools.partial(self._restore, strict=strict))

    def remove_checkpoint(self, filepath: PathLike) -> None:
        """Delete a checkpoint, on the first rank."""
        if self.is_global_zero:
            self.checkpoint_io.remove_checkpoint(filepath)

    def _write(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any) -> None:
        if self.is_global_zero:
            self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def _read(self, path: PathLike, weights_only: bool | None) -> dict[str, Any]:
        if type(self.checkpoint_io) in (TorchCheckpointIO, self.default_checkpoint_io) and (
            folder := shards.find_folder(path)
        ):
            return shards.read(shards.open_lazily(folder, weights_only))
        return load_through(self.checkpoint_io, path, weights_only=weights_only)

    def _state_of(self, obj: Any) -> Any:
        if isinstance(obj, Module):
            return self.get_module_state_dict(obj)
        return self.get_optimizer_state(obj) if isinstance(obj, Optimizer) else obj.state_dict()

    def _restore(self, obj: Any, saved: Any, strict: bool) -> None:
        if isinstance(obj, Module):
            self.load_module_state_dict(obj, saved, strict=strict)
        elif isinstance(obj, Optimizer):
            self.load_optimizer_state(obj, saved)
        else:
            obj.load_state_dict(saved)
