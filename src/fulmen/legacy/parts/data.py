"""Helpers for data that a loop of one's own may use."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fulmen.data.combined import CombinedLoader
from fulmen.data.sizes import sized_len
from fulmen.trainer.loops.base import view_of
from fulmen.utilities.exceptions import check_choice


class DataFetcher:
    """Iterates over a loader, `prefetch_batches` ahead. `done` is set with the last batch, if that can be known."""

    def __init__(self, prefetch_batches: int = 1, store_on_device: bool = True) -> None:
        if prefetch_batches < 0:
            raise ValueError(f"prefetch_batches={prefetch_batches} must be 0 or more.")
        self.prefetch_batches, self.store_on_device = prefetch_batches, store_on_device
        self.batch_to_device: Callable[[Any], Any] | None = None
        self.dataloader: Any = None
        self.dataloader_iter: Any = None
        self.reset()

    def __init_subclass__(cls) -> None:
        for name in {"fetching_function", "prefetching", "on_fetch_start", "on_fetch_end"} & set(vars(cls)):
            raise TypeError(f"fulmen would never call {cls.__name__}.{name}. Override `__next__`.")

    def setup(self, dataloader: Iterable[Any], batch_to_device: Callable[[Any], Any] | None = None) -> None:
        self.dataloader, self.batch_to_device = dataloader, batch_to_device

    def reset(self) -> None:
        self.fetched, self.done = 0, False
        self.batches: deque[Any] = deque()

    def teardown(self) -> None:
        self.reset()
        self.dataloader_iter = None

    @property
    def loaders(self) -> Any:
        return getattr(self.dataloader, "loaders", self.dataloader)

    @property
    def loader_iters(self) -> Any:
        combined = getattr(self.dataloader_iter, "_iterator", None)
        return combined.iterators if isinstance(self.dataloader, CombinedLoader) and combined else self.dataloader_iter

    def __iter__(self) -> "DataFetcher":
        self.reset()
        self.dataloader_iter = iter(self.dataloader)
        self._fetch(self.prefetch_batches)
        self.done = self.prefetch_batches > 0 and not self.batches
        return self

    def _fetch(self, count: int) -> None:
        for _ in range(count):
            try:
                self.batches.append(next(self.dataloader_iter))
            except StopIteration:
                return
            self.fetched += 1

    def __next__(self) -> Any:
        self._fetch(1)
        if not self.batches:
            self.done = True
            raise StopIteration
        batch = self.batches.popleft()
        self.done = not self.batches if self.prefetch_batches else self.fetched == sized_len(self.dataloader)
        return self.batch_to_device(batch) if self.batch_to_device and self.store_on_device else batch


class CycleIterator:
    """Gives `length` batches, starting the loader over as often as need be."""

    def __init__(self, loader: Any, length: float | None = None) -> None:
        self.loader, self.length = loader, math.inf if length is None else length

    def __iter__(self) -> Iterator[Any]:
        passes = itertools.chain.from_iterable(
            itertools.repeat(self.loader, 0 if sized_len(self.loader) == 0 else 2**62)
        )
        return itertools.islice(passes, None if self.length == math.inf else int(self.length))

    def __len__(self) -> Any:
        return self.length


class CombinedDataset:
    """A nested collection of data sets, as long as the shortest ("min_size") or the longest ("max_size_cycle")."""

    def __init__(self, datasets: Any, mode: str = "min_size") -> None:
        check_choice("mode", mode, ("min_size", "max_size_cycle"))
        self.datasets, self.mode = datasets, mode

    def _lengths(self, data: Any) -> list[float]:
        if isinstance(data, (Mapping, list, tuple)):
            return [it for item in (data.values() if isinstance(data, Mapping) else data) for it in self._lengths(item)]
        return [math.inf if (length := sized_len(data)) is None else length]

    @property
    def min_len(self) -> Any:
        return min(self._lengths(self.datasets))

    @property
    def max_len(self) -> Any:
        return max(self._lengths(self.datasets))

    def __len__(self) -> int:
        return self.min_len if self.mode == "min_size" else self.max_len


class IndexBatchSamplerWrapper:
    """A batch sampler that keeps the indices of its latest pass in `seen_batch_indices`."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.seen_batch_indices: list[list[int]] = []

    sampler, batch_size, drop_last = (view_of(f"_sampler.{name}") for name in ("sampler", "batch_size", "drop_last"))

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[list[int]]:
        self.seen_batch_indices = []
        for indices in self._sampler:
            self.seen_batch_indices.append(indices)
            yield indices


def python_scalar_to_tensor(data: Any, device: Any = "cpu") -> Any:
    return torch.tensor([data], device=device) if isinstance(data, (int, float)) else data


def unsqueeze_scalar_tensor(data: Any) -> Any:
    return torch.atleast_1d(data) if isinstance(data, Tensor) else data
