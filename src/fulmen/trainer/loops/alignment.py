"""Keeping ranks in step when their data is not the same length. A rank that has run out repeats a batch as a filler."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from fulmen._torch.private import is_batch_norm
from fulmen.data.feed import Feed
from fulmen.data.repeats import refusal
from fulmen.data.sizes import has_iterable_dataset
from fulmen.metrics.isolation import leaving_no_trace
from fulmen.trainer.context import RunContext
from fulmen.trainer.loops.sources import STREAM_CHOICES, wants_iterator, watch_for_repeats
from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.rank_zero import rank_zero_warn


def _length_is_certain(feed: Feed) -> bool:
    loaders = feed.combined.flattened
    return feed.length != math.inf and all(hasattr(it, "__len__") and not has_iterable_dataset(it) for it in loaders)


def common_length(context: RunContext, length: float) -> Any:
    """The training steps that every rank takes: the most that any can. A step that fetches can have no fillers."""
    lengths = context.strategy.exchange(length, "the length of the training data")
    return min(lengths) if wants_iterator(context.hooks.module.training_step) else max(lengths)


class TrainingAgreement:
    """Makes an epoch last until the longest rank's data ends. With streams, ranks say before each step what is left."""

    def __init__(self, context: RunContext, feed: Feed, lefts: list[int] | None) -> None:
        self.context, self.feed = context, feed
        self.lefts = lefts  # each rank's remaining batches, if those are known
        self.ended = False
        self._spare: list[Any] = []  # the pass's first batch
        self._all_have_spares = False
        self._filler = contextlib.ExitStack()

    @classmethod
    def if_needed(cls, context: RunContext, feed: Feed) -> TrainingAgreement | None:
        left = feed.length - feed.fetched if _length_is_certain(feed) else None
        lefts = context.strategy.exchange(left, "the start of a training epoch")
        if context.strategy.world_size == 1 or (None not in lefts and len(set(lefts)) == 1):
            return None
        return cls(context, feed, None if None in lefts else lefts)

    def next_batch(self) -> Any:
        strategy, item = self.context.strategy, next(self.feed, None)
        if (lefts := self.lefts) is None:
            lefts = strategy.exchange(0 if item is None else 1 if self.feed.done else 2, "the next training batch")
        else:
            self.lefts = [max(left - 1, 0) for left in lefts]
        self.ended = max(lefts) < 2
        if not max(lefts):
            raise StopIteration
        if not self._all_have_spares:
            self._spare, self._all_have_spares = [] if item is None else [item[0]], True
            if not min(lefts):
                lent = strategy.broadcast(move_data_to_device(self._spare, "cpu"), lefts.index(max(lefts)))
                self._spare = self._spare or lent
        if not min(lefts):
            self.context.warn_once(
                "uneven data",
                f"The ranks have uneven training data: rank {lefts.index(0)} has run out first. Until the epoch ends,"
                " it repeats a batch that adds no gradient, with `trainer.is_filler_step` set.",
            )
        if item is not None:
            return item[0]
        self._filler.enter_context(_as_filler(self.context))
        return move_data_to_device(self._spare[0], "cpu")  # new containers, which the transfer hooks may change

    def end_step(self) -> None:
        """Take back what a filler has left in the module. The hooks that follow may save it."""
        self._filler.close()

    def end_batch(self) -> None:
        self.end_step()  # if a hook has cut the batch short
        self.context.is_filler_step = False
        if (store := self.context.reports.store) is not None:
            store.is_filler = False


@contextlib.contextmanager
def _as_filler(context: RunContext) -> Iterator[None]:
    module, store = context.hooks.module, context.reports.store
    statistics = [(it, it.clone()) for layer in module.modules() if is_batch_norm(layer) for it in layer.buffers()]
    context.is_filler_step = context.strategy.adds_no_gradient = True
    if store is not None:
        store.is_filler = True
    with leaving_no_trace(module, []):
        yield
    context.strategy.adds_no_gradient = False
    for buffer, before in statistics:
        buffer.copy_(before)


def without_repeats(context: RunContext, feed: Feed, collects_by_rank: Callable[[], bool]) -> Iterator[Any]:
    """This rank's evaluation batches. Of a stream that all readers repeat, each batch goes to one rank, once."""
    batches: Iterator[Any] = (item[0] for item in feed)
    loaders = feed.combined.flattened
    if len(loaders) > 1 or (watch := watch_for_repeats(context, loaders[0])) is None:
        return batches
    found, batches = watch.look_ahead(batches)
    batches = itertools.islice(batches, 0, None, found.by_workers)
    if not found.by_ranks or not context.options.use_distributed_sampler:
        return batches
    if collects_by_rank():
        raise refusal(found, STREAM_CHOICES)
    ranks = context.strategy.distributed_sampler_kwargs
    return itertools.islice(batches, ranks["rank"], None, ranks["num_replicas"])


def aligned_batches(context: RunContext, feed: Feed, batches: Iterator[Any]) -> Iterator[Any]:
    """This rank's evaluation batches, followed by fillers if other ranks have more and need it to take part."""
    lengths = context.strategy.exchange(feed.length if _length_is_certain(feed) else None, "the start of an evaluation")
    if None in lengths or len(set(lengths)) > 1:
        return _with_fillers(context, batches, None if None in lengths else lengths)
    return batches


def _with_fillers(context: RunContext, batches: Iterator[Any], lengths: list[int] | None) -> Iterator[Any]:
    """Yield evaluation batches. If the first step used a collective, a rank that runs out repeats a batch.

    Otherwise the other ranks would hang in that collective. `is_filler_step` is set while a repeat is in use.
    """
    strategy, end = context.strategy, object()
    spare = None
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
        if step == 0 and not all(having):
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
