"""Telling whether a loader gives the same batch as before, and how large a loader's own state is."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fulmen.data.own_state import digest
from fulmen.utilities.apply_func import leaves


def fingerprint(batch: Any) -> int:
    """A checksum of a batch's labels and ids. Floats are left out, since a replay may augment them differently."""
    whole = (it for it in leaves(batch) if it.is_cpu and not it.is_floating_point() and it.element_size() > 1)
    return zlib.crc32(repr([tensor.flatten()[:64].tolist() for tensor in whole if not tensor.is_sparse]).encode())


WITHOUT_IDS = fingerprint(())


def signature(batch: Any) -> list[int]:
    """The `fingerprint`, and a checksum that has the floats too."""
    return [fingerprint(batch), digest(batch)]


def copying_cost(state: Any) -> int:
    """About the microseconds that a deep copy takes."""
    if isinstance(state, (torch.Tensor, np.ndarray)):
        return 30 + (state.size if isinstance(state, np.ndarray) else state.numel()) // 1000
    if isinstance(state, Mapping):
        return sum(map(copying_cost, state.values())) + 1
    if isinstance(state, (list, tuple)) and state:
        return len(state) * copying_cost(state[0])
    return 1
