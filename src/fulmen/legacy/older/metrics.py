"""`pytorch_lightning.metrics`, which became torchmetrics. Only what that has since changed is defined here."""

from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torchmetrics import ExplainedVariance, MeanAbsoluteError, MeanSquaredError, MeanSquaredLogError, MetricCollection

__all__ = ["Accuracy", "ExplainedVariance", "MeanAbsoluteError", "MeanSquaredError", "MeanSquaredLogError", "Metric"]
__all__ += ["MetricCollection", "accuracy"]


class Metric(torchmetrics.Metric):
    """With `compute_on_step=False`, a call only updates."""

    def __init__(self, compute_on_step: bool = True, dist_sync_on_step: bool = False, **kwargs: Any) -> None:
        super().__init__(dist_sync_on_step=dist_sync_on_step, **kwargs)
        self.compute_on_step = compute_on_step

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs) if self.compute_on_step else self.update(*args, **kwargs)


def _hits(preds: Tensor, target: Tensor, threshold: float, top_k: int | None) -> Tensor:
    """The shapes tell the task: scores for each class, scores for one, or labels."""
    if preds.ndim > target.ndim:
        return (preds.topk(top_k or 1, dim=1).indices == target.unsqueeze(1)).any(1)
    return (preds >= threshold if preds.is_floating_point() else preds) == target


def accuracy(preds: Tensor, target: Tensor, threshold: float = 0.5, top_k: int | None = None) -> Tensor:
    """The share of right predictions."""
    return _hits(preds, target, threshold, top_k).float().mean()


class Accuracy(Metric):
    """The share of right predictions so far."""

    correct: Tensor
    total: Tensor

    def __init__(self, threshold: float = 0.5, top_k: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.threshold, self.top_k = threshold, top_k
        for name in ("correct", "total"):
            self.add_state(name, torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        hits = _hits(preds, target, self.threshold, self.top_k)
        self.correct, self.total = self.correct + hits.sum(), self.total + hits.numel()

    def compute(self) -> Tensor:
        return self.correct / self.total
