"""Iterating over several loaders as one."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fulmen._torch.private import stop_workers
from fulmen.data.samplers import shuffle_for_next_cycle
from fulmen.data.sizes import sized_len
from fulmen.dialect import current_dialect
from fulmen.utilities.apply_func import map_children
from fulmen.utilities.exceptions import BadValueError, check_choice

_LENGTHS: dict[str, Callable[..., float]] = {"min_size": min, "max_size_cycle": max, "max_size": max, "sequential": sum}
_END = object()


def _is_collection(data: Any) -> bool:
    """Whether this holds loaders. A plain list of numbers or strings is a loader itself."""
    if not isinstance(data, (list, tuple, Mapping)):
        return False
    items = data.values() if isinstance(data, Mapping) else data
    return not all(isinstance(item, (int, float, str)) for item in items)


def _flatten(data: Any) -> list[Any]:
    if not _is_collection(data):
        return [data]
    return [leaf for item in (data.values() if isinstance(data, Mapping) else data) for leaf in _flatten(item)]


def _shaped_like(data: Any, items: Iterator[Any]) -> Any:
    return map_children(data, lambda child: _shaped_like(child, items)) if _is_collection(data) else next(items)


class CombinedPass:
    """One pass over the loaders. Yields (batch, batch index, loader index). `begin(i)` starts loader `i`."""

    def __init__(self, combined: "CombinedLoader", begin: Callable[[int], Iterator[Any]]) -> None:
        self.combined, self.begin = combined, begin
        count = len(combined.flattened)
        self.limits = combined.limits or [math.inf] * count
        self.batch_idx = self.loader_idx = 0
        self.exhausted = [False] * count
        self.iterators = [begin(index) for index in range(1 if combined._mode == "sequential" else count)]

    def __iter__(self) -> "CombinedPass":
        return self

    def __next__(self) -> tuple[Any, int, int]:
        batch = self._next_in_turn() if self.combined._mode == "sequential" else self._next_of_each()
        self.batch_idx += 1
        return batch, self.batch_idx - 1, self.loader_idx

    def _next_in_turn(self) -> Any:
        while True:
            if self.batch_idx < self.limits[self.loader_idx] and (batch := next(self.iterators[0], _END)) is not _END:
                return batch
            if self.loader_idx + 1 == len(self.limits):
                raise StopIteration
            self.batch_idx, self.loader_idx = 0, self.loader_idx + 1
            self.iterators = [self.begin(self.loader_idx)]

    def _next_of_each(self) -> Any:
        mode, items = self.combined._mode, []
        for index, iterator in enumerate(self.iterators):
            item = _END if mode == "max_size" and self.exhausted[index] else next(iterator, _END)
            if item is _END:
                self.exhausted[index] = True
                if mode == "min_size" or all(self.exhausted):
                    raise StopIteration
                item = self._begin_again(index) if mode == "max_size_cycle" else None
            items.append(item)
        if mode == "max_size_cycle" and any(item is _END for item in items):
            raise RuntimeError(
                f"Loader {[it is _END for it in items].index(True)} is to be cycled beside longer ones, but it gives no"
                " batch. It is empty, or can be read only once. Leave it out, or use CombinedLoader(mode='max_size')."
            )
        return _shaped_like(self.combined.iterables, iter(items))

    def _begin_again(self, index: int) -> Any:
        shuffle_for_next_cycle(self.combined.flattened[index])
        self.iterators[index] = self.begin(index)
        return next(self.iterators[index], _END)


class CombinedLoader:
    """Any nested collection of loaders, read as one.

    Modes: "min_size" stops with the shortest, "max_size_cycle" restarts the shorter ones until the longest ends,
    "max_size" gives None for those that have ended, and "sequential" reads them one after another.
    """

    def __init__(self, iterables: Any = None, mode: str = "min_size", *, loaders: Any = None) -> None:
        check_choice("mode", mode, _LENGTHS, BadValueError)
        self._iterables = iterables if loaders is None else loaders  # `loaders` is the name in 1.9
        self._flattened = _flatten(self._iterables)
        self._mode = mode
        self._limits: list[float] | None = None
        self._iterator: CombinedPass | None = None

    @property
    def iterables(self) -> Any:
        """The collection as it was given."""
        return self._iterables

    loaders = iterables

    @property
    def mode(self) -> str:
        """How the loaders are combined."""
        return self._mode

    @property
    def flattened(self) -> list[Any]:
        """The loaders in one list. Assigning replaces them within the collection."""
        return self._flattened

    @flattened.setter
    def flattened(self, flattened: list[Any]) -> None:
        self._check_count("flattened", flattened)
        self._iterables, self._flattened = _shaped_like(self._iterables, iter(flattened)), flattened

    @property
    def limits(self) -> list[float] | None:
        """The most batches to take from each loader."""
        return self._limits

    @limits.setter
    def limits(self, limits: float | list[float] | None) -> None:
        if isinstance(limits, (int, float)):
            limits = [limits] * len(self._flattened)
        if limits is not None:
            self._check_count("limits", limits)
        self._limits = limits

    def _check_count(self, name: str, values: list[Any]) -> None:
        if len(values) != len(self._flattened):
            raise ValueError(f"`{name}` got {len(values)} items for {len(self._flattened)} loaders.")

    def _each(self, attribute: str) -> Any:
        return _shaped_like(self._iterables, (getattr(loader, attribute, None) for loader in self._flattened))

    @property
    def sampler(self) -> Any:
        """Each loader's sampler, in the shape of the collection."""
        return self._each("sampler")

    @property
    def batch_sampler(self) -> Any:
        """Each loader's batch sampler, in the shape of the collection."""
        return self._each("batch_sampler")

    @property
    def dataset(self) -> Any:
        """Each loader's data set, in the shape of the collection."""
        return self._each("dataset")

    def _length(self) -> float:
        lengths = [math.inf if (length := sized_len(loader)) is None else length for loader in self._flattened]
        return _LENGTHS[self._mode](map(min, lengths, self._limits or lengths))

    def __len__(self) -> int:
        if (length := self._length()) == math.inf:
            raise TypeError("This CombinedLoader has no length, because one of its loaders has none.")
        return int(length)

    def __iter__(self) -> "CombinedLoader":
        self._iterator = CombinedPass(self, lambda index: iter(self._flattened[index]))
        return self

    def __next__(self) -> Any:
        if self._iterator is None:
            raise RuntimeError("Call `iter(combined_loader)` before `next`.")
        item = next(self._iterator)
        return item[0] if current_dialect().yields_bare_batches else item

    def reset(self) -> None:
        """Forget the pass under way, and stop the loaders' workers."""
        self._iterator = None
        for loader in self._flattened:
            stop_workers(loader)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}
