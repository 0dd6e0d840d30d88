"""Dealing one process's batches out to the ranks, whole, and loading each with random numbers of its own."""

from __future__ import annotations

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from fulmen._torch.private import stop_workers
from fulmen.data.combined import CombinedLoader
from fulmen.data.feed import Item, ResumableFeed
from fulmen.data.randomness import Randomness
from fulmen.data.rounds import Round
from fulmen.data.samplers import with_attributes
from fulmen.data.workers import iterate

_CPU = torch.device("cpu")


def seed_of(*key: object, number: int = 0) -> int:
    """A seed for the thing with this number. No two numbers under one key get the same."""
    return (zlib.crc32(repr(key).encode()) + number * 2654435761) % 2**32


def set_seed(seed: int, device: torch.device = _CPU) -> None:
    """`torch.manual_seed` would take a hundred times as long, since it looks for every kind of device."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextlib.contextmanager
def borrowing_generators(device: torch.device = _CPU) -> Iterator[None]:
    """The block may seed the global generators. Afterwards they are as before."""
    own = None if device.type == "cpu" else torch.get_device_module(device)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state(), own and own.get_rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
        if own is not None:
            own.set_rng_state(states[3])


class _Request(list):
    """A batch's indices, with the seed to load them under."""

    seed: int


class _SeededDataset:
    """Stands in for a data set in a loader. The collate function runs next, and so under the same seed."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_dataset"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, request: _Request) -> Any:
        set_seed(request.seed)
        at_once = getattr(self._dataset, "__getitems__", None)
        return at_once(list(request)) if at_once else [self._dataset[index] for index in request]


class DealtFeed(ResumableFeed):
    """Gives this rank its batch of each round. `length` and `fetched` count the batches of all ranks together."""

    def __init__(self, combined: CombinedLoader, window: int, rank: int, ranks: int) -> None:
        super().__init__(combined, looks_ahead=False)
        self.streams, self.window, self.rank, self.ranks = [], window, rank, ranks
        self.loader: DataLoader = combined.flattened[0]
        self.randomness = Randomness(self.loader)
        self.seed = self.epoch = 0
        self.at_start: dict[str, Any] | None = None  # the samplers' own state as the pass began
        self.round, self.rows = Round(), 0
        self._requests: list[_Request] = []  # persistent workers read this same list in each pass
        self._rounds: Iterator[tuple[Round, int]] = iter(())
        dataset = _SeededDataset(self.loader.dataset)
        own = {"batch_sampler": self._requests, "generator": torch.Generator(), "in_order": True}
        self._twin = with_attributes(self.loader, dataset=dataset, **own)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.epoch = epoch

    def samplers_state(self) -> dict[str, Any]:
        """Of the generators and counters that decide the order."""
        owned = self.randomness.owned()
        return {key: it for key, it in owned.items() if key not in self.randomness.of_samples(owned)}

    def sample_counter(self) -> Any:
        return lambda: self.rows

    def start_at(self, position: int, samplers_state: dict[str, Any], repeats_last: bool = False) -> None:
        """Begin a pass with that many batches behind it. With `repeats_last`, the last of those comes first."""
        self.at_start = samplers_state
        self.randomness.restore_owned(samplers_state)
        with borrowing_generators():
            set_seed(seed_of(self.seed, self.epoch, "order"))
            batches = list(self.loader.batch_sampler or ())[: int(self._full_length)]
        self.length, self.fetched = len(batches), position
        rounds = [(Round(width=0), position - 1)] * repeats_last + list(self._deal(batches, position))
        self._requests[:] = [_Request(batches[number]) for _, number in rounds]
        for request, (_, number) in zip(self._requests, rounds, strict=True):
            request.seed = seed_of(self.seed, self.epoch, "data", number=number)
        self._rounds = iter([(it, len(batches[number])) for it, number in rounds])
        self._source, self.done = iterate(self._twin), not rounds
        self._pulled = 0

    def _deal(self, batches: list[Any], position: int) -> Iterator[tuple[Round, int]]:
        """Each round, with the number of this rank's batch. No round reaches past the end of a window."""
        while position < len(batches):
            first = position - position % self.window
            window = batches[first : first + self.window]
            rows = sum(map(len, window))
            for start in range(position, position := first + len(window), self.ranks):
                width = min(self.ranks, position - start)
                behind = min(self.rank, width - 1)
                number = start + width - 1 - behind
                yield Round(width, behind, len(batches[number]) / rows, self.rank >= width), number

    def _pull(self) -> Item:
        batch = next(self._source)
        self.round, self.rows = next(self._rounds)
        self._pulled = self.fetched + self.round.width
        self.fetched = self._pulled - 1  # `__next__` counts the last one
        return batch, self.fetched - self.round.behind, 0

    def abandon_fetch(self) -> None:
        """Nothing is to be undone: a position is only a number."""

    def close(self) -> None:
        super().close()
        stop_workers(self._twin)
