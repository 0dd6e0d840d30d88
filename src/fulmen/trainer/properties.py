"""What a Trainer tells about itself."""

from __future__ import annotations

import math
import os
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from fulmen.callbacks import Checkpoint, EarlyStopping, ProgressBar
from fulmen.core.logging import log_queued
from fulmen.loggers.csv_logs import CSVLogger
from fulmen.loggers.tensorboard import TensorBoardLogger
from fulmen.runtime.precision import SHORT_NAMES
from fulmen.storage import files
from fulmen.trainer.context import RunContext
from fulmen.trainer.loops.base import view_of
from fulmen.trainer.loops.evaluation import serve
from fulmen.trainer.loops.sources import shown_loaders
from fulmen.trainer.states import RunningStage, TrainerFn, TrainerStatus
from fulmen.trainer.step.intervals import steps_in_epochs
from fulmen.utilities.apply_func import read_scalars
from fulmen.utilities.overrides import is_overridden

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

    from fulmen.core.callback import Callback
    from fulmen.core.module import LightningModule
    from fulmen.core.optimizer import LRSchedulerConfig
    from fulmen.dialect import Dialect
    from fulmen.loggers.logger import Logger
    from fulmen.runtime.accelerators import Accelerator
    from fulmen.runtime.precision import Precision
    from fulmen.runtime.strategies.base import Strategy
    from fulmen.trainer.loops.evaluation import EvaluationLoop
    from fulmen.trainer.loops.fit import FitLoop
    from fulmen.trainer.loops.prediction import PredictionLoop
    from fulmen.trainer.progress import Progress
    from fulmen.trainer.states import TrainerState


def _stage(stage: RunningStage) -> Any:
    def assign(self: Any, running: bool) -> None:
        if running or self.state.stage is stage:
            self.state.stage = stage if running else None

    return property(lambda self: self.state.stage is stage, assign, doc=f"Whether the {stage.value} stage is running.")


class _LoopSlot:
    """An attribute that hands the Trainer to the loop that is assigned to it. It is read as any other is."""

    def __init__(self, fn: TrainerFn) -> None:
        self.fn = fn

    def __set__(self, trainer: Any, loop: Any) -> None:
        vars(trainer)[f"{self.fn.value}_loop"] = loop
        serve(loop, trainer, self.fn)


class TrainerProperties:
    """The read-only side of the Trainer."""

    callbacks: list[Callback]
    state: TrainerState
    validate_loop: EvaluationLoop
    test_loop: EvaluationLoop
    predict_loop: PredictionLoop
    accumulate_grad_batches: int
    limit_val_batches: Any
    num_sanity_val_steps: Any
    _context: RunContext
    _default_root_dir: str
    _fit_loop: FitLoop
    _loggers: list[Any]
    if not TYPE_CHECKING:
        validate_loop, test_loop = _LoopSlot(TrainerFn.VALIDATING), _LoopSlot(TrainerFn.TESTING)
        predict_loop = _LoopSlot(TrainerFn.PREDICTING)

    global_batch_size = view_of("_context.options.global_batch_size", "The rows that an update covers, if that is set.")
    micro_batch_size = view_of("_context.micro_batch_size", "The rows in a part of a batch; None if it is not split.")
    dialect: Dialect = view_of("_context.dialect", "Which version of Lightning this Trainer behaves as.", writable=True)
    progress: Progress = view_of("_context.progress", "The counters of the fit.", writable=True)
    is_filler_step: bool = view_of(
        "_context.is_filler_step", "Whether this batch is a repeat that must not count.", True
    )
    diverged: bool = view_of("_context.diverged", "Whether the latest fit ended because its weights hold NaN.")
    accelerator: Accelerator = view_of("_context.strategy.accelerator", "The kind of hardware.")
    precision_plugin: Precision = view_of("_context.strategy.precision_plugin", "The precision plugin.")
    lightning_module: LightningModule = view_of("_context.strategy.lightning_module", "The module, without wrappers.")
    model: Module = view_of(
        "_context.strategy.model", "The module, inside the strategy's wrapper if there is one.", writable=True
    )
    optimizers: list[Optimizer] = view_of(
        "_context.strategy.optimizers", "The optimizers of the latest fit.", writable=True
    )
    lr_scheduler_configs: list[LRSchedulerConfig] = view_of(
        "_context.strategy.lr_scheduler_configs", "The schedulers, each with its settings."
    )
    global_rank: int = view_of("_context.strategy.global_rank", "This process's number in the whole job.")
    local_rank: int = view_of("_context.strategy.local_rank", "This process's number on its machine.")
    node_rank: int = view_of("_context.strategy.node_rank", "This machine's number.")
    world_size: int = view_of("_context.strategy.world_size", "The number of processes.")
    num_nodes: int = view_of("_context.strategy.num_nodes", "The number of machines.")
    is_global_zero: bool = view_of("_context.strategy.is_global_zero", "Whether this is the first process of the job.")
    distributed_sampler_kwargs = view_of(
        "_context.strategy.distributed_sampler_kwargs", "How data is shared out, or None."
    )
    current_epoch: int = view_of("_context.progress.epoch", "The epoch, counted from 0.")
    global_step: int = view_of("_context.progress.global_step", "The optimizer steps taken so far.")
    is_last_batch: bool = view_of(
        "_context.progress.is_last_batch", "Whether the current training batch ends its epoch."
    )
    max_epochs: int | None = view_of("_fit_loop.max_epochs", "The most epochs to train.")
    min_epochs: int | None = view_of("_fit_loop.min_epochs", "The epochs to train before a request to stop is heeded.")
    min_steps: int | None = view_of("_fit_loop.min_steps", "The steps to take before a request to stop is heeded.")
    num_training_batches: int | float = view_of(
        "_fit_loop.max_batches", "The batches in an epoch; infinite if unknown.", True
    )
    num_test_batches = view_of("test_loop.batches_by_loader", "The batches of each test loader.")
    num_predict_batches = view_of("predict_loop.max_batches", "The batches of each prediction loader.")
    training: bool = _stage(RunningStage.TRAINING)
    sanity_checking: bool = _stage(RunningStage.SANITY_CHECKING)
    validating: bool = _stage(RunningStage.VALIDATING)
    testing: bool = _stage(RunningStage.TESTING)
    predicting: bool = _stage(RunningStage.PREDICTING)

    @property
    def max_steps(self) -> int:
        """The most optimizer steps to take, or -1. A program for Lightning 1.4 or older reads None for that."""
        steps = self._fit_loop.max_steps
        return None if steps == -1 and self._context.options.flags_of_19.get("none_for_no_steps") else steps  # type: ignore[return-value]

    @property
    def strategy(self) -> Strategy:
        """What places the module on its devices and connects the processes."""
        return self._context.strategy

    def _set_fit_loop(self, loop: FitLoop) -> None:
        self._fit_loop = loop
        loop.attach(self)  # type: ignore[arg-type]

    # Each batch reads this, and an `attrgetter` is quicker than a function of ours.
    fit_loop: FitLoop = property(  # type: ignore[assignment]
        attrgetter("_fit_loop"), _set_fit_loop, doc="The loop over epochs. A subclass of `FitLoop` can be assigned."
    )

    @property
    def _active_loop(self) -> Any:
        loops = {"validate": self._validation_loop, "sanity_check": self._validation_loop, "test": self.test_loop}
        stage = self.state.stage
        return (
            None if stage is None else {"train": self.fit_loop, "predict": self.predict_loop, **loops}.get(stage.value)
        )

    @property
    def _validation_loop(self) -> EvaluationLoop:
        return self.validate_loop if self.state.fn == "validate" else self.fit_loop.epoch_loop.val_loop

    @property
    def evaluating(self) -> bool:
        """Whether a validation, a test or (but in 1.9) a sanity check is running."""
        if self.sanity_checking and not self.dialect.sanity_check_is_evaluating:
            return False
        return self.state.stage is not None and self.state.stage.evaluating

    @property
    def interrupted(self) -> bool:
        """Whether an error or a signal ended the latest run."""
        return self.state.status is TrainerStatus.INTERRUPTED

    # For our own callbacks

    _skips_backward: bool = view_of("_fit_loop.epoch_loop.train_step.skips_backward", writable=True)

    @property
    def _window_is_full(self) -> bool:
        """Whether the epoch's batches so far make whole accumulation windows."""
        return self.fit_loop.epoch_loop.train_step.window.is_full()

    @property
    def _data_comes_from_hook(self) -> bool:
        """Whether a `*_dataloader` hook makes the running stage's loaders, so that they can be asked for again."""
        return self._active_loop._data_source.is_module()

    # Hardware

    @property
    def device_ids(self) -> list[int]:
        """The indices of the devices in use on this machine."""
        indices = [it if isinstance(it, int) else getattr(it, "index", None) for it in self.strategy.parallel_devices]
        return [index if isinstance(index, int) else position for position, index in enumerate(indices)]

    @property
    def num_devices(self) -> int:
        """The number of devices in use on this machine."""
        return len(self.device_ids)

    @property
    def precision(self) -> Any:
        """The precision's name, such as "bf16-mixed"."""
        name = self.strategy.precision_plugin.precision
        short = {long: short for short, long in SHORT_NAMES.items()}.get(name, name)
        return str(short) if self.dialect.short_precision_names else name

    @property
    def scaler(self) -> Any:
        """The gradient scaler of "16-mixed", or None."""
        return getattr(self.strategy.precision_plugin, "scaler", None)

    # Data

    @property
    def train_dataloader(self) -> Any:
        """The training data, once it is loaded."""
        return shown_loaders(self.dialect, self.fit_loop._combined_loader, training=True)

    @train_dataloader.setter
    def train_dataloader(self, loaders: Any) -> None:
        self.fit_loop._combined_loader = None
        if loaders is not None:
            self.fit_loop._data_source.instance = loaders
            self.fit_loop.setup_data(iterate=False)

    @property
    def val_dataloaders(self) -> Any:
        """The validation data, once it is loaded."""
        loops = (self._validation_loop, self.fit_loop.epoch_loop.val_loop, self.validate_loop)
        return shown_loaders(
            self.dialect, next((it._combined_loader for it in loops if it._combined_loader is not None), None)
        )

    @property
    def test_dataloaders(self) -> Any:
        """The test data, once it is loaded."""
        return shown_loaders(self.dialect, self.test_loop._combined_loader)

    @property
    def predict_dataloaders(self) -> Any:
        """The prediction data, once it is loaded."""
        return shown_loaders(self.dialect, self.predict_loop._combined_loader)

    @property
    def num_val_batches(self) -> list[Any]:
        """The batches of each validation loader."""
        return self._validation_loop.batches_by_loader

    @property
    def num_sanity_val_batches(self) -> list[Any]:
        """The batches of each validation loader that the sanity check uses."""
        return [min(self.num_sanity_val_steps, batches) for batches in self.num_val_batches]

    @property
    def enable_validation(self) -> bool:
        """Whether a fit validates."""
        has_data = self.fit_loop.epoch_loop.val_loop._data_source.is_defined()
        return has_data and self.limit_val_batches > 0 and is_overridden("validation_step", self.lightning_module)

    @property
    def has_validated(self) -> bool:
        """Whether the fit has run a validation, other than its sanity check."""
        return self.fit_loop.epoch_loop.val_loop.has_run

    @property
    def will_validate(self) -> bool:
        """At the end of an epoch: whether the fit has validated, or can be expected to."""
        return self.fit_loop.expects_validation()

    @property
    def validation_follows(self) -> bool:
        """At the end of a batch: whether it will be validated before another is trained on."""
        return self.fit_loop.validation_follows()

    @property
    def fresh_metrics(self) -> set[str]:
        """During a fit: the names in `callback_metrics` that the running step, validation or epoch's end has logged."""
        return self.fit_loop.epoch_loop.fresh_metrics()

    @property
    def estimated_stepping_batches(self) -> int | float:
        """The optimizer steps that the whole fit will take. It loads the training data if need be."""
        if self._context.hooks.current in ("configure_optimizers", "setup"):
            self._context.sized_by_steps = True
        max_epochs, max_steps = self.max_epochs, self.fit_loop.max_steps
        if max_epochs == -1 or (max_epochs is None and max_steps != -1):
            return math.inf if max_steps == -1 else max_steps
        if self.fit_loop._combined_loader is None:
            self.fit_loop.setup_data()
        if self.num_training_batches == math.inf:
            return max_steps
        epochs = max(1000 if max_epochs is None else max_epochs, 1)
        steps = steps_in_epochs(self._context, self.num_training_batches, epochs)
        return steps if max_steps == -1 else min(steps, max_steps)

    # Callbacks, loggers and files

    def _callbacks_of(self, kind: type) -> list[Any]:
        return [callback for callback in self.callbacks if isinstance(callback, kind)]

    @property
    def checkpoint_callbacks(self) -> list[Checkpoint]:
        """The callbacks that save checkpoints."""
        return self._callbacks_of(Checkpoint)

    @property
    def checkpoint_callback(self) -> Checkpoint | None:
        """The first callback that saves checkpoints, or None."""
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callbacks(self) -> list[EarlyStopping]:
        """The `EarlyStopping` callbacks."""
        return self._callbacks_of(EarlyStopping)

    @property
    def early_stopping_callback(self) -> EarlyStopping | None:
        """The first `EarlyStopping`, or None."""
        return next(iter(self.early_stopping_callbacks), None)

    @property
    def progress_bar_callback(self) -> ProgressBar | None:
        """The progress bar, or None."""
        return next(iter(self._callbacks_of(ProgressBar)), None)

    @property
    def loggers(self) -> list[Logger]:
        """All loggers."""
        return self._loggers

    @loggers.setter
    def loggers(self, loggers: list[Any] | None) -> None:
        self._loggers = loggers or []

    @property
    def logger(self) -> Logger | None:
        """The first logger, or None."""
        return next(iter(self._loggers), None)

    @logger.setter
    def logger(self, logger: Any) -> None:
        self._loggers = [logger] if logger else []

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """The latest value of everything logged, as tensors. Reading it never communicates with other ranks."""
        if self._context.queued_logs:
            log_queued(self._context)
        self._context.reports.publish()
        return self._context.reports.for_callbacks

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        """The latest values that are meant for the loggers."""
        self._context.reports.publish()
        return self._context.reports.logged

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        """The latest values logged with `prog_bar=True`, as numbers."""
        reports = self._context.reports
        reports.publish()
        reports.for_bar.update(read_scalars(reports.for_bar))
        return reports.for_bar

    @property
    def default_root_dir(self) -> str:
        """Where logs and checkpoints go unless a logger or callback says otherwise."""
        root = self._default_root_dir
        return os.path.normpath(files.local_path(root)) if files.is_local(root) else root

    @property
    def log_dir(self) -> str | None:
        """The first logger's folder, or `default_root_dir`. During a run, every rank must read it or none."""
        logger = self.logger
        own_folder = isinstance(logger, (TensorBoardLogger, CSVLogger))
        folder = self.default_root_dir if logger is None else logger.log_dir if own_folder else logger.save_dir
        return self.strategy.broadcast(folder)

    @property
    def run_id(self) -> str | None:
        """The id of the run that was fitted last. Its checkpoints and its record carry it, and a resume keeps it."""
        return None if self._context.run is None else self._context.run.record.id

    @property
    def named_ckpt_path(self) -> str | None:
        """`ckpt_path` if you chose that file, and None if "last" or a requeued job found it."""
        is_named = self._context.names_ckpt_path and isinstance(self.ckpt_path, (str, os.PathLike))
        return str(self.ckpt_path) if is_named else None

    @property
    def ckpt_path(self) -> Any:
        """The checkpoint that the latest run restored. One that you assign is used by every later run."""
        return self._context.ckpt_path

    @ckpt_path.setter
    def ckpt_path(self, path: Any) -> None:
        self._context.ckpt_path = self._assigned_ckpt_path = path
