"""The training step, which turns one batch into gradients and an update of the weights."""
