"""The plain numbers and the generators in a module, which its `state_dict` leaves out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from fulmen.metrics.objects import is_metric
from fulmen.runtime.state import plain_key
from fulmen.trainer.context import RunContext
from fulmen.utilities.seed import generator_state, is_generator, set_generator_state

_NUMBERS = (int, float, type(None))  # a bool often says that something was done in this process, so it stays
_NOT_THE_USERS = ("_is_full_backward_hook", "_trainer", "_fabric")
_KEEPING_THEIR_OWN = ("torch.distributed", "torch._dynamo", "deepspeed", "torch_xla")  # wrappers, by their packages


class Attributes:
    """Those that a fit has changed are saved. They come back unless the user has since given another first value."""

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.given: dict[str, Any] = {}  # before the sanity check, which a resumed run may skip
        self.at_start: dict[str, Any] = {}  # after `on_train_start`, which a resumed run calls too
        self.built_at_start: dict[str, dict[str, object]] = {}

    def note_given(self) -> None:
        self.given = self.current()

    def note_start(self) -> None:
        self.at_start, self.built_at_start = self.current(), self._built()

    def _built(self) -> dict[str, dict[str, object]]:
        """For each submodule, the shapes of its tensors and the types of its other objects."""
        return {
            plain_key(name): {
                key: tuple(value.shape) if type(value) is torch.Tensor and not value.is_nested else type(value)
                for key, value in (*vars(it).items(), *it.named_buffers(recurse=False))
                if not _is_number(value)
            }
            for name, it in self.context.hooks.module.named_modules()
        }

    def _places(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """Each attribute's name within the module, the dict that holds it, and its key there."""
        module = self.context.hooks.module
        owners = [(f"{plain_key(name)}." if name else "", it) for name, it in module.named_modules()]
        holders = [(name, vars(it)) for name, it in owners if _is_users(it)]
        holders += [("hparams.", module.hparams)] if isinstance(module.hparams, dict) else []
        for prefix, holder in holders:
            for key, value in holder.items():
                if (_is_number(value) or is_generator(value)) and key not in _NOT_THE_USERS:
                    yield f"{prefix}{key}", holder, key

    def current(self) -> dict[str, Any]:
        """A tensor stays on its device, so that this does not wait for a GPU."""
        return {name: _copy_of(holder[key]) for name, holder, key in self._places()}

    def state_dict(self, now: dict[str, Any]) -> dict[str, Any]:
        """`now` is a result of `current`."""
        changed = [name for name, it in self.at_start.items() if name in now and not _is_equal(it, now[name])]
        built = self._built() if changed else {}
        saved = [name for name in changed if isinstance(now[name], dict) or not self._may_describe_a_cache(name, built)]
        return {name: {"given": self.given.get(name), "value": now[name]} for name in saved}

    def _may_describe_a_cache(self, name: str, built: dict[str, dict[str, object]]) -> bool:
        """A layer that fills a cache notes its size. Given that number alone, it would not fill the cache again."""
        owner, _, key = name.rpartition(".")
        has_built = built.get(owner) != self.built_at_start.get(owner)
        return has_built and (bool(owner) or "cache" in key or self.at_start[name] is None)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, holder, key in list(self._places()) if state else ():
            if name not in state:
                continue
            value = state[name]["value"]
            if isinstance(value, dict) and is_generator(holder[key]):
                set_generator_state(holder[key], value["generator"])
            elif not isinstance(value, dict) and _is_equal(state[name]["given"], self.given.get(name)):
                place = getattr(holder[key], "device", self.context.strategy.root_device)
                holder[key] = value.to(place, copy=True) if isinstance(value, torch.Tensor) else value


def _is_users(module: torch.nn.Module) -> bool:
    is_wrapper = type(module).__module__.startswith(_KEEPING_THEIR_OWN) and not type(module).__name__.startswith("FSDP")
    return not (is_wrapper or is_metric(module))


def _is_number(value: object) -> bool:
    if type(value) is torch.Tensor:
        return value.layout is torch.strided and not (value.is_meta or value.is_nested) and value.numel() == 1
    return type(value) in _NUMBERS


def _copy_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return {"generator": generator_state(value)} if is_generator(value) else value


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.tolist() == second.tolist()
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_equal(first[key], second[key]) for key in first)
    return type(first) is type(second) and (first == second or (first != first and second != second))
