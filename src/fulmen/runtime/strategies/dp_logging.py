"""`self.log` under "dp", where each GPU's copy of the module runs the step in a thread of its own."""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from fulmen.utilities.apply_func import leaves
from fulmen.utilities.exceptions import MisconfigurationException

_POSITIONAL = """name value prog_bar logger on_step on_epoch reduce_fx enable_graph sync_dist sync_dist_group
add_dataloader_idx batch_size metric_attribute rank_zero_only""".split()  # noqa: SIM905


class _Call(NamedTuple):
    arguments: dict[str, Any]
    rows: int


class HeldLogs:
    """Holds back what the copies log in one step, and then logs each name once, for the whole batch."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._calls: dict[int, list[tuple[str, _Call]]] = {}  # by GPU, so that no two threads share a list

    def take_over(self, copy: Module, gpu: int, part: Any) -> None:
        """In a copy's thread, before it runs the step on its part of the batch."""
        rows = next((len(tensor) for tensor in leaves(part) if tensor.ndim), 1)
        calls = self._calls[gpu] = []

        def hold(owner: str, /, *args: Any, **kwargs: Any) -> None:
            arguments = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
            calls.append((owner, _Call(arguments, arguments.get("batch_size") or rows)))

        for owner, child in copy.named_modules():
            if hasattr(child, "log_dict"):
                vars(child)["log"] = functools.partial(hold, owner)

    def release(self, device: torch.device) -> None:
        """In the main thread, once all copies have finished."""
        by_name: dict[tuple[str, str, int], list[_Call]] = defaultdict(list)
        for _, calls in sorted(self._calls.items()):
            seen: Counter[tuple[str, str]] = Counter()  # a step may log one name several times
            for owner, call in calls:
                seen[owner, (name := call.arguments["name"])] += 1
                by_name[owner, name, seen[owner, name]].append(call)
        self._calls = {}
        for (owner, _, _), parts in by_name.items():
            arguments, rows = parts[0].arguments, [part.rows for part in parts]
            value = _combined([part.arguments["value"] for part in parts], rows, arguments, device)
            whole = {"batch_size": sum(rows)} if arguments.get("batch_size") else {}
            original: Any = self.module.get_submodule(owner)
            original.log(**arguments | {"value": value} | whole)


def _combined(values: list[Any], rows: list[int], arguments: dict[str, Any], device: torch.device) -> Any:
    first = values[0]
    if isinstance(first, Mapping):
        return {key: _combined([value[key] for value in values], rows, arguments, device) for key in first}
    if isinstance(first, Module):
        raise MisconfigurationException(
            f"Under strategy='dp' the step updates copies of the metric {arguments['name']!r}, which are then thrown "
            "away. Update and log it in the `*_step_end` hook, or use strategy='ddp'."
        )
    if not all(value.numel() == 1 if isinstance(value, Tensor) else hasattr(value, "__float__") for value in values):
        return first  # `self.log` says what is wrong with it
    values = [value.to(device).reshape(()) if isinstance(value, Tensor) else float(value) for value in values]
    reduce_fx = arguments.get("reduce_fx", "mean")
    reduction = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
    if reduction in ("min", "max"):
        return getattr(torch.stack([torch.as_tensor(value) for value in values]), reduction)()
    if reduction == "sum":
        return sum(values)
    return sum(value * count for value, count in zip(values, rows, strict=True)) / sum(rows)
