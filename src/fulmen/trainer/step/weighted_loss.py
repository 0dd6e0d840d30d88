"""`weighted_loss=True`: each update equals that of one big batch, however tokens are spread over steps and ranks."""

from __future__ import annotations

import numbers
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fulmen._torch.private import is_dtensor
from fulmen.metrics.store import MetricStore
from fulmen.metrics.weighted import noting_values, weigh_logged_loss
from fulmen.storage.values import host_copy
from fulmen.trainer.context import RunContext
from fulmen.trainer.step.outputs import Outputs, split_loss
from fulmen.trainer.step.passes import Around, Pass, Work
from fulmen.utilities.exceptions import MisconfigurationException


def loss_weight(outputs: Outputs, device: torch.device) -> Tensor:
    """The "loss_weight" among a step's outputs, as a scalar on the device. Getting it never waits for that device."""
    weight = outputs.get("loss_weight")
    if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_cpu:
        return weight.detach().reshape(()).to(device, torch.float32)
    number = weight.item() if isinstance(weight, Tensor) and weight.numel() == 1 else weight
    if not isinstance(number, numbers.Real) or not float(number) >= 0:
        raise MisconfigurationException(
            f"With weighted_loss=True, `training_step` must return {{'loss': mean, 'loss_weight': count}}, where the"
            f" count is one number, at least 0, of the items that the mean is over. Its 'loss_weight' was {weight!r}."
        )
    return torch.full((), float(number), dtype=torch.float32, device=device)


class WeightedLoss(Around):
    """Multiplies each loss by its weight, and divides the finished gradients by the sum of all ranks' weights."""

    def __init__(self, context: RunContext, inner: Pass) -> None:
        super().__init__(context, inner)
        self.total: Tensor | None = None  # the sum of what this rank's losses in the window were multiplied by
        self.unit: Tensor | None = None

    def run(self, work: Work) -> Outputs:
        with noting_values(self.context.reports.store or MetricStore(training=True)):
            return self.inner.run(work._replace(weigh=partial(self.weigh, work)))

    def weigh(self, work: Work, returned: Any, loss: Tensor | None, outputs: Outputs) -> Tensor | None:
        """What to differentiate in place of `loss`, which has been divided by the window's size already."""
        strategy = self.context.strategy
        counts = loss is not None and work.share and not strategy.adds_no_gradient
        weight = loss_weight(outputs if counts else {"loss_weight": 0}, strategy.root_device)
        if (store := self.context.reports.store) is not None and (own_loss := split_loss(returned)[0]) is not None:
            weigh_logged_loss(store, own_loss, weight, work.begins)
        if self.unit is None:
            # Counts in the thousands would overflow float16 gradients, so they are measured in a unit of about their
            # own size. It is a power of two, which changes no rounding, and is the same on all ranks.
            self.unit = strategy.reduce_scalars(weight.clamp(min=1), "mean").log2().ceil().exp2()
        factor = weight / self.unit
        before = 0 if work.begins or self.total is None else self.total
        ranks = strategy.world_size if self.context.options.keeps_bits else 1  # whose gradients are added, not averaged
        self.total = before + factor.to(_widest(factor)) * ranks / work.size
        if loss is None:
            return None
        factor = factor.to(loss.device)
        outputs["loss"] = torch.where(factor > 0, outputs["loss"], 0)  # a mean over nothing is NaN, and no fault
        return torch.where(factor > 0, loss * factor, 0)

    def normalise(self, optimizer: Any) -> None:
        """A stage of the step. The strategy has averaged the gradients over the ranks, so this averages the total."""
        if self.total is None:
            return
        strategy = self.context.strategy
        total, self.total = strategy.reduce_scalars(self.total.clone(), "mean"), None
        factor = torch.where(total > 0, 1 / total, 0)
        on_device = {factor.device: factor}
        for parameter in strategy.precision_plugin.main_params(optimizer):
            if (gradient := parameter.grad) is not None:
                gradient = gradient.to_local() if is_dtensor(gradient) else gradient  # type: ignore[attr-defined]
                if gradient.device not in on_device:
                    on_device[gradient.device] = factor.to(gradient.device)
                gradient.detach().mul_(on_device[gradient.device])

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict() | {"loss_weights": host_copy({"total": self.total, "unit": self.unit})}

    def load_state_dict(self, ranks: list[dict[str, Any]]) -> list[str]:
        """On another number of ranks, totals are averaged as gradients are."""
        strategy, own = self.context.strategy, ranks[self.context.strategy.global_rank % len(ranks)]
        if (own["gradients"] or own.get("global_batch")) and own.get("loss_weights") is not None:
            mine = [it["loss_weights"] for it in ([own] if len(ranks) == strategy.world_size else ranks)]
            totals, unit = [it["total"] for it in mine if it["total"] is not None], mine[0]["unit"]
            self.total = torch.stack(totals).mean().to(strategy.root_device) if totals else None
            self.unit = None if unit is None else unit.to(strategy.root_device)
        return self.inner.load_state_dict(ranks)


def _widest(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.device.type in ("mps", "xla") else torch.float64
