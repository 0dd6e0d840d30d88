"""Values as a checkpoint holds them."""

from typing import Any

from torch import Tensor

from fulmen.utilities.apply_func import apply_to_collection

_PLAIN = (Tensor, int, float, str, bool, type(None))


def host_copy(data: Any) -> Any:
    """A copy on the host that later steps cannot change."""
    return apply_to_collection(data, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))


def is_storable(data: Any) -> bool:
    """Whether this is made of nothing but what a weights-only load reads."""
    if type(data) in (list, tuple, dict):
        return all(map(is_storable, [*data.keys(), *data.values()] if isinstance(data, dict) else data))
    return type(data) in _PLAIN
