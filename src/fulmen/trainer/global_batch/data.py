"""The training data under `global_batch_size`. The counters are those of one process, on every rank."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch

from fulmen.data.combined import CombinedLoader
from fulmen.data.dealing import DealtFeed, borrowing_generators, seed_of, set_seed
from fulmen.data.feed import Item
from fulmen.metrics.isolation import leaving_no_trace
from fulmen.trainer.context import RunContext
from fulmen.trainer.global_batch.checks import batches_in_window
from fulmen.trainer.loops.training_data import TrainingData, refuse_other_dealing
from fulmen.trainer.profiling import time_fetches
from fulmen.trainer.progress import BATCH_END
from fulmen.utilities.exceptions import MisconfigurationException


class DealtData(TrainingData):
    feed: DealtFeed | None
    seed: int | None = None  # the run's, from which each batch gets its own

    def _make_feed(self, combined: CombinedLoader) -> DealtFeed:
        context, group = self.context, self.context.strategy.data_group
        window = context.settings.accumulate_grad_batches = batches_in_window(context, combined)
        if self.seed is None:
            self.seed = context.strategy.broadcast(int(os.environ.get("PL_GLOBAL_SEED", torch.initial_seed())))
        feed = DealtFeed(combined, window, group.rank, group.size)
        time_fetches(context, feed, "[_TrainingEpochLoop].train_dataloader_next")
        return feed

    def agreement(self, feed: Any) -> Rounds:
        return Rounds(self.context, feed)

    def begin_pass(self) -> None:
        if not self.pass_is_fresh:
            self._start_at(0)
        self.pass_is_fresh = False

    def _start_at(self, position: int, samplers: dict[str, Any] | None = None, repeats_last: bool = False) -> None:
        """All ranks draw the order that the first one does."""
        assert self.feed is not None and self.seed is not None
        self.feed.seed = self.seed
        samplers = self.context.strategy.broadcast(self.feed.samplers_state()) if samplers is None else samplers
        self.feed.start_at(position, samplers, repeats_last)

    def state_dict(self, refetch: bool) -> dict[str, Any] | None:
        if (feed := self.feed) is None:
            return None
        between = feed.at_start if self.pass_is_fresh else feed.samplers_state()  # a fresh pass is begun again
        dealt = {"seed": self.seed, "at_start": feed.at_start, "between_passes": between}
        sizes = {"length": self.length, "window": feed.window}
        return {"dealt": dealt | sizes, "loaded_at": self.loaded_at, "refetch": refetch}

    def load_state_dict(self, ranks: list[dict[str, Any]], mid_epoch: bool) -> tuple[Item | None, list[str]]:
        feed, progress, saved = self.feed, self.context.progress, ranks[0].get("dealt")
        assert feed is not None
        self.loaded_at, self.pass_is_fresh = ranks[0]["loaded_at"], False
        if saved is None:
            return None, refuse_other_dealing(mid_epoch)
        self.seed = saved["seed"]
        changed = (saved["length"], saved["window"]) != (self.length, feed.window)
        inexact = ["the batches in an epoch or in an update have changed"] * changed
        if not mid_epoch:
            feed.randomness.restore_owned(saved["between_passes"])
            return None, inexact
        for_hooks = ranks[0]["refetch"] and progress.phase == BATCH_END
        self._start_at(progress.batch, saved["at_start"], for_hooks)
        with borrowing_generators():
            held = next(feed) if for_hooks else None
        return held, inexact

    def skip_to(self, batch: int) -> bool:
        self._start_at(batch)
        self.pass_is_fresh = False
        return self.feed is None or self.feed.done


class Rounds:
    """Takes the place of `TrainingAgreement`. A batch is moved and trained on under a seed of its own."""

    def __init__(self, context: RunContext, feed: DealtFeed) -> None:
        self.context, self.feed, self.ended = context, feed, feed.done
        self._step = contextlib.ExitStack()

    def next_batch(self) -> Any:
        context, feed = self.context, self.feed
        if context.settings.accumulate_grad_batches != feed.window:
            raise MisconfigurationException(
                "global_batch_size sets accumulate_grad_batches, and a callback has changed that. Use one of the two."
            )
        self._step.enter_context(borrowing_generators(context.strategy.root_device))
        batch, number, _ = next(feed)
        if batch is None:
            raise MisconfigurationException("Under global_batch_size, the training loader must not give None.")
        set_seed(seed_of(feed.seed, feed.epoch, "step", number=number), context.strategy.root_device)
        context.round, self.ended = feed.round, feed.done
        if feed.round.is_filler:
            context.is_filler_step = context.strategy.adds_no_gradient = True
            if (store := context.reports.store) is not None:
                store.is_filler = True
            self._step.enter_context(leaving_no_trace(context.hooks.module, []))
        return batch

    def end_step(self) -> None:
        self._step.close()
        self.context.strategy.adds_no_gradient = False

    def end_batch(self) -> None:
        self.context.is_filler_step = False
        if (store := self.context.reports.store) is not None:
            store.is_filler = False
