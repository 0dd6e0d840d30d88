"""Batches for a model on the CPU, where a step can be short enough for their transfer to matter."""

from typing import Any

import torch
from torch import Tensor

from fulmen.utilities.apply_func import move_data_to_device

HOST = torch.device("cpu")


def to_host(batch: Any, _: Any = None) -> Any:
    """Stands in for a transfer function, and is quick for the commonest batch: tensors that are there already."""
    kind = type(batch)
    if kind is list or kind is tuple:
        for item in batch:
            if type(item) is not Tensor or not item.is_cpu:
                break
        else:
            return kind(batch)
    return move_data_to_device(batch, HOST)
