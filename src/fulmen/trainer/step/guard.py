"""`on_nonfinite="skip"` and `"stop"`: no update is made from a loss or a gradient that is not finite."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fulmen.storage.values import host_copy
from fulmen.trainer.context import RunContext
from fulmen.trainer.insight.monitor import largest
from fulmen.trainer.insight.origin import find_origin, in_the_input
from fulmen.trainer.step.outputs import Outputs, split_loss
from fulmen.trainer.step.passes import Around, Pass, Work
from fulmen.trainer.step.stages import SkipUpdate
from fulmen.trainer.step.undo import BeforeStep
from fulmen.utilities.exceptions import NonFiniteError


class Guard(Around):
    """A pass that notes the losses, and the first stage, `check`. That waits for the device, once for each update."""

    def __init__(self, context: RunContext, inner: Pass) -> None:
        super().__init__(context, inner)
        self.stops = context.options.on_nonfinite == "stop"
        self.losses: list[Tensor] = []  # since the last check
        self.is_unchecked = False  # whether a batch has run since then
        self.before: BeforeStep | None = None
        self.work: Work | None = None

    def run(self, work: Work) -> Outputs:
        # A skip goes back to the start of the window, and a stop runs this one batch again.
        is_repeat = work is self.work  # an optimizer may call its closure several times
        if not is_repeat and (self.stops or work.begins or self.before is None):
            self.before = BeforeStep(self.context.hooks.module, gradients=False)
        self.work, self.is_unchecked = work, True
        outputs = self.inner.run(work)
        if work.optimizer is None:
            return outputs
        if "loss" in outputs and not work.skips_backward:
            self.losses.append(outputs["loss"])
        if self.stops and not work.ends:  # now, while this batch can still be run again
            self.check(work.optimizer)
        return outputs

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.losses.append(loss.detach())
        self.inner.manual_backward(loss, *args, **kwargs)

    def check(self, optimizer: Any) -> None:
        strategy, losses, self.losses = self.context.strategy, self.losses, []
        precision, self.is_unchecked = strategy.precision_plugin, False
        parameters = list(precision.main_params(optimizer))
        # Scaled gradients overflow in the ordinary course of things, and the scaler sees to those.
        is_scaled = getattr(precision, "scaler", None) is not None and precision.scaler.is_enabled()  # type: ignore[attr-defined]
        gradients = [] if is_scaled else [it.grad for it in parameters if it.grad is not None]
        values = torch.stack([largest(it, strategy.root_device) for it in (losses, gradients)])
        bad_loss, bad_gradient = strategy.reduce_scalars((~values.isfinite()).float(), "sum").tolist()
        if not bad_loss and not bad_gradient:
            return
        problem = (
            f"{'The loss' if bad_loss else 'A gradient'} of step {self.context.progress.global_step} is not finite"
        )
        for parameter in parameters:
            parameter.grad = None
        assert self.before is not None
        if self.stops:
            raise NonFiniteError(f"{problem}. {self._origin(self.before)} The weights are those from before that step.")
        self.before.restore_buffers()
        self.context.warn_once(
            "skipped update", f"{problem}, so that update is left out, as any later such one will be."
        )
        raise SkipUpdate

    def state_dict(self) -> dict[str, Any]:
        """A window that is still open may yet be left out, and its batches' traces with it."""
        if not self.is_unchecked or self.before is None:
            return self.inner.state_dict()
        loss = largest(self.losses, self.context.strategy.root_device)
        return self.inner.state_dict() | {
            "unchecked": host_copy({"loss": loss, "buffers": self.before.changed_buffers()})
        }

    def load_state_dict(self, ranks: list[dict[str, Any]]) -> list[str]:
        strategy = self.context.strategy
        self.losses = [it["unchecked"]["loss"].to(strategy.root_device) for it in ranks if "unchecked" in it]
        self.before, self.is_unchecked = BeforeStep(self.context.hooks.module, gradients=False), bool(self.losses)
        self.before.load_buffers(ranks[strategy.global_rank % len(ranks)].get("unchecked", {}).get("buffers", {}))
        return self.inner.load_state_dict(ranks)

    def _origin(self, before: BeforeStep) -> str:
        """Every rank runs the step again, since a step may need them all."""
        strategy, module = self.context.strategy, self.context.hooks.module
        assert self.work is not None
        arguments = self.work.arguments
        before.restore()
        if module.automatic_optimization:
            with strategy.block_backward_sync():
                found = find_origin(module, arguments[0], lambda: split_loss(self.forward(arguments))[0])
            before.restore()
        else:  # the step would update the weights
            found = in_the_input(arguments[0])
        findings = strategy.exchange(found, "finding where a value began")
        rank, found = next(((rank, it) for rank, it in enumerate(findings) if it), (0, None))
        if found is None:
            why = (
                "It did not recur when the step ran again"
                if module.automatic_optimization
                else "A manual step is not run again"
            )
            return f"{why}, and the batch holds no NaN."
        return found if len(findings) == 1 else f"On rank {rank}: {found}"
