"""Giving each rank its share of a loader."""

import contextlib
import copy
import math
import os
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from fulmen.data.sizes import has_iterable_dataset, has_len, sized_len
from fulmen.dialect import current_dialect
from fulmen.runtime.ranks.control import compare_with_others
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.overrides import signature_of
from fulmen.utilities.seed import isolate_rng

_STOCK_ORDERS = [it.__iter__ for it in (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler)]
_CYCLE_STRIDE = 1_000_003  # added to a sampler's epoch, to reach an order that no later epoch has


class ShardSampler(DistributedSampler):
    """One rank's stride through a data set, or through what another sampler yields, with or without padding."""

    def __init__(self, dataset: Any, source: Any = None, padded: bool = True, **kwargs: Any) -> None:
        if source is not None and not has_len(source):
            raise TypeError(
                f"{type(source).__name__} has no length, so it cannot be split over ranks."
                " Give it `__len__`, or split it yourself and pass `use_distributed_sampler=False`."
            )
        super().__init__(dataset if source is None else source, **kwargs)
        self.source, self.padded = source, padded

    def __len__(self) -> int:
        return self.num_samples if self.padded else len(range(self.rank, len(self.dataset), self.num_replicas))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        positions = list(super().__iter__())[: len(self)]  # padding is the tail of the last ranks
        if self.source is None:
            return iter(positions)
        drawn = self._as_first_rank_drew(list(self.source))
        return iter([drawn[position] for position in positions])

    def _as_first_rank_drew(self, drawn: list[Any]) -> list[Any]:
        """The ranks' generators may differ, and strides through different draws would overlap."""
        if self.num_replicas == 1:
            return drawn
        checksum = zlib.crc32(repr(drawn[:: len(drawn) // 1000 + 1]).encode())
        everyone = compare_with_others("a sampler's draws", (len(drawn), checksum, self.rank)) or []
        if len({it[:2] for it in everyone}) < 2 or len({it[0] for it in everyone}) > 1:
            return drawn
        return (compare_with_others("the first rank's draws", None if self.rank else drawn) or [drawn])[0]

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if callable(getattr(self.source, "set_epoch", None)):
            self.source.set_epoch(epoch)


def batches_in_steps(indices: Sequence[Any], batch_size: int, steps: int) -> list[list[Any]]:
    """Batches of the indices. If they come one step short, the last is split in two, where that can be done."""
    batches = [list(indices[start : start + batch_size]) for start in range(0, len(indices), batch_size)]
    if len(batches) < steps and batches and len(last := batches[-1]) > 1:
        half = (len(last) + 1) // 2
        batches[-1:] = [last[:half], last[half:]]
    return batches


class AlignedBatchSampler(BatchSampler):
    """Batches an unpadded shard so that every rank takes the same number of steps, on distinct samples."""

    sampler: ShardSampler

    def __len__(self) -> int:
        can_split = self.batch_size > 1 and len(self.sampler) > 0
        return math.ceil((self.sampler.num_samples if can_split else len(self.sampler)) / self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        yield from batches_in_steps(list(self.sampler), self.batch_size, len(self))


class RecordingBatchSampler:
    """Queues the indices of each batch as the loader asks for them, so that predictions can be matched to samples."""

    def __init__(self, batch_sampler: Any) -> None:
        self._batch_sampler = batch_sampler
        self.queue: deque[list[int]] = deque()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batch_sampler"), name)

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[list[int]]:
        self.queue.clear()
        for indices in self._batch_sampler:
            self.queue.append(indices)
            yield indices


def is_map_loader(loader: Any) -> bool:
    """Whether this is a DataLoader whose order comes from a sampler."""
    return isinstance(loader, DataLoader) and not has_iterable_dataset(loader)


def index_sampler(loader: DataLoader) -> Any:
    """The sampler that decides the order: the one inside the batch sampler, if it has one."""
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
    is_wrapped = loader.batch_sampler is not None and isinstance(sampler, BatchSampler)  # to repeat its batches, say
    return sampler.sampler if is_wrapped else sampler


def with_attributes(loader: DataLoader, **attributes: Any) -> DataLoader:
    """A copy of a loader of any subclass, without its workers and with some attributes changed."""
    twin = copy.copy(loader)
    vars(twin).update(attributes, _iterator=None)
    return twin


def _constructor_arguments(batch_sampler: Any) -> dict[str, Any] | None:
    """The arguments besides `sampler` that build this batch sampler again, if it has kept them all."""
    parameters = list(signature_of(type(batch_sampler)).parameters.values())
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    arguments = {name: getattr(batch_sampler, name) for name in names if hasattr(batch_sampler, name)}
    return arguments if "sampler" in names and len({*arguments, "sampler"}) == len(parameters) else None


def _rebuild_batch_sampler(batch_sampler: Any, sampler: Any) -> Any:
    if isinstance(inner := getattr(batch_sampler, "sampler", None), BatchSampler):
        sampler = _rebuild_batch_sampler(inner, sampler)
    if (arguments := _constructor_arguments(batch_sampler)) is not None:
        return type(batch_sampler)(**{**arguments, "sampler": sampler})  # which redoes what it derives from its sampler
    if not hasattr(batch_sampler, "sampler"):
        raise TypeError(
            f"The batch sampler {type(batch_sampler).__name__} has no `sampler` to replace with one rank's share."
            " Give it one, or split the data yourself and pass `use_distributed_sampler=False`."
        )
    twin = copy.copy(batch_sampler)
    twin.sampler = sampler
    return twin


def with_sampler(loader: DataLoader, sampler: Any) -> DataLoader:
    """A copy of the loader that takes its order from another sampler."""
    batch_sampler = None if loader.batch_sampler is None else _rebuild_batch_sampler(loader.batch_sampler, sampler)
    return with_attributes(loader, sampler=sampler, batch_sampler=batch_sampler)


def distribute(loader: Any, sampler_kwargs: dict[str, Any] | None, mode: str) -> Any:
    """The loader, reading this rank's share of the data.

    Modes: "train" always shuffles and pads. "padded" pads, and shuffles if the loader did. "evaluate" and "predict"
    give each sample to one rank only, and "evaluate" evens out the number of steps. The order of a sampler that the
    user wrote is always kept.
    """
    if sampler_kwargs is None or not is_map_loader(loader) or is_shared_out(loader):
        return loader
    original = index_sampler(loader)
    is_stock = getattr(type(original), "__iter__", None) in _STOCK_ORDERS
    padded = mode in ("train", "padded")
    kwargs = {
        "seed": int(os.environ.get("PL_GLOBAL_SEED", 0)),
        "shuffle": is_stock and (mode == "train" or isinstance(original, RandomSampler)),
        **sampler_kwargs,
    }
    if not _yields_each_index_once(original, loader.dataset) or (
        mode == "train" and current_dialect().shard_users_sampler
    ):
        sampler: DistributedSampler = ShardSampler(loader.dataset, original, padded, **kwargs)
    elif padded:
        sampler = DistributedSampler(loader.dataset, **kwargs)
    else:
        sampler = ShardSampler(loader.dataset, padded=False, **kwargs)
    twin = with_sampler(loader, sampler)
    batches = loader.batch_sampler
    if mode == "evaluate" and type(batches) is BatchSampler and not batches.drop_last:
        vars(twin)["batch_sampler"] = AlignedBatchSampler(sampler, batches.batch_size, drop_last=False)
    if _keeps_its_batches(twin.batch_sampler, batches):
        # Its batches cover all the data, so whole batches are dealt out. Resuming cannot share those out anew.
        twin = with_attributes(loader, batch_sampler=ShardSampler(None, batches, padded, **kwargs | {"shuffle": False}))
        return twin if reads_its_samplers(twin) else built_anew(twin, has_plain_batches=False)
    if not reads_its_samplers(twin):
        return built_anew(twin, has_plain_batches=loader.batch_size is not None or batches is None)
    vars(twin)["_undistributed"] = loader
    return twin


def with_whole_batches(loader: Any, ranks: dict[str, Any] | None) -> Any:
    """The loader, giving this rank every so many of one process's batches. None if it cannot."""
    if ranks is None or not is_map_loader(loader) or loader.batch_sampler is None or is_shared_out(loader):
        return None
    batches = ShardSampler(None, loader.batch_sampler, padded=False, **ranks | {"shuffle": False})
    return with_attributes(loader, batch_sampler=batches) if reads_its_samplers(loader) else None


def is_shared_out(loader: Any) -> bool:
    """Whether the loader's sampler gives one rank's share: it is torch's distributed one, or has its attributes."""
    if not is_map_loader(loader):
        return False
    samplers = (index_sampler(loader), loader.batch_sampler)
    return any(isinstance(it, DistributedSampler) or _names_a_rank(it) for it in samplers)


def _names_a_rank(sampler: Any) -> bool:
    count = getattr(sampler, "num_replicas", None) or getattr(sampler, "world_size", None)
    return type(count) is int and count > 1 and type(getattr(sampler, "rank", None)) is int


def shuffle_for_next_cycle(loader: Any) -> None:
    """A distributed sampler has one order for each epoch, which a loader that is cycled within one would repeat."""
    if is_map_loader(loader) and type(sampler := index_sampler(loader)) in (DistributedSampler, ShardSampler):
        sampler.epoch += _CYCLE_STRIDE


def planned_samples(loader: Any, batch_idx: int) -> int | None:
    """How many samples the loader puts in one of its batches, if its samplers say."""
    batches = loader.batch_sampler
    batches = batches._batch_sampler if type(batches) is RecordingBatchSampler else batches
    if type(batches) not in (BatchSampler, AlignedBatchSampler):
        return None
    size, samples = batches.batch_size, sized_len(batches.sampler) if is_map_loader(loader) else None
    if samples is None or samples > (batch_idx + 1) * size:
        return size
    first = (samples - 1) // size  # of the last batch, which may have been split in two
    last = batches_in_steps(range(samples - first * size), size, len(batches) - first)
    return len(last[batch_idx - first]) if 0 <= batch_idx - first < len(last) else None


def _yields_each_index_once(sampler: Any, dataset: Any) -> bool:
    """Whether this is one of torch's two plain samplers, so that a `DistributedSampler` can take its place."""
    is_plain = getattr(type(sampler), "__iter__", None) in (RandomSampler.__iter__, SequentialSampler.__iter__)
    if not is_plain or sampler.data_source is not dataset:
        return False
    return not getattr(sampler, "replacement", False) and len(sampler) == len(dataset)


def _keeps_its_batches(twin: Any, original: Any) -> bool:
    """Whether a batch sampler's twin ignores the sampler that it was given, having been copied rather than built."""
    if twin is None or type(twin).__iter__ in (BatchSampler.__iter__, AlignedBatchSampler.__iter__):
        return False
    return _constructor_arguments(original) is None and not reads_its_sampler(twin)


def epoch_samplers(loader: Any) -> list[Any]:
    """The loader's samplers that want to be told the epoch."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    candidates = (getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None), batch_sampler)
    streams = (loader, getattr(loader, "dataset", None))
    candidates += tuple(it for it in streams if getattr(type(it), "_shuffles_by_epoch", False))  # type: ignore[assignment]
    return list({id(it): it for it in candidates if callable(getattr(it, "set_epoch", None))}.values())


def count_batches(length: float, limit: float, flag: str) -> float:
    """How many batches of a loader a `limit_*_batches` flag lets through. An unknown length is infinite."""
    if length == 0 or (isinstance(limit, float) and limit == 1.0):
        return length
    if isinstance(limit, int):
        return min(length, limit)
    if length == math.inf:
        raise MisconfigurationException(f"{flag}={limit} is a share of a loader that has no length. Pass an int.")
    if limit > 0 and int(length * limit) == 0:
        raise MisconfigurationException(
            f"{flag}={limit} of {length} batches is less than one batch. Pass at least {1 / length}, or an int."
        )
    return int(length * limit)


# Loaders and batch samplers that use up their sampler in the constructor, so that replacing it changes nothing

_ORDER_ARGUMENTS = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")


class _Asked(BaseException):
    """Ends a probe before any data is loaded."""


class _Tripwire:
    """Stands in for a sampler, until something asks it for indices."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        raise _Asked


def _asks(begin: Callable[[], Any]) -> bool:
    with isolate_rng(), contextlib.suppress(_Asked):
        begin()
        return False
    return True


def reads_its_sampler(batch_sampler: Any) -> bool:
    """Whether a pass over this batch sampler takes its indices from the `sampler` attribute."""
    probe = copy.copy(batch_sampler)
    probe.sampler = _Tripwire(batch_sampler.sampler)
    return _asks(lambda: next(iter(probe), None))


def reads_its_samplers(loader: DataLoader) -> bool:
    """Whether a pass over this loader takes its indices from the `sampler` or `batch_sampler` attribute."""
    if type(loader).__iter__ is DataLoader.__iter__ or type(loader).__init__ is DataLoader.__init__:
        return True
    probe = copy.copy(loader)
    wires = {name: _Tripwire(it) for name in ("sampler", "batch_sampler") if (it := getattr(loader, name)) is not None}
    vars(probe).update(wires, num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0, _iterator=None)
    return _asks(lambda: next(iter(probe), None))


def built_anew(loader: DataLoader, has_plain_batches: bool) -> DataLoader:
    """Call the constructor of the loader's class again, with the loader's attributes as its arguments."""
    own = signature_of(type(loader)).parameters
    names = [name for name, it in own.items() if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    if any(it.kind is it.VAR_KEYWORD for it in own.values()):
        names += signature_of(DataLoader).parameters
    order: dict[str, Any] = {"batch_sampler": loader.batch_sampler}
    if has_plain_batches:
        order = {name: getattr(loader, name) for name in ("sampler", "batch_size", "drop_last")}
    kept = [name for name in names if name not in _ORDER_ARGUMENTS]
    if lacking := [name for name in kept if not hasattr(loader, name)] + [it for it in order if it not in names]:
        raise TypeError(
            f"{type(loader).__name__} fixes its batches in its constructor, so it must be built again for each rank's"
            f" share. That needs {lacking}, as arguments and as attributes. Or split the data yourself, and pass"
            " `use_distributed_sampler=False`."
        )
    return type(loader)(**{name: getattr(loader, name) for name in kept}, **order)
