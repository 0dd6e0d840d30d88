"""The training loaders of a fit: asking for them, beginning their passes, and returning to a position in them."""

from __future__ import annotations

import math
import os
from typing import Any

from fulmen.callbacks import Checkpoint
from fulmen.data.combined import CombinedLoader
from fulmen.data.feed import Item, ResumableFeed
from fulmen.data.sizes import sized_len
from fulmen.data.stream import carried_over
from fulmen.trainer.context import RunContext
from fulmen.trainer.loops.alignment import TrainingAgreement, common_length
from fulmen.trainer.loops.sources import STREAM_CHOICES, DataSource, LoadedAt, wants_iterator, watch_for_repeats
from fulmen.trainer.profiling import time_fetches
from fulmen.trainer.step.side_stream import SideStreamCopy
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.overrides import is_overridden, may_use_batch
from fulmen.utilities.seed import rng_state


class TrainingData:
    """`trainer.fit_loop.data`. A pass is one iteration over the loaders, which usually makes one epoch."""

    def __init__(self, context: RunContext, source: DataSource | None = None) -> None:
        self.context = context
        self.source = source or DataSource(None, "train_dataloader")
        self.combined: CombinedLoader | None = None  # set to None to have the loaders asked for again
        self.feed: ResumableFeed | None = None
        self.length: Any = math.inf  # the batches in this epoch, on every rank
        self.full_length: Any = math.inf  # differs from `length` in an epoch that resuming has shared out anew
        self.loaded_at: LoadedAt | None = None
        self.pass_is_fresh = False  # whether a pass has begun ahead of its epoch, which must then not begin another

    def load(self, iterate: bool) -> None:
        """Ask for the loaders, unless we have them and no reload is due."""
        context, settings, epoch = self.context, self.context.settings, self.context.progress.epoch
        if self.combined is not None and self.loaded_at is not None:
            every = settings.reload_dataloaders_every_n_epochs
            if not every or epoch - self.loaded_at["epoch"] < every:
                return
        if settings.limit_train_batches == 0 or not is_overridden("training_step", context.hooks.module):
            return
        if context.loads_in_own_way("train"):
            return
        previous = self.feed
        if previous is not None:
            previous.close()
        self.loaded_at = {"epoch": epoch, "random": rng_state(devices=False)}
        combined = self.source.load(context, context.options.train_loaders_mode)
        if combined.mode == "sequential":
            self.length = combined._length()
            raise ValueError(
                "Training cannot use CombinedLoader(mode='sequential'). Use a ConcatDataset, or another mode."
            )
        self.combined, self.feed = combined, self._make_feed(combined)
        if previous is not None:
            self.feed.streams = carried_over(previous.streams, self.feed.streams)
        self.full_length = common_length(context, self.feed.length)
        self._set_length(self.full_length)
        if iterate and context.dialect.iterates_on_load:
            self.begin_pass_early(epoch, is_used=epoch == 0)

    def _make_feed(self, combined: CombinedLoader) -> ResumableFeed:
        context, device = self.context, self.context.strategy.root_device
        own_fetching = wants_iterator(context.hooks.module.training_step)
        asked = os.environ.get("PL_INTER_BATCH_PARALLELISM") == "1"
        if asked and device.type != "cuda":
            raise MisconfigurationException(
                f"PL_INTER_BATCH_PARALLELISM=1 needs a CUDA device, not {device}. Unset it."
            )
        copies = asked and not own_fetching and not context.hooks.has_transfer_hooks()
        looks_ahead = False if own_fetching else True if copies else None
        feed = ResumableFeed(combined, looks_ahead, context.options.replay_data)
        for stream in feed.streams if self.feed is None else ():  # a reload brings the same kind of stream
            watch = watch_for_repeats(context, stream.loader)
            stream.watch = None if watch is None else (watch, STREAM_CHOICES)
        loop_name = "TrainingEpochLoop" if context.dialect.nested_loop_state else "_TrainingEpochLoop"
        time_fetches(context, feed, f"[{loop_name}].train_dataloader_next")
        feed.copy_ahead = SideStreamCopy(device) if copies else None
        return feed

    def _set_length(self, batches: Any) -> None:
        """Set the epoch's number of batches, and the validation interval that depends on it."""
        settings, self.length = self.context.settings, batches
        interval = settings.val_check_interval
        if self.context.options.validation_seconds is not None or batches == 0:
            settings.val_check_batch = None
        elif isinstance(interval, int):
            if interval > batches and settings.check_val_every_n_epoch is not None and settings.limit_val_batches:
                raise ValueError(
                    f"val_check_interval={interval} is more than the {batches} batches of an epoch. Lower it, or set"
                    " check_val_every_n_epoch=None to count batches across epochs."
                )
            settings.val_check_batch = interval
        elif batches == math.inf and interval != 1.0:
            raise MisconfigurationException(
                f"val_check_interval={interval} is a share of a loader that has no length. Pass an int."
            )
        else:
            settings.val_check_batch = batches if batches == math.inf else max(1, int(batches * interval))

    def refuse_if_empty(self, has_run: bool) -> None:
        """Raise if the loaders have no length, or if an epoch `has_run` and found no batch in them."""
        if self.combined is None or not self.context.settings.limit_train_batches or not (has_run or self.length == 0):
            return
        loaders, epoch = self.combined.flattened, self.context.progress.epoch
        empty = [loader for loader in loaders if sized_len(loader) == 0]
        if any(getattr(loader, "drop_last", False) for loader in empty):
            why = "Its `drop_last` leaves out a batch that is not full. Lower the batch size, or turn that off."
        elif epoch and not empty:
            why = "It can be read only once, as a generator can. Pass a DataLoader, or set max_epochs=1."
        else:
            why = "Check its data set. To fit without training, set limit_train_batches=0."
        raise MisconfigurationException(f"A training loader is empty: it has no batch for epoch {epoch}. {why}")

    def agreement(self, feed: ResumableFeed) -> Any:
        """What keeps the ranks in step for an epoch, if the data needs anything."""
        return TrainingAgreement.if_needed(self.context, feed)

    def close(self) -> None:
        if self.feed is not None:
            self.feed.close()
            self.feed.combined.reset()

    # Passes

    def set_epoch(self, epoch: int) -> None:
        if self.feed is not None:
            self.feed.set_epoch(epoch)

    def begin_pass(self) -> None:
        """Begin the epoch's pass, unless that has been done ahead of time."""
        assert self.feed is not None
        if not self.pass_is_fresh:
            self.feed.keeps_marks = self._may_refetch()
            self.feed.start()
            if self.length != self.full_length:
                self._set_length(self.full_length)
        self.pass_is_fresh = False

    def begin_pass_early(self, epoch: int, is_used: bool) -> None:
        """Begin a pass where Lightning does, since that draws random numbers. It may never be read from."""
        self.set_epoch(epoch)
        self.pass_is_fresh = False
        self.begin_pass()
        self.pass_is_fresh = is_used

    def _may_refetch(self) -> bool:
        """Whether a checkpoint may be saved in `on_train_batch_end`, ahead of a hook that is given the batch.

        A run that resumes from it has to fetch that batch again, so the feed must note its state before each fetch.
        """
        may_have_saved = False
        for callback in self.context.settings.callbacks:
            is_saver, is_users = isinstance(callback, Checkpoint), may_use_batch(callback)
            if may_have_saved and is_saver and is_users:
                return True
            may_have_saved = may_have_saved or is_users
        return may_have_saved and may_use_batch(self.context.hooks.module)

    # Resuming

    def state_dict(self, refetch: bool) -> dict[str, Any] | None:
        """This rank's position. With `refetch`, that from before the latest batch."""
        if self.feed is None:
            return None
        return {
            "feed": self.feed.state_dict(max(self.feed.fetched - refetch, 0)),
            "loaded_at": self.loaded_at,
            "pass_is_fresh": self.pass_is_fresh,
            "refetch": refetch,
        }

    def load_state_dict(self, ranks: list[dict[str, Any]], mid_epoch: bool) -> tuple[Item | None, list[str]]:
        """Restore from every rank's `state_dict`.

        Returns the batch that had to be fetched again, if any, and the reasons why the position is not exact.
        """
        feed, strategy = self.feed, self.context.strategy
        assert feed is not None
        state = ranks[strategy.global_rank % len(ranks)]
        if "dealt" in state:
            return None, refuse_other_dealing(mid_epoch)
        self.loaded_at, self.pass_is_fresh = state["loaded_at"], state["pass_is_fresh"]
        feed.keeps_marks = self._may_refetch()
        # A data module may have put its data at the next epoch already, and then cannot give the last one again.
        is_left_alone = all(it.program_has_state for it in feed.streams) and all(map(_has_read_all, ranks))
        within_pass = (mid_epoch and not (is_left_alone and self.context.progress.is_last_batch)) or self.pass_is_fresh
        feeds = [rank["feed"] for rank in ranks]
        feed.seek(feeds, strategy.global_rank, strategy.world_size, within_pass, state["refetch"])
        refetched = next(feed, None) if state["refetch"] else None
        feed.end_seek()
        if mid_epoch and feed.length != feed._full_length:
            self._set_length(common_length(self.context, feed.length))
        is_replanned = mid_epoch and (len(ranks) != strategy.world_size or feed.length != feed._full_length)
        if is_replanned and strategy.reduce_boolean_decision(feed.done):
            self.context.progress.is_last_batch = True
        return refetched, feed.inexact

    def skip_to(self, batch: int) -> bool:
        """Read from the start, but number the batches from `batch`, as Lightning resumes. True if none is left."""
        assert self.feed is not None
        self.feed.skip_to(batch, begun=self.pass_is_fresh)
        self.pass_is_fresh = False
        return self.feed.done


def _has_read_all(state: dict[str, Any]) -> bool:
    feed = state["feed"]
    is_at_end = feed["fetched"] == feed.get("full_length") or all(it["finished"] for it in feed["streams"])
    return is_at_end and not state["refetch"]


def refuse_other_dealing(mid_epoch: bool) -> list[str]:
    """`global_batch_size` has been turned on or off since the checkpoint. Returns that as a reason, between epochs."""
    if mid_epoch:
        raise MisconfigurationException(
            "global_batch_size cannot be turned on or off in the middle of an epoch, since it changes the order of the"
            " data. Resume from the end of an epoch, or set it as the saved run had it."
        )
    return ["global_batch_size was turned on or off"]


def training_data_for(context: RunContext, source: DataSource | None = None) -> TrainingData:
    if context.options.global_batch_size is None:
        return TrainingData(context, source)
    from fulmen.trainer.global_batch.data import DealtData

    return DealtData(context, source)
