"""Finding ranks that drew different splits of one data set, as `random_split` does in a program with no seed.

A distributed sampler gives each rank some positions, and so relies on every rank having the same sample at each. No
sample is loaded here: the data set's own lists and arrays are compared. Rows that no two ranks have in common, as in
random test data, are no split.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler, Subset, SubsetRandomSampler

from fulmen.data.repeats import fingerprint
from fulmen.data.samplers import index_sampler, is_map_loader
from fulmen.data.sizes import sized_len
from fulmen.utilities.exceptions import MisconfigurationException

_ROWS_COMPARED, _MOST_ROWS, _ROWS_SENT = 32, 50_000, 1024
_LEAST_IN_COMMON = 0.05  # two draws of a tenth of the data have a tenth of their rows in common

Compare = Callable[[Any], list[Any] | None]  # gives every rank's object, or None if not all have come


def _is_column(value: Any) -> bool:
    """Whether this is a list, tensor, array or data frame, whose rows are read without the program's code."""
    is_array = type(value) is Tensor and value.is_cpu and not value.is_sparse and not value.is_nested
    is_array = is_array or type(value).__name__ in ("ndarray", "DataFrame", "Series")
    return (type(value) in (list, tuple) or is_array) and bool(sized_len(value))


def _columns(data: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any, bool]]:
    """The lists and arrays with a row for each sample, by name, and whether each holds the indices of a subset."""
    if isinstance(data, Subset):
        yield f"{path}.indices", data.indices, True
    elif _is_column(data):
        yield path, _rows_of_frame(data) if hasattr(data, "iloc") else data, False
        return
    length = sized_len(data) if depth < 4 else None
    for name, value in getattr(data, "__dict__", {}).items() if length else ():
        is_group = type(value) in (list, tuple) and name in ("tensors", "datasets")
        for index, part in enumerate(value if is_group else [value]):
            is_column = _is_column(part)
            if isinstance(part, Dataset) or (is_column and sized_len(part) == length and name != "indices"):
                yield from _columns(part, f"{path}.{name}" + f"[{index}]" * is_group, depth + 1)
            elif is_column and name == "indices" and not isinstance(data, Subset):
                yield f"{path}.{name}", part, False


def _rows_of_frame(frame: Any) -> Any:
    return frame.iloc[:_MOST_ROWS].to_numpy()


def _print_of(row: Any) -> int | None:
    return fingerprint(str(row) if hasattr(row, "__fspath__") else row)


def _glance(column: Any) -> tuple[int, list[int | None]]:
    length = len(column)
    return length, [_print_of(column[index]) for index in range(0, length, length // _ROWS_COMPARED + 1)]


def _sample_of_rows(column: Any) -> set[int]:
    """The rows' smallest checksums, so that all ranks pick alike. Empty for labels, which any two data sets share."""
    prints = [_print_of(column[index]) for index in range(min(len(column), _MOST_ROWS))]
    distinct = {it for it in prints if it is not None}
    return set(heapq.nsmallest(_ROWS_SENT, distinct)) if len(distinct) >= 0.98 * len(prints) else set()


def _overlap(samples: list[set[int]]) -> bool:
    shared = (len(first & second) for first, second in itertools.pairwise(samples))
    return max(shared) >= max(3, _LEAST_IN_COMMON * len(samples[0]))


def check_same_split(loaders: list[Any], compare: Compare, fix: str) -> None:
    """Raise on all ranks if a loader with a distributed sampler reads another selection or order on some."""
    found: list[tuple[str, Any, bool]] = []
    for loader in filter(is_map_loader, loaders):
        if isinstance(sampler := index_sampler(loader), DistributedSampler) and sampler.num_replicas > 1:
            found += _columns(loader.dataset, "dataset")
            if isinstance(source := getattr(sampler, "source", None), SubsetRandomSampler):
                found.append(("sampler.indices", source.indices, True))
    columns = {(place, name): (column, is_subset) for place, (name, column, is_subset) in enumerate(found)}
    glances = compare({key: _glance(column) for key, (column, _) in columns.items()}) or [{}]
    shared = [key for key in glances[0] if all(key in it for it in glances)]
    for key in [key for key in shared if any(it[key] != glances[0][key] for it in glances)]:
        column, is_subset = columns[key]
        if is_subset or _overlap(compare(_sample_of_rows(column)) or [set(), set()]):
            raise MisconfigurationException(
                f"The processes have drawn different splits or orders of the data: `{key[1]}` differs between them. One"
                " would train on what another validates on, and samples would be missed. Call `seed_everything` before"
                f" the split, or give the split a seed of its own. If each is meant to hold its own part, {fix}."
                " See fulmen's docs/right-numbers.md#splits."
            )
