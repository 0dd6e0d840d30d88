"""Logging the load and memory of the device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fulmen.callbacks.lr_monitor import logs_are_due
from fulmen.core.callback import Callback
from fulmen.loggers.logger import add_prefix
from fulmen.runtime.accelerators import get_cpu_stats
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.imports import require
from fulmen.utilities.overrides import ignores_batch

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer


def _reporter(hook: str, index_position: int) -> Any:
    @ignores_batch
    def report(self: DeviceStatsMonitor, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if logs_are_due(trainer, kwargs["batch_idx"] if "batch_idx" in kwargs else args[index_position]):
            self._get_and_log_device_stats(trainer, hook)

    return report


class DeviceStatsMonitor(Callback):
    """Logs the accelerator's statistics around each logged batch.

    The CPU's are logged when it is the accelerator; `cpu_stats` turns them on or off regardless.
    """

    on_train_batch_start = _reporter("on_train_batch_start", 2)
    on_train_batch_end = _reporter("on_train_batch_end", 3)
    on_validation_batch_start = _reporter("on_validation_batch_start", 2)
    on_validation_batch_end = _reporter("on_validation_batch_end", 3)
    on_test_batch_start = _reporter("on_test_batch_start", 2)
    on_test_batch_end = _reporter("on_test_batch_end", 3)

    def __init__(self, cpu_stats: bool | None = None) -> None:
        self._cpu_stats = cpu_stats

    def _wants_cpu(self, trainer: Trainer) -> bool:
        return trainer.strategy.root_device.type == "cpu" if self._cpu_stats is None else self._cpu_stats

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not trainer.loggers:
            raise MisconfigurationException("DeviceStatsMonitor has nowhere to log: give the Trainer a logger.")
        if self._wants_cpu(trainer):
            require("psutil", extra="stats")

    def _get_and_log_device_stats(self, trainer: Trainer, key: str) -> None:
        device = trainer.strategy.root_device
        stats = {} if device.type == "cpu" else dict(trainer.accelerator.get_device_stats(device))
        if self._wants_cpu(trainer):
            stats |= get_cpu_stats()
        for logger in trainer.loggers if stats else ():
            named = add_prefix(stats, f"{type(self).__qualname__}.{key}", logger.group_separator)
            logger.log_metrics(named, step=trainer.progress.logger_step)
