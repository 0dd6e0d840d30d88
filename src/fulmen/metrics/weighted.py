"""Under `weighted_loss`, a logged loss counts by its loss weight, so that the logs show what was optimised."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fulmen.metrics.store import MetricStore


@contextlib.contextmanager
def noting_values(store: MetricStore) -> Iterator[None]:
    """Around a step. Which of its values is the loss, and what that weighs, is known only once it returns."""
    store.noted = []
    try:
        yield
    finally:
        store.noted = None


def note_original(store: MetricStore, copy: Any, original: Any) -> None:
    """A compiled step logs copies. The loss is known by the tensor that was copied."""
    if store.noted and isinstance(copy, Tensor) and _is_same(store.noted[-1][1], "", copy):
        entry, _, total, weight = store.noted[-1]
        store.noted[-1] = (entry, original, total, weight)


def _is_same(value: Any, name: str, loss: Tensor) -> bool:
    if isinstance(value, float):  # only a program that has waited for the device already is made to wait again
        return "loss" in name.lower() and value == loss.item()
    shares_memory = type(value) is type(loss) is Tensor and loss.device.type != "xla"
    return value is loss or (shares_memory and value.data_ptr() == loss.data_ptr())


def weigh_logged_loss(store: MetricStore, loss: Tensor, weight: Tensor, begins_window: bool) -> None:
    """Count again what the step has logged of its loss. The step value becomes the mean over the window so far."""
    weight = weight.to(loss.device)
    for entry, value, total_before, weight_before in store.noted or ():
        if entry.options.reduce_fx != "mean" or not _is_same(value, entry.name, loss):
            continue
        term = torch.where(weight > 0, loss.detach().reshape(()) * weight, 0)  # a mean over nothing is NaN
        if entry.options.on_epoch:
            entry.total = term if total_before is None else total_before + term
            entry.widen()
            entry.weight = weight_before + weight.to(entry.total.dtype)
        if entry.options.on_step:
            total, count = (0, 0) if begins_window or entry.window is None else entry.window
            total, count = entry.window = (total + term, count + weight)
            entry.latest = total / (count + (count == 0))
            if entry in store.unsynced:
                store.unsynced[entry] = count
