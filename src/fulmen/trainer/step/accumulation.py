"""Gradient accumulation. A window is the run of batches whose gradients add up to one update."""

from __future__ import annotations

from typing import Any

import torch

from fulmen._torch.private import is_dtensor
from fulmen.runtime.state import plain_key
from fulmen.storage.values import host_copy
from fulmen.trainer.context import RunContext
from fulmen.trainer.progress import EPOCH_END, EPOCH_START, Progress


class Accumulation:
    """Knows where in its window the current batch lies, and saves the gradients of a window that is not over."""

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.size = 1
        self.begins = True  # whether the batch is the window's first, which clears the gradients
        self.ends = True  # whether it is the last, after which the weights change
        self.has_manual_gradients = False  # whether a `manual_backward` came after the latest optimizer step

    def locate(self) -> None:
        """Place the current batch. The result holds for that batch, even if a hook changes the size meanwhile."""
        progress = self.context.progress
        self.size = size = self.context.settings.accumulate_grad_batches
        self.begins = (progress.batch - self.context.round.width) % size == 0
        self.ends = progress.is_last_batch or progress.batch % size == 0

    def reaches(self, count: int, interval: int) -> bool:
        """Whether a count of batches has come to a multiple. With `global_batch_size`, only at a window's end."""
        if self.context.options.global_batch_size is None:
            return count % interval == 0
        batches = (self.context.progress.batch - 1) % self.size + 1
        return self.ends and count // interval > (count - batches) // interval

    def is_full(self, progress: Progress | None = None) -> bool:
        """Whether the epoch's batches so far make whole windows."""
        return (progress or self.context.progress).batch % self.context.settings.accumulate_grad_batches == 0

    def is_open(self, progress: Progress | None = None) -> bool:
        """Whether more batches will add to the gradients before they are applied."""
        progress = progress or self.context.progress
        return not progress.is_last_batch and not self.is_full(progress)

    def state_dict(self, progress: Progress) -> dict[str, Any]:
        """This rank's gradients by parameter name, if a run that resumes at `progress` needs them."""
        module = self.context.hooks.module
        if self.context.strategy.holds_gradients:
            return host_copy(self.context.strategy.held_gradients() or {}) if self._is_cut_at(progress) else {}
        # In manual optimization, only the user knows whether gradients are being accumulated.
        may_accumulate = self.is_open(progress) or not module.automatic_optimization
        if not self.has_manual_gradients and (progress.phase in (EPOCH_START, EPOCH_END) or not may_accumulate):
            return {}
        gradients = {plain_key(name): it.grad for name, it in module.named_parameters() if it.grad is not None}
        return host_copy({name: it.to_local() if is_dtensor(it) else it for name, it in gradients.items()})

    def unsaved(self, progress: Progress) -> list[str]:
        """The reason, if there is one, why `state_dict` does not hold all that a run needs to resume exactly."""
        strategy = self.context.strategy
        is_lost = strategy.holds_gradients and self._is_cut_at(progress) and strategy.held_gradients() is None
        return ["it was saved in an accumulation window, whose gradients only the strategy's engine held"] * is_lost

    def _is_cut_at(self, progress: Progress) -> bool:
        return progress.phase not in (EPOCH_START, EPOCH_END) and self.is_open(progress)

    def load_state_dict(self, ranks: list[dict[str, Any] | None]) -> list[str]:
        """Restore from every rank's `state_dict`. Returns the reasons, if any, why that is not exact."""
        module, strategy = self.context.hooks.module, self.context.strategy
        same_world = len(ranks) == strategy.world_size
        needed = [ranks[strategy.global_rank]] if same_world else ranks
        present = [gradients for gradients in needed if gradients is not None]
        if len(present) < len(needed):
            return ["a rank failed as it was saved, so the gradients that others were accumulating are missing"]
        if strategy.holds_gradients:
            strategy.load_held_gradients(present[0] if same_world else {})
            return []
        self.has_manual_gradients = not module.automatic_optimization and bool(present[0])
        for name, parameter in module.named_parameters():
            saved = [gradients[plain_key(name)] for gradients in present if plain_key(name) in gradients]
            if len(saved) < len(present) or (is_dtensor(parameter) and not same_world):
                continue
            parameter.grad = torch.zeros_like(parameter, layout=saved[0].layout)
            target = parameter.grad.to_local() if is_dtensor(parameter) else parameter.grad  # type: ignore[attr-defined]
            if target.shape == saved[0].shape:
                target.copy_(saved[0] if same_world else torch.stack(saved).mean(0))
        return []
