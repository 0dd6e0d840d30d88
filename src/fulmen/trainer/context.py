"""What the loops and the step are given in place of the Trainer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from fulmen.core.dispatch import Hooks
from fulmen.data.rounds import Round
from fulmen.dialect import current_dialect
from fulmen.metrics.reports import Reports
from fulmen.metrics.store import MetricStore
from fulmen.runtime.strategies.base import Strategy
from fulmen.trainer.progress import HOOK_OF_PHASE, Progress, Tallies
from fulmen.trainer.stopwatch import Stopwatch
from fulmen.utilities.apply_func import read_scalars
from fulmen.utilities.rank_zero import rank_zero_warn
from fulmen.utilities.warnings import PossibleUserWarning


class Settings(Protocol):
    """The Trainer's public attributes that the step and the data depend on.

    Callbacks assign them in the middle of a run, so they are read at each use and never copied.
    """

    accumulate_grad_batches: int
    barebones: bool
    callbacks: list[Any]
    check_val_every_n_epoch: int | None
    gradient_clip_algorithm: str | None
    gradient_clip_val: float | None
    limit_train_batches: int | float
    limit_val_batches: Any
    fast_dev_run: int | bool
    log_every_n_steps: int
    loggers: list[Any]
    overfit_batches: int | float
    profiler: Any
    reload_dataloaders_every_n_epochs: int
    sanity_checking: bool
    should_stop: bool
    val_check_batch: Any
    val_check_interval: Any

    @property
    def callback_metrics(self) -> dict[str, Any]: ...


@dataclasses.dataclass
class Options:
    """The Trainer's arguments that do not become attributes."""

    compile: bool | str | dict[str, Any] = False
    detect_anomaly: bool = False
    use_distributed_sampler: bool = True
    pad_evaluation: bool | None = None
    replay_data: bool = True
    weighted_loss: bool = False
    micro_batch_size: int | str | None = None
    activation_checkpointing: Any = None
    shard_iterables: bool | None = None
    validate_at_end: bool = False
    on_nonfinite: str = "end"
    global_batch_size: int | None = None
    deterministic: bool = False
    run_name: str = ""
    cli_settings: dict[str, str] | None = None  # digests of the config, if a `LightningCLI` has built the Trainer
    cli_config: dict[str, Any] | None = None  # its values under flat names, masked, to be shown
    validation_seconds: float | None = None  # `val_check_interval`, if that is a time
    train_loaders_mode: str = "max_size_cycle"
    flags_of_19: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def keeps_bits(self) -> bool:
        """Whether any number of processes must end on the same bits."""
        return self.deterministic and self.global_batch_size is not None

    @property
    def guards_updates(self) -> bool:
        """Whether each update is checked for values that are not finite."""
        return self.on_nonfinite in ("skip", "stop")


class RunContext:
    """The parts of a Trainer that all loops share."""

    stage: Any = None  # while it runs: what `Trainer._run_stage` does
    run: Any = None  # the `CurrentRun` of the latest fit
    diverged = False  # whether the latest fit has ended because its weights hold NaN
    sized_by_steps = False  # whether the module has asked for the fit's number of steps while it was being set up
    round = Round()  # the batches that the ranks are at; more than one only under `global_batch_size`
    steered_by: Any = None  # the callback that may take this fit back, and leave batches out
    leaves_out_next: Callable[[], bool] | None = None  # its answer, asked for before each batch
    may_save = True  # False while `save_checkpoint` could only harm what the ranks have saved
    names_ckpt_path = False  # whether the user chose `ckpt_path`, rather than a search for the run
    logger_error: Exception | None = None  # the latest that a logger raised, which leaves the weights sound
    stops_now = False  # whether a signal has come to a fit that has no other rank to agree with

    def __init__(self, settings: Settings, strategy: Strategy, options: Options) -> None:
        self.settings, self.strategy, self.options = settings, strategy, options
        self.dialect = current_dialect()
        self.hooks = Hooks(settings)
        self.progress, self.tallies = Progress(), Tallies()
        self.own_loading: dict[str, Callable[[], Any]] = {}  # by stage: a program's `trainer.reset_*_dataloader`
        self.reports = Reports(strategy)
        self.ckpt_path: Any = None  # of the checkpoint that the latest run restored
        self.is_filler_step = False
        self.compiler: Any = None  # the `Compiler` of a run that compiles
        self.queued_logs: list[tuple[Any, ...]] | None = None  # while a graph runs: its calls of `self.log`
        # The rows in a part of a batch. Under "auto" it is None, for no splitting, until memory has run out.
        self.micro_batch_size: Any = None if options.micro_batch_size == "auto" else options.micro_batch_size
        self.notices: set[str] = set()  # the topics of warnings that are given only once
        self.stopwatch = Stopwatch()

    def connect(self, module: Any) -> None:
        """Make this the module that the strategy runs and the hooks go to."""
        self.strategy.connect(module)
        self.hooks.module, self.strategy._hooks = module, self.hooks

    def loads_in_own_way(self, stage: str) -> bool:
        """Call the program's way of loading a stage's data, if it has one. That usually comes back to ours."""
        if (load := self.own_loading.pop(stage, None)) is None:
            return False
        try:
            load()
        finally:
            self.own_loading[stage] = load
        return True

    def warn_once(self, topic: str, message: str) -> None:
        """Warn of a likely mistake, unless this Trainer has done so on that topic."""
        if topic not in self.notices:
            self.notices.add(topic)
            rank_zero_warn(message, category=PossibleUserWarning)

    def log_to(self, store: MetricStore | None) -> None:
        """Choose where `self.log` puts its values."""
        if store is not None:
            store.distributed, store.adds_widely = self.strategy.world_size > 1, self.options.keeps_bits
        self.reports.store = None if self.settings.barebones else store

    def write_row(self, row: dict[str, Any], step: int | None = None, default_step: int | None = None) -> None:
        """Send a row to the loggers. Without `step`, it gets the epoch, and a logged "step" chooses its position."""
        loggers = self.settings.loggers
        if not row or not loggers:
            return
        numbers = read_scalars(row)
        if step is None and "step" in numbers:
            step = int(numbers.pop("step"))
        elif step is None:
            numbers.setdefault("epoch", self.progress.epoch)
            step = self.progress.logger_step if default_step is None else default_step
        try:
            for logger in loggers:
                logger.log_metrics(metrics=numbers, step=step)
        except Exception as error:
            self.logger_error = error
            raise

    def note_scores(self, row: dict[str, Any]) -> None:
        """Tell the run's record of a validation's or an epoch's values."""
        if self.run is not None:
            self.run.note_scores(self.progress.global_step, row)

    def flush_loggers(self) -> None:
        try:
            for logger in self.settings.loggers:
                logger.save()
        except Exception as error:
            self.logger_error = error
            raise

    def waiting_listeners(self) -> list[Any] | None:
        """The callbacks, and the module, that the current phase's hook has yet to call. None if it is not running."""
        hook = HOOK_OF_PHASE.get(self.progress.phase)
        if hook is None or self.hooks.turn[0] is None or self.settings.sanity_checking:
            return None
        return self.hooks.waiting(hook)

    def __reduce__(self) -> tuple[Any, ...]:
        return context_of, (self.settings,)


def context_of(trainer: Any) -> RunContext:
    """While a Trainer is unpickled: its context, which stays empty until the Trainer's state has been read."""
    return vars(trainer).setdefault("_context", RunContext.__new__(RunContext))
