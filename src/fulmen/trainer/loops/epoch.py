"""One epoch of training, with the validations that fall inside it."""

from __future__ import annotations

import contextlib
import math
import time
from time import perf_counter
from typing import TYPE_CHECKING, Any

from fulmen.callbacks import ModelCheckpoint
from fulmen.data.feed import Item, ResumableFeed
from fulmen.data.stream import warn_inexact
from fulmen.metrics.store import MetricStore
from fulmen.metrics.sync import sync_step
from fulmen.names.members import Lent
from fulmen.trainer.flags import check_maximum
from fulmen.trainer.insight.monitor import DIVERGED, Monitor
from fulmen.trainer.loops.alignment import TrainingAgreement
from fulmen.trainer.loops.base import BatchLoop, Loop, built_like, may_take_trainer, view_of
from fulmen.trainer.loops.evaluation import EvaluationLoop, serve
from fulmen.trainer.loops.sources import StepIterator, wants_iterator
from fulmen.trainer.progress import BATCH, BATCH_END, STEP, VALIDATION, VALIDATION_END, ProgressView, scheduler_view
from fulmen.trainer.states import RunningStage, TrainerFn
from fulmen.trainer.step.assembly import assemble
from fulmen.trainer.step.outputs import LostOutputError
from fulmen.trainer.step.transfer import transfer_batch
from fulmen.trainer.step.update import TrainStep
from fulmen.trainer.stopping import preemption
from fulmen.utilities.overrides import accepts, is_overridden, may_use_batch
from fulmen.utilities.seed import isolate_rng

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


class TrainingEpochLoop(Loop):
    """`trainer.fit_loop.epoch_loop`. Its `advance` trains on one batch."""

    validated_at = 0.0  # on the monotonic clock
    validated_after = -1  # how many batches the fit had trained on then
    _savers_wait = False  # whether checkpoints are saved after the module's `on_train_batch_end`
    _step_method: Any = None  # the `training_step` whose signature was last looked at
    _iterator: StepIterator | None = None  # for a step that fetches its own batches
    _agreement: TrainingAgreement | None = None
    _asked_with: tuple[ResumableFeed, ...] = ()  # what `_should_check_val_fx` takes

    @may_take_trainer
    def __init__(self, min_steps: int | None = None, max_steps: int = -1) -> None:
        check_maximum("max_steps", max_steps)
        self.min_steps, self.max_steps = min_steps, max_steps
        self.store = MetricStore(training=True)
        self.outputs: Any = None  # of the batch whose end hooks are running
        self.held: Item | None = None  # a batch that resuming has fetched already

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        self.train_step, self.monitor = TrainStep(self.context, *assemble(self.context)), Monitor(self.context)
        if "val_loop" not in vars(self):
            self.val_loop = EvaluationLoop(trainer, TrainerFn.FITTING, verbose=False)
        serve(self.val_loop, trainer, TrainerFn.FITTING)

    def run(self, data_fetcher: ResumableFeed) -> None:
        """Train until the data ends or the fit should stop."""
        self.reset()
        self.on_run_start(data_fetcher)
        for_end = (data_fetcher,) if accepts(self.on_advance_end, 1) else ()  # a subclass for 1.9 takes no argument
        self._asked_with = (data_fetcher,) if accepts(self._should_check_val_fx, 1) else ()
        self.monitor.begin_epoch()
        self._savers_wait = is_overridden("on_train_batch_end", self.context.hooks.module) and bool(self._step_savers())
        if self.progress.phase != BATCH:
            self._finish_interrupted_batch(for_end)
        while not self.done:
            try:
                if self.context.leaves_out_next is not None and self.context.leaves_out_next():
                    self._leave_out_batch(data_fetcher)
                    continue
                self.on_advance_start(data_fetcher)
                self.advance(data_fetcher)
                self.on_advance_end(*for_end)
            except StopIteration:
                if self._agreement is not None:
                    self._agreement.end_batch()
                if data_fetcher.done if self._agreement is None else self._agreement.ended:
                    self._end_without_notice()
                break
            self.restarting = False
        self.progress.phase, self.restarting, self.train_step.restarting = BATCH, False, False
        self.monitor.check()
        self.on_run_end()

    def on_run_start(self, data_fetcher: ResumableFeed) -> None:
        """Runs before the epoch's first batch."""
        self._read_signature(data_fetcher)
        data = self.trainer.fit_loop.data
        self._agreement = data.agreement(data_fetcher) if self.fetches_batches else None
        self.store.planned_samples = data_fetcher.sample_counter()

    def _read_signature(self, feed: ResumableFeed) -> None:
        self._step_method = step = self.context.hooks.module.training_step
        self._takes_batch_idx = accepts(step, 2)
        self._iterator = StepIterator(feed, self.context.dialect.yields_bare_batches) if wants_iterator(step) else None

    def on_advance_start(self, data_fetcher: ResumableFeed | None = None) -> None:
        """Runs before each batch is fetched."""

    def advance(self, data_fetcher: ResumableFeed) -> None:
        """Fetch one batch and train on it."""
        context, train_step, iterator, monitor = self.context, self.train_step, self._iterator, self.monitor
        hooks, progress, strategy = context.hooks, context.progress, context.strategy
        if iterator is not None:
            batch, source, last = iterator.batch, iterator, False
        else:
            if self.held is not None:
                batch, self.held = self.held[0], None
            else:
                asked_at = perf_counter()
                batch = next(data_fetcher)[0] if self._agreement is None else self._agreement.next_batch()
                if progress.batch:  # an epoch's first batch also waits for the workers to start
                    monitor.waited += perf_counter() - asked_at
                else:
                    context.stopwatch.seconds["data"] += perf_counter() - asked_at
            last = data_fetcher.done if self._agreement is None else self._agreement.ended
            source = batch = transfer_batch(context, batch, 0)
        width, behind = context.round.width, context.round.behind
        progress.batch, progress.total_batches = progress.batch + width, progress.total_batches + width
        batch_idx = progress.batch - 1 - behind
        progress.phase = STEP
        progress.is_last_batch = last = last or progress.batch >= self.trainer.fit_loop.max_batches
        self.store.begin_batch(batch)

        shown_idx = batch_idx if iterator is None or iterator.bare else iterator.batch_idx
        step, outputs = progress.global_step, None
        if source is None:
            train_step.skip_batch()
        else:
            if hooks.on_all("on_train_batch_start", batch, shown_idx) == -1:
                self._skip_rest_of_epoch()
            strategy.on_train_batch_start(batch, batch_idx)
            if hooks.module.training_step != self._step_method:  # it has been patched
                self._read_signature(data_fetcher)
            outputs = train_step.train((source, batch_idx) if self._takes_batch_idx else (source,))
        if self._agreement is not None:
            self._agreement.end_step()
        monitor.note_batch(step, outputs)
        if iterator is not None:
            batch, progress.is_last_batch = iterator.batch, last or iterator.ends_epoch
        if strategy.lr_scheduler_configs:
            train_step.step_schedulers("step", plateau=False)
            if progress.is_last_batch:
                train_step.step_schedulers("epoch", plateau=False)
        if self.listener is not None:
            self.listener.collect(outputs)

        self.trainer.raised_flags = strategy.flags.poll(progress.total_batches)
        progress.phase, progress.row_logged = BATCH_END, False
        self._end_batch(outputs, batch)
        if context.is_filler_step and self._agreement is not None:
            self._agreement.end_batch()

    def _end_batch(self, outputs: Any, batch: Any) -> None:
        context, store = self.context, self.store
        progress = context.progress
        if store.unsynced:
            sync_step(store, context.strategy)
        self.outputs = outputs
        iterator = self._iterator
        shown_idx = (
            progress.batch - 1 - context.round.behind if iterator is None or iterator.bare else iterator.batch_idx
        )
        order = self._savers_last() if self._savers_wait else None
        context.hooks.notify("on_train_batch_end", outputs, batch, shown_idx, order=order)
        self.outputs = None
        if store.unsynced:
            sync_step(store, context.strategy)
        self.update_train_step_metrics()
        progress.phase = VALIDATION

    def _step_savers(self) -> list[ModelCheckpoint]:
        savers = [it for it in self.trainer.callbacks if isinstance(it, ModelCheckpoint) and it.saves_after_batches]
        return [it for it in savers if not may_use_batch(it)]

    def _savers_last(self) -> list[Any]:
        """A checkpoint that is saved ahead of a hook has to hold the step's outputs for it, which may be private."""
        savers = self._step_savers()
        return [*(it for it in self.trainer.callbacks if it not in savers), self.context.hooks.module, *savers]

    def fresh_metrics(self) -> set[str]:
        """The names that have been logged for the present weights, by the training or by a running validation."""
        names = {name for entry, shown, _ in self.store.values() for name in (shown, entry.name + entry.suffix)}
        validated = self.val_loop.store.entries.values() if self.trainer.validating else ()
        return names | {entry.name + fork + entry.suffix for entry in validated for fork in ("", "_epoch")}

    def update_train_step_metrics(self) -> None:
        """Send the step's metrics to the loggers, if they are due. DVCLive looks for this name on the stack."""
        trainer, context = self.trainer, self.context
        progress, every = context.progress, trainer.log_every_n_steps
        due = every and ((progress.logger_step + 1) % every == 0 or trainer.should_stop)
        if due and self.train_step.window.ends and trainer.loggers and not progress.row_logged:
            progress.row_logged = True
            context.write_row(context.reports.publish())

    def on_advance_end(self, data_fetcher: ResumableFeed | None = None) -> None:
        """Act on signals and requests to stop, and validate if that is due."""
        trainer = self.trainer
        fit_loop = trainer.fit_loop
        if trainer.raised_flags or fit_loop.preempted:
            if DIVERGED in trainer.raised_flags:
                self.monitor.end_fit()
            preemption.act_on_flags(trainer)
        if trainer.should_stop:
            preemption.agree_to_stop(trainer)
        if fit_loop.validates and self._should_check_val_fx(*self._asked_with):
            is_for_stop = self._validates_before_stop() and not self._validation_is_scheduled()
            if is_for_stop:
                fit_loop.note_stop()
            self._validate()
            if trainer.should_stop and not is_for_stop:
                preemption.agree_to_stop(trainer)
        self._count_batch()

    def _count_batch(self) -> None:
        context = self.context
        if self.train_step.window.ends:
            if context.strategy.lr_scheduler_configs:
                self.train_step.step_schedulers("step", plateau=True)
            context.progress.logger_step += 1
        context.progress.phase = BATCH

    def on_run_end(self) -> None:
        """Runs after the epoch's last batch."""

    @property
    def done(self) -> bool:
        """Whether the epoch is over."""
        progress = self.context.progress
        if progress.is_last_batch or (self.max_steps != -1 and progress.global_step >= self.max_steps):
            return True
        return self.trainer.should_stop and self.trainer.fit_loop._can_stop_early

    # Validation

    def _should_check_val_epoch(self) -> bool:
        every = self.trainer.check_val_every_n_epoch
        return self.trainer.fit_loop.validates and (every is None or (self.progress.epoch + 1) % every == 0)

    def _should_check_val_fx(self, data_fetcher: ResumableFeed | None = None) -> bool:
        """Whether to validate after this batch. Packages override it."""
        return self._validation_is_scheduled() or (self.trainer.should_stop and self._validates_before_stop())

    def _validates_before_stop(self) -> bool:
        return self.trainer.should_stop and self.trainer.fit_loop._can_stop_early and self._should_check_val_epoch()

    def _validation_is_scheduled(self) -> bool:
        trainer = self.trainer
        progress, interval = self.context.progress, trainer.val_check_batch
        if (seconds := self.context.options.validation_seconds) is not None:
            due = self._validation_time_is_up(seconds)
        elif interval == math.inf or (progress.is_last_batch and self._iterator is not None):
            due = progress.is_last_batch
        elif trainer.check_val_every_n_epoch is None:
            due = self.train_step.window.reaches(progress.total_batches, interval)
        else:
            due = self.train_step.window.reaches(progress.batch, interval)
            due = due or (progress.is_last_batch and self._validates_at_epoch_end())
        return due and self._should_check_val_epoch()

    def _validates_at_epoch_end(self) -> bool:
        """After the last batch. A stream may have ended before the interval came round, as it would in every epoch."""
        trainer, interval = self.trainer, self.trainer.val_check_interval
        if isinstance(interval, float) and interval == 1:
            return True
        counts_in_epoch = trainer.check_val_every_n_epoch is not None and trainer.val_check_batch is not None
        return counts_in_epoch and self.progress.batch < trainer.val_check_batch

    def _validation_time_is_up(self, seconds: float) -> bool:
        trainer = self.trainer
        due = time.monotonic() - self.validated_at >= seconds
        if trainer.world_size == 1:
            return due
        if due and trainer.is_global_zero and "validate" not in trainer.raised_flags:
            trainer.strategy.flags.post("validate")
        return "validate" in trainer.raised_flags

    def _validate(self) -> None:
        context = self.context
        context.reports.publish()
        self.trainer.state.stage = RunningStage.VALIDATING
        if self.train_step.window.ends and not context.dialect.always_zero_grad_for_validation:
            context.hooks.on_module("on_validation_model_zero_grad")
        with context.stopwatch.running("validation"):
            self.val_loop.run()
        self._back_to_training()

    def validate_counted_batch(self) -> None:
        """Validate after a batch that seemed to need no validation when it ended."""
        # Validation normally runs before `logger_step` is raised for the batch. Lower it meanwhile, so that the metrics
        # are logged at the usual step.
        progress, counted = self.progress, int(self.train_step.window.ends)
        progress.phase, progress.logger_step = VALIDATION, progress.logger_step - counted
        self._validate()
        progress.phase, progress.logger_step = BATCH, progress.logger_step + counted

    def _back_to_training(self) -> None:
        self.trainer.state.stage = RunningStage.TRAINING
        self.context.log_to(self.store)
        self.validated_at, self.validated_after = time.monotonic(), self.progress.total_batches

    # Batches that are left out, and epochs that end early

    def _leave_out_batch(self, feed: ResumableFeed) -> None:
        """Pass a batch by, as if the data lacked it. It keeps its number, and what was due after it is still done."""
        progress, agreement = self.progress, self._agreement
        with isolate_rng() if progress.batch else contextlib.nullcontext():  # the first fetch may draw the order
            next(feed) if agreement is None else agreement.next_batch()
            self._end_own_step()
        width = self.context.round.width
        progress.batch, progress.total_batches = progress.batch + width, progress.total_batches + width
        is_last = feed.done if agreement is None else agreement.ended
        progress.is_last_batch = is_last or progress.batch >= self.trainer.fit_loop.max_batches
        self.train_step.window.locate()
        if progress.is_last_batch:
            self.train_step.step_schedulers("epoch", plateau=False)
        if self.trainer.fit_loop.validates and self._validation_is_scheduled():
            self.validate_counted_batch()

    def _end_own_step(self) -> None:
        if self._agreement is not None:
            self._agreement.end_step()
            self._agreement.end_batch()

    def abandon(self) -> None:
        """Drop what the running epoch has gathered, since the fit goes back."""
        self._end_own_step()
        self.outputs = self.held = None
        self.store.reset()

    def _skip_rest_of_epoch(self) -> None:
        """`on_train_batch_start` has returned -1."""
        if self._agreement is not None:
            self._agreement.end_step()
        self.train_step.window.locate()
        if self.context.dialect.skipped_epoch_steps_schedulers:
            self.train_step.step_schedulers("step", plateau=False)
            self.train_step.step_schedulers("epoch", plateau=False)
            self.progress.is_last_batch = True
        raise StopIteration

    def _end_without_notice(self) -> None:
        """The data ended before its length, so no batch was known to be the last. Do now what follows that one."""
        progress, train_step = self.progress, self.train_step
        if progress.phase == STEP and self._iterator is not None:  # the step asked for one batch more than there is
            progress.batch, progress.total_batches = progress.batch - 1, progress.total_batches - 1
        elif progress.phase != BATCH or not progress.batch:
            return
        progress.is_last_batch, progress.phase = True, BATCH
        if train_step.close_short_window():
            train_step.step_schedulers("step", plateau=False)
            progress.logger_step += 1
        train_step.step_schedulers("epoch", plateau=False)
        if self._validates_at_epoch_end() and self._should_check_val_epoch():
            self.validate_counted_batch()

    # Resuming

    @property
    def fetches_batches(self) -> bool:
        """Whether this loop fetches the batches, and not the step itself."""
        return self._iterator is None

    def _finish_interrupted_batch(self, for_end: tuple[Any, ...]) -> None:
        """Do what was left of the batch in which the checkpoint was saved."""
        progress, hooks = self.progress, self.context.hooks
        self.train_step.window.locate()
        if progress.phase == BATCH_END:
            held, self.held = self.held, None
            batch = None if held is None else transfer_batch(self.context, held[0], 0)
            self.store.begin_batch(batch)
            while progress.phase == BATCH_END:
                try:
                    self._end_batch(self.outputs, batch)
                except LostOutputError:
                    warn_inexact(["an `on_train_batch_end` is skipped, as it needs outputs that are not tensors"])
                    hooks.pass_over_failed("on_train_batch_end")
        if progress.phase == VALIDATION:
            self.on_advance_end(*for_end)
        elif progress.phase == VALIDATION_END:
            self.trainer.state.stage = RunningStage.VALIDATING
            self.val_loop.finish_interrupted()
            self._back_to_training()
            self._count_batch()

    # Lightning's names

    @property
    def batch_loop(self) -> BatchLoop:
        """1.9's way to the training step."""
        view = vars(self).setdefault("_batch_loop", BatchLoop())
        view.epoch_loop = self
        return view

    @property
    def scheduler_progress(self) -> ProgressView:
        """The schedulers' steps, in all and in this epoch."""
        return scheduler_view(self.context.tallies)

    def connect(self, batch_loop: BatchLoop | None = None, val_loop: EvaluationLoop | None = None) -> None:
        """Swap in another validation loop, or another view of the step."""
        if batch_loop is not None:
            batch_loop.epoch_loop, vars(self)["_batch_loop"] = self, batch_loop
        if val_loop is not None:
            self.val_loop = val_loop
            if "trainer" in vars(self):
                serve(val_loop, self.trainer, TrainerFn.FITTING)

    def replace(self, batch_loop: Any = None, val_loop: Any = None) -> None:
        """`connect`, but a class is built with the arguments of the loop that it replaces."""
        self.connect(built_like(self.batch_loop, batch_loop), built_like(self.val_loop, val_loop))

    update_lr_schedulers, _accumulated_batches_reached, _num_ready_batches_reached = Lent(), Lent(), Lent()

    @property
    def batch_idx(self) -> int:
        """The index of the latest batch within its epoch."""
        return self.progress.batch - 1

    @property
    def total_batch_idx(self) -> int:
        """The index of the latest batch within the fit."""
        return self.progress.total_batches - 1

    global_step = view_of("progress.global_step", "The optimizer steps taken so far.")
    _batches_that_stepped = view_of("progress.logger_step", writable=True)

    @property
    def automatic_optimization(self) -> TrainStep:
        return self.train_step

    manual_optimization = optimization = automatic_optimization

    def _should_accumulate(self) -> bool:
        return self.train_step.window.is_open()

    def teardown(self) -> None:
        self._step_method = self._iterator = self._agreement = self.held = None
        self._asked_with = ()
        self.context.strategy.adds_no_gradient = False
        self.val_loop.teardown()
