"""Telling when nobody has changed or listens to any part of an optimization step, so that it can skip the hooks."""

from __future__ import annotations

from operator import attrgetter
from typing import TYPE_CHECKING, Any

from fulmen.core.callback import Callback
from fulmen.core.module import LightningModule
from fulmen.runtime.precision import Precision
from fulmen.runtime.strategies.base import Strategy

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


class _Methods:
    """Some methods of a base class, as they were written."""

    def __init__(self, base: type, *names: str) -> None:
        self.names, self.look_up = names, attrgetter(*names)
        self.written = self.look_up(base)

    def are_kept_by(self, *owners: Any) -> bool:
        """Whether no owner has another version, be it from a subclass or from a patch."""
        for owner in owners:
            try:
                if self.look_up(type(owner)) != self.written or not owner.__dict__.keys().isdisjoint(self.names):
                    return False
            except AttributeError:  # a mock
                return False
        return True


_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_BACKWARD = ("pre_backward", "backward", "post_backward", "optimizer_step")
_MODULE_PARTS = ("backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping", "clip_gradients")

CALLBACK = _Methods(Callback, *_HOOKS)
MODULE = _Methods(LightningModule, *_HOOKS, *_MODULE_PARTS)
_STRATEGY = _Methods(Strategy, *_BACKWARD, "training_step", "backward_without_loss")
_PRECISION = _Methods(Precision, *_BACKWARD, "unscale_gradients", "convert_input", "forward_context")
_TRANSFER = _Methods(Strategy, "batch_to_device")


def _has_stock_precision(strategy: Strategy) -> bool:
    return type(strategy.precision_plugin) is Precision and _PRECISION.are_kept_by(strategy.precision_plugin)


def has_stock_runtime(trainer: Trainer) -> bool:
    """Whether the module runs unwrapped, in full precision and unprofiled."""
    strategy = trainer.strategy
    is_bare = strategy.model is trainer.lightning_module and trainer._hooks.find is getattr
    return is_bare and _STRATEGY.are_kept_by(strategy) and _has_stock_precision(strategy)


def leaves_host_batches_alone(strategy: Strategy) -> bool:
    """Whether a tensor on the CPU is neither cast nor moved."""
    return strategy.root_device.type == "cpu" and _TRANSFER.are_kept_by(strategy) and _has_stock_precision(strategy)
