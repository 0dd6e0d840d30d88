"""Fitting 1.9's behaviour into the seams of a Trainer's loops, for the length of one run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fulmen.legacy.batches import BatchRunner, RunningLoss, end_step
from fulmen.legacy.notice import notice
from fulmen.legacy.outputs import EpochOutputs
from fulmen.legacy.signatures import Adapters
from fulmen.metrics.store import Entry, MetricStore
from fulmen.trainer.checks import BATCH_HOOK_ARGUMENTS
from fulmen.trainer.loops.evaluation import EvaluationLoop

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


class HostStore(MetricStore):
    """For `move_metrics_to_cpu`."""

    def record(self, entry: Entry, value: Any, batch_size: int | None) -> None:
        super().record(entry, value.cpu() if isinstance(value, Tensor) else value, batch_size)


def _evaluation_step(loop: EvaluationLoop, has_hook: bool, *arguments: Any) -> Any:
    return end_step(loop.trainer, loop.name, type(loop).run_step(loop, *arguments), has_hook)


@contextlib.contextmanager
def engage(trainer: Trainer, signs: list[str]) -> Iterator[None]:
    """`signs` are the names of the 1.9 hooks that the run has."""
    # 2.x code for several loaders requires `dataloader_idx` too, so that alone is no reason for a notice.
    notice(trainer, [name for name in signs if name not in BATCH_HOOK_ARGUMENTS])
    epoch_loop = trainer.fit_loop.epoch_loop
    loop: Any
    evaluations = (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)
    plain, epoch_loop.optimization = epoch_loop.optimization, BatchRunner(trainer, signs)
    trainer.fit_loop.running_loss = trainer.fit_loop.running_loss or RunningLoss()
    trainer._hooks.find = Adapters(trainer).find
    for loop in evaluations:
        vars(loop)["run_step"] = functools.partial(_evaluation_step, loop, f"{loop.name}_step_end" in signs)
    for loop, stage in ((epoch_loop, "training"), *((loop, loop.name) for loop in evaluations)):
        loop.listener = EpochOutputs(trainer, stage) if f"{stage}_epoch_end" in signs else None
        if trainer.move_metrics_to_cpu:  # type: ignore[attr-defined]
            loop.store = HostStore(loop.store.training)
    try:
        yield
    finally:
        plain.frequencies, epoch_loop.optimization = epoch_loop.optimization.frequencies, plain
        for loop in (epoch_loop, *evaluations):
            loop.listener = None
            vars(loop).pop("run_step", None)
