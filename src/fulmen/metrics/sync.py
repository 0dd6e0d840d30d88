"""Combining logged values over ranks: by name, with their true weights, all in one exchange."""

import functools
from typing import Any

import torch
from torch import Tensor

from fulmen.metrics.store import Entry, MetricStore, Options, combine
from fulmen.utilities.apply_func import read_scalars
from fulmen.utilities.overrides import is_default

_SKIPPED: Any = None  # stands in `store.unsynced` for the values that a skipped step did not log


def _reduce(reduction: str, parts: list[tuple[float, float]]) -> float:
    """`parts` are (value, weight), where a mean's value is already multiplied by its weight."""
    total = functools.reduce(functools.partial(combine, reduction), (value for value, _ in parts))
    return total / (sum(weight for _, weight in parts) or 1) if reduction == "mean" else total


def _like(entry: Entry, local: Any, number: float) -> Tensor:
    if not isinstance(local, Tensor):
        return entry.tensor(number)
    return local.new_tensor(number, dtype=entry.dtype if entry.is_widened else local.dtype)


def _adopt(store: MetricStore, key: Any, description: tuple[Any, ...]) -> Entry:
    """The entry for a name that perhaps only other ranks have logged."""
    if key not in store.entries:
        name, loader_idx, options = description
        entry = store.entries[key] = Entry(key[0], name, key[2], loader_idx, Options(*options))
        entry.synced = entry.options.sync_dist
    return store.entries[key]


def _exchange(
    store: MetricStore, strategy: Any, mine: dict[Entry, tuple[Any, Any]], tag: str
) -> dict[Entry, list[Any]]:
    """Each entry that any rank offers, with the (value, weight) of every rank that does."""
    numbers = read_scalars({f"{index}{part}": it[part] for index, it in enumerate(mine.values()) for part in (0, 1)})
    offer = {
        entry.key: (
            (entry.name, entry.loader_idx, tuple(entry.options._replace(sync_dist_group=None))),
            (numbers[f"{index}0"], numbers[f"{index}1"]),
        )
        for index, entry in enumerate(mine)
    }
    parts: dict[Entry, list[Any]] = {}
    readers = strategy.data_group.ranks
    for rank, theirs in enumerate(strategy.exchange(offer, tag)):
        for key, (description, part) in theirs.items():
            entry = _adopt(store, key, description)
            group = entry.options.sync_dist_group
            if rank in (readers if group is None else torch.distributed.get_process_group_ranks(group)):
                parts.setdefault(entry, []).append(part)
            elif isinstance(part[0], str):  # a metric object, which all ranks must compute together
                parts.setdefault(entry, [part])
    return parts


def note_skipped_step(store: MetricStore | None) -> None:
    """A step that returned None may have left out `self.log` calls, which the other ranks would wait for."""
    if store is None:
        return
    syncs_steps = any(entry.synced and entry.options.on_step for entry in store.entries.values())
    if store.distributed and (syncs_steps or not store.skips_unawaited):
        store.unsynced[_SKIPPED] = 0


def sync_step(store: MetricStore, strategy: Any, contribute: bool = True) -> None:
    """Combine the step values that were logged since the last call. Every rank that logged any must call it."""
    pending, store.unsynced = store.unsynced, {}
    pending.pop(_SKIPPED, None)
    late = any(entry.hook == "on_train_batch_end" for entry in pending)
    tag = f"self.log(sync_dist=True) {'after' if late else 'in'} a step"
    tag += f" (training batch {strategy.flags.position})" if store.training else ""
    if not pending and not (awaited := strategy.awaited_in(tag)):
        store.skips_unawaited = store.skips_unawaited or awaited is False  # finding out is slow, so remember it
        return
    mine = {entry: (entry.latest, weight) for entry, weight in pending.items() if contribute and not store.is_filler}
    for entry, parts in _exchange(store, strategy, mine, tag).items():
        reduction = entry.options.reduce_fx
        weighted = [(value * weight if reduction == "mean" else value, weight) for value, weight in parts]
        entry.latest = _like(entry, entry.latest, _reduce(reduction, weighted))


def users_reduce(strategy: Any) -> Any:
    """The strategy's `reduce` if the user has overridden or patched it, else None. Values then go through that."""
    return None if is_default(strategy.reduce) else strategy.reduce


def _through(reduce: Any, entry: Entry, value: Any, device: torch.device) -> Tensor:
    tensor = entry.tensor(value).to(device, entry.dtype if entry.is_widened else None, copy=True)  # it works in place
    return reduce(tensor, reduce_op=entry.options.reduce_fx, group=entry.options.sync_dist_group)


def reduce_as_logged(store: MetricStore, entry: Entry, strategy: Any) -> None:
    """Give a `sync_dist` step value to the user's `reduce` at once, as Lightning does, in place of `sync_step`."""
    reduce = users_reduce(strategy)
    if reduce is not None and entry.options.on_step and (store.distributed or strategy.is_distributed):
        entry.latest = _through(reduce, entry, entry.latest, strategy.root_device)
        store.unsynced.pop(entry, None)


def sync_epoch(store: MetricStore, strategy: Any) -> None:
    """Work out the epoch's values. Every rank must call it, whatever it logged."""
    mine: dict[Entry, tuple[Any, Any]] = {}
    for entry in store.entries.values():
        if entry.metric is not None:
            if entry.options.on_epoch and entry.result is None and not entry.options.rank_zero_only:
                mine[entry] = (entry.metric_attribute, None)
        elif (entry.synced or store.is_pooled(entry)) and entry.total is not None:
            mine[entry] = (entry.total, entry.weight)
    for entry, parts in _exchange(store, strategy, mine, "the end of an epoch (sync_dist metrics)").items():
        if isinstance(parts[0][0], str):  # a metric object: all ranks compute it together, in this same order
            entry.metric = (
                strategy.lightning_module.get_submodule(parts[0][0]) if entry.metric is None else entry.metric
            )
            entry.result = None
            entry.epoch_value()
        elif not entry.synced and entry.may_repeat and len(set(parts)) == 1:  # each has worked out the whole already
            entry.result = _like(entry, entry.total, _reduce(entry.options.reduce_fx, parts[:1]))
        elif entry.synced and len(parts) == strategy.world_size and (reduce := users_reduce(strategy)) is not None:
            entry.result = _through(reduce, entry, entry.total, strategy.root_device)
            if entry.options.reduce_fx == "mean":
                entry.result = entry.result / _through(reduce, entry, entry.weight, strategy.root_device)
        else:
            entry.result = _like(entry, entry.total, _reduce(entry.options.reduce_fx, parts))
