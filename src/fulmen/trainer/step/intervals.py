"""Schedules that are sized in optimizer steps. One that is given no `interval` would be stepped once an epoch."""

from __future__ import annotations

import math

from fulmen.core.optimizer import LRSchedulerConfig
from fulmen.trainer.context import RunContext
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.rank_zero import rank_zero_info

_SLACK = 0.1  # programs round their count of steps, or add a few
_LEAST_TELLING = 20  # a smaller number may equal the fit's steps by chance


def steps_in_epochs(context: RunContext, batches: float, epochs: int) -> int:
    """The optimizer steps of the first epochs, with the accumulation that each will have."""
    settings = context.settings
    schedules = [it for it in settings.callbacks if hasattr(it, "get_accumulate_grad_batches")]
    if not schedules or not schedules[-1].going_to_accumulate_grad_batches():
        return math.ceil(batches / settings.accumulate_grad_batches) * epochs
    return sum(math.ceil(batches / schedules[-1].get_accumulate_grad_batches(epoch)) for epoch in range(epochs))


def settle_intervals(context: RunContext, batches: float, max_epochs: int | None, max_steps: int) -> None:
    """Step a schedule by the step if it was plainly sized so, and stop if it only seems to have been."""
    configs = [it for it in context.strategy.lr_scheduler_configs if it.sizing is not None]
    if not configs or context.settings.fast_dev_run:
        return
    steps, epochs = math.inf if max_steps == -1 else max_steps, math.inf if max_epochs in (None, -1) else max_epochs
    if batches != math.inf and epochs is not None:
        steps = min(steps, steps_in_epochs(context, batches, int(epochs))) if epochs != math.inf else steps
        epochs = min(epochs, -(-steps // steps_in_epochs(context, batches, 1))) if steps != math.inf else epochs
    elif epochs == math.inf:
        epochs = 1  # for all that is known
    for config in configs if epochs is not None and steps > epochs else ():
        if _is_sized_in_steps(context, config, steps, epochs or 1, max_steps):
            config.interval, config.sizing = "step", None
            rank_zero_info(f"{type(config.scheduler).__name__} is sized in steps, so it follows each optimizer step.")


def _is_sized_in_steps(context: RunContext, config: LRSchedulerConfig, steps: float, epochs: float, limit: int) -> bool:
    assert config.sizing is not None
    lengths = [length for length in config.sizing.lengths if length > epochs]  # by the epoch, these are never reached
    # A count that is taken from the loader's length knows nothing of accumulation, nor of the other ranks.
    accumulation, ranks = context.settings.accumulate_grad_batches, context.strategy.data_group.size
    counts = {steps * factor for factor in (1, accumulation, ranks, accumulation * ranks)}
    if context.sized_by_steps and any(length <= steps * (1 + _SLACK) + 1 for length in lengths):
        return True
    if config.sizing.names_steps and steps == math.inf:  # a stream, whose length the user knows and we do not
        return any(length > _LEAST_TELLING * epochs for length in lengths)
    if config.sizing.names_steps:
        return any(abs(length - count) <= _SLACK * count for length in lengths for count in counts)
    if limit in lengths and limit >= _LEAST_TELLING:
        return True
    if steps >= _LEAST_TELLING and (equal := counts.intersection(lengths)):
        raise MisconfigurationException(
            f"{type(config.scheduler).__name__} has a length of {min(equal):g}, this fit's number of steps. With"
            f" no `interval` it would be stepped by the epoch, only {epochs:g} times. Return it as {{'scheduler':"
            " scheduler, 'interval': 'step'}, or with 'interval': 'epoch' if that is meant."
            " See fulmen's docs/trainer.md#optimizers-and-schedulers."
        )
    return False
