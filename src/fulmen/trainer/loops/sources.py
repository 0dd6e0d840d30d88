"""From what the user handed over to loaders, and from their batches to the device."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, RandomSampler

from fulmen.data.combined import CombinedLoader
from fulmen.data.feed import Feed
from fulmen.data.host import to_host
from fulmen.data.samplers import count_batches, distribute, index_sampler, is_map_loader, without_shuffling
from fulmen.data.sizes import sized_len
from fulmen.dialect import Dialect
from fulmen.trainer.stock import leaves_host_batches_alone
from fulmen.utilities.overrides import is_overridden, positional_names
from fulmen.utilities.rank_zero import rank_zero_warn
from fulmen.utilities.warnings import PossibleUserWarning

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


@dataclasses.dataclass
class DataSource:
    """Loaders as they were passed, or the module or data module whose hook `name` makes them."""

    instance: Any
    name: str

    def is_module(self) -> bool:
        return getattr(self.instance, "_declares_hooks", False) is True

    def is_defined(self) -> bool:
        return is_overridden(self.name, self.instance) if self.is_module() else self.instance is not None

    def attach(self, loaders: Any, module: Any, datamodule: Any) -> None:
        if loaders is not None:
            self.instance = loaders
        else:
            self.instance = datamodule if is_overridden(self.name, datamodule) else module

    def load(self, trainer: Trainer, combine: str) -> CombinedLoader:
        """Ask for the loaders, and make them ready for this rank, with the limits that the flags set."""
        stage = self.name.removesuffix("_dataloader")
        if trainer.world_size > 1:
            trainer.strategy.barrier(self.name)
        given = trainer._hooks.on(self.instance, self.name) if self.is_module() else self.instance
        # A CombinedLoader of our own, since the user's may be passed again, to another rank count or limit.
        combined = (
            CombinedLoader(given.iterables, given.mode)
            if isinstance(given, CombinedLoader)
            else CombinedLoader(given, combine)
        )
        cycles = combined.mode == "max_size_cycle"
        prepared = [self._prepare(trainer, loader, stage, cycles) for loader in combined.flattened]
        if any(new is not old for new, old in zip(prepared, combined.flattened, strict=True)):
            combined.flattened = prepared
        flag = f"limit_{stage}_batches"
        lengths = [math.inf if (length := sized_len(loader)) is None else length for loader in combined.flattened]
        combined.limits = [count_batches(length, getattr(trainer, flag), flag) for length in lengths]
        return combined

    def _prepare(self, trainer: Trainer, loader: Any, stage: str, cycles: bool) -> Any:
        if not hasattr(type(loader), "__iter__") and not hasattr(type(loader), "__getitem__"):
            origin = f"`{self.name}` returned" if self.is_module() else f"The {stage} data is"
            raise TypeError(
                f"{origin} {loader!r}, which cannot be iterated over. Give a DataLoader or another iterable."
            )
        if trainer.dialect.iterates_on_load and not isinstance(loader, DataLoader):
            iter(loader)  # as Lightning does, so that a loader which shuffles here draws the same random numbers
        kwargs = trainer.distributed_sampler_kwargs if trainer._use_distributed_sampler else None
        if trainer.overfit_batches and stage in ("train", "val"):
            loader, kwargs = without_shuffling(loader), kwargs and {**kwargs, "shuffle": False}
        elif stage != "train" and is_map_loader(loader) and isinstance(index_sampler(loader), RandomSampler):
            rank_zero_warn(f"The {stage} loader shuffles, which evaluation rarely wants.", category=PossibleUserWarning)
        if stage == "train":
            mode = "train"
        elif cycles and is_map_loader(loader) and (sized_len(loader.dataset) or math.inf) < trainer.world_size:
            mode = "padded"  # a rank with nothing to cycle through would skip its share of the other loaders
        else:
            mode = "padded" if trainer._pads_evaluation() else "predict" if stage == "predict" else "evaluate"
        return trainer.strategy.process_dataloader(distribute(loader, kwargs, mode))


def shown_loaders(dialect: Dialect, combined: CombinedLoader | None, training: bool = False) -> Any:
    """What `trainer.train_dataloader` and its like give."""
    if combined is None:
        return None
    if dialect.wraps_dataloaders:
        return combined if training else combined.flattened if combined.mode == "sequential" else [combined]
    return combined.iterables


def has_transfer_hooks(trainer: Trainer) -> bool:
    owners = (trainer.lightning_module, trainer._batch_datamodule)
    return any(is_overridden(name, owner) for name in _TRANSFER_HOOKS for owner in owners)


def batch_transfer(trainer: Trainer) -> Callable[[Any, int], Any]:
    """The function that casts a batch and moves it to the device, through the user's hooks if there are any."""
    strategy, hooks, module, datamodule = (
        trainer.strategy,
        trainer._hooks,
        trainer.lightning_module,
        trainer._batch_datamodule,
    )
    cast, to_device, device = strategy.precision_plugin.convert_input, strategy.batch_to_device, strategy.root_device
    if not has_transfer_hooks(trainer) and leaves_host_batches_alone(strategy):
        return to_host
    if not has_transfer_hooks(trainer):
        return lambda batch, loader_idx: to_device(cast(batch), device, loader_idx)
    before, move, after = (datamodule if is_overridden(name, datamodule) else module for name in _TRANSFER_HOOKS)

    def transfer(batch: Any, loader_idx: int) -> Any:
        batch = hooks.on(before, "on_before_batch_transfer", cast(batch), loader_idx)
        batch = hooks.on(move, "transfer_batch_to_device", batch, device, loader_idx)
        return hooks.on(after, "on_after_batch_transfer", batch, loader_idx)

    return transfer


def wants_iterator(step: Callable[..., Any]) -> bool:
    """Whether a step method fetches its own batches."""
    return "dataloader_iter" in positional_names(step)


class StepIterator(Iterator[Any]):
    """The `dataloader_iter` of a step. Its batches are not moved to the device."""

    def __init__(self, feed: Feed, bare: bool, loader_idx: int | None = None) -> None:
        self.feed, self.bare, self.loader_idx = feed, bare, loader_idx
        self.batch: Any = None

    def __next__(self) -> Any:
        self.batch, batch_idx, loader_idx = next(self.feed)
        return self.batch if self.bare else (self.batch, batch_idx, self.loader_idx or loader_idx)

    @property
    def done(self) -> bool:
        return self.feed.done

    @property
    def fetched(self) -> int:
        return self.feed.fetched

    @property
    def length(self) -> int | None:
        return None if self.feed.length == math.inf else int(self.feed.length)
