"""Taking back what a step has changed, so that it can be run again."""

from __future__ import annotations

from typing import Any

from torch import Tensor, strided
from torch.nn.parameter import is_lazy

from fulmen.metrics.objects import metric_objects, metric_state, set_metric_state
from fulmen.runtime.state import plain_key
from fulmen.utilities.seed import rng_state, set_rng_state


def _copy(value: Any) -> Any:
    """A metric's state is updated in place if it is a tensor, and appended to if it is a list."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return value.detach().clone() if isinstance(value, Tensor) else list(value) if isinstance(value, list) else value


class BeforeStep:
    """A copy of the random state, a module's buffers and metric objects, and with `gradients`, those too."""

    def __init__(self, module: Any, gradients: bool, on_host: bool = False) -> None:
        self.module, self.random = module, rng_state()
        self.buffers = {name: it.detach().clone() for name, it in module.named_buffers() if not is_lazy(it)}
        self.metrics = [(metric, _copy(metric_state(metric))) for metric in metric_objects(module).values()]
        held = {it: it.grad for it in module.parameters() if gradients and it.grad is not None}
        self.gradients = {it: held[it].to("cpu" if on_host else None, copy=True) for it in held}

    def move_to_host(self) -> bool:
        """Free the device's memory of the copied gradients. Returns whether they took any."""
        on_device = [parameter for parameter, gradient in self.gradients.items() if not gradient.is_cpu]
        self.gradients.update({parameter: self.gradients[parameter].cpu() for parameter in on_device})
        return bool(on_device)

    def changed_buffers(self) -> dict[str, Tensor]:
        """The copies of those buffers that have changed since, by their names in a checkpoint."""
        now = {name: it for name, it in self.module.named_buffers() if name in self.buffers and it.layout is strided}
        return {plain_key(name): self.buffers[name] for name, it in now.items() if not it.equal(self.buffers[name])}

    def load_buffers(self, changed: dict[str, Tensor]) -> None:
        """Take what `changed_buffers` returned, in a run that resumes."""
        self.buffers = {name: changed.get(plain_key(name), it) for name, it in self.buffers.items()}

    def restore_buffers(self) -> None:
        for name, buffer in self.module.named_buffers():
            if name in self.buffers and buffer.shape == self.buffers[name].shape:
                buffer.detach().copy_(self.buffers[name])

    def restore(self, gradients: bool = True) -> None:
        """Go back to the copy. With `gradients`, those that it does not hold are cleared."""
        set_rng_state(self.random)
        self.restore_buffers()
        for metric, state in self.metrics:
            set_metric_state(metric, _copy(state))
        for parameter in self.module.parameters() if gradients else ():
            parameter.grad = None  # first, so that the device never holds one gradient twice
            if parameter in self.gradients:
                parameter.grad = self.gradients[parameter].to(parameter.device, copy=True)
