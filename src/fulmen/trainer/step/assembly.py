"""Putting a step's pass and stages together from the Trainer's options. A new feature plugs in here."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from fulmen.trainer.compiling.flag import compiles_whole_step
from fulmen.trainer.context import RunContext
from fulmen.trainer.step.guard import Guard
from fulmen.trainer.step.micro_batches import MicroBatches
from fulmen.trainer.step.passes import ForwardBackward, Pass
from fulmen.trainer.step.stages import Stage, clip, unscale
from fulmen.trainer.step.weighted_loss import WeightedLoss


def assemble(context: RunContext, adapt_output: Callable[[Any], Any] | None = None) -> tuple[Pass, list[Stage]]:
    """The outermost pass, and the stages in their order. Clipping is always the last of those."""
    options, weights = context.options, None
    plain = ForwardBackward(context, adapt_output)
    run_pass: Pass = plain
    announce = partial(context.hooks.on_all, "on_before_optimizer_step")
    stages: list[Stage] = [partial(unscale, context), announce, partial(clip, context)]
    if compiles_whole_step(options.compile):
        from fulmen.trainer.compiling.step import CompiledStep

        wrappers = {
            "global_batch_size": options.global_batch_size,
            "micro_batch_size": options.micro_batch_size,
            "on_nonfinite": options.guards_updates,
        }
        run_pass = compiled = CompiledStep(context, plain, next((it for it in wrappers if wrappers[it]), None))
        stages[-1] = compiled.clip
    if options.weighted_loss:
        run_pass = weights = WeightedLoss(context, run_pass)
        stages.insert(1, weights.normalise)
    if options.micro_batch_size is not None:
        run_pass = MicroBatches(context, run_pass, weights)
    if options.global_batch_size is not None:
        from fulmen.trainer.global_batch.step import ExactGlobalBatch, GlobalBatch

        run_pass = (ExactGlobalBatch if options.keeps_bits else GlobalBatch)(context, run_pass)
    if options.guards_updates:
        run_pass = guard = Guard(context, run_pass)
        stages.insert(0, guard.check)
    return run_pass, stages
