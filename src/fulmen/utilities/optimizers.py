"""Small operations on optimizers that the Trainer and Fabric share."""

from torch.autograd import profiler
from torch.optim import Optimizer

_STOCK_ZERO_GRAD = Optimizer.zero_grad


def zero_grad(optimizer: Optimizer) -> None:
    """What `optimizer.zero_grad()` does, without the profiler range that costs more than the work itself."""
    if getattr(optimizer.zero_grad, "__func__", None) is not _STOCK_ZERO_GRAD or profiler._is_profiler_enabled:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
