"""Messages between background threads of the ranks, which must stay out of the training's collectives."""

import contextlib
import pickle
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fulmen._torch.private import default_store

_POLL_SECONDS = 0.02


class BackgroundExchange:
    """Works as `strategy.exchange` does, for one job. It has a connection of its own to the rendezvous store."""

    def __init__(self, job: str, timeout: timedelta) -> None:
        self.store = dist.PrefixStore(f"fulmen/background/{job}", default_store().clone())
        self.rank, self.world_size, self.timeout, self.round = dist.get_rank(), dist.get_world_size(), timeout, 0

    def __call__(self, obj: Any, tag: str) -> list[Any]:
        store, self.round, deadline = self.store, self.round + 1, time.monotonic() + self.timeout.total_seconds()
        keys = [f"{self.round}/{rank}" for rank in range(self.world_size)]
        store.set(keys[self.rank], pickle.dumps(obj))  # type: ignore[arg-type]
        while not store.check(keys):
            if store.check(["failure"]):
                raise RuntimeError(f"In {tag}, {store.get('failure').decode()}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"Rank {self.rank} waited for {self.timeout} in {tag}, and another did not come.")
            time.sleep(_POLL_SECONDS)
        store.delete_key(f"{self.round - 1}/{self.rank}")  # every rank has read it, or it would not be in this round
        return [pickle.loads(store.get(key)) for key in keys]

    @contextlib.contextmanager
    def telling_failures(self) -> Iterator[None]:
        """An error in the block also ends the other ranks' waits."""
        try:
            yield
        except BaseException as error:
            self.store.compare_set("failure", "", f"rank {self.rank} failed: {error}")
            raise
