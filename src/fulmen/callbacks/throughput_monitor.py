"""Logging how fast each stage runs."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fulmen.callbacks.lr_monitor import logs_are_due
from fulmen.core.callback import Callback
from fulmen.utilities.rank_zero import rank_zero_warn
from fulmen.utilities.throughput import Throughput, meter_options

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer


class ThroughputMonitor(Callback):
    """Logs a `Throughput` per stage; further keywords go to it.

    `batch_size_fn(batch)` counts samples and `length_fn(batch)` items such as tokens. Set the module's
    `flops_per_batch` to get FLOPs too.
    """

    _told_of_flops = False

    def __init__(
        self,
        batch_size_fn: Callable[[Any], int],
        length_fn: Callable[[Any], int] | None = None,
        *,
        window_size: int = 100,
        separator: str = "/",
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.batch_size_fn = batch_size_fn
        self.length_fn = length_fn
        self.kwargs = kwargs | {"window_size": window_size, "separator": separator}
        self.available_flops: float | None = None
        self._throughputs: dict[str, Throughput] = {}
        self._t0s: dict[str, float] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        options = meter_options(trainer.strategy, self.kwargs)
        self.available_flops = options["available_flops"]
        self._totals: dict[str, Counter[str]] = {}
        self._throughputs = {name: Throughput(**options) for name in ("train", "validate", "test", "predict")}

    def _start(self, stage: str) -> None:
        self._throughputs[stage].reset()
        self._totals[stage] = Counter()
        self._t0s[stage] = time.perf_counter()

    def _update(self, stage: str, trainer: Trainer, batch: Any, batch_idx: int) -> None:
        if not trainer.is_global_zero or trainer.sanity_checking or trainer.is_filler_step:
            return
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.synchronize()  # else the clock would time the queueing of the work
        meter, totals = self._throughputs[stage], self._totals[stage]
        totals.update(batches=1, samples=self.batch_size_fn(batch))
        if self.length_fn is not None:
            totals.update(lengths=self.length_fn(batch))
        flops = getattr(trainer.lightning_module, "flops_per_batch", None)
        if not hasattr(trainer.lightning_module, "flops_per_batch") and not self._told_of_flops:
            self._told_of_flops = True
            rank_zero_warn("ThroughputMonitor reports no FLOPs, as the module has no `flops_per_batch` attribute.")
        meter.update(time=time.perf_counter() - self._t0s[stage], flops=flops, **totals)
        if logs_are_due(trainer, batch_idx) and not (trainer.training and trainer.fit_loop._should_accumulate()):
            metrics = {f"{stage}{meter.separator}{name}": value for name, value in meter.compute().items()}
            step = trainer.progress.logger_step if trainer.training else totals["batches"]
            if trainer.training:
                metrics["epoch"] = trainer.current_epoch
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=step)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._start("train")

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        self._start("validate")

    def on_test_start(self, trainer: Trainer, *_: Any) -> None:
        self._start("test")

    def on_predict_start(self, trainer: Trainer, *_: Any) -> None:
        self._start("predict")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int, *_: Any, **__: Any
    ) -> None:
        self._update(getattr(trainer.state.stage, "value", ""), trainer, batch, batch_idx)

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if "train" in self._t0s:  # time spent validating is not training time
            self._t0s["train"] += time.perf_counter() - self._t0s["validate"]
