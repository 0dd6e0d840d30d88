"""The latest logged values, for a thread that must neither wait for a device nor call into one."""

from __future__ import annotations

from collections.abc import Callable

import numpy
import torch
from torch import Tensor

from fulmen.metrics.store import MetricStore
from fulmen.trainer.context import RunContext

_MOST_NAMES = 40
_NOT_ARRIVED = numpy.float32(-1.2345678e-37)


class LatestValues:
    """Values on the host are read where they lie. Those on a GPU are sent by the training thread, when it is asked.

    Even asking CUDA whether a copy has ended would break another thread's capture of a graph. So the copy overwrites
    a mark, and the reader looks for that.
    """

    def __init__(self, context: RunContext, store: MetricStore, losses: Callable[[], list[tuple[int, object]]]) -> None:
        self.context, self.store, self.losses = context, store, losses
        self.is_wanted = False
        self._sent: tuple[list[str], numpy.ndarray] | None = None
        self._arrived: dict[str, float] = {}

    def _by_name(self) -> dict[str, object]:
        """Each dict is copied in one call, which no other thread can interrupt."""
        found: dict[str, object] = dict(self.context.reports.for_callbacks)
        for entry in list(self.store.entries.values()):
            if entry.field is None and entry.latest is not None:
                found.pop(f"{entry.name}_step", None)
                found[entry.name] = entry.latest
        has_loss = any("loss" in name and "val" not in name for name in found)
        if not has_loss and (losses := self.losses()):
            found = {"loss": losses[-1][1]} | found
        return dict(list(found.items())[:_MOST_NAMES])

    def send(self) -> None:
        """On the training thread, between two steps."""
        self.is_wanted, device = False, self.context.strategy.root_device
        values = {name: it for name, it in self._by_name().items() if type(it) is Tensor and it.device == device}
        if values := {name: it.detach().float() for name, it in values.items() if not it.ndim}:
            copy = torch.empty(len(values), dtype=torch.float32, device="cpu", pin_memory=True)
            (numbers := copy.numpy()).fill(_NOT_ARRIVED)
            copy.copy_(torch.stack(list(values.values())), non_blocking=True)
            self._sent = list(values), numbers

    def ask(self) -> None:
        """On the reading thread, some time before `read`. One copy at most is under way."""
        if (sent := self._sent) is not None and (sent[1] == _NOT_ARRIVED).any():
            return
        if sent is not None:
            self._arrived = dict(zip(sent[0], sent[1].tolist(), strict=True))
        self.is_wanted = self.context.strategy.root_device.type == "cuda"

    def read(self) -> dict[str, float]:
        """On other devices than the CPU and CUDA, a value is known only once it has gone to the loggers."""
        found = {}
        for name, value in self._by_name().items():
            if isinstance(value, (int, float)) or (type(value) is Tensor and value.is_cpu and not value.ndim):
                found[name] = float(value.detach() if isinstance(value, Tensor) else value)
            elif name in self._arrived:
                found[name] = self._arrived[name]
        return found
