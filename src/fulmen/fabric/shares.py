"""Sharing out a loader whose samples do not divide evenly among the ranks.

Training pads, so that all ranks step together. An evaluation must count each sample once. Fabric is not told which a
pass is for, so it goes by the state of the program as the pass begins.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from fulmen.data.samplers import ShardSampler, distribute, index_sampler, is_map_loader, is_shared_out
from fulmen.data.sizes import sized_len
from fulmen.fabric.drift import Replicas
from fulmen.runtime.strategies.base import Strategy


class ExactShare:
    """One rank's share of a loader, with padding that is left out of a pass that evaluates."""

    def __init__(self, loader: DataLoader, strategy: Strategy, replicas: Replicas) -> None:
        self.loader, self.strategy, self.replicas = loader, strategy, replicas
        self.sampler: ShardSampler = index_sampler(loader)
        self.sampler.padded = True
        self.steps = len(loader)  # the most that any rank takes

    @classmethod
    def if_needed(cls, loader: DataLoader, ranks: Any, strategy: Strategy, replicas: Replicas) -> "ExactShare | None":
        if ranks is None or not is_map_loader(loader) or is_shared_out(loader) or loader.drop_last:
            return None
        samples = sized_len(index_sampler(loader)) or 0
        is_plain = loader.batch_sampler is None or type(loader.batch_sampler) is BatchSampler
        is_uneven = samples > ranks["num_replicas"] and samples % ranks["num_replicas"]
        if not is_plain or not is_uneven or getattr(strategy, "pads_evaluation", False):
            return None
        twin = distribute(loader, ranks, mode="evaluate")
        return cls(twin, strategy, replicas) if "_undistributed" in vars(twin) else None

    def begin_pass(self) -> None:
        modules = [replica.module for replica in self.replicas]
        trains = any(it.training and any(weight.requires_grad for weight in it.parameters()) for it in modules)
        self.sampler.padded = torch.is_grad_enabled() and (trains or (self.sampler.shuffle and not modules))

    def in_step(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The pass's batches. A rank that is one short repeats its last, if its steps need the other ranks."""
        is_short, batch, before = len(self.loader) < self.steps, None, 0
        try:
            for batch in batches:
                before = self.strategy.collective_count if is_short else 0
                yield batch
            if is_short and batch is not None and self.strategy.collective_count != before:
                yield batch
        finally:
            self.sampler.padded = True
