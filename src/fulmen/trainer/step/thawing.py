"""A pass for a module whose checkpoints leave out frozen weights: it copies each before an update first changes it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fulmen.runtime import originals
from fulmen.trainer.step.outputs import Outputs
from fulmen.trainer.step.passes import Around, Work

if TYPE_CHECKING:
    from fulmen.trainer.context import RunContext
    from fulmen.trainer.step.update import TrainStep


class Thawing(Around):
    """A layer may thaw in any hook and in the step itself, so this looks at each place that an update can follow."""

    def run(self, work: Work) -> Outputs:
        originals.keep_thawing(self.context.hooks.module)  # a compiled pass may hold the update
        outputs = self.inner.run(work)
        originals.keep_thawing(self.context.hooks.module)
        return outputs

    def step_optimizer(self, optimizer: Any, closure: Callable[[], Any]) -> Any:
        originals.keep_thawing(self.context.hooks.module)
        return self.inner.step_optimizer(optimizer, closure)

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.inner.manual_backward(loss, *args, **kwargs)
        originals.keep_thawing(self.context.hooks.module)


@contextlib.contextmanager
def keeping_originals(context: RunContext, step: TrainStep) -> Iterator[None]:
    """Around a fit's training. The steps of a module whose checkpoints are whole pay nothing."""
    module, plain = context.hooks.module, step.run_pass
    leaves_out = any(getattr(it, "save_trainable_only", False) for it in context.settings.callbacks)
    if leaves_out or originals.record_of(module).left_out:
        step.run_pass = Thawing(context, plain)
    try:
        with originals.guarded(module):
            yield
    finally:
        step.run_pass = plain
