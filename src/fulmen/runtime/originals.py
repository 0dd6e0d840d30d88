"""Host copies of frozen weights as they were, for a module that goes on to change them.

A checkpoint that has left such a weight out takes it from the module when it is loaded. Once the module has thawed the
weight, or has loaded a later checkpoint over it, only a copy can complete that checkpoint.
"""

import weakref
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from fulmen.runtime.fingerprints import Fingerprint, matches, parameters_by_name
from fulmen.runtime.state import plain_key

# A write by hand, as to a target network, gives no notice. So a base of up to this many bytes is copied beforehand.
COPIED_WHOLE = 2**28


class Original(NamedTuple):
    fingerprint: Fingerprint
    tensor: Tensor  # of a sharded weight, this rank's shard


# Kept apart from the modules, which users pickle and copy.
_KEPT: weakref.WeakKeyDictionary[Module, dict[str, Original]] = weakref.WeakKeyDictionary()


def of(module: Module) -> dict[str, Original]:
    """The copies that are kept for a module, by name."""
    return _KEPT.get(module, {})


def add(module: Module, copies: Mapping[str, Original]) -> None:
    """Keep copies that have been made already, perhaps by another process."""
    if copies:
        _KEPT[module] = {**of(module), **copies}


def keep(module: Module, wanted: Mapping[str, Fingerprint]) -> None:
    """Copy those of the wanted weights that the module still has. All ranks call it."""
    kept, own, copies = of(module), parameters_by_name(module) if wanted else {}, {}
    for name, saved in wanted.items():
        is_kept = name in kept and kept[name].fingerprint == saved
        is_quantised = name in own and not (own[name].is_floating_point() or own[name].is_complex())
        if not is_kept and not is_quantised and matches(own.get(name), saved):
            copies[name] = Original(saved, own[name].detach().to("cpu", copy=True))
    add(module, copies)


def thawed(module: Module) -> dict[str, Fingerprint]:
    """The fingerprints of the copies whose weights now train or have changed. All ranks call it."""
    own = parameters_by_name(module) if of(module) else {}
    kept = {name: it.fingerprint for name, it in of(module).items() if name in own}
    return {name: it for name, it in kept.items() if own[name].requires_grad or not matches(own[name], it)}


def forget_unchanged(module: Module) -> None:
    """Free the copies of weights that the module itself still has. All ranks call it."""
    _KEPT[module] = {name: of(module)[name] for name in thawed(module)}


class ThawWatch:
    """Copies the weights of a base before a fit can change them. All ranks make one."""

    def __init__(self, module: Module, base: Mapping[str, Fingerprint]) -> None:
        self.module, self.base = module, base
        own = parameters_by_name(module)
        is_small = sum(own[name].numel() * own[name].element_size() for name in base if name in own) <= COPIED_WHOLE
        keep(module, base if is_small else {})
        # FSDP swaps the parameters of a layer, so they are looked up there each time.
        self.waiting = {
            name: (layer._parameters, leaf)
            for prefix, layer in module.named_modules(remove_duplicate=False)
            for leaf in layer._parameters
            if not is_small and (name := plain_key(f"{prefix}.{leaf}".removeprefix("."))) in base
        }

    def before_update(self) -> None:
        """Copy the waiting weights that have begun to take gradients."""
        places = self.waiting.items()
        names = [name for name, (table, leaf) in places if getattr(table.get(leaf), "requires_grad", False)]
        keep(self.module, {name: self.base[name] for name in names})
        for name in names:
            del self.waiting[name]
