"""What else `deterministic=True` fixes under `global_batch_size`: the threads, and the validation's batches."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from fulmen.data.dealing import borrowing_generators, seed_of, set_seed
from fulmen.trainer.context import RunContext


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """How a CPU adds numbers up depends on its threads, and launchers divide those among the processes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def each_with_its_seed(context: RunContext, batches: Iterator[Any]) -> Iterator[Any]:
    """Yield validation batches, each under random numbers that depend only on its place among all of them."""
    group, device = context.strategy.data_group, context.strategy.root_device
    with borrowing_generators(device):
        for number in itertools.count(group.rank, group.size):
            set_seed(seed_of("validation", number=number), device)
            if (batch := next(batches, batches)) is batches:
                return
            yield batch
