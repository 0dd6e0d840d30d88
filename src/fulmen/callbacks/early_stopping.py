"""Stopping a fit when a metric no longer improves."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from fulmen.callbacks.old_arguments import translated_by
from fulmen.core.callback import Callback
from fulmen.utilities.exceptions import check_choice, did_you_mean
from fulmen.utilities.rank_zero import log, rank_prefixed_message, rank_zero_info, rank_zero_warn
from fulmen.utilities.scores import default_mode

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer


class EarlyStoppingReason(enum.Enum):
    """Why `EarlyStopping` ended a fit."""

    NOT_STOPPED = 0
    STOPPING_THRESHOLD = 1
    DIVERGENCE_THRESHOLD = 2
    PATIENCE_EXHAUSTED = 3
    NON_FINITE_METRIC = 4


def describe_missing_monitor(owner: str, monitor: str, metrics: dict[str, Any]) -> str:
    """The message for a monitored name that nothing has logged."""
    known = ", ".join(map(repr, metrics)) or "nothing"
    return (
        f"{owner} monitors {monitor!r}, which has not been logged (so far: {known}).{did_you_mean(monitor, metrics)}"
        f" Call `self.log({monitor!r}, ...)` in the module, or monitor another name."
    )


class EarlyStopping(Callback):
    """Stops once `monitor` has not improved by `min_delta` for `patience` checks in a row.

    It also stops on a value that is not finite, better than `stopping_threshold`, or worse than
    `divergence_threshold`. Checks follow each validation, or each training epoch if there is none. With no `mode`, a
    score such as "val_acc" should rise, and any other value fall.
    """

    mode_dict: ClassVar[dict[str, Callable[..., Tensor]]] = {"min": torch.lt, "max": torch.gt}
    order_dict: ClassVar[dict[str, str]] = {"min": "<", "max": ">"}
    stopping_reason = EarlyStoppingReason.NOT_STOPPED
    stopping_reason_message: str | None = None
    _has_asked = False  # whether the Trainer's `should_stop` is this callback's doing
    _given_patience: int | None = None  # as the run began
    _saved_patience = 0

    @translated_by("early_stopping_arguments")
    def __init__(
        self,
        monitor: str,
        min_delta: float = 0.0,
        patience: int = 3,
        verbose: bool = False,
        mode: str | None = None,
        strict: bool = True,
        check_finite: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
        log_rank_zero_only: bool = False,
    ) -> None:
        super().__init__()
        mode = default_mode(monitor) if mode is None else mode
        check_choice("mode", mode, self.mode_dict)
        self.monitor, self.mode, self.patience = monitor, mode, patience
        self.min_delta = -min_delta if mode == "min" else min_delta
        self.verbose, self.strict, self.check_finite = verbose, strict, check_finite
        self.stopping_threshold, self.divergence_threshold = stopping_threshold, divergence_threshold
        self.log_rank_zero_only = log_rank_zero_only
        self._check_on_train_epoch_end = check_on_train_epoch_end
        self.wait_count = self.stopped_epoch = 0
        self.best_score = torch.tensor(torch.inf if mode == "min" else -torch.inf)

    @property
    def state_key(self) -> str:
        return self._generate_state_key(monitor=self.monitor, mode=self.mode)

    @property
    def monitor_op(self) -> Callable[..., Tensor]:
        """Tells whether its first argument is better than its second."""
        return self.mode_dict[self.mode]

    def _start_afresh(self) -> None:
        self.wait_count = self.stopped_epoch = 0
        self.best_score = torch.tensor(torch.inf if self.mode == "min" else -torch.inf)
        self.stopping_reason, self.stopping_reason_message = EarlyStoppingReason.NOT_STOPPED, None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._given_patience, self._has_asked = self.patience, False
        if self._check_on_train_epoch_end is None:
            self._check_on_train_epoch_end = trainer.val_check_interval == 1.0 and trainer.check_val_every_n_epoch == 1

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._check_on_train_epoch_end and not self._should_skip_check(trainer):
            self._run_early_stopping_check(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (self._check_on_train_epoch_end or self._should_skip_check(trainer)):
            self._run_early_stopping_check(trainer)

    def _should_skip_check(self, trainer: Trainer) -> bool:
        return trainer.sanity_checking or trainer.state.fn != "fit"

    def _validate_condition_metric(self, logs: dict[str, Any]) -> bool:
        if self.monitor in logs:
            return True
        message = describe_missing_monitor("EarlyStopping", self.monitor, logs)
        if self.strict:
            raise RuntimeError(message)
        if self.verbose:
            rank_zero_warn(message, category=RuntimeWarning)
        return False

    def _run_early_stopping_check(self, trainer: Trainer) -> None:
        metrics = trainer.callback_metrics
        if trainer.fast_dev_run:
            return
        stop, message = False, None
        if self._validate_condition_metric(metrics):
            stop, message = self._evaluate_stopping_criteria(torch.as_tensor(metrics[self.monitor]).squeeze())
        if trainer.strategy.reduce_boolean_decision(stop, all=False):
            stoppers = trainer.early_stopping_callbacks
            self._has_asked = not trainer.should_stop or any(it._has_asked for it in (self, *stoppers))
            trainer.should_stop = True
            self.stopped_epoch, self.stopping_reason_message = trainer.current_epoch, message
        elif self._has_asked and self.monitor in metrics:
            self._withdraw(trainer)
        if stop and message and not self.verbose:
            rank_zero_info(message)
        elif message and self.verbose and (trainer.is_global_zero or not self.log_rank_zero_only):
            log.info(rank_prefixed_message(message, trainer.global_rank if trainer.world_size > 1 else None))

    def _withdraw(self, trainer: Trainer) -> None:
        """The score has recovered while `min_epochs` or `min_steps` held the stop back. A goal stays reached."""
        if self.stopping_reason is not EarlyStoppingReason.STOPPING_THRESHOLD:
            self._has_asked, self.stopped_epoch = False, 0
            self.stopping_reason, self.stopping_reason_message = EarlyStoppingReason.NOT_STOPPED, None
            trainer.should_stop = trainer.diverged or any(it._has_asked for it in trainer.early_stopping_callbacks)

    def _evaluate_stopping_criteria(self, current: Tensor) -> tuple[bool, str | None]:
        """Whether to stop at this value, and what to tell the user."""
        better, reasons = self.monitor_op, EarlyStoppingReason
        if self.check_finite and not current.isfinite():
            reason, why = reasons.NON_FINITE_METRIC, "is not finite"
        elif self.stopping_threshold is not None and better(current, self.stopping_threshold):
            reason, why = reasons.STOPPING_THRESHOLD, f"has passed the goal of {self.stopping_threshold}"
        elif self.divergence_threshold is not None and better(-current, -self.divergence_threshold):
            reason, why = reasons.DIVERGENCE_THRESHOLD, f"has diverged beyond {self.divergence_threshold}"
        elif better(current - self.min_delta, self.best_score.to(current.device)):
            self.best_score, self.wait_count = current, 0
            return False, self._improvement_message(current)
        else:
            self.wait_count += 1
            if self.wait_count < self.patience:
                return False, None
            reason, why = (
                reasons.PATIENCE_EXHAUSTED,
                f"has not beaten {self.best_score:.4g} in {self.wait_count} checks",
            )
        self.stopping_reason = reason
        return True, f"Stopping early: {self.monitor} ({current:.4g}) {why}."

    def _improvement_message(self, current: Tensor) -> str:
        return f"{self.monitor} improved to {current:.4g}."

    def state_dict(self) -> dict[str, Any]:
        names = ("wait_count", "stopped_epoch", "best_score", "patience")
        reason = {
            "stopping_reason": self.stopping_reason.value,
            "stopping_reason_message": self.stopping_reason_message,
        }
        return {name: getattr(self, name) for name in names} | reason

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name in ("wait_count", "stopped_epoch", "best_score"):
            setattr(self, name, state_dict[name])
        self._saved_patience = state_dict["patience"]
        if self._given_patience is None:  # within a run, the patience that the user has just given wins
            self.patience = self._saved_patience
        self.stopping_reason = EarlyStoppingReason(state_dict.get("stopping_reason", 0))
        self.stopping_reason_message = state_dict.get("stopping_reason_message")

    def _exact_part(self, trainer: Trainer) -> _Verdict:
        return _Verdict(self, trainer)


class _Verdict:
    """The limits under which early stopping ended the run, if it did. Resumed under the same, it stays stopped."""

    def __init__(self, stopper: EarlyStopping, trainer: Trainer) -> None:
        self.stopper, self.trainer = stopper, trainer
        self.limits = {"patience": stopper.patience, "max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}

    def state_dict(self) -> dict[str, Any]:
        stopped = self.trainer.should_stop and self.stopper.stopping_reason is not EarlyStoppingReason.NOT_STOPPED
        return {"stopped_under": self.limits if stopped else None, "given_patience": self.stopper._given_patience}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stopper = self.stopper
        if stopper._given_patience is not None and state.get("given_patience") == stopper._given_patience:
            self.limits["patience"] = stopper.patience = stopper._saved_patience  # as the program left it
        if state["stopped_under"] == self.limits:
            self.trainer.should_stop = stopper._has_asked = True
            rank_zero_info("This run had stopped early. To train it further, raise `patience` or `max_epochs`.")
