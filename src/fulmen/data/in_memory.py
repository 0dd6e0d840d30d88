"""Fetching a batch of a stock TensorDataset by one indexing of each tensor, not sample by sample."""

import array
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from fulmen._torch.private import index_source
from fulmen._torch.shortcuts import IS_TESTED
from fulmen.data.samplers import AlignedBatchSampler, RecordingBatchSampler, ShardSampler

_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler, ShardSampler)
_STOCK_GETITEM = {TensorDataset: TensorDataset.__getitem__, Subset: Subset.__getitem__}


def _is_stock(dataset: Any) -> bool:
    return type(dataset) in _STOCK_GETITEM and type(dataset).__getitem__ is _STOCK_GETITEM[type(dataset)]


def _is_plain(tensor: Any) -> bool:
    """Whether indexing gives exactly what stacking the rows would, strides and autograd included."""
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_cpu and not tensor.is_nested
    return plain and tensor.is_contiguous() and not tensor.requires_grad and not tensor.is_quantized


def _resolve(dataset: Any) -> tuple[TensorDataset, Tensor | None] | None:
    """The TensorDataset underneath, and the rows of it that any subsets select."""
    if not _is_stock(dataset):
        return None
    if isinstance(dataset, TensorDataset):
        return (dataset, None) if dataset.tensors and all(map(_is_plain, dataset.tensors)) else None
    inner = _resolve(dataset.dataset)
    if inner is None or not len(dataset):
        return None
    try:
        rows = torch.as_tensor(dataset.indices, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        return None
    if rows.dtype != torch.int64 or rows.ndim != 1 or rows.min() < 0 or rows.max() >= len(dataset.dataset):
        return None
    return inner[0], rows if inner[1] is None else inner[1][rows]


def indexed_batches(loader: Any, iterator: Iterator[Any]) -> Iterator[Any] | None:
    """The batches that `iterator` would give, or None if anything about the loader is not stock.

    Indices still come from the loader's own iterator, so the random draws are the same.
    """
    if not IS_TESTED or type(loader) is not DataLoader or loader.num_workers or loader.pin_memory:
        return None
    batches: Any = loader.batch_sampler
    if type(batches) is RecordingBatchSampler:
        batches = batches._batch_sampler
    if type(batches) not in (BatchSampler, AlignedBatchSampler) or type(batches.sampler) not in _SAMPLERS:
        return None
    if loader.collate_fn is not default_collate or getattr(batches.sampler, "source", None) is not None:
        return None
    next_indices = index_source(iterator)
    found = _resolve(loader.dataset)
    return None if found is None or next_indices is None else _batches(next_indices, *found)


def _batches(next_indices: Callable[[], list[int]], dataset: TensorDataset, rows: Tensor | None) -> Iterator[Any]:
    for indices in iter(next_indices, None):
        index = torch.frombuffer(array.array("q", indices), dtype=torch.int64)  # several times faster than torch.tensor
        if rows is not None:
            index = rows.index_select(0, index)
        yield [tensor.index_select(0, index) for tensor in dataset.tensors]
