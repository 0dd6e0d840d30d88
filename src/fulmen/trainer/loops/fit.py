"""The loop over epochs."""

from __future__ import annotations

import dataclasses
import math
import time
from typing import TYPE_CHECKING, Any

from fulmen.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint
from fulmen.core.schedules import cover_new_groups
from fulmen.data.rounds import Round
from fulmen.metrics.isolation import TRAINING, note_stage
from fulmen.metrics.objects import metric_objects
from fulmen.metrics.reports import Reports
from fulmen.metrics.store import MetricStore
from fulmen.trainer.checkpoints import loop_state, snapshots
from fulmen.trainer.checkpoints.position import capture
from fulmen.trainer.checkpoints.resume import Resume
from fulmen.trainer.flags import check_maximum
from fulmen.trainer.insight.mistakes import check_training_start
from fulmen.trainer.loops import last_step
from fulmen.trainer.loops.base import Loop, built_like, may_take_trainer, view_of
from fulmen.trainer.loops.epoch import TrainingEpochLoop
from fulmen.trainer.loops.switches import Switches
from fulmen.trainer.loops.training_data import training_data_for
from fulmen.trainer.progress import BATCH, EPOCH_END, EPOCH_START, ProgressView
from fulmen.trainer.states import RunningStage
from fulmen.trainer.step.intervals import settle_intervals
from fulmen.trainer.stopping import preemption
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_NO_STEP_COUNTED = (
    "An epoch has ended with `global_step` at 0, so `every_n_train_steps` and `max_steps` never come. In manual"
    " optimization, step the optimizers that `self.optimizers()` returns: only their steps are counted."
)


class _EpochLoopSlot:
    """An attribute that hands the Trainer to the loop that is assigned to it. It is read as any other is."""

    def __set__(self, fit_loop: FitLoop, loop: TrainingEpochLoop) -> None:
        vars(fit_loop)["epoch_loop"] = loop
        if "context" in vars(fit_loop) and vars(loop).get("context") is not fit_loop.context:
            loop.attach(fit_loop.trainer)


class FitLoop(Loop):
    """`trainer.fit_loop`. Its `advance` runs one epoch."""

    split_idx = 0  # of truncated backpropagation through time
    running_loss: Any = None  # this and `split_idx` are kept by `fulmen.legacy`
    validates = False  # `trainer.enable_validation`, which is too slow to work out for each batch
    _loaded: dict[str, Any] | None = None  # what `load_state_dict` was given, until the next `run`
    _has_just_resumed = False  # a loader's own state may then put it at the end of its data
    is_training = False  # from `on_train_start` until just before `on_train_end`
    preempted: str | None = None  # the signal's flag, once all ranks know that they must save and exit
    epoch_loop: TrainingEpochLoop
    if not TYPE_CHECKING:
        epoch_loop = _EpochLoopSlot()

    @may_take_trainer
    def __init__(self, min_epochs: int | None = 0, max_epochs: int | None = None) -> None:
        self.min_epochs, self.max_epochs = min_epochs, max_epochs
        self.epoch_loop = TrainingEpochLoop()
        self.resuming: Resume | None = None
        self.stopped_at: dict[str, Any] | None = None  # the position from which a longer run would have gone on

    def attach(self, trainer: Trainer) -> None:
        is_new = getattr(self, "trainer", None) is not trainer or "data" not in vars(self)
        super().attach(trainer)
        if is_new:
            self.data, self.switches = training_data_for(self.context), Switches(self.context)
        self.epoch_loop.attach(trainer)

    def run(self) -> None:
        """Train until a limit is reached."""
        if self._loaded is not None and self.resuming is None:
            record = {"loops": {"fit_loop": self._loaded}, "global_step": self.progress.global_step}
            self.resuming = Resume(self, loop_state.read_progress(record, self.trainer))
        resuming, self._loaded = self.resuming, None
        self._has_just_resumed = resuming is not None
        if resuming is not None:
            resuming.load_data()
        self.setup_data()
        if 0 not in (self.max_epochs, self.max_steps):
            self.data.refuse_if_empty(has_run=False)
        owes_end = resuming is not None and resuming.state and last_step.end_is_unsaved(self.trainer)
        if self.skip and not (owes_end or (resuming is not None and resuming.has_work)):
            if resuming is not None:
                resuming.close_finished_run()
                last_step.end_on_average(self.trainer, resuming)
            self._tell_why_done()
            return
        self.reset()
        self.is_training = True
        self.on_run_start()
        if resuming is not None:
            resuming.enter()
            self._cover_new_groups()
        batches_before = self.progress.total_batches - (self.progress.phase != EPOCH_START)
        while self.progress.phase != EPOCH_START or not self.done:
            try:
                self.on_advance_start()
                self.advance()
                self.on_advance_end()
            except StopIteration:
                break
            except snapshots.GoBack as request:
                snapshots.go_back(self.trainer, request)
        self.note_stop()
        if self.context.options.validate_at_end and self.progress.total_batches > batches_before:
            last_step.validate_after_epochs(self)
        self.epoch_loop.monitor.end_training()
        note_stage(metric_objects(self.trainer.lightning_module).values(), TRAINING)
        last_step.save_end(self)
        self.is_training = False
        with last_step.saving_changed_weights(self.trainer):
            self.on_run_end()
        self._tell_why_done()

    def on_run_start(self) -> None:
        """Load the validation data, and call `on_train_start`."""
        trainer, epoch_loop = self.trainer, self.epoch_loop
        self.validates, self.stopped_at = trainer.enable_validation, None
        if epoch_loop._should_check_val_epoch() and epoch_loop.val_loop._combined_loader is None:
            trainer.state.stage = RunningStage.VALIDATING
            epoch_loop.val_loop.setup_data()
            trainer.state.stage = RunningStage.TRAINING
        options = self.context.options
        watchers: list[Any] = [*trainer.callbacks, *trainer.lr_scheduler_configs]
        epoch_loop.store.pools_training = options.weighted_loss or options.global_batch_size is not None
        epoch_loop.store.monitored = [it.monitor for it in watchers if isinstance(getattr(it, "monitor", None), str)]
        self.context.log_to(epoch_loop.store)
        settle_intervals(self.context, self.max_batches, self.max_epochs, self.max_steps)
        epoch_loop.monitor.begin_training()
        epoch_loop.validated_at = time.monotonic()
        self.context.hooks.on_all("on_train_start")
        self.context.hooks.on(trainer.strategy, "on_train_start")
        self.switches.note_start()
        check_training_start(self.context, self.max_batches)

    def on_advance_start(self) -> None:
        """Reload the data if that is due, and begin the epoch."""
        progress = self.progress
        if progress.phase != EPOCH_START:  # resumed within the epoch
            return
        self.setup_data()
        self.data.refuse_if_empty(has_run=False)
        if not self.data.pass_is_fresh:
            self.data.set_epoch(progress.epoch)
        progress.batch, progress.is_last_batch = 0, False
        tallies = self.context.tallies
        tallies.steps_before_epoch, tallies.scheduler_steps_before_epoch = progress.global_step, tallies.scheduler_steps
        self.epoch_loop.val_loop.begin_epoch()
        self.context.hooks.notify("on_train_epoch_start")
        self._cover_new_groups()
        with self.context.stopwatch.running("data"):
            self.data.begin_pass()
        progress.phase = BATCH

    def _cover_new_groups(self) -> None:
        cover_new_groups([config.scheduler for config in self.context.strategy.lr_scheduler_configs])

    def advance(self) -> None:
        """Run the epoch's batches."""
        if self.progress.phase != EPOCH_END:
            assert self.data.feed is not None
            self.epoch_loop.run(self.data.feed)
            is_used_up, self._has_just_resumed = self._has_just_resumed, False
            if not (self.progress.batch or is_used_up or self.done) and self.data.feed.done:
                self.data.refuse_if_empty(has_run=True)
            if self.context.options.validate_at_end and last_step.is_last_step(self):
                last_step.validate_last_step(self)
        else:  # resumed in the epoch's closing hooks, and so after any such validation
            self.epoch_loop.validated_after = self.progress.total_batches

    def on_advance_end(self) -> None:
        """Call the hooks that end an epoch, step the plateau schedulers, and log the epoch's metrics."""
        trainer, progress, store = self.trainer, self.progress, self.epoch_loop.store
        hooks, reports, module = self.context.hooks, self.context.reports, trainer.lightning_module
        if progress.phase != EPOCH_END and self.epoch_loop.done and not progress.is_last_batch:
            self.note_stop()
        reports.end_steps(store)
        if progress.phase != EPOCH_END and self.epoch_loop.listener is not None:
            self.epoch_loop.listener.end_epoch()
        if progress.phase != EPOCH_END:
            progress.phase, progress.row_logged = EPOCH_END, False

        monitors = [it for it in trainer.callbacks if isinstance(it, (Checkpoint, EarlyStopping))]
        others = [it for it in trainer.callbacks if not isinstance(it, (Checkpoint, EarlyStopping))]
        if not progress.global_step and not module.automatic_optimization and trainer.checkpoint_callbacks:
            rank_zero_warn(_NO_STEP_COUNTED)
        settle = _Settle(reports, store) if store.distributed else None
        if trainer.dialect.monitors_run_last:
            order = [*others, module, settle, *monitors]
        else:
            # One that ranks still comes last, or it would pair these weights with the score of the epoch before.
            ranking = [it for it in trainer.callbacks if isinstance(it, ModelCheckpoint) and it.monitor is not None]
            order = [settle, *(it for it in trainer.callbacks if it not in ranking), module, settle, *ranking]
        hooks.notify("on_train_epoch_end", order=[listener for listener in order if listener is not None])

        if progress.is_last_batch:
            self.epoch_loop.train_step.step_schedulers("epoch", plateau=True)
        self.update_train_epoch_metrics()
        store.reset()
        progress.epoch, progress.phase, self.restarting = progress.epoch + 1, EPOCH_START, False
        preemption.agree_between_epochs(trainer)

    def update_train_epoch_metrics(self) -> None:
        """Log the epoch's metrics at the number of its last step. DVCLive looks for this name on the stack."""
        progress, context = self.progress, self.context
        row = context.reports.publish()
        if not progress.row_logged:
            progress.row_logged = True
            context.note_scores(row)
            context.write_row(row, default_step=progress.logger_step - 1)
            context.flush_loggers()

    def on_run_end(self) -> None:
        """Call `on_train_end`."""
        self.context.hooks.on_all("on_train_end")
        self.context.hooks.on(self.trainer.strategy, "on_train_end")

    def validation_follows(self) -> bool:
        """Whether the latest batch will be validated before another is trained on."""
        is_last = self.context.options.validate_at_end and last_step.is_last_step(self)
        return self.validates and (is_last or self.epoch_loop._validation_is_scheduled())

    def expects_validation(self) -> bool:
        """At the end of an epoch: whether there has been a validation, or the limits and the data allow one."""
        trainer, epoch_loop = self.trainer, self.epoch_loop
        if not self.validates or epoch_loop.val_loop.has_run:
            return self.validates
        epochs = math.inf if self.max_epochs in (None, -1) else self.max_epochs
        if trainer.check_val_every_n_epoch is not None:  # one that was due and has not run had no data
            was_due = self.progress.is_last_batch and epoch_loop._should_check_val_epoch()
            return not was_due and trainer.check_val_every_n_epoch <= epochs
        steps = math.inf if self.max_steps == -1 else self.max_steps
        batches = min(epochs * self.max_batches, steps * trainer.accumulate_grad_batches)
        return not isinstance(trainer.val_check_batch, int) or trainer.val_check_batch <= batches

    def note_stop(self) -> None:
        """Keep the position at which training stops, for checkpoints that are saved after it."""
        if self.stopped_at is None and not self.trainer.fast_dev_run:
            self.stopped_at = capture(self, stopping=True)

    def setup_data(self, iterate: bool = True) -> None:
        """Ask for the training data, unless we have it and no reload is due."""
        self.data.load(iterate)

    def teardown(self) -> None:
        self.data.close()
        self.context.round, self.context.steered_by, self.context.leaves_out_next = Round(), None, None
        self.resuming, self.is_training = None, False
        self.epoch_loop.teardown()

    # Limits

    @property
    def _can_stop_early(self) -> bool:
        progress = self.progress
        has_minimum = progress.epoch >= (self.min_epochs or 0) and progress.global_step >= (self.min_steps or 0)
        return has_minimum or self.context.diverged

    def _reason_to_stop(self) -> str | None:
        progress = self.progress
        if self.context.diverged:
            return "the run has diverged"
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

    @property
    def max_batches(self) -> Any:
        """The batches in an epoch; infinite if unknown."""
        return self.data.length  # each batch asks, and a `view_of` would take longer

    @max_batches.setter
    def max_batches(self, length: Any) -> None:
        self.data.length = length

    _combined_loader = view_of("data.combined", writable=True)
    _data_source = view_of("data.source", writable=True)
    _skip_backward = view_of("epoch_loop.train_step.skips_backward", writable=True)

    def connect(self, epoch_loop: TrainingEpochLoop) -> None:
        """Swap in a subclass of `TrainingEpochLoop`."""
        self.epoch_loop = epoch_loop
        if "trainer" in vars(self):
            epoch_loop.attach(self.trainer)

    def replace(self, epoch_loop: TrainingEpochLoop | type[TrainingEpochLoop]) -> None:
        """`connect`, but keeping the old loop's parts. A class is built with the old loop's limits."""
        old, new = self.epoch_loop, built_like(self.epoch_loop, epoch_loop)
        new.connect(old.batch_loop, vars(old).get("val_loop"))
        self.connect(new)

    def state_dict(self) -> dict[str, Any]:
        """The counters in Lightning's layout, as under `["loops"]["fit_loop"]` in a checkpoint."""
        self._require_context()
        return loop_state.fit_state(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the counters from `state_dict`. The next fit goes on from there, as from a checkpoint of Lightning's."""
        self._require_context()
        loop_state.load_fit_state(self, state_dict)
        self._loaded = state_dict
        self.restarting = self.epoch_loop.restarting = self.epoch_loop.train_step.restarting = True

    def reset(self) -> None:
        """After `load_state_dict`, settle the counters of the batch or the epoch that was under way."""
        if self._loaded is not None:
            loop_state.settle(self.progress, redoes_batch=self.context.dialect.nested_loop_state)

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
        return int(self.max_batches == math.inf if self.data.feed is None else self.data.feed.looks_ahead)

    def _should_accumulate(self) -> bool:
        return self.epoch_loop._should_accumulate()


@dataclasses.dataclass(eq=False)
class _Settle:
    """Is called among the hooks of `on_train_epoch_end`, to combine over the ranks what earlier ones have logged."""

    reports: Reports
    store: MetricStore
    always_listens = True

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self.reports.settle(self.store)
