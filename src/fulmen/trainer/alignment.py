"""Keeping ranks in step when their data is not the same length."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fulmen.data.feed import Feed
from fulmen.data.sizes import has_iterable_dataset
from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def _notice_of_dropped_batches(trainer: Trainer, detail: str) -> None:
    if not trainer._told_of_dropped_batches:
        trainer._told_of_dropped_batches = True
        rank_zero_warn(
            f"The ranks have uneven training data ({detail}). Each epoch ends with the shortest, and the others'"
            " remaining batches are dropped."
        )


def _length_is_certain(feed: Feed) -> bool:
    loaders = feed.combined.flattened
    return feed.length != math.inf and all(hasattr(it, "__len__") and not has_iterable_dataset(it) for it in loaders)


def shortest_length(trainer: Trainer, length: float) -> Any:
    """The number of training batches that every rank has."""
    lengths = trainer.strategy.exchange(length, "the length of the training data")
    if len(set(lengths)) > 1 and math.inf not in lengths:
        _notice_of_dropped_batches(trainer, f"{', '.join(map(str, lengths))} batches")
    return min(lengths)


class TrainingAgreement:
    """For streams: the ranks agree before each step on whether all have a batch, and whether it is anyone's last."""

    def __init__(self, trainer: Trainer, feed: Feed) -> None:
        self.trainer, self.feed = trainer, feed
        self.ended = False

    @classmethod
    def if_needed(cls, trainer: Trainer, feed: Feed) -> TrainingAgreement | None:
        certain = trainer.strategy.exchange(_length_is_certain(feed), "the start of a training epoch")
        return None if trainer.world_size == 1 or all(certain) else cls(trainer, feed)

    def next_batch(self) -> Any:
        item = next(self.feed, None)
        left = 0 if item is None else 1 if self.feed.done else 2
        lefts = self.trainer.strategy.exchange(left, "the next training batch")
        self.ended = min(lefts) < 2
        if self.ended and len(set(lefts)) > 1:
            _notice_of_dropped_batches(self.trainer, f"rank {lefts.index(min(lefts))} ran out of batches first")
        if item is None or min(lefts) == 0:
            raise StopIteration
        return item[0]


def aligned_batches(trainer: Trainer, feed: Feed) -> Iterator[Any]:
    """This rank's evaluation batches. If steps communicate, a rank that has run out repeats one as a filler.

    `trainer.is_filler_step` is set while a filler is in use.
    """
    strategy = trainer.strategy
    batches = (item[0] for item in feed)
    lengths = strategy.exchange(feed.length if _length_is_certain(feed) else None, "the start of an evaluation")
    if strategy.world_size == 1 or (None not in lengths and len(set(lengths)) == 1):
        yield from batches
        return
    spare, end, first_round = None, object(), True
    while True:
        batch = next(batches, end)
        having = strategy.exchange(batch is not end, "the next evaluation batch")
        if not any(having):
            return
        if first_round and not all(having):
            spare = strategy.broadcast(None if batch is end else move_data_to_device(batch, "cpu"), having.index(True))
        if not first_round and not all(having):
            rank_zero_warn(
                "Evaluation steps communicate and the ranks have uneven data, so some repeat a batch. Logged metrics"
                " leave it out; results that you collect yourself should skip it if `trainer.is_filler_step`."
            )
        collectives = strategy.collective_count
        trainer.is_filler_step = batch is end
        yield (spare := spare if batch is end else batch)
        trainer.is_filler_step = False
        if first_round:
            communicated = strategy.is_sharded or strategy.collective_count != collectives
            if not any(strategy.exchange(communicated, "whether evaluation steps communicate")):
                yield from batches
                return
        first_round = False
