"""The loop over epochs."""

from __future__ import annotations

import math
import os
import time
from typing import TYPE_CHECKING, Any

from fulmen.callbacks import Checkpoint, EarlyStopping
from fulmen.data.combined import CombinedLoader
from fulmen.data.feed import ResumableFeed
from fulmen.data.side_stream import SideStreamCopy
from fulmen.data.stream import carried_over
from fulmen.trainer import preemption
from fulmen.trainer.flags import check_maximum
from fulmen.trainer.loops.alignment import shortest_length
from fulmen.trainer.loops.base import Loop
from fulmen.trainer.loops.epoch import TrainingEpochLoop
from fulmen.trainer.loops.sources import DataSource, has_transfer_hooks, wants_iterator
from fulmen.trainer.profiling import time_fetches
from fulmen.trainer.progress import BATCH, EPOCH_END, EPOCH_START, ProgressView
from fulmen.trainer.resuming import position, resume
from fulmen.trainer.states import RunningStage
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.overrides import is_overridden, may_read_argument
from fulmen.utilities.rank_zero import rank_zero_info
from fulmen.utilities.seed import rng_state

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


class FitLoop(Loop):
    """`trainer.fit_loop`. Its `advance` runs one epoch."""

    split_idx = 0  # of truncated backpropagation through time
    running_loss: Any = None  # these two are kept by `fulmen.legacy`
    _skip_backward = False

    def __init__(self, min_epochs: int | None = 0, max_epochs: int | None = None) -> None:
        self.min_epochs, self.max_epochs = min_epochs, max_epochs
        self.epoch_loop = TrainingEpochLoop()
        self.max_batches: Any = math.inf
        self.resuming: resume.Resume | None = None
        self.stopped_at: dict[str, Any] | None = None  # the position from which a longer run would have gone on
        self._data_source = DataSource(None, "train_dataloader")
        self._combined_loader: CombinedLoader | None = None
        self._feed: ResumableFeed | None = None
        self._loaded_at: tuple[int, dict[str, Any]] | None = None  # the epoch and the random state
        self._validates = False
        self._pass_is_fresh = False
        self._baseline: dict[str, Any] = {}

    def attach(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.epoch_loop.attach(trainer)

    def run(self) -> None:
        """Train until a limit is reached."""
        resuming = self.resuming
        if resuming is not None:
            resuming.load_data()
        self.setup_data()
        if self.skip and not (resuming is not None and resuming.has_work):
            if resuming is not None:
                resuming.close_finished_run()
            self._tell_why_done()
            return
        self.reset()
        self.on_run_start()
        if resuming is not None:
            resuming.enter()
        while self.progress.phase != EPOCH_START or not self.done:
            try:
                self.on_advance_start()
                self.advance()
                self.on_advance_end()
            except StopIteration:
                break
        self.note_stop()
        self.on_run_end()
        self._tell_why_done()

    def on_run_start(self) -> None:
        """Load the validation data, and call `on_train_start`."""
        trainer, epoch_loop = self.trainer, self.epoch_loop
        self._validates, self.stopped_at = trainer.enable_validation, None
        if epoch_loop._should_check_val_epoch() and epoch_loop.val_loop._combined_loader is None:
            trainer.state.stage = RunningStage.VALIDATING
            epoch_loop.val_loop.setup_data()
            trainer.state.stage = RunningStage.TRAINING
        trainer._use_store(epoch_loop.store)
        epoch_loop._last_validation_time = time.monotonic()
        trainer._hooks.on_all("on_train_start")
        trainer._hooks.on(trainer.strategy, "on_train_start")
        self._baseline = position.settings(trainer)

    def on_advance_start(self) -> None:
        """Reload the data if that is due, and begin the epoch."""
        trainer, progress = self.trainer, self.progress
        if progress.phase != EPOCH_START:  # resumed within the epoch
            return
        self.setup_data()
        assert self._feed is not None
        self._feed.set_epoch(progress.epoch)
        progress.batch, progress.is_last_batch = 0, False
        trainer._hooks.notify("on_train_epoch_start")
        if not self._pass_is_fresh:
            self.begin_pass()
        progress.phase, self._pass_is_fresh = BATCH, False

    def advance(self) -> None:
        """Run the epoch's batches."""
        if self.progress.phase != EPOCH_END:
            assert self._feed is not None
            self.epoch_loop.run(self._feed)

    def on_advance_end(self) -> None:
        """Call the hooks that end an epoch, step the plateau schedulers, and log the epoch's metrics."""
        trainer, progress, store = self.trainer, self.progress, self.epoch_loop.store
        hooks, reports, module = trainer._hooks, trainer._reports, trainer.lightning_module
        if progress.phase != EPOCH_END and self.epoch_loop.done and not progress.is_last_batch:
            self.note_stop()
        reports.end_steps(store)
        if progress.phase != EPOCH_END and self.epoch_loop.listener is not None:
            self.epoch_loop.listener.end_epoch()
        if progress.phase != EPOCH_END:
            progress.phase, progress.row_logged = EPOCH_END, False

        monitors = [it for it in trainer.callbacks if isinstance(it, (Checkpoint, EarlyStopping))]
        others = [it for it in trainer.callbacks if not isinstance(it, (Checkpoint, EarlyStopping))]
        settle = _Settle() if store.distributed else None
        if trainer.dialect.monitors_run_last:
            order = [*others, module, settle, *monitors]
        else:
            order = [settle, *trainer.callbacks, module, settle]
        hooks.notify("on_train_epoch_end", order=[listener for listener in order if listener is not None])

        if progress.is_last_batch:
            self.epoch_loop.optimization.step_schedulers("epoch", plateau=True)
        self.log_epoch()
        store.reset()
        progress.epoch, progress.phase, self.restarting = progress.epoch + 1, EPOCH_START, False
        preemption.agree_between_epochs(trainer)

    def log_epoch(self) -> None:
        """Write the epoch's row, at the number of its last step."""
        progress, reports = self.progress, self.trainer._reports
        row = reports.publish()
        if not progress.row_logged:
            progress.row_logged = True
            reports.write(row, default_step=progress.logger_step - 1)
            reports.flush()

    def on_run_end(self) -> None:
        """Call `on_train_end`."""
        self.trainer._hooks.on_all("on_train_end")
        self.trainer._hooks.on(self.trainer.strategy, "on_train_end")

    def note_stop(self) -> None:
        """Keep the position at which training stops, for checkpoints that are saved after it."""
        if self.stopped_at is None and not self.trainer.fast_dev_run:
            self.stopped_at = position.capture(self.trainer, stopping=True)

    # Data

    def setup_data(self, iterate: bool = True) -> None:
        """Ask for the training data, unless we have it and no reload is due."""
        trainer, epoch = self.trainer, self.progress.epoch
        if self._combined_loader is not None and self._loaded_at is not None:
            every = trainer.reload_dataloaders_every_n_epochs
            if not every or epoch - self._loaded_at[0] < every:
                return
        if trainer.limit_train_batches == 0 or not is_overridden("training_step", trainer.lightning_module):
            return
        previous = self._feed
        if previous is not None:
            previous.close()
        self._loaded_at = (epoch, rng_state(devices=False))
        combined = self._data_source.load(trainer, trainer._combine_train_loaders)
        if combined.mode == "sequential":
            raise ValueError(
                "Training cannot use CombinedLoader(mode='sequential'). Use a ConcatDataset, or another mode."
            )
        self._combined_loader = combined
        self._feed = self._make_feed(combined)
        if previous is not None:
            self._feed.streams = carried_over(previous.streams, self._feed.streams)
        self._full_length = shortest_length(trainer, self._feed.length)
        self.set_length(self._full_length)
        if iterate and trainer.dialect.iterates_on_load:
            self._feed.set_epoch(epoch)
            self.begin_pass()
            self._pass_is_fresh = epoch == 0

    def _make_feed(self, combined: CombinedLoader) -> ResumableFeed:
        trainer, device = self.trainer, self.trainer.strategy.root_device
        own_fetching = wants_iterator(trainer.lightning_module.training_step)
        asked = os.environ.get("PL_INTER_BATCH_PARALLELISM") == "1"
        if asked and device.type != "cuda":
            raise MisconfigurationException(
                f"PL_INTER_BATCH_PARALLELISM=1 needs a CUDA device, not {device}. Unset it."
            )
        copies = asked and not own_fetching and not has_transfer_hooks(trainer)
        looks_ahead = False if own_fetching else True if copies else None
        feed = ResumableFeed(combined, looks_ahead, trainer._replay_data)
        time_fetches(trainer, feed, "[_TrainingEpochLoop].train_dataloader_next")
        feed.copy_ahead = SideStreamCopy(device) if copies else None
        return feed

    def needs_marks(self) -> bool:
        """Whether a hook that runs after a checkpoint is saved looks at the batch, which resuming must then refetch."""
        module, savers = self.trainer.lightning_module, self.trainer.checkpoint_callbacks
        listeners = [(module, 1), *((callback, 3) for callback in savers[1:])] if savers else []
        hook = "on_train_batch_end"
        return any(is_overridden(hook, it) and may_read_argument(getattr(it, hook), at) for it, at in listeners)

    def begin_pass(self) -> None:
        assert self._feed is not None
        self._feed.keeps_marks = self.needs_marks()
        self._feed.start()
        if self.max_batches != self._full_length:  # the last pass was shared out anew on resuming
            self.set_length(self._full_length)

    def set_length(self, batches: Any) -> None:
        """Set the epoch's number of batches, and the validation interval that depends on it."""
        trainer, self.max_batches = self.trainer, batches
        interval = trainer.val_check_interval
        if trainer._val_check_time_interval is not None or batches == 0:
            trainer.val_check_batch = None
        elif isinstance(interval, int):
            if interval > batches and trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches:
                raise ValueError(
                    f"val_check_interval={interval} is more than the {batches} batches of an epoch. Lower it, or set"
                    " check_val_every_n_epoch=None to count batches across epochs."
                )
            trainer.val_check_batch = interval
        elif batches == math.inf and interval != 1.0:
            raise MisconfigurationException(
                f"val_check_interval={interval} is a share of a loader that has no length. Pass an int."
            )
        else:
            trainer.val_check_batch = batches if batches == math.inf else max(1, int(batches * interval))

    def teardown(self) -> None:
        if self._feed is not None:
            self._feed.close()
            self._feed.combined.reset()
        self.resuming = None
        self.epoch_loop.teardown()

    # Limits

    @property
    def _can_stop_early(self) -> bool:
        progress = self.progress
        return progress.epoch >= (self.min_epochs or 0) and progress.global_step >= (self.min_steps or 0)

    def _reason_to_stop(self) -> str | None:
        progress = self.progress
        if self.max_batches == 0:
            return "there are no training batches"
        if self.max_steps != -1 and progress.global_step >= self.max_steps:
            return f"max_steps={self.max_steps} is reached"
        if self.max_epochs is not None and -1 != self.max_epochs <= progress.epoch:
            return f"max_epochs={self.max_epochs} is reached"
        return "a stop was requested" if self.trainer.should_stop and self._can_stop_early else None

    def _tell_why_done(self) -> None:
        rank_zero_info(f"Training ends: {self._reason_to_stop() or 'no batches are left to train on'}.")

    @property
    def done(self) -> bool:
        """Whether there are no batches, a maximum is reached, or a stop was requested and the minimums are met."""
        return self._reason_to_stop() is not None

    @property
    def skip(self) -> bool:
        """Whether `run` would do nothing."""
        return self.done or self.trainer.limit_train_batches == 0

    @property
    def max_epochs(self) -> int | None:
        """The most epochs to train, or -1 for no limit."""
        return self._max_epochs

    @max_epochs.setter
    def max_epochs(self, value: int | None) -> None:
        check_maximum("max_epochs", value)
        self._max_epochs = value

    @property
    def max_steps(self) -> int:
        """The most optimizer steps to take, or -1 for no limit."""
        return self.epoch_loop.max_steps

    @max_steps.setter
    def max_steps(self, value: int) -> None:
        check_maximum("max_steps", value)
        self.epoch_loop.max_steps = value

    @property
    def min_steps(self) -> int | None:
        """The optimizer steps to take before a request to stop is heeded."""
        return self.epoch_loop.min_steps

    @min_steps.setter
    def min_steps(self, value: int | None) -> None:
        self.epoch_loop.min_steps = value

    # Lightning's names

    def connect(self, epoch_loop: TrainingEpochLoop) -> None:
        """Swap in a subclass of `TrainingEpochLoop`."""
        self.epoch_loop = epoch_loop
        if "trainer" in vars(self):
            epoch_loop.attach(self.trainer)

    def replace(self, epoch_loop: TrainingEpochLoop | type[TrainingEpochLoop]) -> None:
        """`connect`, but a class is built with the limits of the loop that it replaces."""
        self.connect(epoch_loop(self.min_steps, self.max_steps) if isinstance(epoch_loop, type) else epoch_loop)

    @property
    def epoch_progress(self) -> ProgressView:
        """The epoch counts, under Lightning's names."""
        return ProgressView(self.progress, "epoch", "epoch")

    @property
    def batch_idx(self) -> int:
        """The index of the latest batch within its epoch."""
        return self.epoch_loop.batch_idx

    @property
    def total_batch_idx(self) -> int:
        """The index of the latest batch within the fit."""
        return self.epoch_loop.total_batch_idx

    @property
    def prefetch_batches(self) -> int:
        """How many batches are fetched ahead of the one in use."""
        return int(self.max_batches == math.inf if self._feed is None else self._feed.looks_ahead)

    def _should_accumulate(self) -> bool:
        return self.epoch_loop._should_accumulate()


class _Settle:
    """Stands among the listeners of `on_train_epoch_end`, to combine what those before it logged on each rank."""

    always_listens = True

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        trainer._reports.settle(trainer.fit_loop.epoch_loop.store)
