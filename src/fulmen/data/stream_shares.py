"""`shard_iterables=True`: dealing a plain `IterableDataset` out to ranks and workers, each sample once.

Every reader goes through the whole stream and keeps its own positions. That needs all to see the same order, so the
stream runs on random generators that all readers seed alike, and is not told that it is in a worker.
"""

import itertools
import math
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from fulmen._torch.private import outside_worker
from fulmen.data.samplers import with_attributes
from fulmen.data.sizes import has_iterable_dataset, sized_len
from fulmen.utilities.exceptions import MisconfigurationException


class SharedRandomness:
    """A context in which the global generators are the stream's own. It can be entered many times."""

    def __init__(self, seed: int) -> None:
        self.numpy = getattr(sys.modules.get("numpy"), "random", None)
        for_numpy = self.numpy and self.numpy.RandomState(seed).get_state()
        self.states = (random.Random(seed).getstate(), torch.Generator().manual_seed(seed).get_state(), for_numpy)

    def _swap(self, *error: object) -> None:
        (python, for_torch, for_numpy), numpy = self.states, self.numpy
        self.states = (random.getstate(), torch.get_rng_state(), numpy and numpy.get_state())
        random.setstate(python)
        torch.set_rng_state(for_torch)
        if numpy is not None:
            numpy.set_state(for_numpy)

    __enter__ = __exit__ = _swap


class StreamShare(IterableDataset):
    """One rank's samples of a stream. Under a loader with workers, each of those gets its share of them."""

    _shuffles_by_epoch = True  # so the Trainer calls `set_epoch`, as it does on samplers

    def __init__(self, stream: Any, rank: int, ranks: int, loader: DataLoader | None) -> None:
        self.stream, self.rank, self.ranks = stream, rank, ranks
        self.workers, self.batch_size = max(getattr(loader, "num_workers", 1), 1), getattr(loader, "batch_size", 1) or 1
        self.drop_last = getattr(loader, "drop_last", False)
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self.epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()  # persistent workers see it too

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "stream":  # asked for while unpickling
            raise AttributeError(name)
        return getattr(self.stream, name)

    def set_epoch(self, epoch: int) -> None:
        self.epoch.fill_(epoch)

    def _positions(self, worker: int) -> tuple[int, int]:
        return self.rank + worker * self.ranks, self.ranks * self.workers

    def __iter__(self) -> Iterator[Any]:
        start, step = self._positions(getattr(get_worker_info(), "id", 0))
        randomness, end = SharedRandomness((self.seed + int(self.epoch)) % 2**32), object()
        with randomness, outside_worker():
            mine = itertools.islice(self.stream, start, None, step)
        while True:
            with randomness, outside_worker():
                sample = next(mine, end)
            if sample is end:
                return
            yield sample


class SizedStreamShare(StreamShare):
    def __len__(self) -> int:
        """A length from which the loader works out the right number of batches: each worker's last may be short."""
        counts = [
            len(range(start, len(self.stream), step)) for start, step in map(self._positions, range(self.workers))
        ]
        rounded = math.floor if self.drop_last else math.ceil
        return self.batch_size * sum(rounded(count / self.batch_size) for count in counts)


def share_stream(loader: Any, rank: int, ranks: int) -> Any:
    """A copy of a loader, or a bare stream, that reads one rank's share. Anything else is returned as it is."""
    is_loader = isinstance(loader, DataLoader) and has_iterable_dataset(loader)
    if not is_loader and not isinstance(loader, IterableDataset):
        return loader
    if is_loader and hasattr(loader, "load_state_dict"):
        raise MisconfigurationException(
            f"shard_iterables=True does not work with {type(loader).__name__}, whose own state would not say where in"
            " the stream each reader is. Use a DataLoader, or split the stream yourself."
        )
    stream = loader.dataset if is_loader else loader
    kind = StreamShare if sized_len(stream) is None else SizedStreamShare
    share = kind(stream, rank, ranks, loader if is_loader else None)
    return with_attributes(loader, dataset=share) if is_loader else share
