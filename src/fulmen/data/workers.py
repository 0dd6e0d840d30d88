"""What runs inside a DataLoader's worker processes before they load anything."""

import os
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from fulmen.data.worker_signals import shield
from fulmen.data.worker_states import WorkerStates
from fulmen.utilities.rank_zero import rank_zero_only
from fulmen.utilities.seed import pl_worker_init_function


class _WorkerSetup:
    def __init__(self, loader: DataLoader, states: WorkerStates | None) -> None:
        self.users, self.collate_fn, self.states = loader.worker_init_fn, loader.collate_fn, states
        self.rank, self.shield = rank_zero_only.rank, shield()
        self.seed = os.environ.get("PL_SEED_WORKERS") == "1"

    def __call__(self, worker: int) -> None:
        self.shield.cover_this_worker()
        if self.users is not None:
            self.users(worker)
        elif self.seed:
            pl_worker_init_function(worker, self.rank)
        if self.states is not None:
            self.states.begin_noting(worker, self.collate_fn)


def iterate(loader: Any, states: WorkerStates | None = None) -> Iterator[Any]:
    """`iter(loader)`, with our set-up in any workers that this starts."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return iter(loader)
    users = loader.worker_init_fn
    loader.worker_init_fn = _WorkerSetup(loader, states)
    try:
        return iter(loader)
    finally:
        loader.worker_init_fn = users


def has_persistent_workers(loader: Any) -> bool:
    """Whether the loader's workers outlive a pass."""
    return isinstance(loader, DataLoader) and loader.persistent_workers and loader.num_workers > 0
