"""The Trainer: a short front that hands each group of flags to the part that owns it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import timedelta
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fulmen._torch.private import is_compiled, uncompiled
from fulmen.core.argparsing import ArgparseMethods
from fulmen.core.callback import Callback
from fulmen.core.datamodule import LightningDataModule
from fulmen.core.module import LightningModule
from fulmen.loggers.logger import Logger
from fulmen.names.foreign import refuse_real_lightning
from fulmen.profilers import Profiler, resolve_profiler
from fulmen.runtime.accelerators import Accelerator
from fulmen.runtime.environments import ClusterEnvironment
from fulmen.runtime.layer_sync import LayerSync
from fulmen.runtime.precision import Precision
from fulmen.runtime.resolve import resolve
from fulmen.runtime.strategies.base import Strategy
from fulmen.storage.checkpoint_io import CheckpointIO, Stamp
from fulmen.trainer import pickling
from fulmen.trainer.borrowed import Members19, OlderMembers, PrivateMembers, may_swap_connectors
from fulmen.trainer.checkpoints import restoring, saving
from fulmen.trainer.context import Options, RunContext
from fulmen.trainer.defaults import make_callbacks, make_loggers
from fulmen.trainer.flags import LIMITS, resolve_flags, set_torch_switches, with_outside_flags
from fulmen.trainer.insight.probe import PROBE_VARIABLE, attach_probe, planned_devices
from fulmen.trainer.loops.evaluation import EvaluationLoop
from fulmen.trainer.loops.fit import FitLoop
from fulmen.trainer.loops.nested import run_within_fit
from fulmen.trainer.loops.prediction import PredictionLoop
from fulmen.trainer.progress import EPOCH_START
from fulmen.trainer.properties import TrainerProperties
from fulmen.trainer.run import Request, launch
from fulmen.trainer.runs import locate
from fulmen.trainer.runs.identity import check_name
from fulmen.trainer.services import TrainerServices
from fulmen.trainer.states import RunningStage, TrainerFn, TrainerState, TrainerStatus
from fulmen.trainer.trials import run_forward_passes, trials
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.rank_zero import rank_zero_info

Plugin = Precision | CheckpointIO | ClusterEnvironment | LayerSync
if TYPE_CHECKING:
    Switch = bool | None
else:  # Libraries compare an override's annotation with this one, and Lightning's was `bool` until 2.5.
    Switch = bool

_PARTS = ("accelerator", "strategy", "callbacks", "plugins", "profiler")
_PLAIN_FLAGS = (
    *LIMITS,
    *"""accumulate_grad_batches barebones check_val_every_n_epoch enable_autolog_hparams fast_dev_run
    gradient_clip_algorithm gradient_clip_val log_every_n_steps num_sanity_val_steps overfit_batches
    reload_dataloaders_every_n_epochs val_check_interval""".split(),  # noqa: SIM905
)


class Trainer(TrainerProperties, TrainerServices, Members19, OlderMembers, PrivateMembers, ArgparseMethods):
    """Runs a `LightningModule`: `fit`, `validate`, `test` and `predict`.

    docs/trainer.md#flags describes its arguments: Lightning's flags, and some of its own.
    """

    # Flags that keep their names as attributes, and may be changed between runs.
    barebones: bool
    check_val_every_n_epoch: int | None
    enable_autolog_hparams: bool
    fast_dev_run: int | bool
    gradient_clip_algorithm: str | None
    gradient_clip_val: float | None
    limit_predict_batches: int | float
    limit_test_batches: int | float
    limit_train_batches: int | float
    log_every_n_steps: int
    overfit_batches: int | float
    reload_dataloaders_every_n_epochs: int
    val_check_interval: Any

    @with_outside_flags
    def __init__(
        self,
        *,
        accelerator: str | Accelerator = "auto",
        strategy: str | Strategy = "auto",
        devices: list[int] | str | int = "auto",
        num_nodes: int = 1,
        precision: int | str | None = None,
        logger: Logger | Iterable[Logger] | bool | None = None,
        callbacks: list[Callback] | Callback | None = None,
        fast_dev_run: int | bool = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        max_time: str | timedelta | dict[str, int] | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        overfit_batches: int | float = 0.0,
        val_check_interval: int | float | str | timedelta | dict[str, int] | None = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: int | float | None = None,
        gradient_clip_algorithm: str | None = None,
        deterministic: bool | Literal["warn"] | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        profiler: Profiler | str | None = None,
        detect_anomaly: bool = False,
        barebones: bool = False,
        plugins: Plugin | list[Plugin] | None = None,
        sync_batchnorm: bool = False,
        reload_dataloaders_every_n_epochs: int = 0,
        default_root_dir: str | os.PathLike | None = None,
        enable_autolog_hparams: bool = True,
        model_registry: str | None = None,
        compile: bool | Literal["step"] | dict[str, Any] = False,
        pad_evaluation: bool | None = None,
        replay_data: bool = True,
        weighted_loss: bool = False,
        micro_batch_size: int | Literal["auto"] | None = None,
        activation_checkpointing: Any = None,
        shard_iterables: bool | None = None,
        validate_at_end: bool = False,
        on_nonfinite: Literal["end", "warn", "skip", "stop"] = "end",
        global_batch_size: int | None = None,
        run_name: str | None = None,
    ) -> None:
        flags = resolve_flags({name: value for name, value in locals().items() if name != "self"})
        refuse_real_lightning(**{name: flags[name] for name in _PARTS})
        super().__init__()
        vars(self).update({name: flags[name] for name in _PLAIN_FLAGS})
        options = Options(
            compile=compile,
            detect_anomaly=detect_anomaly,
            use_distributed_sampler=use_distributed_sampler,
            pad_evaluation=pad_evaluation,
            replay_data=replay_data,
            weighted_loss=weighted_loss,
            micro_batch_size=micro_batch_size,
            activation_checkpointing=activation_checkpointing,
            shard_iterables=shard_iterables,
            validate_at_end=validate_at_end,
            on_nonfinite=on_nonfinite,
            global_batch_size=global_batch_size,
            deterministic=bool(deterministic),
            run_name=check_name(run_name),
            validation_seconds=flags["validation_seconds"],
        )
        runtime = resolve(
            accelerator, strategy, planned_devices(devices), num_nodes, precision, plugins, sync_batchnorm
        )
        self._context = RunContext(self, runtime, options)
        set_torch_switches(deterministic, benchmark)
        self._default_root_dir = os.fspath(default_root_dir or os.getcwd())

        if may_swap_connectors(type(self)):
            from fulmen.compat.connectors import hand_out_connectors

            hand_out_connectors(self, flags)
        else:
            self.callbacks = make_callbacks(flags)
        self._loggers = make_loggers(flags["logger"], self.default_root_dir, fast_dev_run)
        self.profiler = resolve_profiler(profiler)
        self.datamodule: Any = None

        self.state = TrainerState()
        self.should_stop = self.received_sigterm = False
        self.raised_flags: frozenset[str] = frozenset()  # the names from `strategy.flags` that are due in this batch
        self.val_check_batch: Any = None
        self._assigned_ckpt_path = None

        self.fit_loop = FitLoop(min_epochs, flags["max_epochs"])
        self.fit_loop.min_steps, self.fit_loop.max_steps = min_steps, flags["max_steps"]
        self.validate_loop = EvaluationLoop(self, TrainerFn.VALIDATING, inference_mode=inference_mode)
        self.test_loop = EvaluationLoop(self, TrainerFn.TESTING, inference_mode=inference_mode)
        self.predict_loop = PredictionLoop(self, inference_mode)

    def fit(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
        ckpt_path: str | Path | None = None,
        weights_only: bool | None = None,
        *,
        restore: Collection[str] | None = None,
    ) -> None:
        """Train, on the loaders given or on those of the data module or the module.

        `ckpt_path` is a file to resume from, or "last" or "best". `restore` limits what is taken from it to some of
        "weights", "optimizers", "schedulers", "progress", "data" and "callbacks". No code from the file runs unless
        `weights_only` is False.
        """
        if self.fit_loop.is_training:
            raise RuntimeError("This Trainer is in the middle of a fit. Use another Trainer for a fit within it.")
        if isinstance(train_dataloaders, LightningDataModule):
            train_dataloaders, datamodule = None, train_dataloaders
        ckpt_path = self._context.options.flags_of_19.get("resume_from_checkpoint") if ckpt_path is None else ckpt_path
        if restore is not None and ckpt_path is None and self._assigned_ckpt_path is None:
            raise ValueError("`restore` says what to take from a checkpoint, so it needs a `ckpt_path`.")
        if PROBE_VARIABLE in os.environ:  # the program runs under `fulmen verify`
            ckpt_path, restore = attach_probe(self, ckpt_path, restore)
        parts = restoring.check_parts(restore)
        loaders = {self.fit_loop: train_dataloaders, self.fit_loop.epoch_loop.val_loop: val_dataloaders}
        request = self._attach(TrainerFn.FITTING, model, loaders, datamodule, ckpt_path, weights_only)
        request.parts, self.progress.phase = parts, EPOCH_START
        self.should_stop = self.should_stop and not self.dialect.clears_stop_request and not self._context.diverged
        self._context.diverged = self._context.sized_by_steps = False
        launch(self, request)

    def validate(
        self,
        model: LightningModule | None = None,
        dataloaders: Any = None,
        ckpt_path: str | Path | None = None,
        verbose: bool = True,
        datamodule: LightningDataModule | None = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Run the validation data once, and return each loader's metrics. With no `model`, use the best checkpoint."""
        self.validate_loop.verbose = verbose
        data = (dataloaders, datamodule)
        return self._infer(self.validate_loop, TrainerFn.VALIDATING, model, *data, ckpt_path, weights_only)

    def test(
        self,
        model: LightningModule | None = None,
        dataloaders: Any = None,
        ckpt_path: str | Path | None = None,
        verbose: bool = True,
        datamodule: LightningDataModule | None = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Run the test data once, and return each loader's metrics. With no `model`, use the best checkpoint."""
        self.test_loop.verbose = verbose
        data = (dataloaders, datamodule)
        return self._infer(self.test_loop, TrainerFn.TESTING, model, *data, ckpt_path, weights_only)

    def predict(
        self,
        model: LightningModule | None = None,
        dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: str | Path | None = None,
        weights_only: bool | None = None,
        *,
        gather: bool = False,
    ) -> list[Any] | None:
        """Return what `predict_step` gives for this rank's batches; with `gather`, all ranks', in data set order."""
        spawns = getattr(self.strategy.launcher, "returns_results", False) and self.world_size > 1
        if gather and return_predictions is False:
            raise MisconfigurationException("gather=True returns predictions, which return_predictions=False forbids.")
        self.predict_loop.return_predictions = gather or (
            not spawns if return_predictions is None else return_predictions
        )
        self.predict_loop.gathers = gather or (
            spawns and bool(return_predictions)
        )  # the caller has no share of its own
        self.predict_loop.gathers_for_hooks = gather
        data = (dataloaders, datamodule)
        return self._infer(self.predict_loop, TrainerFn.PREDICTING, model, *data, ckpt_path, weights_only)

    def save_checkpoint(
        self, filepath: str | Path, weights_only: Switch = None, storage_options: Any | None = None
    ) -> Stamp | None:
        """Write a checkpoint. Call it on every rank for an exact resume; on rank 0 alone it still does not hang.

        The result says which run the file belongs to, and whether its weights are finite.
        """
        if self.lightning_module is None:
            raise AttributeError("There is no module to save yet. Call `fit`, `validate`, `test` or `predict` first.")
        self._context.hooks.module = self.lightning_module
        options = saving.Options(bool(weights_only), storage_options, self._frozen_base)
        return saving.save(self, filepath, options) if self._context.may_save else None

    @contextlib.contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """Create a module directly on the device and in the precision. `empty_init` skips random initialisation."""
        with self.strategy.tensor_init_context(empty_init=empty_init):
            yield

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print once on each machine."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    def _infer(
        self, loop: Any, fn: TrainerFn, model: Any, loaders: Any, datamodule: Any, ckpt_path: Any, weights_only: Any
    ) -> Any:
        if isinstance(loaders, LightningDataModule):
            loaders, datamodule = None, loaders
        if self.fit_loop.is_training:
            return run_within_fit(loop, fn, uncompiled(model), loaders, datamodule, ckpt_path)
        return launch(self, self._attach(fn, model, {loop: loaders}, datamodule, ckpt_path, weights_only))

    def _attach(
        self,
        fn: TrainerFn,
        model: Any,
        loaders: dict[Any, Any],
        datamodule: Any,
        ckpt_path: Any,
        weights_only: bool | None,
    ) -> Request:
        """Check and connect the arguments that all four entry points share."""
        refuse_real_lightning(model=model, datamodule=[datamodule, *loaders.values()])
        compiler = None
        if is_compiled(model):
            model, compiler = uncompiled(model), model.dynamo_ctx
        ckpt_path = self._assigned_ckpt_path if ckpt_path is None else ckpt_path
        if model is None and fn is not TrainerFn.FITTING and self.lightning_module is not None:
            model = self.lightning_module
            if ckpt_path is None:
                ckpt_path = locate.best_path(self)
                rank_zero_info(f"`{fn.value}` was given no model, so it uses the best checkpoint.")
        if not isinstance(model, LightningModule):
            got = (
                "None"
                if model is None
                else f"the class {model.__name__}"
                if isinstance(model, type)
                else f"a {type(model).__qualname__}"
            )
            raise TypeError(f"`trainer.{fn.value}` needs an instance of a LightningModule, but got {got}.")
        for loop, given in loaders.items():
            if isinstance(given, LightningDataModule):
                loaders[loop], datamodule = None, given
        if datamodule is not None and any(given is not None for given in loaders.values()):
            raise MisconfigurationException(f"`trainer.{fn.value}` got both loaders and a data module. Pass only one.")

        self._context.connect(model)
        model.trainer, self._context.hooks.datamodule = self, datamodule
        if datamodule is not None:
            self.datamodule, datamodule.trainer = datamodule, self
        for loop, given in loaders.items():
            loop._combined_loader = None
            loop._data_source.attach(given, model, datamodule)
        stage = RunningStage.TRAINING if fn is TrainerFn.FITTING else RunningStage(fn.value)
        self.state.fn, self.state.status, self.state.stage = fn, TrainerStatus.RUNNING, stage
        return Request(self._context, ckpt_path, weights_only, compiler=compiler)

    def _run_stage(self) -> Any:
        """All between the set-up and the teardown. Subclasses wrap it."""
        return self._context.stage()

    def _trials(self, observer: Callback, changes_data: bool = False) -> Any:
        return trials(self, self._context, observer, changes_data)

    def _run_forward_passes(self) -> None:
        run_forward_passes(self, self._context)

    @classmethod
    def _command_line_parameters(cls, own: Mapping[str, Parameter]) -> Mapping[str, Parameter]:
        """Those of Lightning 1.9, and on top of them a subclass's own."""
        from fulmen.legacy.flags import SIGNATURE

        return {**SIGNATURE.parameters, **({} if cls.__init__ is Trainer.__init__ else own)}

    def __getstate__(self) -> dict[str, Any]:
        return pickling.state_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore(self, state)

    def __copy__(self) -> Trainer:
        """A shallow copy shares the loops, which `__setstate__` would take over."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin
