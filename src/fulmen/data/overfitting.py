"""`overfit_batches`: loaders that give the same batches in every epoch, whatever their samplers."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from fulmen.data.samplers import AlignedBatchSampler, index_sampler, is_map_loader, with_attributes, with_sampler
from fulmen.data.stream_shares import SharedRandomness


def without_shuffling(loader: Any) -> Any:
    """The loader in the order of its data set, if all that it did was shuffle."""
    if not is_map_loader(loader) or not isinstance(index_sampler(loader), RandomSampler):
        return loader
    return with_sampler(loader, SequentialSampler(loader.dataset))


class _FirstDraws:
    """Repeats a sampler's first pass. That is drawn from a fixed seed, so a reload or a resumed run gets it too."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._drawn: list[Any] = []
        self._rest: Iterator[Any] | None = None
        self._randomness = SharedRandomness(0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("set_epoch", "sampler"):
            raise AttributeError(name)
        return getattr(self._sampler, name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        yield from list(self._drawn)
        while True:
            with self._randomness:
                self._rest = iter(self._sampler) if self._rest is None else self._rest
                item = next(self._rest, None)
            if item is None:
                return
            self._drawn.append(item)
            yield item

    def __reduce__(self) -> tuple[Any, ...]:
        return _FirstDraws, (self._sampler,)


def with_fixed_batches(loader: Any) -> Any:
    """The loader, repeating its first epoch's batches."""
    if not is_map_loader(loader):
        return loader
    sampler, batches = index_sampler(loader), loader.batch_sampler
    is_in_order = isinstance(sampler, DistributedSampler) and not sampler.shuffle
    source = getattr(sampler, "source", None) if is_in_order else sampler
    has_plain_batches = batches is None or type(batches) in (BatchSampler, AlignedBatchSampler)
    if has_plain_batches and (source is None or type(source) is SequentialSampler):
        return loader
    fixed = {"sampler": _FirstDraws(loader.sampler)} if batches is None else {"batch_sampler": _FirstDraws(batches)}
    twin = with_attributes(loader, **fixed)
    vars(twin).pop("_undistributed", None)  # resuming cannot share these out anew
    return twin
