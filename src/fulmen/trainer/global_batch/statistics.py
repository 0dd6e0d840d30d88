"""Running statistics of batch norm that cover every rank's batches, in the order of one process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen._torch.private import is_batch_norm, tensor_tables

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class Statistics:
    """While a batch is trained on, each layer updates blank statistics. They join its own when the window ends."""

    def __init__(self) -> None:
        self.layers: list[Any] = []
        self.rows: Tensor | None = None  # what each batch of the window has added; zeros for other ranks' batches

    def begin_window(self, module: torch.nn.Module, size: int) -> None:
        self.layers = [it for it in module.modules() if is_batch_norm(it) and it.running_mean is not None]
        if self.layers:
            device, length = self.layers[0].running_mean.device, sum(2 * it.num_features + 1 for it in self.layers)
            self.rows = torch.zeros(
                size, length, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device
            )

    @contextlib.contextmanager
    def of_batch(self, place: int | None) -> Iterator[None]:
        """Around a batch with this place in its window. What one without a place adds is dropped."""
        own = {layer: {name: getattr(layer, name) for name in _BUFFERS} for layer in self.layers}
        blank = {layer: {name: torch.zeros_like(it) for name, it in own[layer].items()} for layer in self.layers}

        def lend(layer: Any, inputs: Any) -> None:
            if layer.training and layer.track_running_stats:  # otherwise it normalises by its own statistics
                tensor_tables(layer)[1].update(blank[layer])

        def give_back(layer: Any, inputs: Any, output: Any) -> None:
            tensor_tables(layer)[1].update(own[layer])

        with contextlib.ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(lend))
                hooks.enter_context(layer.register_forward_hook(give_back, always_call=True))
            yield
        if self.layers and place is not None:
            assert self.rows is not None
            self.rows[place] = torch.cat(
                [it.flatten().to(self.rows) for layer in blank.values() for it in layer.values()]
            )

    def end_window(self, ranks: int, copies: int) -> None:
        """`copies` is how many ranks train on each batch."""
        rows, self.rows = self.rows, None
        if rows is None:
            return
        if ranks > 1:
            dist.all_reduce(rows)  # exact, as each number is added to zeros only
            rows /= copies
        sizes = [size for layer in self.layers for size in (layer.num_features, layer.num_features, 1)]
        for row in rows:
            parts = row.split(sizes)
            for index, layer in enumerate(self.layers):
                mean, variance, calls = parts[3 * index : 3 * index + 3]
                if layer.momentum is None:  # a plain average over all calls
                    new = calls / (layer.num_batches_tracked + calls).clamp(min=1)
                    old = 1 - new
                else:
                    old, new = (1 - layer.momentum) ** calls, torch.ones_like(calls)
                layer.running_mean.copy_(old * layer.running_mean + new * mean)
                layer.running_var.copy_(old * layer.running_var + new * variance)
                layer.num_batches_tracked.add_(calls[0].long())
