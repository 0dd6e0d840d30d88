"""`micro_batch_size`: the forward and backward passes run on one part of a batch at a time."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from fulmen.data.splitting import count_rows, join_rows
from fulmen.metrics.parts import LoggedParts
from fulmen.metrics.store import MetricStore
from fulmen.trainer.context import RunContext
from fulmen.trainer.step.outputs import Outputs
from fulmen.trainer.step.passes import Around, Pass, Work
from fulmen.trainer.step.undo import BeforeStep
from fulmen.trainer.step.weighted_loss import WeightedLoss, loss_weight
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.memory import garbage_collection_cuda, is_oom_error, recursive_detach
from fulmen.utilities.rank_zero import log


class MicroBatches(Around):
    """Runs the inner pass for each part. With `weights`, the parts count by their loss weights and not their rows."""

    def __init__(self, context: RunContext, inner: Pass, weights: WeightedLoss | None) -> None:
        super().__init__(context, inner)
        self.weights, self.is_automatic = weights, context.options.micro_batch_size == "auto"
        self.copies_to_host = False  # the window's gradients, once the device has had no room for their copy

    def run(self, work: Work) -> Outputs:
        if not self.is_automatic:
            return self._run_parts(work, self._logged_parts())
        # A rank that runs out of memory must leave no collective half done. So the passes use none, and the ranks
        # exchange buffers before a window and gradients after it.
        if work.begins:
            self.context.strategy.sync_buffers()
        outputs = self._run_until_it_fits(work)
        if work.ends and not work.skips_backward:
            self.context.strategy.sync_gradients()
        return outputs

    def _logged_parts(self) -> LoggedParts:
        return LoggedParts(self.context.reports.store or MetricStore(training=True))

    def _run_until_it_fits(self, work: Work) -> Outputs:
        context, weights = self.context, self.weights
        before = self._before(work)
        total = None if weights is None else weights.total
        while True:
            logged = self._logged_parts()
            with context.hooks.attempt():
                try:
                    return self._run_parts(work, logged)
                except RuntimeError as error:
                    rows = min(count_rows(work.arguments[0]), context.micro_batch_size or math.inf)
                    if not is_oom_error(error) or (rows <= 1 and not before.move_to_host()):
                        raise
            # Only here, outside the `except` block, has the traceback let go of the failed pass's activations.
            context.micro_batch_size, self.copies_to_host = math.ceil(rows / 2), self.copies_to_host or rows <= 1
            log.info(f"Out of memory with {rows} rows at a time. Going on with {context.micro_batch_size}.")
            logged.undo()
            garbage_collection_cuda()
            before.restore()
            if weights is not None:
                weights.total = total

    def _before(self, work: Work) -> BeforeStep:
        module = self.context.hooks.module
        try:
            return BeforeStep(module, gradients=not work.begins, on_host=self.copies_to_host)
        except RuntimeError as error:
            if not is_oom_error(error) or self.copies_to_host:
                raise
        self.copies_to_host = True
        return self._before(work)

    def _split(self, batch: Any) -> list[Any]:
        size, strategy = self.context.micro_batch_size, self.context.strategy
        parts = [batch] if size is None else list(self.context.hooks.on_module("split_batch", batch, size) or ())
        if not parts:
            raise MisconfigurationException("`split_batch` returned no parts. Return a list of at least one batch.")
        if strategy.communicates_in_forward:  # so every rank must run equally many
            parts += [None] * (max(strategy.exchange(len(parts), "splitting a batch")) - len(parts))
        return parts

    def _run_parts(self, work: Work, logged: LoggedParts) -> Outputs:
        strategy, (batch, *position) = self.context.strategy, work.arguments
        parts = self._split(batch)
        rows = [count_rows(part) for part in parts if part is not None]
        results = []
        for index, part in enumerate(parts):
            # Before a window's last batch, `TrainStep.train` has blocked the exchange already.
            is_blocked = work.ends and (index + 1 < len(parts) or self.is_automatic)
            with strategy.block_backward_sync() if is_blocked else contextlib.nullcontext():
                if part is None:
                    self._run_filler(work._replace(arguments=(parts[0], *position), begins=False, share=0))
                    continue
                logged.begin_part(part)
                begins, share = work.begins and not index, work.share * rows[index] / sum(rows)
                outputs = self.inner.run(work._replace(arguments=(part, *position), begins=begins, share=share))
            outputs = recursive_detach(outputs)
            is_weighted = self.weights is not None and "loss" in outputs
            weight = loss_weight(outputs, strategy.root_device) if is_weighted else rows[index]
            logged.end_part(weight)
            results += [(outputs, rows[index], weight)] if outputs else []
        logged.finish(sum(rows))
        return _joined(results, self.weights is not None)

    def _run_filler(self, work: Work) -> None:
        """Repeat a part with no weight and no trace, to join in the collectives of ranks that have more parts."""
        logged, before = self._logged_parts(), BeforeStep(self.context.hooks.module, gradients=False)
        self.inner.run(work)
        logged.undo()
        before.restore(gradients=False)

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict() | {"micro_batch_size": self.context.micro_batch_size}

    def load_state_dict(self, ranks: list[dict[str, Any]]) -> list[str]:
        if self.is_automatic:
            mine = ranks[self.context.strategy.global_rank % len(ranks)]
            self.context.micro_batch_size = mine.get("micro_batch_size")
        return self.inner.load_state_dict(ranks)


def _joined(results: list[tuple[Outputs, int, Any]], is_weighted: bool) -> Outputs:
    """The batch's outputs, from each part's with its rows and its weight."""
    if len(results) <= 1:
        return results[0][0] if results else {}
    outputs, rows, weights = zip(*results, strict=True)
    shared = [key for key in outputs[-1] if all(key in it for it in outputs)]
    joined = outputs[-1] | {key: join_rows([it[key] for it in outputs], rows, weights) for key in shared}
    return joined | ({"loss_weight": sum(it["loss_weight"] for it in outputs)} if is_weighted else {})
