"""Short runs for the Tuner and for callbacks, which leave nothing behind."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parameter import is_lazy

from fulmen.core.callback import Callback
from fulmen.data.feed import Feed
from fulmen.loggers.logger import DummyLogger
from fulmen.metrics.isolation import leaving_no_trace
from fulmen.metrics.reports import Reports
from fulmen.metrics.store import MetricStore
from fulmen.trainer.checkpoints import restoring, saving
from fulmen.trainer.context import RunContext
from fulmen.trainer.insight.monitor import Monitor
from fulmen.trainer.loops.sources import wants_iterator
from fulmen.trainer.loops.switches import Switches
from fulmen.trainer.loops.training_data import training_data_for
from fulmen.trainer.progress import BATCH, EPOCH_START, Progress
from fulmen.trainer.states import RunningStage
from fulmen.trainer.step.transfer import transfer_batch
from fulmen.utilities.apply_func import apply_to_collection
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.overrides import accepts
from fulmen.utilities.seed import isolate_rng

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_MOST_FORWARD_PASSES = 1000  # over data of no length, which may be endless


class _Everything(set):
    def __contains__(self, item: object) -> bool:
        return True


@contextmanager
def trials(
    trainer: Trainer, context: RunContext, observer: Callback, changes_data: bool = False
) -> Iterator[Callable[[int], None]]:
    """Gives a function that runs the current stage for some steps, with `observer` as the only callback.

    The steps run on copies of the loops, so the real ones may be anywhere. The rest is put back on exit.
    """
    if context.strategy.holds_gradients:
        raise MisconfigurationException(
            f"The Tuner does not work with {type(context.strategy).__name__}, whose state cannot be put back after a"
            " trial. Search with strategy='ddp', or on one device."
        )
    stage = getattr(trainer.state.fn, "value", "")
    real_loop, real_progress = getattr(trainer, f"{stage}_loop"), trainer.progress

    def run(steps: int) -> None:
        if stage == "fit":
            trainer.progress = dataclasses.replace(real_progress, phase=EPOCH_START)
            _train(trainer, real_loop, steps)
        else:
            loop = _fresh_evaluation(real_loop)
            setattr(trainer, f"{stage}_loop", loop)
            setattr(trainer, f"limit_{'val' if stage == 'validate' else stage}_batches", steps)
            loop.run()

    with ExitStack() as undo:
        undo.enter_context(isolate_rng())
        undo.callback(vars(trainer).update, dict(vars(trainer)))
        undo.callback(vars(context).update, dict(vars(context)))
        undo.enter_context(context.hooks.interlude())
        undo.callback(setattr, trainer.state, "stage", trainer.state.stage)
        context.notices = _Everything()  # a trial may diverge on purpose, and the real run warns of the rest
        trainer.callbacks, context.reports = [observer], Reports(context.strategy)
        context.tallies = copy.copy(context.tallies)
        trainer.loggers = [DummyLogger()] if trainer.loggers else []
        undo.enter_context(leaving_no_trace(trainer.lightning_module, []))
        undo.enter_context(_restoring_model(trainer))
        yield run
    if changes_data:
        _reload_data(trainer, real_loop)


@contextmanager
def _restoring_model(trainer: Trainer) -> Iterator[None]:
    module, schedulers = trainer.lightning_module, list(trainer.lr_scheduler_configs)
    # On the host, so that the copy takes none of the memory that a trial measures.
    with trainer.strategy.keeping_shards():
        saved = _host_copy(saving.dump(trainer, False))
    lazy = {name: it for name, it in module.named_modules() if getattr(it, "has_uninitialized_params", bool)()}

    def save_first_weights(name: str, layer: Any, _: Any) -> None:
        if lazy.pop(name, None) is not None:
            saved["state_dict"].update(_host_copy(layer.state_dict(prefix=f"{name}." if name else "")))

    # A lazy layer gets its weights in a hook of its own, which runs just before this one.
    handles = [it.register_forward_pre_hook(partial(save_first_weights, name)) for name, it in lazy.items()]
    modes = {submodule: submodule.training for submodule in module.modules()}
    gradients = {parameter: parameter.grad for parameter in module.parameters()}
    module.zero_grad()
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
        trainer.lr_scheduler_configs[:] = schedulers
        restoring.restore_modules(trainer, saved, frozenset({"weights", "data"}))
        if trainer.state.fn == "fit":
            restoring.restore_training(trainer, saved, frozenset({"optimizers", "schedulers"}))
        for submodule, training in modes.items():
            submodule.training = training
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


def _host_copy(state: Any) -> Any:
    return apply_to_collection(state, torch.Tensor, lambda it: it if is_lazy(it) else it.to("cpu", copy=True))


def _copy_of(loop: Any, **changed: Any) -> Any:
    twin = object.__new__(type(loop))
    vars(twin).update(vars(loop), **changed)
    return twin


def _fresh_evaluation(loop: Any) -> Any:
    counters = {"_progress": Progress(phase=BATCH), "steps_logged": Counter(), "store": MetricStore(training=False)}
    return _copy_of(loop, _combined_loader=None, verbose=False, return_predictions=False, **counters)


def _train(trainer: Trainer, real: Any, steps: int) -> None:
    val_loop, store = _fresh_evaluation(real.epoch_loop.val_loop), MetricStore(training=True)
    epoch_loop = _copy_of(
        real.epoch_loop,
        val_loop=val_loop,
        store=store,
        monitor=Monitor(real.context, ends_dead_fit=False),
        max_steps=trainer.global_step + steps,
    )
    data, switches = training_data_for(real.context, real.data.source), Switches(real.context)
    loop = _copy_of(real, epoch_loop=epoch_loop, data=data, switches=switches, resuming=None)
    loop.running_loss, loop._tell_why_done = copy.deepcopy(real.running_loss), lambda: None
    if loop.max_epochs is not None and 0 <= loop.max_epochs <= trainer.current_epoch:
        loop.max_epochs = -1
    trainer._fit_loop, trainer.should_stop, trainer.state.stage = loop, False, RunningStage.TRAINING
    try:
        with torch.enable_grad():
            if trainer.dialect.trials_validate_first and trainer.enable_validation:
                epoch_loop._validate()
                trainer.progress.phase = EPOCH_START
            loop.run()
    finally:
        store.reset()
        val_loop.store.reset()
        loop.teardown()


def _reload_data(trainer: Trainer, loop: Any) -> None:
    """Have the real loop ask for its data again."""
    if trainer.state.fn != "fit":
        loop._combined_loader = None
        return
    loop.epoch_loop.val_loop._combined_loader = None
    if loop.data.combined is not None and trainer.progress.phase == EPOCH_START:
        loop.data.combined, loop.data.pass_is_fresh = None, False
        loop.setup_data(iterate=False)
        loop.data.set_epoch(trainer.current_epoch)
    if loop.context.sized_by_steps and not trainer.progress.total_batches:  # an epoch now has another number of steps
        trainer.strategy.setup_optimizers(trainer)
        trainer.strategy.setup_precision_plugin()


def run_forward_passes(trainer: Trainer, context: RunContext) -> None:
    """Call `training_step` on an epoch's batches, for the statistics of batch norm. Nothing is trained or logged."""
    module, strategy, combined = trainer.lightning_module, context.strategy, trainer.fit_loop.data.combined
    if combined is None or wants_iterator(module.training_step):
        return
    feed, step = Feed(combined, False, _MOST_FORWARD_PASSES if combined._length() == math.inf else math.inf), 0
    with ExitStack() as undo:
        undo.enter_context(isolate_rng())
        undo.enter_context(leaving_no_trace(module, []))
        undo.enter_context(torch.set_grad_enabled(True))  # a step may differentiate by itself
        undo.enter_context(strategy.block_backward_sync())
        undo.callback(setattr, context.progress, "global_step", context.progress.global_step)
        undo.callback(setattr, context.reports, "store", context.reports.store)
        undo.callback(feed.close)
        context.log_to(MetricStore(training=True))
        module.zero_grad()
        feed.start()
        while strategy.reduce_boolean_decision((item := next(feed, None)) is not None) and item is not None:
            arguments = (transfer_batch(context, item[0], 0), step)[: 2 if accepts(module.training_step, 2) else 1]
            context.hooks.run_as("training_step", _forward, context, arguments)
            step += 1


def _forward(context: RunContext, arguments: tuple[Any, ...]) -> None:
    """Around the strategy's wrapper, which would wait for a backward pass."""
    with context.strategy.precision_plugin.train_step_context():
        context.hooks.module.training_step(*arguments)
