"""Logging learning rates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from fulmen.core.callback import Callback
from fulmen.utilities.exceptions import MisconfigurationException, check_choice

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def logs_are_due(trainer: Trainer, batch_idx: int = 0) -> bool:
    """Whether `log_every_n_steps` falls on the running batch. Training counts steps, evaluation counts batches."""
    counts_steps = trainer.training or not trainer.dialect.evaluation_logs_by_batch
    done = trainer.progress.logger_step if counts_steps else batch_idx
    every = trainer.log_every_n_steps
    return every > 0 and ((done + 1) % every == 0 or trainer.should_stop)


class LearningRateMonitor(Callback):
    """Logs each parameter group's learning rate, as `lr-Adam`, `lr-Adam/pg1` or the scheduler's `name`.

    `logging_interval` is "step", "epoch", or None to follow each scheduler's own interval.
    """

    log_weight_decay = False

    def __init__(
        self, logging_interval: str | None = None, log_momentum: bool = False, log_weight_decay: bool = False
    ) -> None:
        check_choice("logging_interval", logging_interval, (None, "step", "epoch"))
        self.logging_interval = logging_interval
        self.log_momentum = log_momentum
        self.log_weight_decay = log_weight_decay
        self.lrs: dict[str, list[float]] = {}
        self.last_momentum_values: dict[str, Any] = {}
        self.last_weight_decay_values: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if not trainer.loggers:
            raise MisconfigurationException("LearningRateMonitor has nowhere to log: give the Trainer a logger.")
        names = [name for name, _, _ in self._groups(trainer)]
        self.lrs = {name: [] for name in names}
        self.last_momentum_values = {f"{name}-momentum": None for name in names}
        self.last_weight_decay_values = {f"{name}-weight_decay": None for name in names}

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self.logging_interval != "epoch" and logs_are_due(trainer):
            self._log(trainer, "step")

    def on_train_epoch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self.logging_interval != "step":
            self._log(trainer, "epoch")

    def _log(self, trainer: Trainer, interval: str) -> None:
        if stats := self._extract_stats(trainer, "any" if self.logging_interval else interval):
            for logger in trainer.loggers:
                logger.log_metrics(stats, step=trainer.progress.logger_step)

    def _groups(self, trainer: Trainer) -> Iterator[tuple[str, dict[str, Any], str | None]]:
        """Each parameter group with its name and its scheduler's interval, once per scheduler."""
        sources: list[Any] = [
            (config.scheduler.optimizer, config.name, config.interval) for config in trainer.lr_scheduler_configs
        ]
        scheduled = {id(getattr(optimizer, "optimizer", optimizer)) for optimizer, _, _ in sources}
        sources += [(it, None, None) for it in trainer.optimizers if id(getattr(it, "optimizer", it)) not in scheduled]
        seen: Counter[str] = Counter()
        for optimizer, name, interval in sources:
            if name is None:
                kind = type(optimizer).__name__
                name = f"lr-{kind}-{seen[kind]}" if seen[kind] else f"lr-{kind}"
                seen[kind] += 1
            groups = optimizer.param_groups
            labels = [group.get("name", f"pg{index + 1}") for index, group in enumerate(groups)]
            if len(set(labels)) < len(labels):
                raise MisconfigurationException(f"The parameter groups of {name} need distinct names, not {labels}.")
            for label, group in zip(labels, groups, strict=True):
                yield f"{name}/{label}" if len(groups) > 1 or group.get("name") else name, group, interval

    def _extract_stats(self, trainer: Trainer, interval: str) -> dict[str, float]:
        stats = {}
        for name, group, own_interval in self._groups(trainer):
            if own_interval is not None and interval not in (own_interval, "any"):
                continue
            if name.endswith("/pg1") and name[:-4] in self.lrs:  # the only group got company
                self.lrs[name] = self.lrs.pop(name[:-4])
            stats[name] = float(group["lr"]) if isinstance(group["lr"], torch.Tensor) else group["lr"]
            self.lrs.setdefault(name, []).append(stats[name])
            if self.log_momentum:
                momentum = group["betas"][0] if "betas" in group else group.get("momentum", 0)
                stats[f"{name}-momentum"] = self.last_momentum_values[f"{name}-momentum"] = momentum
            if self.log_weight_decay:
                decay = group.get("weight_decay", 0)
                stats[f"{name}-weight_decay"] = self.last_weight_decay_values[f"{name}-weight_decay"] = decay
        stats = {name: value for name, value in stats.items() if value is not None}  # some optimizers set their own
        if trainer.dialect.learning_rates_are_metrics:
            trainer.callback_metrics.update({name: torch.as_tensor(value) for name, value in stats.items()})
        return stats
