"""One call of fit, validate, test or predict, from launch to teardown."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from fulmen.core import weights_origin
from fulmen.core.logging import lend_logging
from fulmen.metrics.isolation import leaving_no_trace
from fulmen.profilers.profiler import PassThroughProfiler
from fulmen.runtime import frozen, originals
from fulmen.runtime.recompute import recomputing
from fulmen.trainer import reuse, spawned
from fulmen.trainer.checkpoints import restoring
from fulmen.trainer.checkpoints.best import restore_best_weights
from fulmen.trainer.checkpoints.changes import Changes
from fulmen.trainer.checks import check_module, signs_of_19
from fulmen.trainer.context import RunContext
from fulmen.trainer.defaults import with_module_callbacks
from fulmen.trainer.hyperparameters import drop_unpicklable_hyperparameters, log_hyperparameters
from fulmen.trainer.insight.mistakes import check_spelling
from fulmen.trainer.insight.notes import note_position
from fulmen.trainer.profiling import profiled
from fulmen.trainer.runs import agent, locate
from fulmen.trainer.runs.identity import Identity, identify, note_structure
from fulmen.trainer.runs.turns import count_fit, forget_fit
from fulmen.trainer.states import RunningStage, TrainerFn, TrainerStatus
from fulmen.trainer.step.combinations import check_combinations
from fulmen.trainer.step.thawing import keeping_originals
from fulmen.trainer.stopping import preemption
from fulmen.utilities.exceptions import SIGTERMException, TunerExit
from fulmen.utilities.overrides import is_overridden
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn
from fulmen.utilities.seed import isolate_rng
from fulmen.utilities.warnings import PossibleUserWarning

if TYPE_CHECKING:
    from fulmen.trainer.runs.current_run import CurrentRun
    from fulmen.trainer.trainer import Trainer


@dataclasses.dataclass
class Request:
    """What the processes that carry out a run need, besides the Trainer."""

    context: RunContext
    ckpt_path: Any
    weights_only: bool | None
    parts: frozenset[str] = frozenset(restoring.PARTS)
    compiler: Callable[[Any], Any] | None = None
    has_used_counters: bool = False  # whether the Trainer's are those of another module's fit
    identity: Identity = dataclasses.field(default_factory=Identity)
    origin: weights_origin.WeightsOrigin | None = None  # of the weights that are evaluated
    record: originals.Record = dataclasses.field(default_factory=originals.Record)  # which a pickled module lacks


def launch(trainer: Trainer, request: Request) -> Any:
    """Carry out the run here, or in the processes that the strategy starts."""
    launcher = trainer.strategy.launcher
    try:
        with _identified(trainer, request), _noting_reuse(trainer, request), _tracing_weights(trainer, request):
            if launcher is None:
                return run(trainer, request)
            if not launcher.returns_results:
                return launcher.launch(run, trainer, request)
            for logger in trainer.loggers:
                _ = logger.version  # chosen now, so that all processes and later runs agree on it
            request.record = originals.record_of(trainer.lightning_module)
            return spawned.adopt(trainer, request.context, launcher.launch(_run_spawned, trainer, request))
    except BaseException as error:
        trainer.state.status, trainer.state.stage = TrainerStatus.INTERRUPTED, None
        if getattr(launcher, "returns_results", False):
            spawned.report_failure(trainer, request.context, error)
        if not isinstance(error, KeyboardInterrupt):
            raise
        rank_zero_info("Interrupted by Ctrl-C.")
        if trainer.dialect.exits_on_keyboard_interrupt:
            sys.exit(1)
        return None


@contextlib.contextmanager
def _identified(trainer: Trainer, request: Request) -> Iterator[None]:
    """Note what is trained, and which fit of the program this is. Only the caller's process sees all of those."""
    if trainer.state.fn is not TrainerFn.FITTING:
        request.identity = (
            identify(trainer, request.ckpt_path) if request.ckpt_path in ("last", "best", "hpc") else request.identity
        )
        yield
        return
    request.identity, earlier = identify(trainer, request.ckpt_path), request.context.run
    goes_on = earlier is not None and request.ckpt_path is None and _has_trained(trainer, earlier)
    request.context.run = earlier if goes_on else None
    fit = count_fit(trainer, request.identity, request.ckpt_path is not None, earlier.identity if goes_on else None)
    try:
        yield
    except (OSError, MemoryError, torch.OutOfMemoryError):
        fit.is_cut_off = True
        raise
    fit.is_finished = True
    if not _has_trained(trainer, request.context.run) and not trainer.global_step:
        forget_fit(fit)


def _has_trained(trainer: Trainer, run: CurrentRun | None) -> bool:
    return trainer.progress.total_batches > 0 or (run is not None and run.is_outrun)


@contextlib.contextmanager
def _noting_reuse(trainer: Trainer, request: Request) -> Iterator[None]:
    fitting = trainer.state.fn is TrainerFn.FITTING
    request.has_used_counters = fitting and reuse.begin_fit(trainer)
    yield
    if fitting:
        reuse.end_fit(trainer)


@contextlib.contextmanager
def _tracing_weights(trainer: Trainer, request: Request) -> Iterator[None]:
    from fulmen.trainer.runs.evaluations import origin_after_fit

    module, fitting = trainer.lightning_module, trainer.state.fn is TrainerFn.FITTING
    request.origin = None if fitting or request.ckpt_path is not None else weights_origin.recall(module)
    yield
    weights_origin.remember(module, origin_after_fit(trainer) if fitting else request.origin)


def _run_spawned(trainer: Trainer, request: Request) -> Any:
    trainer.lightning_module.trainer = trainer  # a module is pickled without it
    originals.take_over(trainer.lightning_module, request.record)
    return spawned.collect(trainer, request.context, run(trainer, request))


def run(trainer: Trainer, request: Request) -> Any:
    """The run, on one rank."""
    from fulmen.trainer.insight import vitals  # these two are not needed to import the Trainer
    from fulmen.trainer.runs.evaluations import note_evaluation

    context, hooks, fitting = request.context, request.context.hooks, trainer.state.fn is TrainerFn.FITTING
    hooks.reset()
    hooks.module = trainer.lightning_module
    with contextlib.ExitStack() as stack:
        try:
            context.names_ckpt_path, context.logger_error = request.ckpt_path not in (None, "last", "hpc"), None
            checkpoint, changes = _set_up(trainer, request, stack)
            if request.has_used_counters and (checkpoint is None or "progress" not in request.parts):
                reuse.refuse_used_counters(trainer)
            if fitting:
                stack.push(lambda _, error, __: context.run.end(trainer, error))
                signals = stack.enter_context(preemption.handling_signals(trainer))
                hooks.on_all("on_fit_start")
            else:
                stack.enter_context(preemption.requeueing_when_warned(trainer))
            log_hyperparameters(trainer)
            changed = []
            if checkpoint is not None and changes is not None:
                changes.check(checkpoint, request.parts)
                restoring.restore_training(trainer, checkpoint, request.parts)
                changed = changes.apply(checkpoint, request.parts)
                locate.refuse_idle_change(request.identity, checkpoint, changed)
            del checkpoint
            if not trainer.dialect.always_zero_grad_for_validation:
                trainer.lightning_module.zero_grad()
            trains = fitting and not context.run.is_outrun
            if trains:
                context.run.begin(trainer, changed)
                _run_stage(trainer, context, functools.partial(_train, trainer, context, signals))
                restore_best_weights(trainer, request.weights_only)
            results = None if fitting else _run_stage(trainer, context, trainer._active_loop.run)
            if results and request.origin is not None and trainer.state.fn is not TrainerFn.PREDICTING:
                note_evaluation(trainer, request.origin, results)
            release(trainer, context)
            if trains:
                locate.clear_after_finished_run(trainer, context.run)
            if fitting:
                hooks.on_all("on_fit_end")
            _tear_down(trainer, context)
            if trains:
                vitals.tell(trainer)
        except TunerExit:
            results = None
            release(trainer, context)
            _tear_down(trainer, context)
        except BaseException as error:
            if (loop := trainer._active_loop) is not None:
                note_position(error, getattr(loop, "epoch_loop", loop) if trainer.training else loop)
            agent.note_error(trainer, error)
            _interrupt(trainer, context, error)
            raise
        trainer.state.status, trainer.state.stage = TrainerStatus.FINISHED, None
    return results


def _run_stage(trainer: Trainer, context: RunContext, stage: Callable[[], Any]) -> Any:
    """Go through the Trainer's method, which a subclass may have wrapped."""
    outer, context.stage = context.stage, stage  # `on_train_end` may start a test
    try:
        return trainer._run_stage()
    finally:
        context.stage = outer


def _train(trainer: Trainer, context: RunContext, signals: Any) -> None:
    from fulmen.trainer.insight import vitals

    _check_sanity(trainer, context)
    with (
        vitals.measured(trainer),
        _training(context),
        preemption.saving_when_cut_off(trainer, signals),
        keeping_originals(context, trainer._train_step),
    ):
        trainer.fit_loop.run()


def _set_up(
    trainer: Trainer, request: Request, stack: contextlib.ExitStack
) -> tuple[dict[str, Any] | None, Changes | None]:
    """Everything up to a module on its device, with its optimizers.

    Returns the checkpoint, if one is restored, and for a fit what will keep the user's changes over its state.
    """
    context = request.context
    hooks, strategy, module, dialect = context.hooks, context.strategy, trainer.lightning_module, context.dialect
    stage: Any = trainer.state.fn
    context.reports.clear()
    context.log_to(None)
    trainer.fit_loop.epoch_loop.store.reset()
    drop_unpicklable_hyperparameters(module)
    trainer.callbacks = with_module_callbacks(trainer.callbacks, hooks.on_module("configure_callbacks"))
    stack.enter_context(lend_logging(module, trainer.callbacks))
    check_spelling(context, [module, hooks.datamodule, *trainer.callbacks])
    check_module(trainer, stage.value)
    if stage is TrainerFn.FITTING:
        check_combinations(context)
        _settle_limits(trainer)
    if (signs := signs_of_19(trainer)) or dialect.old_hooks or context.options.flags_of_19:
        from fulmen.legacy.engage import engage

        stack.enter_context(engage(trainer, context, signs))

    if not isinstance(trainer.profiler, PassThroughProfiler):
        stack.enter_context(profiled(trainer, context))
    if dialect.prepare_data_first:
        prepare_data(trainer, context, wait=False)
    strategy.setup_environment()
    request.identity.agents = agent.meet(trainer)
    if not isinstance(trainer.profiler, PassThroughProfiler):
        trainer.profiler._lightning_module = module
        trainer.profiler.setup(
            stage=stage, local_rank=trainer.local_rank if trainer.world_size > 1 else None, log_dir=trainer.log_dir
        )
    if not dialect.prepare_data_first:
        prepare_data(trainer, context, wait=True)
        module._device = strategy.root_device
    for logger in trainer.loggers:
        getattr(logger, "experiment", None)  # made before `setup`, which may write to its folder
    strategy.barrier("before setup")
    if trainer.datamodule is not None:
        hooks.on(trainer.datamodule, "setup", stage=stage)
    hooks.on_callbacks("setup", stage=stage)
    hooks.on_module("setup", stage=stage)
    strategy.barrier("after setup")

    identity, choice = request.identity, locate.Choice()

    def restore() -> dict[str, Any] | None:
        nonlocal choice
        context.ckpt_path, checkpoint, choice = locate.load(trainer, request.ckpt_path, request.weights_only, identity)
        if identity.names_file and choice.run is not None:  # a restart has found its own run instead
            if checkpoint.get(frozen.KEY) and "weights" in request.parts and "progress" not in request.parts:
                restoring.restore_weights_of(trainer, request.ckpt_path, request.weights_only)  # the run's base
            request.parts, context.names_ckpt_path = frozenset(restoring.PARTS), False
        if stage is TrainerFn.FITTING and (context.run is None or checkpoint is not None):
            continued = checkpoint if "progress" in request.parts else None
            context.run = locate.run_to_fit(trainer, identity, continued, choice if continued else locate.Choice())
            context.run.is_outrun = locate.is_outrun(identity, checkpoint, choice)
            request.parts = frozenset({"weights"}) if context.run.is_outrun else request.parts
        if checkpoint is not None:
            request.origin = weights_origin.WeightsOrigin.of_checkpoint(checkpoint, context.ckpt_path)
            locate.follow_move(trainer, checkpoint)
            with locate.naming_the_way_out(identity, choice):
                restoring.restore_modules(trainer, checkpoint, request.parts)
        return checkpoint

    identity.processes = trainer.world_size
    note_structure(identity, module)
    late = strategy.restore_checkpoint_after_setup or strategy.precision_plugin.changes_layers
    early = dialect.weights_before_configure_model and not is_overridden("configure_model", module)
    checkpoint = restore() if early and not late else None
    for name in ("configure_sharded_model", "configure_model"):
        if is_overridden(name, module):
            with (
                strategy.tensor_init_context(),
                strategy.model_sharded_context(),
                strategy.precision_plugin.module_init_context(),
            ):
                hooks.on_module(name)
            if not early:
                note_structure(identity, module)
    checkpoint = restore() if not early and not late else checkpoint
    strategy.setup(trainer)
    if context.options.activation_checkpointing and stage is TrainerFn.FITTING:
        stack.enter_context(recomputing(module, context.options.activation_checkpointing))
    if context.options.global_batch_size is not None and stage is TrainerFn.FITTING:
        from fulmen.trainer.global_batch import checks, same_bits

        checks.check_module(context)
        if context.options.keeps_bits:
            stack.enter_context(same_bits.one_thread())
    if request.compiler is not None or context.options.compile is not False:
        from fulmen.trainer.compiling.compiler import compiling  # it imports torch's compiler, which is slow

        stack.enter_context(compiling(context, request.compiler))
    changes = Changes(trainer) if stage is TrainerFn.FITTING else None
    identity.optimizers = [] if changes is None else changes.first
    checkpoint = restore() if late else checkpoint
    if changes is not None:
        locate.confirm(trainer, identity, choice)
        context.run.identity = identity
    return checkpoint, changes


def prepare_data(trainer: Trainer, context: RunContext, wait: bool) -> None:
    for owner in (trainer.datamodule, trainer.lightning_module):
        if is_overridden("prepare_data", owner):
            per_node = getattr(owner, "prepare_data_per_node", True)
            if trainer.local_rank == 0 and (per_node or trainer.node_rank == 0):
                context.hooks.on(owner, "prepare_data")
            if wait:
                trainer.strategy.barrier("prepare_data")


def _settle_limits(trainer: Trainer) -> None:
    fit_loop = trainer.fit_loop
    if fit_loop.max_epochs is None:
        limited = fit_loop.max_steps != -1 or any(getattr(it, "_duration", None) for it in trainer.callbacks)
        fit_loop.max_epochs = -1 if limited else 1000
        if not limited:
            rank_zero_warn("Training stops after 1000 epochs, as max_epochs is not set.", category=PossibleUserWarning)
    if fit_loop.min_epochs is None:
        fit_loop.min_epochs = int(fit_loop.min_steps is not None)


def _check_sanity(trainer: Trainer, context: RunContext) -> None:
    """Try a few validation batches, so that an error in them shows before an epoch has been trained."""
    fit_loop = trainer.fit_loop
    fit_loop.validates = trainer.enable_validation
    fit_loop.switches.attributes.note_given()
    is_skipped = fit_loop.resuming is not None and fit_loop.resuming.skips_sanity_check
    if fit_loop.validates and trainer.num_sanity_val_steps > 0 and not is_skipped:
        with isolate_rng(), leaving_no_trace(trainer.lightning_module, trainer.callbacks):
            trainer.state.stage = RunningStage.SANITY_CHECKING
            context.hooks.on_callbacks("on_sanity_check_start")
            fit_loop.epoch_loop.val_loop.run()
            context.hooks.on_callbacks("on_sanity_check_end")
            context.reports.clear()
            trainer.state.stage = RunningStage.TRAINING


@contextlib.contextmanager
def _training(context: RunContext) -> Iterator[None]:
    if context.dialect.forces_train_mode:
        context.strategy.model.train()
    anomalies = torch.autograd.set_detect_anomaly(True) if context.options.detect_anomaly else contextlib.nullcontext()
    with anomalies, torch.enable_grad():
        yield


def release(trainer: Trainer, context: RunContext) -> None:
    if not trainer.interrupted:
        context.reports.publish()
    context.log_to(None)
    context.is_filler_step = False
    for loop in (trainer.fit_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.teardown()
    trainer.strategy.teardown()


def _tear_down(trainer: Trainer, context: RunContext) -> None:
    hooks, stage = context.hooks, trainer.state.fn
    if trainer.datamodule is not None:
        hooks.on(trainer.datamodule, "teardown", stage=stage)
    hooks.on_callbacks("teardown", stage=stage)
    hooks.on_module("teardown", stage=stage)
    for logger in trainer.loggers:
        logger.finalize("success")
    if not isinstance(trainer.profiler, PassThroughProfiler):
        trainer.profiler.describe()
        trainer.profiler.teardown(stage=stage)


def _interrupt(trainer: Trainer, context: RunContext, error: BaseException) -> None:
    trainer.state.status = TrainerStatus.INTERRUPTED
    try:
        if not isinstance(error, SIGTERMException):
            trainer.strategy.on_exception(error)  # first, so that other ranks learn of it whatever the hooks do
        context.hooks.on_callbacks("on_exception", error)
        if trainer.datamodule is not None:
            context.hooks.on(trainer.datamodule, "on_exception", error)
    finally:
        try:
            for logger in trainer.loggers:
                logger.finalize("failed")
        finally:  # this waits for saves in the background
            release(trainer, context)
