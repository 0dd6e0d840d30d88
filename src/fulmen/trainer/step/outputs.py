"""What `training_step` returns, which becomes the `outputs` of `on_train_batch_end`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor

from fulmen.storage.values import host_copy, is_storable
from fulmen.utilities.apply_func import leaves
from fulmen.utilities.exceptions import MisconfigurationException

Outputs = dict[str, Any]


def split_loss(output: Any) -> tuple[Any, Outputs]:
    """Under automatic optimization: a step's loss, and its outputs as a dict."""
    if output is None or isinstance(output, Tensor):
        return output, {}
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"], dict(output)
    got = f"a dict with the keys {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
    raise MisconfigurationException(f"`training_step` returned {got}. Return the loss, a dict with 'loss', or None.")


def manual_outputs(output: Any) -> Outputs:
    """Under manual optimization: a step's outputs as a dict."""
    if isinstance(output, Tensor):
        return {"loss": output.detach()}
    if output is not None and not isinstance(output, Mapping):
        raise MisconfigurationException(f"`training_step` returned {output!r}. Return a tensor, a dict or None.")
    return {key: it.detach() if key == "loss" and isinstance(it, Tensor) else it for key, it in (output or {}).items()}


def storable_part(outputs: Any) -> tuple[Any, bool]:
    """As much of a step's outputs as a checkpoint can hold, and whether that leaves something out."""
    if _is_numbers(outputs):
        return host_copy(outputs), False
    items = outputs.items() if isinstance(outputs, dict) else ()
    return host_copy({key: value for key, value in items if is_storable(key) and _is_numbers(value)}), True


def _is_numbers(value: Any) -> bool:
    """Text is left out, since it is likely to be the training data's."""
    return is_storable(value) and not list(leaves(value, str))


class LostOutputError(KeyError):
    """A hook has asked for an output of the step that the checkpoint could not hold."""


class PartialOutputs(dict):
    """The outputs that `storable_part` kept. A hook that needs none of the others runs as if nothing were missing."""

    def __missing__(self, *args: Any) -> NoReturn:
        raise LostOutputError("The checkpoint holds only those of the step's outputs that are tensors or numbers.")

    __iter__ = __len__ = keys = values = items = __missing__  # type: ignore[assignment]

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or self.__missing__()

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key]
