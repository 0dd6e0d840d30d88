"""A pass turns a batch into gradients. A feature that changes how is another pass, which wraps the plain one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fulmen._torch.shortcuts import divide, step_with, zero_grad
from fulmen.metrics.sync import note_skipped_step
from fulmen.trainer.context import RunContext
from fulmen.trainer.step.outputs import Outputs, manual_outputs, split_loss

_NO_LOSS = "`training_step` returned None, so its batch trains nothing. If that is not intended, return the loss."


class Work(NamedTuple):
    """What a pass is asked to do. It never changes: a wrapper hands on an altered copy."""

    optimizer: Any  # None under manual optimization
    arguments: tuple[Any, ...]  # of `training_step`
    size: int  # the batches in the window
    begins: bool  # whether the gradients are to be cleared first
    ends: bool  # whether an update follows
    skips_backward: bool = False
    share: float = 1  # how much of the batch the arguments hold
    weigh: Callable[[Any, Tensor | None, Outputs], Tensor | None] | None = None  # gives what to differentiate


class Pass(Protocol):
    def run(self, work: Work) -> Outputs:
        """Add the batch's gradients, and return the `outputs` of `on_train_batch_end`."""

    def forward(self, arguments: tuple[Any, ...]) -> Any:
        """Only call `training_step`, and return its result."""

    def step_optimizer(self, optimizer: Any, closure: Callable[[], Any]) -> Any:
        """Update the weights. The closure runs the pass and the stages."""

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """The backward pass that a module asks for from within its step."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs. Each pass of the chain adds keys of its own."""

    def load_state_dict(self, ranks: list[dict[str, Any]]) -> list[str]:
        """Restore from every rank's `state_dict`. Returns the reasons, if any, why that is not exact."""


class ForwardBackward:
    """The plain pass: `training_step`, clearing the gradients if a window begins, and the backward pass."""

    step_optimizer = staticmethod(step_with)

    def __init__(self, context: RunContext, adapt_output: Callable[[Any], Any] | None = None) -> None:
        self.context = context
        self.adapt_output = adapt_output  # given what `training_step` returned, before anything else is

    def run(self, work: Work) -> Outputs:
        if work.optimizer is None:
            return manual_outputs(self.forward(work.arguments))
        if not torch.is_grad_enabled():  # some optimizers call their closure under `no_grad`
            with torch.enable_grad():
                return self.run(work)
        returned = self.forward(work.arguments)
        loss, outputs = (returned, {}) if type(returned) is Tensor else split_loss(returned)
        if loss is not None:
            loss = loss if work.size == 1 else divide(loss, work.size)
            outputs["loss"] = loss.detach()
        if work.skips_backward:
            return outputs
        if work.begins:
            self.clear_gradients(work.optimizer)
        if work.weigh is not None:
            loss = work.weigh(returned, loss, outputs)
        elif loss is not None and work.share != 1:
            loss = loss * work.share
        if loss is None:
            self.go_without_loss()
        else:
            self.context.hooks.on(self.context.strategy, "backward", loss, work.optimizer)
        return outputs

    def forward(self, arguments: tuple[Any, ...]) -> Any:
        strategy = self.context.strategy
        output = self.context.hooks.on(strategy, "training_step", *arguments)
        strategy.post_training_step()
        return output if self.adapt_output is None else self.adapt_output(output)

    def clear_gradients(self, optimizer: Any) -> None:
        hooks, progress = self.context.hooks, self.context.progress
        hooks.on_all("on_before_zero_grad", optimizer)
        if hooks.are_defaults(hooks.module.optimizer_zero_grad):
            zero_grad(optimizer)
        else:
            hooks.on(hooks.module, "optimizer_zero_grad", progress.epoch, progress.batch - 1, optimizer)

    def go_without_loss(self) -> None:
        self.context.warn_once("no loss", _NO_LOSS)
        self.context.strategy.backward_without_loss()
        note_skipped_step(self.context.reports.store)

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.context.hooks.on(self.context.strategy, "backward", loss, None, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, ranks: list[dict[str, Any]]) -> list[str]:
        return []


class Around:
    """The base of a pass that wraps another. What it does not override goes to that one."""

    def __init__(self, context: RunContext, inner: Pass) -> None:
        self.context, self.inner = context, inner

    def run(self, work: Work) -> Outputs:
        return self.inner.run(work)

    def forward(self, arguments: tuple[Any, ...]) -> Any:
        return self.inner.forward(arguments)

    def step_optimizer(self, optimizer: Any, closure: Callable[[], Any]) -> Any:
        return self.inner.step_optimizer(optimizer, closure)

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.inner.manual_backward(loss, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, ranks: list[dict[str, Any]]) -> list[str]:
        return self.inner.load_state_dict(ranks)
