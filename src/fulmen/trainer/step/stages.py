"""Stages: what is done to an optimizer's gradients between the last backward pass and the update."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fulmen.trainer.context import RunContext

Stage = Callable[[Any], None]  # it is given the optimizer


class SkipUpdate(Exception):
    """A stage raises this, on all ranks together, to leave the optimizer's step out."""


def unscale(context: RunContext, optimizer: Any) -> None:
    context.strategy.precision_plugin.unscale_gradients(optimizer)


def clip(context: RunContext, optimizer: Any) -> None:
    hooks, settings = context.hooks, context.settings
    module, value = hooks.module, settings.gradient_clip_val
    if value is None and hooks.are_defaults(module.configure_gradient_clipping, module.clip_gradients):
        return
    if module.automatic_optimization:
        options = {"gradient_clip_val": value, "gradient_clip_algorithm": settings.gradient_clip_algorithm}
        hooks.on(module, "configure_gradient_clipping", optimizer, **options)
