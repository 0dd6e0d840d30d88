"""The pass of `global_batch_size`: a batch counts by its rows, whichever rank trains on it."""

from __future__ import annotations

from typing import Any

import torch

from fulmen.storage.values import host_copy
from fulmen.trainer.context import RunContext
from fulmen.trainer.global_batch.checks import refuse
from fulmen.trainer.global_batch.ordered_sum import OrderedSum
from fulmen.trainer.global_batch.statistics import Statistics
from fulmen.trainer.step.outputs import Outputs
from fulmen.trainer.step.passes import Around, Pass, Work


class GlobalBatch(Around):
    """Leaves the exchange of gradients to the strategy, which averages them over the ranks."""

    def __init__(self, context: RunContext, inner: Pass) -> None:
        super().__init__(context, inner)
        self.statistics = Statistics()
        self.is_open = False  # whether a window has begun and not ended
        self._latest: Work | None = None

    def run(self, work: Work) -> Outputs:
        context, own = self.context, self.context.round
        if work is self._latest:
            refuse(context, f"{type(work.optimizer).__name__}, which calls its closure again. Use another optimizer")
        self._latest = work
        if work.begins or not self.is_open:
            self.begin_window(work.optimizer, work.size)
        place = None if own.is_filler else (context.progress.batch - 1 - own.behind) % work.size
        with self.statistics.of_batch(place):
            outputs = self.add_gradients(work._replace(share=own.share * work.size))
        if work.ends:
            self.end_window()
        return outputs

    def begin_window(self, optimizer: Any, size: int) -> None:
        self.is_open = True
        self.statistics.begin_window(self.context.hooks.module, size)

    def add_gradients(self, work: Work) -> Outputs:
        return self.inner.run(work._replace(share=work.share * self.context.strategy.data_group.size))

    def end_window(self) -> None:
        strategy, self.is_open = self.context.strategy, False
        self.statistics.end_window(strategy.world_size, strategy.world_size // strategy.data_group.size)

    def state_dict(self) -> dict[str, Any]:
        window = host_copy({"statistics": self.statistics.rows}) if self.is_open else None
        return self.inner.state_dict() | {"global_batch": window}

    def load_state_dict(self, ranks: list[dict[str, Any]]) -> list[str]:
        strategy, self.is_open = self.context.strategy, False
        if ranks[0].get("global_batch") is not None:
            self.begin_window(strategy.optimizers[0], self.context.settings.accumulate_grad_batches)
            by_share = {it["share"]: it["global_batch"]["statistics"] for it in ranks}
            if self.statistics.rows is not None and strategy.data_group.rank == 0:
                self.statistics.rows.copy_(torch.stack([*by_share.values()]).sum(0))
        return self.inner.load_state_dict(ranks)


class ExactGlobalBatch(GlobalBatch):
    """With `deterministic=True`. It adds the gradients up itself, on one process too."""

    def __init__(self, context: RunContext, inner: Pass) -> None:
        super().__init__(context, inner)
        self.sums: list[OrderedSum] = []

    def begin_window(self, optimizer: Any, size: int) -> None:
        super().begin_window(optimizer, size)
        strategy = self.context.strategy
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for parameter in strategy.precision_plugin.main_params(optimizer):
            if parameter.requires_grad:
                by_dtype.setdefault(parameter.dtype, []).append(parameter)
        if [[*map(id, it)] for it in by_dtype.values()] != [[*map(id, it.parameters)] for it in self.sums]:
            self.sums = [OrderedSum(it, strategy.global_rank, strategy.world_size) for it in by_dtype.values()]
        for total in self.sums:
            total.clear()

    def add_gradients(self, work: Work) -> Outputs:
        context = self.context
        # Comparing makes the host wait for the device, so only the first batches of each epoch are checked.
        is_checked = context.progress.batch - context.round.width < work.size
        before = {name: it.clone() for name, it in _saved_buffers(context.hooks.module)} if is_checked else {}
        with context.strategy.block_backward_sync():
            outputs = self.inner.run(work)
        for name, buffer in _saved_buffers(context.hooks.module) if is_checked else ():
            if name in before and not torch.equal(before[name].nan_to_num(), buffer.nan_to_num()):
                refuse(
                    context, f"a step that changes the buffer `{name}`, since each rank would see other batches", True
                )
        for total in self.sums:
            total.add_round(context.round.width)
        return outputs

    def end_window(self) -> None:
        super().end_window()
        for total in self.sums:
            total.hand_out()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self.is_open:
            state["global_batch"]["sums"] = host_copy([it.total for it in self.sums])
        return state

    def load_state_dict(self, ranks: list[dict[str, Any]]) -> list[str]:
        inexact = super().load_state_dict(ranks)
        if self.is_open and "sums" in ranks[0]["global_batch"]:
            for index, total in enumerate(self.sums):
                total.take_over([it["global_batch"]["sums"][index] for it in ranks])
        return inexact


def _saved_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Those that a checkpoint leaves out are caches, which any rank can fill alike."""
    saved = module.state_dict().keys()
    return [(name, it) for name, it in module.named_buffers() if name in saved and not torch.nn.parameter.is_lazy(it)]
