"""Plugging the parts that give 1.9's behaviour into a Trainer's loops, for the length of one run."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fulmen.legacy.batches import BatchRunner, RunningLoss
from fulmen.legacy.end_hooks import SUCCESSORS, EndHooks
from fulmen.legacy.notice import notice
from fulmen.legacy.older.hooks import RemovedHooks
from fulmen.legacy.outputs import EpochOutputs
from fulmen.legacy.plugins import passing_optimizer_index
from fulmen.legacy.signatures import Adapters
from fulmen.metrics.store import Entry, MetricStore
from fulmen.trainer.checks import BATCH_HOOK_ARGUMENTS
from fulmen.trainer.context import RunContext
from fulmen.trainer.loops.evaluation import EvaluationLoop
from fulmen.trainer.trainer import Trainer
from fulmen.utilities.overrides import is_overridden


class HostStore(MetricStore):
    """For `move_metrics_to_cpu`."""

    def record(self, entry: Entry, value: Any, batch_size: int | None) -> None:
        super().record(entry, value.cpu() if isinstance(value, Tensor) else value, batch_size)


def _evaluation_step(loop: EvaluationLoop, end_hooks: EndHooks, *arguments: Any) -> Any:
    return end_hooks.end_step(loop.name, type(loop).run_step(loop, *arguments))


def _own_loading(trainer: Trainer) -> dict[str, Any]:
    """The `reset_*_dataloader` methods that a subclass or a patch has replaced."""
    names = {stage: f"reset_{stage}_dataloader" for stage in ("train", "val", "test", "predict")}
    return {
        stage: functools.partial(getattr(trainer, name), trainer.lightning_module)
        for stage, name in names.items()
        if inspect.getattr_static(trainer, name) is not inspect.getattr_static(Trainer, name)
    }


@contextlib.contextmanager
def engage(trainer: Trainer, context: RunContext, signs: list[str]) -> Iterator[None]:
    """`signs` are the names of the 1.9 hooks that the run has."""
    # 2.x code may have these too: a required `dataloader_idx` for several loaders, or a helper with an old hook's name.
    module = context.hooks.module
    unsure = [name for name, new in SUCCESSORS.items() if name.endswith("step_end") or is_overridden(new, module)]
    notice(context, [name for name in signs if name not in (*BATCH_HOOK_ARGUMENTS, *unsure)])
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    loop: Any
    evaluations = (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)
    fit_loop.running_loss = fit_loop.running_loss or RunningLoss()
    removed = RemovedHooks(trainer, context) if context.dialect.old_hooks else None
    with (
        contextlib.nullcontext() if removed is None else removed.engaged(),
        contextlib.closing(EndHooks(context, signs)) as end_hooks,
    ):
        plain, step = epoch_loop.train_step, BatchRunner(trainer, context, end_hooks)
        epoch_loop.train_step, step.window, step.position = step, plain.window, plain.position
        context.hooks.find = Adapters(trainer, step, end_hooks, removed).find
        for loop in evaluations:
            vars(loop)["run_step"] = functools.partial(_evaluation_step, loop, end_hooks)
        to_cpu = context.options.flags_of_19.get("move_metrics_to_cpu", False)
        for loop, stage in ((epoch_loop, "training"), *((loop, loop.name) for loop in evaluations)):
            loop.listener = EpochOutputs(loop, stage, end_hooks, to_cpu) if f"{stage}_epoch_end" in signs else None
            if to_cpu:
                loop.store = HostStore(loop.store.training)
        context.own_loading = _own_loading(trainer)
        try:
            with passing_optimizer_index(context.strategy, step):
                yield
        finally:
            context.own_loading, plain.position = {}, step.position
            plain.frequencies, epoch_loop.train_step = step.frequencies, plain
            for loop in (epoch_loop, *evaluations):
                loop.listener = None
                vars(loop).pop("run_step", None)
