"""Keeping ranks in step when their data is not the same length."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from fulmen.data.feed import Feed
from fulmen.data.sizes import has_iterable_dataset
from fulmen.metrics.sync import lend_local_values
from fulmen.trainer.context import RunContext
from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.rank_zero import rank_zero_warn


def _notice_of_dropped_batches(context: RunContext, detail: str) -> None:
    if "dropped batches" not in context.notices:
        context.notices.add("dropped batches")
        rank_zero_warn(
            f"The ranks have uneven training data ({detail}). Each epoch ends with the shortest, and the others'"
            " remaining batches are dropped."
        )


def _length_is_certain(feed: Feed) -> bool:
    loaders = feed.combined.flattened
    return feed.length != math.inf and all(hasattr(it, "__len__") and not has_iterable_dataset(it) for it in loaders)


def shortest_length(context: RunContext, length: float) -> Any:
    """The number of training batches that every rank has."""
    lengths = context.strategy.exchange(length, "the length of the training data")
    if len(set(lengths)) > 1 and math.inf not in lengths:
        _notice_of_dropped_batches(context, f"{', '.join(map(str, lengths))} batches")
    return min(lengths)


class TrainingAgreement:
    """For streams: the ranks agree before each step on whether all have a batch, and whether it is anyone's last."""

    def __init__(self, context: RunContext, feed: Feed) -> None:
        self.context, self.feed = context, feed
        self.ended = False

    @classmethod
    def if_needed(cls, context: RunContext, feed: Feed) -> TrainingAgreement | None:
        certain = context.strategy.exchange(_length_is_certain(feed), "the start of a training epoch")
        return None if context.strategy.world_size == 1 or all(certain) else cls(context, feed)

    def next_batch(self) -> Any:
        item = next(self.feed, None)
        left = 0 if item is None else 1 if self.feed.done else 2
        lefts = self.context.strategy.exchange(left, "the next training batch")
        self.ended = min(lefts) < 2
        if self.ended and len(set(lefts)) > 1:
            _notice_of_dropped_batches(self.context, f"rank {lefts.index(min(lefts))} ran out of batches first")
        if item is None or min(lefts) == 0:
            raise StopIteration
        return item[0]


def aligned_batches(context: RunContext, feed: Feed) -> Iterator[Any]:
    """This rank's evaluation batches, followed by fillers if other ranks have more and need it to take part."""
    batches = (item[0] for item in feed)
    lengths = context.strategy.exchange(feed.length if _length_is_certain(feed) else None, "the start of an evaluation")
    if None in lengths or len(set(lengths)) > 1:
        return _with_fillers(context, batches, None if None in lengths else lengths)
    return batches


def _with_fillers(context: RunContext, batches: Iterator[Any], lengths: list[int] | None) -> Iterator[Any]:
    """Yield evaluation batches. If the first step used a collective, a rank that runs out repeats a batch.

    Otherwise the other ranks would hang in that collective. `is_filler_step` is set while a repeat is in use.
    """
    strategy, end = context.strategy, object()
    spare, began = None, []
    for step in itertools.count():
        batch = next(batches, end)
        if lengths is None:
            having = strategy.exchange(batch is not end, "the next evaluation batch")
        else:
            having = [step < length for length in lengths]
        if not any(having):
            break
        if not all(having):
            rank_zero_warn(
                "A rank has run out of evaluation batches, and repeats one to keep in step. Logged metrics leave that"
                " out; results that you collect yourself should skip it if `trainer.is_filler_step`."
            )
        if step == 0 and not all(began := having):
            spare = strategy.broadcast(None if batch is end else move_data_to_device(batch, "cpu"), having.index(True))
        collectives = strategy.collective_count
        context.is_filler_step = batch is end
        yield (spare := spare if batch is end else batch)
        context.is_filler_step = False
        if step == 0:
            communicated = strategy.is_sharded or strategy.collective_count != collectives
            if not any(strategy.exchange(communicated, "whether evaluation steps communicate")):
                yield from batches
                break
    if not all(began) and context.reports.store is not None:
        lend_local_values(context.reports.store, strategy, borrows=not began[strategy.global_rank])
