"""Host copies of frozen weights as they were, for a module that goes on to change them.

A checkpoint that has left such a weight out takes it from the module when it is loaded. Once the module has thawed the
weight, or has loaded a later checkpoint over it, only a copy can complete that checkpoint.

All ranks call these functions together, since they read sharded weights.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from fulmen.runtime.fingerprints import Fingerprint, matches, parameters_by_name
from fulmen.runtime.state import plain_key

# A write by hand, as to a target network, gives no notice. So a base of up to this many bytes is copied beforehand.
COPIED_WHOLE = 2**28


class Copy(NamedTuple):
    fingerprint: Fingerprint
    tensor: Tensor  # of a sharded weight, this rank's shard


@dataclasses.dataclass
class Record:
    """What is known of one module's weights, by name."""

    left_out: dict[str, Fingerprint] = dataclasses.field(default_factory=dict)  # of some checkpoint
    copies: dict[str, Copy] = dataclasses.field(default_factory=dict)
    trained: set[str] = dataclasses.field(default_factory=set)  # by an earlier fit, so no program builds them
    # During a fit, where the weights with no copy yet are. FSDP swaps a layer's parameters, so each has its table.
    waiting: dict[str, tuple[Mapping[str, Any], str]] | None = None


# Kept apart from the modules, which users pickle and copy.
_RECORDS: weakref.WeakKeyDictionary[Module, Record] = weakref.WeakKeyDictionary()


def record_of(module: Module) -> Record:
    return _RECORDS.get(module) or _RECORDS.setdefault(module, Record())


def take_over(module: Module, record: Record) -> None:
    """Give a module the record of its twin in another process."""
    _RECORDS[module] = record


def rely_on(module: Module, weights: Mapping[str, Fingerprint]) -> None:
    """Note that a checkpoint leaves out these weights of the module."""
    record = record_of(module)
    new = {name: it for name, it in weights.items() if record.left_out.get(name) != it}
    record.left_out.update(new)
    _guard(module, new)


def _guard(module: Module, weights: Mapping[str, Fingerprint]) -> None:
    record = record_of(module)
    if record.waiting is None or not weights:
        return
    base = [it for name, it in parameters_by_name(module).items() if name in record.left_out]
    if sum(it.numel() * it.element_size() for it in base) <= COPIED_WHOLE:
        keep(module, weights)
        return
    for prefix, layer in module.named_modules(remove_duplicate=False):
        names = {plain_key(f"{prefix}.{leaf}".removeprefix(".")): leaf for leaf in layer._parameters}
        record.waiting.update({name: (layer._parameters, leaf) for name, leaf in names.items() if name in weights})


def keep(module: Module, wanted: Mapping[str, Fingerprint]) -> None:
    """Copy those of the wanted weights that the module still has."""
    copies, own = record_of(module).copies, parameters_by_name(module) if wanted else {}
    for name, saved in wanted.items():
        is_kept = name in copies and copies[name].fingerprint == saved
        is_quantised = name in own and not (own[name].is_floating_point() or own[name].is_complex())
        if not is_kept and not is_quantised and matches(own.get(name), saved):
            copies[name] = Copy(saved, own[name].detach().to("cpu", copy=True))


def keep_thawing(module: Module) -> None:
    """Before an update: copy the waiting weights that have begun to take gradients."""
    record = record_of(module)
    waiting = record.waiting or {}
    if names := [name for name, (table, leaf) in waiting.items() if getattr(table.get(leaf), "requires_grad", False)]:
        keep(module, {name: record.left_out[name] for name in names})
        record.waiting = {name: place for name, place in waiting.items() if name not in names}


def thawed(module: Module) -> dict[str, Fingerprint]:
    """The fingerprints of the copies whose weights now train or have changed."""
    copies = record_of(module).copies
    own = parameters_by_name(module) if copies else {}
    kept = {name: it.fingerprint for name, it in copies.items() if name in own}
    return {name: it for name, it in kept.items() if own[name].requires_grad or not matches(own[name], it)}


@contextlib.contextmanager
def guarded(module: Module) -> Iterator[None]:
    """Around a fit's training, which calls `keep_thawing`. Afterwards, only the copies of changed weights are left."""
    record, trained_at_first = record_of(module), _trainable(module)
    record.waiting = {}
    try:
        _guard(module, record.left_out)
        yield
    finally:
        record.waiting = None
        record.trained |= trained_at_first | _trainable(module)
    record.copies = {name: record.copies[name] for name in thawed(module)}


def _trainable(module: Module) -> set[str]:
    return {name for name, it in parameters_by_name(module).items() if it.requires_grad}
