"""The state that a data set keeps in itself: the generators that it owns, and whatever else changes as it is read."""

import collections
import functools
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from fulmen.utilities.seed import is_generator

# A data set may hold millions of samples. Its state is in the few objects near the top.
_MOST_OBJECTS, _MOST_ITEMS, _SMALL_BYTES = 300, 64, 4096
_SAMPLED_VALUES = 256  # of each tensor in a batch
_PLAIN = (bool, int, float, str, bytes, type(None))
_CONTAINERS = (dict, list, tuple, set, collections.deque)


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (torch.Tensor, type, types.ModuleType)):
        return []
    if isinstance(value, _CONTAINERS):
        if isinstance(value, set) or len(value) > _MOST_ITEMS:
            return []
        return list(dict.items(value) if isinstance(value, dict) else enumerate(value))
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, types.MethodType):
        return [("self", value.__self__)]
    attributes = getattr(value, "__dict__", None) if hasattr(type(value), "__dict__") else None
    return [("", attributes)] if type(attributes) is dict else []


def _reachable(root: Any) -> Iterator[tuple[str, Any]]:
    """The objects nearest to `root`, each with a path that names it in any process."""
    queue, seen = collections.deque([("", root)]), {id(root)}
    while queue:
        path, value = queue.popleft()
        yield path, value
        for key, child in () if is_generator(value) else _children(value):
            if type(child) not in _PLAIN and id(child) not in seen and len(seen) < _MOST_OBJECTS:
                seen.add(id(child))
                queue.append((f"{path}/{key}" if key != "" and type(key) in _PLAIN else path, child))


def generators_in(*owners: Any) -> dict[str, Any]:
    """The random number generators that these objects, or their transforms, hold."""
    return {path: value for path, value in _reachable(owners) if is_generator(value)}


class Watch:
    """Notices when objects change, other than by drawing from their generators."""

    def __init__(self, *owners: Any) -> None:
        found = [value for _, value in _reachable(owners)]
        self.containers = [it for it in found if isinstance(it, (dict, list, set, collections.deque))]
        self.arrays = [it for it in found if type(it) is np.ndarray and it.nbytes <= _SMALL_BYTES]
        self.tensors = [it for it in found if type(it) is torch.Tensor and _is_small_and_private(it)]
        # Where an iterator stands cannot be seen. An open file is one too, but it is read after a seek.
        self.has_iterators = any(isinstance(it, Iterator) and not hasattr(it, "seek") for it in found)
        self.before = self._look()

    def _look(self) -> list[Any]:
        seen: list[Any] = [it.tobytes() for it in self.arrays] + [repr(it.tolist()) for it in self.tensors]
        for container in self.containers:
            items = dict.values(container) if isinstance(container, dict) else container
            is_short = len(container) <= _MOST_ITEMS
            seen.append([it if type(it) in _PLAIN else id(it) for it in items] if is_short else len(container))
        return seen

    def has_changed(self) -> bool:
        return self.has_iterators or self._look() != self.before


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _is_small_and_private(tensor: torch.Tensor) -> bool:
    return _is_dense(tensor) and tensor.numel() <= 16 and not tensor.is_shared()


def digest(batch: Any) -> int:
    """A checksum of a sample of a batch's values, cheap enough to take of every batch."""
    checksum, queue = 0, collections.deque([batch])
    for _ in range(_MOST_ITEMS):
        if not queue:
            break
        value = queue.popleft()
        if type(value) is torch.Tensor and _is_dense(value):
            try:
                value = value.numpy(force=True)
            except TypeError:  # NumPy has no bfloat16
                value = value.flatten()[:_SAMPLED_VALUES].tolist()
        if type(value) is np.ndarray and not value.dtype.hasobject:
            # The step is odd, so that it does not stay in the first column of an image.
            checksum = zlib.crc32(value.flat[:: value.size // _SAMPLED_VALUES | 1].tobytes(), checksum)
        elif type(value) in _PLAIN:
            checksum = zlib.crc32(ascii(value[:1000] if isinstance(value, (str, bytes)) else value).encode(), checksum)
        elif isinstance(value, (list, tuple)):
            queue.extend(value[:8])
        else:
            queue.extend(value.values() if isinstance(value, Mapping) else (it for _, it in _children(value)))
    return checksum
