"""Validation and testing, and what prediction shares with them."""

from __future__ import annotations

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fulmen.data.combined import CombinedLoader
from fulmen.data.feed import Feed
from fulmen.data.samplers import is_shared_out
from fulmen.data.sizes import has_iterable_dataset
from fulmen.data.stream import Stream, carried_over
from fulmen.data.workers import has_persistent_workers
from fulmen.metrics.isolation import TRAINING, Isolation, note_stage
from fulmen.metrics.objects import (
    even_out_metric_lists,
    metric_objects,
    metric_state,
    set_metric_state,
    update_counts,
)
from fulmen.metrics.reports import results_table
from fulmen.metrics.store import MetricStore
from fulmen.metrics.sync import sync_step, users_reduce
from fulmen.trainer.checkpoints import loop_state
from fulmen.trainer.loops.alignment import aligned_batches, without_repeats
from fulmen.trainer.loops.base import Loop
from fulmen.trainer.loops.sources import DataSource, LoadedAt, StepIterator, wants_iterator
from fulmen.trainer.profiling import time_fetches
from fulmen.trainer.progress import BATCH, BATCH_END, STEP, VALIDATION, VALIDATION_END, Progress
from fulmen.trainer.states import RunningStage, TrainerFn
from fulmen.trainer.step.transfer import transfer_batch
from fulmen.trainer.stopping import preemption
from fulmen.utilities.apply_func import read_scalars
from fulmen.utilities.overrides import accepts, is_overridden, parameters_of
from fulmen.utilities.seed import rng_state

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


class InferenceLoop(Loop):
    """A pass over loaders with no gradients. `name` is the word in its hooks: validation, test or predict."""

    modes_before: list[tuple[Any, bool]]  # while it runs: each submodule, and the mode that it will return to

    loaders_done = (0, 0)  # passes over a loader, in all and in the latest run, for 1.9's record
    _fetched: tuple[Any, int, int] = (None, 0, 0)  # by a step that fetches: the latest batch, its index and its loader

    def __init__(self, trainer: Trainer | None, name: str, inference_mode: bool) -> None:
        if trainer is not None:
            self.attach(trainer)
        self.name, self.inference_mode, self.modes_before = name, inference_mode, []
        self._progress = Progress(phase=BATCH)
        self._data_source = DataSource(None, f"{'val' if name == 'validation' else name}_dataloader")
        self._combined_loader: CombinedLoader | None = None
        self.streams: list[Stream] = []  # of persistent workers within a fit, whose random state outlives a pass

    @property
    def progress(self) -> Progress:
        return self._progress

    def _parts(self) -> list[CombinedLoader]:
        """The loaders to evaluate on, one after the other. Loaders that are combined batch by batch count as one."""
        combined = self._combined_loader
        if combined is None or combined.mode != "sequential":
            return [] if combined is None else [combined]
        parts = [CombinedLoader(loader) for loader in combined.flattened]
        for part, limit in zip(parts, combined.limits or (), strict=True):
            part.limits = limit
        return parts

    @property
    def max_batches(self) -> list[Any]:
        """The number of batches of each loader."""
        return [part._length() for part in self._parts()]

    @property
    def batches_by_loader(self) -> list[Any]:
        """As `max_batches`, but 2.x tells each loader's own length even where they are combined batch by batch."""
        combined = self._combined_loader
        if combined is None or combined.limits is None or self.context.dialect.wraps_dataloaders:
            return [part._length() for part in self._parts()]
        return list(combined.limits)

    def state_dict(self) -> dict[str, Any]:
        """The counters in Lightning's layout."""
        self._require_context()
        return loop_state.evaluation_state(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the counters from `state_dict`."""
        loop_state.load_evaluation_state(self, state_dict)

    def begin_epoch(self) -> None:
        """Within a fit, the total counts one epoch's validations."""
        self.progress.total_batches = 0

    @property
    def num_dataloaders(self) -> int:
        return len(self._parts())

    @property
    def skip(self) -> bool:
        """Whether no rank has anything to do."""
        strategy, has_batches = self.context.strategy, sum(self.max_batches) > 0
        if (reduce := users_reduce(strategy)) is not None:
            return not reduce(torch.tensor(int(has_batches), device=strategy.root_device), reduce_op="sum")
        return not any(strategy.exchange(has_batches, f"the start of {self.name}"))

    def _load(self) -> None:
        if self.context.loads_in_own_way(self._data_source.name.removesuffix("_dataloader")):
            return
        self._combined_loader = self._data_source.load(self.context, "sequential")
        module, several = self.trainer.lightning_module, self.num_dataloaders > 1
        step = getattr(module, f"{self.name}_step")
        for hook, count in ((f"on_{self.name}_batch_start", 3), (f"on_{self.name}_batch_end", 4)) if several else ():
            if is_overridden(hook, module) and not accepts(getattr(module, hook), count):
                raise RuntimeError(f"There are several {self.name} loaders, so `{hook}` needs a `dataloader_idx`.")
        if wants_iterator(step):
            return
        if several and not accepts(step, 3):
            raise RuntimeError(
                f"There are several {self.name} loaders, so `{self.name}_step` needs a `dataloader_idx`."
            )
        if not several and any(it.name == "dataloader_idx" and it.default is it.empty for it in parameters_of(step)):
            raise RuntimeError(f"With one loader, `{self.name}_step` is given no `dataloader_idx`. Default it to 0.")

    def _feeds(self) -> list[Feed]:
        trainer = self.trainer
        own_fetching = wants_iterator(getattr(trainer.lightning_module, f"{self.name}_step"))
        feeds: list[Feed] = []
        for part, limit in zip(self._parts(), self.max_batches, strict=True):
            feed = Feed(part, False if own_fetching else None, limit)
            feed.streams = self.streams
            feed.set_epoch(trainer.current_epoch)
            time_fetches(self.context, feed, self._fetch_label(len(feeds)))
            feeds.append(feed)
        return feeds

    def _fetch_label(self, index: int) -> str:
        """What a profiler calls the wait for a batch."""
        kind, hook = "Prediction" if self.name == "predict" else "Evaluation", self._data_source.name
        if self.context.dialect.nested_loop_state:
            return f"[{kind}EpochLoop].{hook}_idx_{index}_next"
        return f"[_{kind}Loop].{hook.replace('dataloader', 'next')}"

    @contextlib.contextmanager
    def _without_gradients(self) -> Iterator[None]:
        allowed = self.inference_mode and getattr(self.trainer.strategy, "allows_inference_mode", True)
        with torch.inference_mode() if allowed else torch.no_grad():
            yield

    def _begin(self, feeds: list[Feed]) -> None:
        trainer = self.trainer
        hooks, module = self.context.hooks, trainer.lightning_module
        self.progress.batch, self.progress.is_last_batch = 0, False
        self.loaders_done, self._fetched = (self.loaders_done[0], 0), (None, 0, 0)
        if trainer.dialect.iterates_on_load:
            feeds[0].start()
        self.modes_before = [(submodule, submodule.training) for submodule in module.modules()]
        hooks.on_module(f"on_{self.name}_model_eval")
        if (wrapper := trainer.strategy.model) is not module:
            self.modes_before.append((wrapper, wrapper.training))
            wrapper.training = module.training
        if trainer.dialect.always_zero_grad_for_validation:
            module.zero_grad()
        trainer.strategy.sync_buffers()
        hooks.on_all(f"on_{self.name}_start")
        if self._combined_loader is None:  # a search for the batch size has changed the data
            self._renew(feeds)
        hooks.on(trainer.strategy, f"on_{self.name}_start")
        hooks.on_all(f"on_{self.name}_epoch_start")

    def setup_data(self) -> None:
        """Ask for the data."""
        raise NotImplementedError

    def _renew(self, feeds: list[Feed]) -> None:
        feeds[0].close()
        self.setup_data()
        feeds[:] = self._feeds()
        if self.trainer.dialect.iterates_on_load:
            feeds[0].start()

    def _restore_modes(self) -> None:
        for submodule, training in self.modes_before:
            submodule.training = training
        self.modes_before = []

    def _steps(self, feed: Feed, index: int, several: bool) -> Iterator[tuple[Any, int, tuple[Any, ...]]]:
        """For each step over one loader: the batch on its device, its index, and the arguments of the step."""
        trainer, progress = self.trainer, self.progress
        if index or not trainer.dialect.iterates_on_load:
            feed.start()
        step = getattr(trainer.lightning_module, f"{self.name}_step")
        count = 3 if several and accepts(step, 3) else 2 if accepts(step, 2) else 1
        iterator = StepIterator(feed, trainer.dialect.yields_bare_batches, index) if wants_iterator(step) else None
        batches = self._batches(feed) if iterator is None else iter(lambda: feed.done, True)
        if trainer.dialect.nested_loop_state:  # 2.x counts on through all loaders
            progress.batch = 0
        if iterator is not None and not iterator.bare:
            iterator.batch, iterator.batch_idx, iterator.batch_loader_idx = self._fetched
        for batch_idx, batch in enumerate(batches):
            batch = transfer_batch(self.context, batch, index) if iterator is None else iterator.batch
            progress.batch, progress.total_batches = progress.batch + 1, progress.total_batches + 1
            progress.phase, progress.is_last_batch = STEP, feed.done
            yield batch, batch_idx, (batch if iterator is None else iterator, batch_idx, index)[:count]
            progress.phase = BATCH
        self.loaders_done = (self.loaders_done[0] + 1, self.loaders_done[1] + 1)
        feed.close()

    def _for_hooks(self, batch: Any, position: tuple[int, ...], source: Any) -> tuple[Any, ...]:
        """A batch hook's last arguments. Around a step that fetches, 2.x tells what was fetched last."""
        if not isinstance(source, StepIterator):
            return (batch, *position)
        self._fetched = (source.batch, source.batch_idx, source.batch_loader_idx)
        return (source.batch, *position) if source.bare else self._fetched[: 1 + len(position)]

    def _batches(self, feed: Feed) -> Iterator[Any]:
        trainer, strategy = self.trainer, self.context.strategy
        batches = without_repeats(self.context, feed, self._collects_by_rank)
        if self.context.options.keeps_bits and trainer.state.fn == "fit":
            from fulmen.trainer.global_batch.same_bits import each_with_its_seed

            batches = each_with_its_seed(self.context, batches)
        if strategy.world_size == 1:
            yield from batches
            return
        batches = aligned_batches(self.context, feed, batches)
        yield from preemption.until_preempted(trainer, batches) if trainer.state.fn == "fit" else batches
        even_out_metric_lists(trainer.lightning_module, strategy)

    def _collects_by_rank(self) -> bool:
        """Whether the program may take what one rank has seen for the whole, as it can where every rank sees all."""
        module, hook = self.trainer.lightning_module, f"on_{self.name}_epoch_end"
        users = [it for it in self.trainer.callbacks if not type(it).__module__.startswith("fulmen.")]
        has_old_hook = self.name != "predict" and is_overridden(f"{self.name}_epoch_end", module)
        return has_old_hook or any(is_overridden(hook, it) for it in (module, *users))

    def teardown(self) -> None:
        if self._combined_loader is not None:
            self._combined_loader.reset()
        for stream in self.streams:
            stream.release()

    def run_step(self, *arguments: Any) -> Any:
        return self.context.hooks.on(self.context.strategy, f"{self.name}_step", *arguments)


class Snapshot(NamedTuple):
    """What a resumed run needs in order to do the next validation as this run would."""

    random: dict[str, Any]
    metric_updates: dict[str, int]
    steps_logged: dict[int, int]
    workers: list[Any]
    attributes: dict[str, Any]


class EvaluationLoop(InferenceLoop):
    """`trainer.validate_loop`, `trainer.test_loop`, and the validation within a fit."""

    isolation: Isolation | None = None  # of the running evaluation

    def __init__(
        self,
        trainer: Trainer | None = None,
        trainer_fn: TrainerFn = TrainerFn.VALIDATING,
        stage: RunningStage | None = None,
        verbose: bool = True,
        inference_mode: bool | None = None,
    ) -> None:
        """`stage` follows from `trainer_fn`. A loop that is given one is built as in 2.x, with inference mode on."""
        inference_mode = stage is not None if inference_mode is None else inference_mode
        super().__init__(trainer, "test" if trainer_fn is TrainerFn.TESTING else "validation", inference_mode)
        self.fn, self.verbose = trainer_fn, verbose
        self.store = MetricStore(training=False)
        self.steps_logged: Counter[int] = Counter()  # for each loader, the `step` that loggers are given next
        self._at_start: Snapshot | None = None  # of the running validation
        self._loaded_at: LoadedAt | None = None
        self.has_run = False

    @property
    def max_batches(self) -> list[Any]:
        batches, trainer = super().max_batches, self.trainer
        return [min(count, trainer.num_sanity_val_steps) for count in batches] if trainer.sanity_checking else batches

    def setup_data(self) -> None:
        """Ask for the data, unless a fit has it already and no reload is due."""
        trainer, epoch = self.trainer, self.trainer.current_epoch
        if self.fn is TrainerFn.FITTING and self._combined_loader is not None:
            every = trainer.reload_dataloaders_every_n_epochs
            if not every or (self._loaded_at is not None and epoch - self._loaded_at["epoch"] < every):
                return
        limit = trainer.limit_test_batches if self.name == "test" else trainer.limit_val_batches
        if limit == 0 or not is_overridden(f"{self.name}_step", trainer.lightning_module):
            return
        # Data that only a sanity check has used is not counted as loaded for an epoch that has no validation.
        counts = not trainer.sanity_checking or trainer.fit_loop.epoch_loop._should_check_val_epoch()
        self._loaded_at = {"epoch": epoch if counts else -(2**31), "random": rng_state(devices=False)}
        self._load()
        self.steps_logged.clear()
        if self.fn is TrainerFn.FITTING and self._combined_loader is not None:
            loaders = filter(has_persistent_workers, self._combined_loader.flattened)
            streams = [Stream(loader, self.context.options.replay_data) for loader in loaders]
            self.streams = carried_over(self.streams, streams)

    def run(self) -> list[dict[str, Any]]:
        """Evaluate on every loader, and return each one's metrics."""
        trainer, context, store = self.trainer, self.context, self.store
        hooks, reports = context.hooks, context.reports
        self.setup_data()
        if self.skip:
            return []
        self.reset()
        within_fit = self.fn is TrainerFn.FITTING and not trainer.sanity_checking
        if within_fit:
            self._at_start = self._snapshot()
        store.reset()
        isolation = self.isolation = Isolation(trainer.lightning_module, self.name)
        note_stage(isolation.metrics.values(), TRAINING if trainer.fit_loop.is_training else None)
        context.log_to(store)
        with self._without_gradients():
            feeds = self._feeds()
            self._begin(feeds)
            for index, feed in enumerate(feeds):
                store.loader_idx = index if len(feeds) > 1 else None
                reported = [it.metric for it in store.entries.values() if it.suffix and it.metric is not None]
                with isolation.around_loader(reported):
                    self._run_loader(feed, index, len(feeds) > 1)
                reports.end_steps(store)
                if not trainer.sanity_checking:
                    reports.publish()

            store.loader_idx = None
            isolation.join_loaders()
            if self.listener is not None:
                self.listener.end_epoch()
            hooks.on_all(f"on_{self.name}_epoch_end")
            reports.settle(store)
            row = {} if trainer.sanity_checking else reports.publish()
            results = [self._results(row, index if len(feeds) > 1 else None) for index in range(len(feeds))]
            if not trainer.sanity_checking:
                self.has_run = True
                self.log_eval_end_metrics(row)
            self._at_start = None
            if within_fit:
                context.note_scores(row)
                trainer.progress.phase = VALIDATION_END
            self._end()
        if trainer.sanity_checking:  # which leaves no trace in the counters
            self._progress, self.loaders_done = Progress(phase=BATCH), (0, 0)
        if self.fn is TrainerFn.FITTING:
            return results
        if self.verbose and trainer.is_global_zero and any(results):
            self._print_results(results, self.fn.value)
        return [read_scalars(result) for result in results]

    @staticmethod
    def _print_results(results: list[dict[str, Any]], stage: str) -> None:
        print(results_table([read_scalars(result) for result in results], stage))

    def _run_loader(self, feed: Feed, index: int, several: bool) -> None:
        context, store, strategy = self.context, self.store, self.context.strategy
        store.planned_samples, communicates = feed.sample_counter(), False
        with contextlib.suppress(StopIteration):  # from a step that fetches its own batches
            for batch, batch_idx, arguments in self._steps(feed, index, several):
                is_probed = not batch_idx and store.distributed
                before = strategy.programs_collective_count if is_probed else 0
                if context.is_filler_step:
                    self._advance_without_trace(batch, batch_idx, arguments)
                else:
                    self.advance(batch, batch_idx, arguments)
                communicates = communicates or (is_probed and strategy.programs_collective_count != before)
        # Ranks that read the same data, or that add up their results themselves, log sums that are whole already.
        shares_streams = context.options.use_distributed_sampler and context.options.shard_iterables is not False
        loaders = feed.combined.flattened
        is_shared = all(is_shared_out(it) or (shares_streams and has_iterable_dataset(it)) for it in loaders)
        for entry in store.entries.values():
            if entry.loader_idx == store.loader_idx:
                entry.may_repeat = communicates or not is_shared

    def log_eval_end_metrics(self, row: dict[str, Any]) -> None:
        """Write the evaluation's row. DVCLive looks for this method's name on the stack."""
        self.context.write_row(row)

    def advance(self, batch: Any, batch_idx: int, arguments: tuple[Any, ...]) -> None:
        """One step, with its hooks."""
        trainer, context, store, name = self.trainer, self.context, self.store, self.name
        hooks, position = context.hooks, (batch_idx,) if store.loader_idx is None else (batch_idx, store.loader_idx)
        store.begin_batch(batch)
        hooks.on_all(f"on_{name}_batch_start", *self._for_hooks(batch, position, arguments[0]))
        output = self.run_step(*arguments)
        self.progress.phase = BATCH_END
        self._sync_step()
        hooks.on_all(f"on_{name}_batch_end", output, *self._for_hooks(batch, position, arguments[0]))
        self._sync_step()
        if context.is_filler_step:
            return
        if self.listener is not None:
            self.listener.collect(output, store.loader_idx or 0)
        if not trainer.sanity_checking:
            if store.has_step_values and trainer.loggers:
                context.write_row(context.reports.publish(), step=self.steps_logged[store.loader_idx or 0])
            self.steps_logged[store.loader_idx or 0] += 1
        if context.stops_now:
            preemption.stop(trainer)

    def _sync_step(self) -> None:
        if self.store.unsynced:
            sync_step(self.store, self.context.strategy, contribute=not self.context.is_filler_step)

    def _advance_without_trace(self, batch: Any, batch_idx: int, arguments: tuple[Any, ...]) -> None:
        """A filler step, which must not count in logged values or metric objects."""
        store, metrics = self.store, metric_objects(self.trainer.lightning_module).values()
        states = [copy.deepcopy(metric_state(metric)) for metric in metrics]
        self.store = MetricStore(training=False)
        self.store.loader_idx = store.loader_idx
        self.context.log_to(self.store)
        emptied = [] if self.isolation is None else self.isolation.emptied
        emptied_before = len(emptied)
        self.advance(batch, batch_idx, arguments)
        self.store = store
        self.context.log_to(store)
        for metric, state in zip(metrics, states, strict=True):
            set_metric_state(metric, state)
        for metric in emptied[emptied_before:]:  # what it held has been set aside, as on the other ranks
            metric.reset()

    def teardown(self) -> None:
        super().teardown()
        self.isolation = None

    def _results(self, row: dict[str, Any], loader_idx: int | None) -> dict[str, Any]:
        names = (name for entry, name, _ in self.store.values() if entry.loader_idx in (None, loader_idx))
        return {name: row[name] for name in names if name in row}

    def _end(self) -> None:
        trainer = self.trainer
        hooks, train_hook = self.context.hooks, f"on_{self.name}_model_train"
        hooks.notify(f"on_{self.name}_end")
        hooks.on(trainer.strategy, f"on_{self.name}_end")
        self.store.reset()
        if self.isolation is not None:
            self.isolation.end(gives_back=trainer.state.fn == "fit" or trainer.fit_loop.is_training)
            self.isolation = None
        if trainer.dialect.forces_train_mode or is_overridden(train_hook, trainer.lightning_module):
            hooks.on_module(train_hook)
            self.modes_before, trainer.strategy.model.training = [], trainer.lightning_module.training
        self._restore_modes()

    # Resuming. A checkpoint that is saved during a validation holds the state from its start, so it is done again.

    def _snapshot(self) -> Snapshot:
        workers = [stream.complete(stream.mark()) for stream in self.streams]
        updates, attributes = update_counts(self.context.hooks.module), self.trainer.fit_loop.switches.attributes
        return Snapshot(rng_state(), updates, dict(self.steps_logged), workers, attributes.current())

    def snapshot(self, phase: str) -> Snapshot:
        """The state from before the validation that is running in this phase of the fit, or else the present one."""
        return self._at_start if phase == VALIDATION and self._at_start is not None else self._snapshot()

    def finish_interrupted(self) -> None:
        """Call what was left of `on_validation_end` when the checkpoint was saved."""
        module = self.trainer.lightning_module
        self.context.log_to(self.store)
        self.modes_before, self.has_run = [(submodule, submodule.training) for submodule in module.modules()], True
        module.eval()
        with torch.no_grad():
            self._end()


def serve(loop: Any, trainer: Trainer, fn: TrainerFn) -> None:
    """Give a loop its Trainer and its place in it. A program may have built it with neither."""
    loop.attach(trainer)
    if isinstance(loop, EvaluationLoop) and loop.fn is not fn:
        loop.fn, loop.name = fn, "test" if fn is TrainerFn.TESTING else "validation"
        loop._data_source.name = "test_dataloader" if fn is TrainerFn.TESTING else "val_dataloader"
