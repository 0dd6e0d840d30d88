"""A batch's way from its loader to the device."""

from typing import Any

from fulmen.trainer.context import RunContext


def transfer_batch(context: RunContext, batch: Any, loader_idx: int) -> Any:
    """Cast a batch and move it. The strategy calls the two hooks that follow `on_before_batch_transfer`."""
    strategy, hooks = context.strategy, context.hooks
    batch = strategy.precision_plugin.convert_input(batch)
    if (owner := hooks.transfer_owner("on_before_batch_transfer")) is not None:
        batch = hooks.on(owner, "on_before_batch_transfer", batch, loader_idx)
    return hooks.find(strategy, "batch_to_device")(batch, dataloader_idx=loader_idx)
