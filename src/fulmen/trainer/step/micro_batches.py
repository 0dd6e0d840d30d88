"""`micro_batch_size`: the forward and backward passes run on one part of a batch at a time."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fulmen.data.splitting import count_rows, join_rows
from fulmen.metrics.parts import LoggedParts
from fulmen.metrics.store import MetricStore
from fulmen.trainer.step.undo import BeforeStep
from fulmen.trainer.step.weighted_loss import loss_weight
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.memory import garbage_collection_cuda, is_oom_error, recursive_detach
from fulmen.utilities.rank_zero import log

if TYPE_CHECKING:
    from fulmen.trainer.step.train_step import TrainStep


class MicroBatches:
    """Takes the place of `TrainStep.add_gradients`, and calls that for each part."""

    def __init__(self, step: TrainStep) -> None:
        self.step, self.context = step, step.context
        self.is_automatic = self.context.options.micro_batch_size == "auto"

    def add_gradients(self, optimizer: Any, arguments: tuple[Any, ...]) -> Tensor | None:
        if not self.is_automatic:
            return self._run_parts(optimizer, arguments, self._logged_parts())
        # A rank that runs out of memory must leave no collective half done. So the passes use none, and the ranks
        # exchange buffers before a window and gradients after it.
        strategy, window = self.context.strategy, self.step.window
        if window.begins:
            strategy.sync_buffers()
        loss = self._run_until_it_fits(optimizer, arguments)
        if window.ends and not self.step.skips_backward:
            strategy.sync_gradients()
        return loss

    def _logged_parts(self) -> LoggedParts:
        return LoggedParts(self.context.reports.store or MetricStore(training=True))

    def _run_until_it_fits(self, optimizer: Any, arguments: tuple[Any, ...]) -> Tensor | None:
        context, weights, hook = self.context, self.step.weighted_loss, self.context.hooks.current
        before = BeforeStep(context.hooks.module, gradients=not self.step.window.begins)
        total = None if weights is None else weights.total
        while True:
            logged = self._logged_parts()
            try:
                return self._run_parts(optimizer, arguments, logged)
            except RuntimeError as error:
                rows = min(count_rows(arguments[0]), context.micro_batch_size or math.inf)
                if not is_oom_error(error) or rows <= 1:
                    raise
            # Only here, outside the `except` block, has the traceback let go of the failed pass's activations.
            context.micro_batch_size, context.hooks.current, self.step.outputs = math.ceil(rows / 2), hook, None
            log.info(f"Out of memory with {rows} rows at a time. Going on with {context.micro_batch_size}.")
            logged.undo()
            garbage_collection_cuda()
            before.restore()
            if weights is not None:
                weights.total = total

    def _split(self, batch: Any) -> list[Any]:
        size, strategy = self.context.micro_batch_size, self.context.strategy
        parts = [batch] if size is None else list(self.context.hooks.on_module("split_batch", batch, size) or ())
        if not parts:
            raise MisconfigurationException("`split_batch` returned no parts. Return a list of at least one batch.")
        if strategy.communicates_in_forward:  # so every rank must run equally many
            parts += [None] * (max(strategy.exchange(len(parts), "splitting a batch")) - len(parts))
        return parts

    def _run_parts(self, optimizer: Any, arguments: tuple[Any, ...], logged: LoggedParts) -> Tensor | None:
        step, window, strategy = self.step, self.step.window, self.context.strategy
        parts = self._split(arguments[0])
        rows = [count_rows(part) for part in parts if part is not None]
        results, begins = [], window.begins
        try:
            for index, part in enumerate(parts):
                # Before a window's last batch, `TrainStep.train` has blocked the exchange already.
                is_blocked = window.ends and (index + 1 < len(parts) or self.is_automatic)
                with strategy.block_backward_sync() if is_blocked else contextlib.nullcontext():
                    if part is None:
                        self._run_filler(optimizer, (parts[0], *arguments[1:]))
                        continue
                    logged.begin_part(part)
                    window.share = rows[index] / sum(rows)
                    step.add_gradients(optimizer, (part, *arguments[1:]))
                outputs, window.begins = recursive_detach(step.outputs), False
                is_weighted = step.weighted_loss is not None and "loss" in outputs
                weight = loss_weight(outputs, strategy.root_device) if is_weighted else rows[index]
                logged.end_part(weight)
                results += [(outputs, rows[index], weight)] if outputs else []
        finally:
            window.begins, window.share = begins, 1
        logged.finish(sum(rows))
        step.outputs = _joined(results, step.weighted_loss is not None)
        return step.outputs.get("loss")

    def _run_filler(self, optimizer: Any, arguments: tuple[Any, ...]) -> None:
        """Repeat a part with no weight and no trace, to join in the collectives of ranks that have more parts."""
        logged, before = self._logged_parts(), BeforeStep(self.context.hooks.module, gradients=False)
        self.step.window.share = 0
        self.step.add_gradients(optimizer, arguments)
        logged.undo()
        before.restore(gradients=False)


def _joined(results: list[tuple[dict[str, Any], int, Any]], is_weighted: bool) -> dict[str, Any]:
    """The batch's outputs, from each part's with its rows and its weight."""
    if len(results) <= 1:
        return results[0][0] if results else {}
    outputs, rows, weights = zip(*results, strict=True)
    shared = [key for key in outputs[-1] if all(key in it for it in outputs)]
    joined = outputs[-1] | {key: join_rows([it[key] for it in outputs], rows, weights) for key in shared}
    return joined | ({"loss_weight": sum(it["loss_weight"] for it in outputs)} if is_weighted else {})
