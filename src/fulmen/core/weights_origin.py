"""Which run's weights a module holds, so that a later test of it can be entered under that run."""

import os
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.nn import Module, Parameter

from fulmen.storage.stamps import stamp_in

_TENSORS_SAMPLED, _VALUES_SAMPLED = 8, 8


class WeightsOrigin(NamedTuple):
    run_id: str
    step: int
    folder: str  # the run's own, or one below it

    @classmethod
    def of_checkpoint(cls, checkpoint: Mapping[str, Any], path: object) -> "WeightsOrigin | None":
        stamp, step = stamp_in(dict(checkpoint)), checkpoint.get("global_step")
        if stamp is None or type(step) is not int or not isinstance(path, (str, os.PathLike)):
            return None
        return cls(stamp["id"], step, os.path.dirname(path if "://" in str(path) else os.path.abspath(path)))


# Kept apart from the modules, which users pickle and copy.
_ORIGINS: weakref.WeakKeyDictionary[Module, tuple[WeightsOrigin, str]] = weakref.WeakKeyDictionary()


def remember(module: Module, origin: WeightsOrigin | None) -> None:
    if origin is None:
        _ORIGINS.pop(module, None)
    else:
        _ORIGINS[module] = origin, _sample_of(module)


def recall(module: Module) -> WeightsOrigin | None:
    """None if the weights have changed since, as by pruning or `load_state_dict`."""
    known = _ORIGINS.get(module)
    return known[0] if known is not None and known[1] == _sample_of(module) else None


def _sample_of(module: Module) -> str:
    weights = [it for it in module.parameters() if type(it) is Parameter and it.device.type in ("cpu", "cuda")]
    weights = [it for it in weights if it.requires_grad] or weights
    chosen = [it.detach() for it in weights[:: len(weights) // _TENSORS_SAMPLED + 1] if not it.is_sparse]
    return repr([it.flatten()[:: it.numel() // _VALUES_SAMPLED | 1].tolist() for it in chosen])
