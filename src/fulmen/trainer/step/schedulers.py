"""Stepping the learning rate schedulers under automatic optimization."""

from __future__ import annotations

from typing import Any

from torch.optim.lr_scheduler import OneCycleLR

from fulmen.callbacks.early_stopping import describe_missing_monitor
from fulmen.core.optimizer import LRSchedulerConfig
from fulmen.trainer.context import RunContext
from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.rank_zero import rank_zero_warn


def step_schedulers(context: RunContext, configs: list[LRSchedulerConfig], interval: str, plateau: bool) -> None:
    """Step those that are due after this "step" or "epoch": the ones that watch a metric, or the others."""
    hooks, progress = context.hooks, context.progress
    for config in configs:
        count = progress.logger_step + 1 if interval == "step" else progress.epoch + 1
        if plateau and interval == "step" and _follows_validation(context, config):
            count = progress.batch
        is_due = config.interval == interval and config.reduce_on_plateau == plateau and count % config.frequency == 0
        if not is_due or not hooks.module.automatic_optimization:
            continue
        if isinstance(config.scheduler, OneCycleLR) and _has_outlasted(context, config.scheduler):
            continue
        value = _monitored_value(context, config) if plateau else None
        if value is not None or not plateau:
            hooks.on(hooks.module, "lr_scheduler_step", config.scheduler, value)
            context.tallies.scheduler_steps += 1


def _follows_validation(context: RunContext, config: LRSchedulerConfig) -> bool:
    """Whether the frequency is that of the validations, which count the batches of each epoch."""
    settings = context.settings
    return config.frequency == settings.val_check_batch and settings.check_val_every_n_epoch is not None


def _has_outlasted(context: RunContext, cycle: OneCycleLR) -> bool:
    """Whether another rank's data has made the fit longer than the cycle. It then stays at its last rate."""
    return "uneven data" in context.notices and cycle.last_epoch + 1 >= cycle.total_steps


def _monitored_value(context: RunContext, config: LRSchedulerConfig) -> Any:
    metrics, strategy = context.settings.callback_metrics, context.strategy
    value = metrics.get(config.monitor or "")
    if value is None:
        message = describe_missing_monitor(type(config.scheduler).__name__, str(config.monitor), metrics)
        every = context.settings.check_val_every_n_epoch
        if every != 1 or config.interval == "step":
            message += (
                f" If validation logs it, the scheduler is due before that has run (check_val_every_n_epoch={every}):"
                " set its 'frequency' to a multiple of the time between validations."
            )
        if config.strict:
            raise MisconfigurationException(message)
        rank_zero_warn(message, category=RuntimeWarning)
        return None
    # Ranks that saw different values must not get different learning rates.
    return strategy.broadcast(move_data_to_device(value, "cpu")) if strategy.world_size > 1 else value
