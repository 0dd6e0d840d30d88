"""A batch's way from its loader to the device."""

from typing import Any

from fulmen.trainer.context import RunContext
from fulmen.utilities.apply_func import move_data_to_device


def transfer_batch(context: RunContext, batch: Any, loader_idx: int) -> Any:
    """Cast a batch and move it. The strategy calls the two hooks that follow `on_before_batch_transfer`."""
    strategy, hooks = context.strategy, context.hooks
    batch = strategy.precision_plugin.convert_input(batch)
    if hooks.are_defaults(strategy.batch_to_device) and not hooks.has_transfer_hooks():
        return move_data_to_device(batch, strategy.root_device)  # all that the lines below would do
    if (owner := hooks.transfer_owner("on_before_batch_transfer")) is not None:
        batch = hooks.on(owner, "on_before_batch_transfer", batch, loader_idx)
    return hooks.find(strategy, "batch_to_device")(batch, dataloader_idx=loader_idx)
