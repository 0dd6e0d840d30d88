"""Keeping learning rate schedulers in step with changes to their optimizer, which they copy from only once."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.optim import Optimizer

from fulmen._torch.private import inner_schedulers

# What schedulers keep in each parameter group, and in lists of their own that have an entry for each group.
_RATE_KEYS = ("initial_lr", "max_lr", "min_lr")
_RATE_LISTS = ("base_lrs", "max_lrs")
_OTHER_KEYS = ("max_momentum", "base_momentum")
_OTHER_LISTS = ("lr_lambdas", "base_momentums", "max_momentums")

_LENGTHS = ("total_steps", "T_max", "T_0", "total_iters", "step_size", "total_size", "milestones", "_milestones")


def _flattened(schedulers: Iterable[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from _flattened(inner_schedulers(scheduler))


class Sizing(NamedTuple):
    """What a new scheduler shows of the time that it spans."""

    lengths: list[float]  # of its phases, and of them all
    names_steps: bool  # whether its own arguments call those steps


def sizing_of(scheduler: Any) -> Sizing:
    parts, named = list(_flattened([scheduler])), []
    for part in parts:
        own = getattr(part, "__dict__", {})
        named += [(name, value) for name, value in own.items() if name in _LENGTHS or name.endswith("_steps")]
        named += [item for function in own.get("lr_lambdas", ()) for item in _bound_in(function)]
    lengths = [
        (name, it)
        for name, value in named
        for it in (value if isinstance(value, list | tuple | dict) else [value])
        if type(it) in (int, float) and it > 1
    ]
    phases = [length for name, length in lengths if name in ("T_max", "total_iters")]
    names_steps = any(name.endswith("steps") for name, _ in lengths)
    return Sizing([length for _, length in lengths] + [sum(phases)] * (len(phases) > 1), names_steps)


def _bound_in(function: Any) -> Iterator[tuple[str, Any]]:
    """The values that a `LambdaLR`'s function was made with, by name."""
    yield from getattr(function, "keywords", {}).items()
    with contextlib.suppress(TypeError, ValueError):  # it is no plain function, or has a variable that is still unset
        enclosed = inspect.getclosurevars(function).nonlocals
        yield from ((name, value) for name, value in enclosed.items() if type(value) in (int, float))


def base_rates(optimizer: Optimizer, has_begun: bool) -> list[float]:
    """Each group's present rate or, before training, the one that its schedule is built on."""
    return [
        float(group["lr"] if has_begun else group.get("max_lr" if "min_lr" in group else "initial_lr", group["lr"]))
        for group in optimizer.param_groups
    ]


def set_rates(optimizer: Optimizer, schedulers: Iterable[Any], rates: list[float], has_begun: bool) -> None:
    """Scale each group's schedule, so that these become the `base_rates`."""
    schedulers, bases = list(_flattened(schedulers)), base_rates(optimizer, has_begun)
    for index, (group, base, rate) in enumerate(zip(optimizer.param_groups, bases, rates, strict=True)):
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
