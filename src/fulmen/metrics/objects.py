"""The torchmetrics objects inside a module. They accumulate by themselves, and their `state_dict` leaves that out."""

import sys
from typing import Any

import torch
from torch import Tensor

from fulmen.utilities.apply_func import move_data_to_device

_KEPT_BY_WRAPPERS = ("_num_vals_seen", "min_val", "max_val")  # `Running` and `MinMaxMetric` declare these as no state


def is_metric(value: Any) -> bool:
    """Whether this is a torchmetrics object. There are none until that package is imported."""
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), "Metric", ()))


def metric_objects(module: Any) -> dict[str, Any]:
    """The torchmetrics objects inside a module, by name."""
    return {name: it for name, it in module.named_modules() if is_metric(it)} if "torchmetrics" in sys.modules else {}


def update_counts(module: Any) -> dict[str, int]:
    """How often each metric object has been updated since its last reset."""
    return {
        name: metric._update_count or vars(metric).get("_num_vals_seen", 0)  # a running window counts in its own way
        for name, metric in metric_objects(module).items()
    }


def metric_state(metric: Any) -> dict[str, Any]:
    """What a metric object has accumulated."""
    names = (*metric._defaults, *(name for name in _KEPT_BY_WRAPPERS if name in vars(metric)))
    return {"updates": metric._update_count, "values": {name: getattr(metric, name) for name in names}}


def set_metric_state(metric: Any, state: dict[str, Any]) -> None:
    for name, value in move_data_to_device(state["values"], metric.device).items():
        setattr(metric, name, value)
    metric._update_count, metric._computed = state["updates"], None


def metric_states(module: Any, counts_before: dict[str, int] | None = None) -> dict[str, Any]:
    """The states of a module's metric objects, less the empty ones and those updated since `counts_before`."""
    counts, metrics = update_counts(module), metric_objects(module)
    unchanged = counts if counts_before is None else counts_before
    filled = [name for name, count in counts.items() if count or "max_val" in vars(metrics[name])]
    return {name: metric_state(metrics[name]) for name in filled if counts[name] == unchanged.get(name)}


def restore_metric_states(module: Any, ranks: list[dict[str, Any]]) -> None:
    """Restore what `metric_states` gave on one rank, or the sum of what it gave on several."""
    metrics = metric_objects(module)
    for metric in metrics.values():  # all first, since a wrapper's reset reaches the objects inside it
        metric.reset()
    for name, metric in metrics.items():
        for index, state in enumerate(states[name] for states in ranks if name in states):
            (merge_metric_state if index else set_metric_state)(metric, state)


def merge_metric_state(metric: Any, state: dict[str, Any]) -> None:
    values = move_data_to_device(state["values"], metric.device)
    metric._update_count, metric._computed = metric._update_count + state["updates"], None
    for name, reduce in metric._reductions.items():
        mine, theirs = getattr(metric, name), values[name]
        if isinstance(mine, list):
            mine += theirs
        elif _concatenates(reduce):
            setattr(metric, name, reduce([mine, theirs]))
        elif reduce is not None:
            setattr(metric, name, reduce(torch.stack([mine, theirs])))


def _concatenates(reduction: Any) -> bool:
    return getattr(reduction, "__name__", "") == "dim_zero_cat"


def even_out_metric_lists(module: Any, strategy: Any) -> None:
    """Add tensors without rows to the states of torchmetrics objects that are lists, until all ranks' fit together.

    torchmetrics gathers such a list item by item, or joined if it is one to concatenate, and needs a dtype for each.
    """
    if not (metrics := metric_objects(module)):
        return
    states = {(name, key): getattr(it, key) for name, it in metrics.items() for key in it._defaults}
    lists = {place: items for place, items in states.items() if isinstance(items, list)}
    mine = {place: (len(items), _emptied(items[0])) for place, items in lists.items() if items}
    for theirs in strategy.exchange(mine, "the end of an evaluation loader (metric objects)"):
        for (name, key), (count, empty) in theirs.items():
            if (name, key) in lists and empty is not None:
                items, metric = lists[name, key], metrics[name]
                joined = _concatenates(metric._reductions[key])
                items += [move_data_to_device(empty, metric.device)] * ((1 if joined else count) - len(items))


def _emptied(item: Any) -> Any:
    if isinstance(item, Tensor):
        return torch.empty(0, *item.shape[1:], dtype=item.dtype, device="cpu")
    return () if isinstance(item, tuple) else None
