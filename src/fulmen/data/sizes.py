"""How long a loader is, and how large a batch."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.rank_zero import rank_zero_warn


def sized_len(dataloader: Any) -> int | None:
    """The length, or None if there is none."""
    try:
        return len(dataloader)
    except (TypeError, NotImplementedError):
        return None


def has_len(dataloader: Any) -> bool:
    """Whether `len` works on it."""
    return sized_len(dataloader) is not None


def has_iterable_dataset(dataloader: Any) -> bool:
    """Whether the loader reads a stream, whose length is at best an estimate."""
    return isinstance(getattr(dataloader, "dataset", None), IterableDataset)


def suggested_max_num_workers(local_world_size: int) -> int:
    """The most loader workers that each of this machine's ranks has cores for."""
    if local_world_size < 1:
        raise ValueError(f"local_world_size={local_world_size} must be at least 1.")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // local_world_size - 1)


def _leading_sizes(batch: Any) -> Iterator[int]:
    if isinstance(batch, Tensor):
        yield batch.shape[0] if batch.ndim else 1
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        yield from _leading_sizes([getattr(batch, field.name) for field in dataclasses.fields(batch)])
    elif isinstance(batch, Iterable) and not isinstance(batch, (str, bytes, Iterator)):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leading_sizes(item)


def extract_batch_size(batch: Any, warn: bool = True) -> int:
    """The leading dimension of the batch's first tensor. With `warn`, says so if its other tensors differ."""
    sizes = _leading_sizes(batch)
    size = next(sizes, None)
    if size is None:
        raise MisconfigurationException(
            f"A batch of type {type(batch).__name__} holds no tensor to take the batch size from."
            " Pass it: `self.log(..., batch_size=n)`."
        )
    if warn and any(other != size for other in sizes):
        rank_zero_warn(
            f"The tensors of this batch differ in length, so epoch means use the first one's ({size}) as the"
            " batch size. To choose, call `self.log(..., batch_size=n)`."
        )
    return size


def _is_alike(items: Any) -> bool:
    """Whether this is a list whose items could each be one sample's."""
    if type(items) not in (list, tuple):
        return False
    return len({(type(it), getattr(it, "ndim", None), getattr(it, "dtype", None)) for it in items}) == 1


def _fields(batch: Any) -> list[Any]:
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    return list(batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ())


def _lists_a_sample(items: Any) -> bool:
    """Whether this is a list that no collate function has stacked: it holds single numbers, or tensors that differ."""
    if not _is_alike(items):
        return False
    is_single = [isinstance(it, int | float | str) or getattr(it, "ndim", 1) == 0 for it in items]
    return all(is_single) or (isinstance(items[0], Tensor) and len({len(it) for it in items}) > 1)


def count_samples(batch: Any, planned: int | None = None, warn: bool = False) -> int:
    """A batch's weight in a mean. `planned` is how many samples its loader gave to the collate function.

    The first tensor's leading dimension is the answer, unless the batch shows that tensor to be one sample's.
    """
    fields = _fields(batch)
    is_parallel = fields and _is_alike(fields[0]) and all(sized_len(it) == len(fields[0]) for it in fields)
    if is_parallel and any(map(_lists_a_sample, fields)):
        return len(fields[0])
    if planned and next(_leading_sizes(batch), None) != planned:
        lengths = {len(it) for it in (batch, *fields) if _is_alike(it)} | set(_leading_sizes(batch))
        if planned in lengths:
            return planned
    return extract_batch_size(batch, warn)
