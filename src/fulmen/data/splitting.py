"""Cutting a batch into parts by rows, and joining what was computed from the parts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen.data.sizes import extract_batch_size, sized_len
from fulmen.utilities.apply_func import map_children
from fulmen.utilities.exceptions import MisconfigurationException


def count_rows(batch: Any) -> int:
    """The leading dimension of a batch's first tensor, or else its length."""
    if (rows := next(_row_counts(batch), None)) is not None:
        return rows
    try:
        return extract_batch_size(batch, warn=False)
    except MisconfigurationException:
        if (length := sized_len(batch)) is None:
            raise MisconfigurationException(
                f"micro_batch_size needs to count the rows of a {type(batch).__name__}. Give that class a `__len__`."
            ) from None
        return length


def _is_column(value: Any) -> bool:
    """Whether this has one item for each row: a tensor, an array, or a list of texts or numbers."""
    if type(value) in (list, tuple):
        return bool(value) and all(isinstance(item, (str, bytes, int, float)) for item in value)
    return bool(getattr(value, "ndim", 0))


def _row_counts(batch: Any) -> Iterator[int]:
    if _is_column(batch):
        yield len(batch)
    else:
        children: list[Any] = []
        map_children(batch, children.append)
        for child in children:
            yield from _row_counts(child)


def split_rows(batch: Any, size: int) -> list[Any]:
    """Parts of at most `size` rows. Tensors are views, and whatever has no rows is repeated in each part."""
    counts = set(_row_counts(batch))
    if len(counts) != 1:
        found = f"has tensors of {sorted(counts)} rows" if counts else f"is a {type(batch).__name__} with no tensors"
        raise MisconfigurationException(
            f"micro_batch_size cannot split this batch, which {found}. Override the module's"
            " `split_batch(batch, micro_batch_size)` to return a list of its parts."
        )

    return [_cut(batch, slice(start, start + size)) for start in range(0, counts.pop(), size)]


def _cut(value: Any, rows: slice) -> Any:
    return value[rows] if _is_column(value) else map_children(value, lambda child: _cut(child, rows))


def weighted_mean(values: Sequence[Any], weights: Sequence[Any]) -> Any:
    """The mean of numbers or scalar tensors. A value of weight 0 is left out, even if it is NaN."""
    terms = [_unless_zero(value * weight, weight) for value, weight in zip(values, weights, strict=True)]
    total = sum(weights)
    return sum(terms) / (total + (total == 0))


def _unless_zero(term: Any, weight: Any) -> Any:
    return torch.where(weight > 0, term, 0) if isinstance(weight, Tensor) else term if weight else 0.0


def join_rows(values: Sequence[Any], rows: Sequence[int], weights: Sequence[Any]) -> Any:
    """One value from each part's: rows are put together, whole numbers added, and others averaged. Else the last."""
    last = values[-1]
    if isinstance(last, Mapping) and all(isinstance(it, Mapping) and it.keys() == last.keys() for it in values):
        return {key: join_rows([it[key] for it in values], rows, weights) for key in last}
    if all(isinstance(it, Tensor) and it.shape[1:] == last.shape[1:] for it in values):
        if all(it.shape[:1] == (count,) for it, count in zip(values, rows, strict=True)):
            return torch.cat(list(values))
        if all(it.ndim == 0 for it in values):
            return weighted_mean(values, weights).to(last.dtype) if last.is_floating_point() else sum(values)
    if all(type(it) is list and len(it) == count for it, count in zip(values, rows, strict=True)):
        return [item for value in values for item in value]
    if all(type(it) in (int, float) for it in values):
        return sum(values) if type(last) is int else weighted_mean(values, weights)
    return last
