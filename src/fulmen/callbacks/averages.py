"""A copy of a module that holds an average of its tensors."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import swa_utils


def tensors_of(module: Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def widen(module: Module) -> None:
    """Turn half precision into float32. An average moves by steps too small for the former."""
    for tensor in tensors_of(module):
        if tensor.dtype in (torch.float16, torch.bfloat16) and not is_lazy(tensor):
            tensor.data = tensor.data.float()


def has_same_tensors(copy: Module, module: Module) -> bool:
    """False if layers have been added, or lazy ones have got their weights, since the copy was made."""
    shapes = [[None if is_lazy(it) else it.shape for it in tensors_of(owner)] for owner in (copy, module)]
    return shapes[0] == shapes[1]


class Average(swa_utils.AveragedModel):
    """torch's, in at least float32. Whole numbers and masks are not averaged, but follow the model."""

    def __init__(self, model: Module, *args: Any, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        widen(self.module)

    def update_parameters(self, model: Module) -> None:
        is_first, groups = not self.n_averaged, defaultdict(list)
        names = [None for _ in model.parameters()] + [name for name, _ in model.named_buffers()]
        for buffer_name, kept, live in zip(names, tensors_of(self.module), tensors_of(model), strict=True):
            if is_lazy(live):
                continue
            average, current = kept.detach(), live.detach().to(kept.device, kept.dtype)
            if is_first or not self._is_averaged(buffer_name, current):
                average.copy_(current)
            elif buffer_name is None and live.requires_grad:
                groups[average.device, average.dtype].append((average, current))
            else:  # rounding must not move a buffer or a frozen weight, nor an infinite value become NaN
                is_same = average == current
                self._blend([average], [current])
                average.copy_(torch.where(is_same, current, average))
        for pairs in groups.values():
            self._blend(*map(list, zip(*pairs, strict=True)))
        self.n_averaged += 1

    def _is_averaged(self, buffer_name: str | None, tensor: Tensor) -> bool:
        is_meant = buffer_name is None or (self.use_buffers and "mask" not in buffer_name.rpartition(".")[2].lower())
        return is_meant and (tensor.is_floating_point() or tensor.is_complex())

    def _blend(self, averages: list[Tensor], currents: list[Tensor]) -> None:
        count, at_once = self.n_averaged.to(averages[0].device), self.multi_avg_fn
        if at_once is None and self.avg_fn is None and averages[0].is_cuda:
            at_once = swa_utils.get_swa_multi_avg_fn()
        if at_once is not None:
            at_once(averages, currents, count)
            return
        blend = self.avg_fn or swa_utils.get_swa_avg_fn()
        for average, current in zip(averages, currents, strict=True):
            average.copy_(blend(average, current, count))
