"""Sharing out the rest of an interrupted pass among another number of ranks."""

import itertools
import math
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from fulmen.data.randomness import Randomness
from fulmen.data.samplers import (
    batches_in_steps,
    distribute,
    index_sampler,
    is_map_loader,
    with_attributes,
    with_sampler,
)
from fulmen.data.sizes import sized_len

BATCH_SIZE, DATA_SIZE, WORKERS = "batch size", "size of the data set", "number of loader workers"


def describe_sharding(loader: Any) -> dict[str, Any] | None:
    """How we have shared out this loader, if we have."""
    if "_undistributed" not in getattr(loader, "__dict__", ()):
        return None
    return {name: getattr(index_sampler(loader), name) for name in ("seed", "shuffle", "rank", "num_replicas")}


def describe_sizes(loader: Any) -> dict[str, int]:
    """The numbers that a position in this loader's data depends on, under the names that a warning gives them."""
    if not isinstance(loader, DataLoader):
        return {}
    sizes = {
        BATCH_SIZE: getattr(loader.batch_sampler, "batch_size", None),
        DATA_SIZE: sized_len(loader.dataset) if is_map_loader(loader) else None,
        WORKERS: loader.num_workers,
    }
    return {name: size for name, size in sizes.items() if type(size) is int}


def has_same_shares(loader: Any, positions: list[dict[str, Any]], world: int) -> bool:
    """Whether each rank reads what it did before. Ranks that split tensors between them count as one reader."""
    before, now = positions[0]["sharding"] or {}, describe_sharding(loader) or {}
    return len(positions) == world and before.get("num_replicas", world) == now.get("num_replicas", world)


def _loader_of_old_rank(loader: DataLoader, position: dict[str, Any], rank: int, world: int) -> DataLoader | None:
    original = vars(loader).get("_undistributed", loader)
    sampler = index_sampler(original)
    if position["sharding"] is not None:
        twin = distribute(original, {"num_replicas": world, "rank": rank}, "train")
        vars(index_sampler(twin)).update(position["sharding"])
        return twin
    if type(sampler) is DistributedSampler:
        return with_sampler(
            original, DistributedSampler(sampler.dataset, world, rank, sampler.shuffle, sampler.seed, sampler.drop_last)
        )
    return original if world == 1 else None


def _index_batches(loader: DataLoader, position: dict[str, Any]) -> list[list[Any]]:
    """The indices of the recorded pass, drawn as its iterator drew them."""
    randomness = Randomness(loader)
    randomness.restore(position["at_start"])
    if position.get("passes", 1) == 1:  # a new iterator first draws its workers' seed
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    if not loader.num_workers and position["at_first_fetch"] is not None:
        randomness.restore(position["at_first_fetch"])
    return [[index] for index in loader.sampler] if loader.batch_sampler is None else list(loader.batch_sampler)


def remaining_batches(
    loader: Any, positions: list[dict[str, Any]], rank: int, world: int, refetch: bool = False
) -> list[list[Any]] | None:
    """This rank's batches of the samples that the old ranks had not reached, or None if those cannot be known.

    With `refetch`, each old rank had trained on its next batch already. One of those comes first, for the hooks.
    """
    if not is_map_loader(loader) or any(position["at_start"] is None or "own" in position for position in positions):
        return None
    positions = list({(it["sharding"] or {}).get("rank", old): it for old, it in enumerate(positions)}.values())
    if sharding := describe_sharding(loader):
        rank, world = sharding["rank"], sharding["num_replicas"]
    rests, refetched = [], []
    for old_rank, position in enumerate(positions):
        batches = position["plan"]
        if batches is None:
            twin = _loader_of_old_rank(loader, position, old_rank, len(positions))
            if twin is None:
                return None
            size = position.get("sizes", {}).get(BATCH_SIZE)
            if type(old := twin.batch_sampler) is BatchSampler and size not in (None, old.batch_size):
                twin = with_attributes(twin, batch_sampler=BatchSampler(old.sampler, size, old.drop_last))
            elif size != describe_sizes(twin).get(BATCH_SIZE) and size is not None:
                return None
            draws = position if getattr(index_sampler(twin), "source", None) is None else positions[0]
            batches = _index_batches(twin, draws)  # all ranks took their strides of the first one's draws
            if len(positions) > 1 and not getattr(sampler := index_sampler(twin), "drop_last", False):
                padding = sum(map(len, batches)) - len(range(old_rank, len(sampler.dataset), len(positions)))
                batches[-1] = batches[-1][: len(batches[-1]) - max(padding, 0)]
        refetched += [it for it in batches[position["consumed"] : position["consumed"] + refetch] if it]
        rests.append(list(itertools.chain(*batches[position["consumed"] + refetch :])))
    rest = [index for row in itertools.zip_longest(*rests) for index in row if index is not None]
    batch_size = getattr(loader.batch_sampler, "batch_size", 1)
    steps = math.ceil(len(rest) / world / batch_size)
    mine = batches_in_steps(rest[rank::world], batch_size, steps)
    mine += [rest[:1]] * (steps - len(mine))  # too few samples to go round: ranks must still step together
    return [refetched[rank % len(refetched)], *mine] if refetched else mine
