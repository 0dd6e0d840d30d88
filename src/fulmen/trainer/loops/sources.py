"""From what the user handed over to loaders that are ready for this rank."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from torch.utils.data import DataLoader, RandomSampler

from fulmen.data.combined import CombinedLoader
from fulmen.data.feed import Feed
from fulmen.data.overfitting import with_fixed_batches, without_shuffling
from fulmen.data.repeats import Watch
from fulmen.data.samplers import count_batches, distribute, index_sampler, is_map_loader, with_whole_batches
from fulmen.data.sizes import sized_len
from fulmen.data.splits import check_same_split
from fulmen.data.stream_shares import share_stream
from fulmen.dialect import Dialect
from fulmen.trainer.context import RunContext
from fulmen.utilities.overrides import is_overridden, positional_names
from fulmen.utilities.rank_zero import rank_zero_warn
from fulmen.utilities.seed import rng_state, set_rng_state
from fulmen.utilities.warnings import PossibleUserWarning


class NoLoaderError(TypeError, ValueError):
    """Lightning 2.x raises the first of these, and 1.9 the second."""


@dataclasses.dataclass
class DataSource:
    """Loaders as they were passed, or the module or data module whose hook `name` makes them."""

    instance: Any
    name: str
    is_checked = False  # whether the ranks have compared their splits. A later load may draw a subset on purpose.

    def is_module(self) -> bool:
        return getattr(self.instance, "_declares_hooks", False) is True

    def is_defined(self) -> bool:
        return is_overridden(self.name, self.instance) if self.is_module() else self.instance is not None

    def attach(self, loaders: Any, module: Any, datamodule: Any) -> None:
        self.is_checked = False
        if loaders is not None:
            self.instance = loaders
        else:
            self.instance = datamodule if is_overridden(self.name, datamodule) else module

    def load(self, context: RunContext, combine: str) -> CombinedLoader:
        """Ask for the loaders, and make them ready for this rank, with the limits that the flags set."""
        stage = self.name.removesuffix("_dataloader")
        if context.strategy.world_size > 1:
            context.strategy.barrier(self.name)
        if self.is_module() and getattr(self.instance, self.name) is None:
            raise NoLoaderError(f"No loaders were passed, and `{self.name}` is set to None. Give one of the two.")
        given = context.hooks.on(self.instance, self.name) if self.is_module() else self.instance
        if given is None and stage != "train" and context.dialect.wraps_dataloaders:
            given = []  # 1.9 takes None for no data
        # A CombinedLoader of our own, since the user's may be passed again, to another rank count or limit.
        combined = (
            CombinedLoader(given.iterables, given.mode)
            if isinstance(given, CombinedLoader)
            else CombinedLoader(given, combine)
        )
        cycles = combined.mode == "max_size_cycle"
        prepared = [self._prepare(context, loader, stage, cycles) for loader in combined.flattened]
        if context.strategy.world_size > 1 and not self.is_checked:
            self.is_checked, compare = True, functools.partial(context.strategy.exchange, tag=f"the {stage} data")
            check_same_split(prepared, compare, "pass `use_distributed_sampler=False`")
        if context.settings.overfit_batches and stage in ("train", "val"):
            prepared = list(map(with_fixed_batches, prepared))
        prepared = list(map(context.strategy.process_dataloader, prepared))
        if any(new is not old for new, old in zip(prepared, combined.flattened, strict=True)):
            combined.flattened = prepared
        flag = f"limit_{stage}_batches"
        lengths = [math.inf if (length := sized_len(loader)) is None else length for loader in combined.flattened]
        combined.limits = [count_batches(length, getattr(context.settings, flag), flag) for length in lengths]
        return combined

    def _prepare(self, context: RunContext, loader: Any, stage: str, cycles: bool) -> Any:
        if not hasattr(type(loader), "__iter__") and not hasattr(type(loader), "__getitem__"):
            origin = f"`{self.name}` returned" if self.is_module() else f"The {stage} data is"
            raise TypeError(
                f"{origin} {loader!r}, which cannot be iterated over. Give a DataLoader or another iterable."
            )
        strategy, options = context.strategy, context.options
        if isinstance(loader, DataLoader) and sized_len(loader) == 0 and strategy.world_size == 1 and stage != "train":
            hint = " Its `drop_last` leaves out a batch that is not full." if loader.drop_last else ""
            context.warn_once(f"empty {stage} loader", f"A {stage} loader is empty: it has no batches.{hint}")
        if context.dialect.iterates_on_load and not isinstance(loader, DataLoader):
            iter(loader)  # as Lightning does, so that a loader which shuffles here draws the same random numbers
        kwargs = strategy.distributed_sampler_kwargs if options.use_distributed_sampler else None
        if context.settings.overfit_batches and stage in ("train", "val"):
            loader, kwargs = without_shuffling(loader), kwargs and {**kwargs, "shuffle": False}
        elif stage != "train" and is_map_loader(loader) and isinstance(index_sampler(loader), RandomSampler):
            rank_zero_warn(f"The {stage} loader shuffles, which evaluation rarely wants.", category=PossibleUserWarning)
        if options.shard_iterables:
            ranks = strategy.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
            loader = share_stream(loader, ranks["rank"], ranks["num_replicas"])
        if stage == "train" and options.global_batch_size is not None:
            return loader  # its batches are dealt out whole
        if stage == "val" and options.keeps_bits and (dealt := with_whole_batches(loader, kwargs)) is not None:
            return dealt
        if stage == "train":
            mode = "train"
        elif cycles and is_map_loader(loader) and (sized_len(loader.dataset) or math.inf) < strategy.data_group.size:
            mode = "padded"  # a rank with nothing to cycle through would skip its share of the other loaders
        else:
            pads = options.pad_evaluation
            pads = getattr(strategy, "pads_evaluation", False) if pads is None else pads
            mode = "padded" if pads else "predict" if stage == "predict" else "evaluate"
        return distribute(loader, kwargs, mode)


STREAM_CHOICES = (
    "Or have that done with `Trainer(shard_iterables=True)`. `shard_iterables=False` keeps the repeats."
    " See fulmen's docs/right-numbers.md#streams."
)


def watch_for_repeats(context: RunContext, loader: Any) -> Watch | None:
    """What finds out whether all readers repeat a stream, unless the user has said how streams are to be read."""
    if context.options.shard_iterables is not None:
        return None
    ranks = context.strategy.distributed_sampler_kwargs or {}
    return Watch.if_needed(loader, ranks["rank"] if ranks.get("num_replicas", 1) > 1 else None)


def shown_loaders(dialect: Dialect, combined: CombinedLoader | None, training: bool = False) -> Any:
    """What `trainer.train_dataloader` and its like give."""
    if combined is None:
        return None
    if dialect.wraps_dataloaders:
        return combined if training else combined.flattened if combined.mode == "sequential" else [combined]
    return combined.iterables


class LoadedAt(TypedDict):
    """When loaders were asked for. Hooks that split or sample their data depend on both."""

    epoch: int
    random: dict[str, Any]


@contextlib.contextmanager
def as_when_loaded(context: RunContext, loaded_at: LoadedAt) -> Iterator[None]:
    """Go back to that epoch and random state within the block, so that a resumed run is given the same loaders."""
    epoch, random = context.progress.epoch, rng_state()
    context.progress.epoch = max(loaded_at["epoch"], 0)
    set_rng_state(loaded_at["random"])
    yield
    context.progress.epoch = epoch
    set_rng_state(random)


def wants_iterator(step: Callable[..., Any]) -> bool:
    """Whether a step method fetches its own batches."""
    return "dataloader_iter" in positional_names(step)


class StepIterator(Iterator[Any]):
    """The `dataloader_iter` of a step. Its batches are not moved to the device."""

    def __init__(self, feed: Feed, bare: bool, loader_idx: int | None = None) -> None:
        self.feed, self.bare, self.loader_idx = feed, bare, loader_idx
        self.batch: Any = None
        self.batch_idx, self.batch_loader_idx = 0, 0  # of the latest batch; in 2.x the batch hooks are told these

    def __next__(self) -> Any:
        self.batch, self.batch_idx, loader_idx = next(self.feed)
        self.batch_loader_idx = self.loader_idx or loader_idx
        return self.batch if self.bare else (self.batch, self.batch_idx, self.batch_loader_idx)

    @property
    def ends_epoch(self) -> bool:
        """1.9 runs the step once for each batch of a loader with a length, however far ahead the step reads."""
        return self.feed.done and not (self.bare and self.length is not None)

    @property
    def done(self) -> bool:
        return self.feed.done

    @property
    def fetched(self) -> int:
        return self.feed.fetched

    @property
    def length(self) -> int | None:
        return None if self.feed.length == math.inf else int(self.feed.length)
