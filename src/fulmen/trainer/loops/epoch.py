"""One epoch of training, with the validations that fall inside it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fulmen.data.feed import Item, ResumableFeed
from fulmen.metrics.store import MetricStore
from fulmen.metrics.sync import sync_step
from fulmen.trainer import preemption, stock
from fulmen.trainer.flags import check_maximum
from fulmen.trainer.loops.alignment import TrainingAgreement
from fulmen.trainer.loops.base import Loop
from fulmen.trainer.loops.evaluation import EvaluationLoop
from fulmen.trainer.loops.sources import StepIterator, batch_transfer, wants_iterator
from fulmen.trainer.progress import BATCH, BATCH_END, STEP, VALIDATION, VALIDATION_END
from fulmen.trainer.states import RunningStage, TrainerFn
from fulmen.trainer.step.train_step import Optimization
from fulmen.utilities.overrides import accepts

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


class TrainingEpochLoop(Loop):
    """`trainer.fit_loop.epoch_loop`. Its `advance` trains on one batch."""

    def __init__(self, min_steps: int | None = None, max_steps: int = -1) -> None:
        check_maximum("max_steps", max_steps)
        self.min_steps, self.max_steps = min_steps, max_steps
        self.store = MetricStore(training=True)
        self.outputs: Any = None  # of the batch whose end hooks are running
        self.held: Item | None = None  # a batch that resuming has fetched already
        self._transfer: Callable[[Any, int], Any] | None = None
        self._last_validation_time = 0.0

    def attach(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.optimization = Optimization(trainer)
        if "val_loop" not in vars(self):
            self.val_loop = EvaluationLoop(trainer, TrainerFn.FITTING, verbose=False)

    def run(self, data_fetcher: ResumableFeed) -> None:
        """Train until the data ends or the fit should stop."""
        self.reset()
        self.on_run_start(data_fetcher)
        for_end = (data_fetcher,) if accepts(self.on_advance_end, 1) else ()  # 1.9's takes none
        if self.progress.phase != BATCH:
            self._finish_interrupted_batch(for_end)
        while not self.done:
            try:
                self.on_advance_start(data_fetcher)
                self.advance(data_fetcher)
                self.on_advance_end(*for_end)
            except StopIteration:
                if data_fetcher.done or (self._agreement is not None and self._agreement.ended):
                    self._end_without_notice()
                break
            self.restarting = False
        self.progress.phase, self.restarting = BATCH, False
        self.on_run_end()

    def on_run_start(self, data_fetcher: ResumableFeed) -> None:
        """Look at the module once, for what does not change within an epoch."""
        trainer = self.trainer
        step = trainer.lightning_module.training_step
        self._transfer, self._takes_batch_idx = batch_transfer(trainer), accepts(step, 2)
        bare = trainer.dialect.yields_bare_batches
        self._iterator = StepIterator(data_fetcher, bare) if wants_iterator(step) else None
        self.optimization.has_stock_runtime = stock.has_stock_runtime(trainer)
        self._agreement = TrainingAgreement.if_needed(trainer, data_fetcher)

    def on_advance_start(self, data_fetcher: ResumableFeed | None = None) -> None:
        """Runs before each batch is fetched."""

    def advance(self, data_fetcher: ResumableFeed) -> None:
        """Fetch one batch and train on it."""
        trainer = self.trainer
        hooks, progress, strategy, optimization = trainer._hooks, trainer.progress, trainer._strategy, self.optimization
        if self._iterator is not None:
            batch, source, last = self._iterator.batch, self._iterator, False
        else:
            if self.held is not None:
                batch, self.held = self.held[0], None
            else:
                batch = next(data_fetcher)[0] if self._agreement is None else self._agreement.next_batch()
            last = data_fetcher.done or (self._agreement is not None and self._agreement.ended)
            source = batch = self._transfer(batch, 0)  # type: ignore[misc]
        batch_idx = progress.batch
        progress.batch, progress.total_batches = batch_idx + 1, progress.total_batches + 1
        progress.phase = STEP
        progress.is_last_batch = last = last or progress.batch >= trainer._fit_loop.max_batches
        optimization.accumulating = not last and progress.batch % trainer.accumulate_grad_batches != 0
        self.store.begin_batch(batch)

        if hooks.on_all("on_train_batch_start", batch, batch_idx) == -1:
            self._skip_rest_of_epoch()
        strategy.on_train_batch_start(batch, batch_idx)
        outputs = optimization.run_batch(source, batch_idx) if self._takes_batch_idx else optimization.run_batch(source)
        if self._iterator is not None:
            batch, progress.is_last_batch = self._iterator.batch, last or data_fetcher.done
        if strategy.lr_scheduler_configs:
            optimization.step_schedulers("step", plateau=False)
            if progress.is_last_batch:
                optimization.step_schedulers("epoch", plateau=False)
        if self.listener is not None:
            self.listener.collect(outputs)

        trainer.raised_flags = strategy.flags.poll(progress.total_batches)
        progress.phase, progress.row_logged = BATCH_END, False
        self._end_batch(outputs, batch)

    def _end_batch(self, outputs: Any, batch: Any) -> None:
        trainer, store = self.trainer, self.store
        progress = trainer.progress
        if store.unsynced:
            sync_step(store, trainer._strategy)
        self.outputs = outputs
        trainer._hooks.notify("on_train_batch_end", outputs, batch, progress.batch - 1)
        self.outputs = None
        if store.unsynced:
            sync_step(store, trainer._strategy)
        if trainer._loggers:
            self.log_step()
        progress.phase = VALIDATION

    def log_step(self) -> None:
        """Write the step's row, if one is due."""
        trainer = self.trainer
        progress, every = trainer.progress, trainer.log_every_n_steps
        due = every and ((progress.logger_step + 1) % every == 0 or trainer.should_stop)
        if due and not progress.row_logged and not self.optimization.accumulating:
            progress.row_logged = True
            trainer._reports.write(trainer._reports.publish())

    def on_advance_end(self, data_fetcher: ResumableFeed | None = None) -> None:
        """Validate if that is due."""
        trainer = self.trainer
        if trainer.raised_flags or trainer._preempted:
            preemption.act_on_flags(trainer)
        if trainer.should_stop:
            preemption.agree_to_stop(trainer)
        if trainer._fit_loop._validates:
            if self._validation_is_scheduled():
                self._validate()
                if trainer.should_stop:
                    preemption.agree_to_stop(trainer)
            elif trainer.should_stop and trainer.fit_loop._can_stop_early and self._should_check_val_epoch():
                trainer.fit_loop.note_stop()
                self._validate()
        self._count_batch()

    def _count_batch(self) -> None:
        trainer = self.trainer
        if trainer._strategy.lr_scheduler_configs:
            self.optimization.step_schedulers("step", plateau=True)
        if not self.optimization.accumulating:
            trainer.progress.logger_step += 1
        trainer.progress.phase = BATCH

    def on_run_end(self) -> None:
        """Runs after the epoch's last batch."""

    @property
    def done(self) -> bool:
        """Whether the epoch is over."""
        trainer = self.trainer
        progress = trainer.progress
        if progress.is_last_batch or (self.max_steps != -1 and progress.global_step >= self.max_steps):
            return True
        return trainer.should_stop and trainer.fit_loop._can_stop_early

    # Validation

    def _should_check_val_epoch(self) -> bool:
        every = self.trainer.check_val_every_n_epoch
        return self.trainer.fit_loop._validates and (every is None or (self.progress.epoch + 1) % every == 0)

    def _validation_is_scheduled(self) -> bool:
        trainer = self.trainer
        progress, interval = trainer.progress, trainer.val_check_batch
        if trainer._val_check_time_interval is not None:
            due = self._validation_time_is_up(trainer._val_check_time_interval)
        elif interval == math.inf or (progress.is_last_batch and self._iterator is not None):
            due = progress.is_last_batch
        elif trainer.check_val_every_n_epoch is None:
            due = progress.total_batches % interval == 0
        else:
            due = progress.batch % interval == 0 or (progress.is_last_batch and self._validates_once_an_epoch())
        return due and self._should_check_val_epoch()

    def _validates_once_an_epoch(self) -> bool:
        return isinstance(self.trainer.val_check_interval, float) and self.trainer.val_check_interval == 1

    def _validation_time_is_up(self, seconds: float) -> bool:
        trainer = self.trainer
        due = time.monotonic() - self._last_validation_time >= seconds
        if trainer.world_size == 1:
            return due
        if due and trainer.is_global_zero and "validate" not in trainer.raised_flags:
            trainer.strategy.flags.post("validate")
        return "validate" in trainer.raised_flags

    def _validate(self) -> None:
        trainer = self.trainer
        trainer._reports.publish()
        trainer.state.stage = RunningStage.VALIDATING
        if not self.optimization.accumulating and not trainer.dialect.always_zero_grad_for_validation:
            trainer._hooks.on_module("on_validation_model_zero_grad")
        self.val_loop.run()
        self._back_to_training()

    def _back_to_training(self) -> None:
        self.trainer.state.stage = RunningStage.TRAINING
        self.trainer._use_store(self.store)
        self._last_validation_time = time.monotonic()

    # Epochs that do not go by the book

    def _skip_rest_of_epoch(self) -> None:
        if self.trainer.dialect.skipped_epoch_steps_schedulers:
            self.optimization.step_schedulers("step", plateau=False)
            self.optimization.step_schedulers("epoch", plateau=False)
            self.progress.is_last_batch = True
        raise StopIteration

    def _end_without_notice(self) -> None:
        """The data ended before its length, so no batch was known to be the last. Do now what follows that one."""
        trainer, progress = self.trainer, self.progress
        if progress.phase == STEP and self._iterator is not None:  # the step asked for one batch more than there is
            progress.batch, progress.total_batches = progress.batch - 1, progress.total_batches - 1
        elif progress.phase != BATCH or not progress.batch:
            return
        progress.is_last_batch, progress.phase = True, BATCH
        if progress.batch % trainer.accumulate_grad_batches and trainer.lightning_module.automatic_optimization:
            self.optimization.flush()
        self.optimization.step_schedulers("epoch", plateau=False)
        if self._validates_once_an_epoch() and self._should_check_val_epoch():
            # The batch was counted already; a validation sees the state from before that.
            progress.phase, progress.logger_step = VALIDATION, progress.logger_step - 1
            self.optimization.accumulating = False
            self._validate()
            progress.logger_step += 1

    def _finish_interrupted_batch(self, for_end: tuple[Any, ...]) -> None:
        """Do what was left of the batch in which the checkpoint was saved."""
        progress, accumulate = self.progress, self.trainer.accumulate_grad_batches
        self.optimization.accumulating = not progress.is_last_batch and progress.batch % accumulate != 0
        if progress.phase == BATCH_END:
            held, self.held = self.held, None
            batch = None if held is None else self._transfer(held[0], 0)  # type: ignore[misc]
            self.store.begin_batch(batch)
            self._end_batch(self.outputs, batch)
        if progress.phase == VALIDATION:
            self.on_advance_end(*for_end)
        elif progress.phase == VALIDATION_END:
            self.trainer.state.stage = RunningStage.VALIDATING
            self.val_loop.finish_interrupted()
            self._back_to_training()
            self._count_batch()

    # Lightning's names

    def connect(self, batch_loop: Any = None, val_loop: EvaluationLoop | None = None) -> None:
        """Swap in another validation loop."""
        if batch_loop is not None:
            raise TypeError("There is no batch loop to replace. Override `advance` of the epoch loop instead.")
        if val_loop is not None:
            self.val_loop = val_loop

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        """Step the schedulers of an interval: those that watch a metric, or the others."""
        self.optimization.step_schedulers(interval, update_plateau_schedulers)

    @property
    def batch_idx(self) -> int:
        """The index of the latest batch within its epoch."""
        return self.progress.batch - 1

    @property
    def total_batch_idx(self) -> int:
        """The index of the latest batch within the fit."""
        return self.progress.total_batches - 1

    @property
    def global_step(self) -> int:
        return self.progress.global_step

    @property
    def _batches_that_stepped(self) -> int:
        return self.progress.logger_step

    @_batches_that_stepped.setter
    def _batches_that_stepped(self, count: int) -> None:
        self.progress.logger_step = count

    @property
    def automatic_optimization(self) -> Optimization:
        return self.optimization

    manual_optimization = automatic_optimization

    def _should_accumulate(self) -> bool:
        return self.optimization.accumulating

    def teardown(self) -> None:
        self._transfer = self._iterator = self._agreement = self.held = None
        self.val_loop.teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_transfer": None, "_iterator": None, "_agreement": None, "held": None}
