"""Keeping learning rate schedulers in step with changes to their optimizer, which they copy from only once."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim import Optimizer

from fulmen._torch.private import inner_schedulers

# What schedulers keep in each parameter group, and in lists of their own that have an entry for each group.
_RATE_KEYS = ("initial_lr", "max_lr", "min_lr")
_RATE_LISTS = ("base_lrs", "max_lrs")
_OTHER_KEYS = ("max_momentum", "base_momentum")
_OTHER_LISTS = ("lr_lambdas", "base_momentums", "max_momentums")


def _flattened(schedulers: Iterable[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from _flattened(inner_schedulers(scheduler))


def set_rate(optimizer: Optimizer, schedulers: Iterable[Any], rate: float, has_begun: bool) -> None:
    """Scale each group's schedule. `rate` becomes its present rate or, before training, the one it is built on."""
    schedulers = list(_flattened(schedulers))
    for index, group in enumerate(optimizer.param_groups):
        is_one_cycle = "min_lr" in group
        base = float(group["lr"] if has_begun else group.get("max_lr" if is_one_cycle else "initial_lr", group["lr"]))
        lists: list[Any] = [getattr(it, name, ()) for it in schedulers for name in _RATE_LISTS]
        places: list[Any] = [(group, key) for key in ("lr", *_RATE_KEYS) if key in group]
        for owner, key in places + [(it, index) for it in {id(it): it for it in lists}.values() if index < len(it)]:
            owner[key] = rate * (owner[key] / base) if base else rate


def cover_new_groups(schedulers: Iterable[Any]) -> None:
    """Put the groups that were added to an optimizer on the first group's schedule, each from its present rate."""
    for scheduler in _flattened(schedulers):
        groups: Any = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
        for name in (*_RATE_LISTS, *_OTHER_LISTS):
            values = getattr(scheduler, name, None)
            for group in groups[len(values) :] if isinstance(values, list) and values else ():
                _join_schedule(group, groups[0])
                share = group["initial_lr"] / (groups[0].get("initial_lr") or group["initial_lr"] or 1)
                values.append(values[0] * share if name in _RATE_LISTS else values[0])  # type: ignore[index, union-attr]


def _join_schedule(group: dict[str, Any], first: dict[str, Any]) -> None:
    share = group["lr"] / first["lr"] if first["lr"] else 1.0
    for key in (*_RATE_KEYS, *_OTHER_KEYS):
        if key in first:
            group.setdefault(key, first[key] * share if key in _RATE_KEYS else first[key])
    group.setdefault("initial_lr", group["lr"])
