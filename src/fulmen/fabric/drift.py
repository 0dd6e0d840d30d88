"""Noticing that ranks train apart: under DDP, gradients are averaged only for passes through the module's wrapper."""

import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fulmen._torch.private import is_dtensor
from fulmen.runtime.ranks.control import compare_with_others

_MOST_COMPARISONS = 4  # for each optimizer. One makes the host wait, and a program may well average by itself.


class Replica:
    """A module that DDP keeps alike on all ranks."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.has_run = False  # through its wrapper, since an optimizer last stepped it


class Replicas:
    """The modules that a Fabric has set up, for as long as the program keeps them."""

    def __init__(self) -> None:
        self._kept: list[weakref.ref[Replica]] = []

    def add(self, replica: Replica) -> None:
        self._kept = [weakref.ref(it) for it in (*self, replica)]

    def __iter__(self) -> Iterator[Replica]:
        return (replica for kept in self._kept if (replica := kept()) is not None)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Replicas, ()


class DriftWatch:
    """Compares the ranks' weights around an update, but only where the wrapper has been passed by."""

    def __init__(self, optimizer: Optimizer, replicas: Replicas) -> None:
        self.optimizer, self.replicas = optimizer, replicas
        self.comparisons_left = _MOST_COMPARISONS
        self._owners: list[tuple[Replica | None, list[Tensor]]] | None = None

    def before_step(self) -> tuple[list[Tensor], int] | None:
        """The parameters whose gradients may not have been averaged, if any, and their checksum."""
        if self._owners is None:
            self._owners = self._find_owners()
        suspects = []
        for replica, parameters in self._owners:
            if replica is None or not replica.has_run:
                suspects += [it for it in parameters if it.grad is not None]
            if replica is not None:
                replica.has_run = False
        return (suspects, _checksum(suspects)) if suspects else None

    def after_step(self, suspects: list[Tensor], before: int) -> None:
        self.comparisons_left -= 1
        everyone = compare_with_others("the weights after a step", (before, _checksum(suspects))) or []
        if len({before for before, _ in everyone}) == 1 and len(set(everyone)) > 1:
            raise RuntimeError(
                "The processes had the same weights before this optimizer step, and now they differ: their gradients"
                " were not averaged. Call the module that `fabric.setup` returned, or a method that is marked with"
                " `mark_forward_method`, and not one of its parts or the original. Set up every module that is trained."
                " For weights that are meant to differ, use an optimizer that is not set up."
            )

    def _find_owners(self) -> list[tuple[Replica | None, list[Tensor]]]:
        left = {id(it): it for group in self.optimizer.param_groups for it in group["params"] if not is_dtensor(it)}
        owners: list[Any] = [
            (replica, [left.pop(id(it)) for it in replica.module.parameters() if id(it) in left])
            for replica in self.replicas
        ]
        return [(owner, parameters) for owner, parameters in [*owners, (None, list(left.values()))] if parameters]


def _checksum(tensors: list[Tensor]) -> int:
    sums = [torch.view_as_real(it) if it.is_complex() else it for it in map(Tensor.detach, tensors)]
    return zlib.crc32(repr([(it.float().sum().item(), it.float().norm().item()) for it in sums]).encode())
