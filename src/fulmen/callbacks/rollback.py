"""Going back after a loss spike, and on without the batches that led to it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fulmen.core.callback import Callback
from fulmen.storage.values import has_finite_weights
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.overrides import ignores_batch
from fulmen.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer

_LEAST_LOSSES, _MOST_LOSSES = 20, 128  # that a loss is compared with
_LEAST_DEVIATION = 1e-3  # as a share of the mean. Without it, any rise of a loss that lies flat would be a spike.


class _Update(NamedTuple):
    number: int  # how many updates came before it
    epoch: int
    batches: range
    losses: list[Tensor]  # this rank's, each divided by `window` as in the hooks' outputs
    window: int


class Rollback(Callback):
    """After a loss spike, takes all ranks back to a snapshot, and leaves out the batches of the last `skip` updates.

    A spike is a mean loss that is not finite, or that lies `sigmas` deviations above the last 128. Snapshots are taken
    every `every_n_steps` updates, and kept in host memory. `skipped` lists the `(epoch, batch_idx)` that were left out.
    A spike after `max_rollbacks` raises an error.
    """

    def __init__(self, every_n_steps: int = 100, skip: int = 20, sigmas: float = 6, max_rollbacks: int = 5) -> None:
        for name, value, least in (
            ("every_n_steps", every_n_steps, 1),
            ("skip", skip, 1),
            ("max_rollbacks", max_rollbacks, 0),
        ):
            if type(value) is not int or value < least:
                raise MisconfigurationException(f"Rollback({name}={value!r}) must be a whole number, at least {least}.")
        if not isinstance(sigmas, (int, float)) or not sigmas > 0:
            raise MisconfigurationException(f"Rollback(sigmas={sigmas!r}) must be a number above 0.")
        self.every_n_steps, self.skip, self.sigmas, self.max_rollbacks = every_n_steps, skip, sigmas, max_rollbacks
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.skipped: list[tuple[int, int]] = []
        self.rollbacks = 0
        self._losses: list[float] = []
        self._forget_fit()

    def _forget_fit(self) -> None:
        self._snapshots: dict[int, tuple[Any, list[float]]] = {}  # by the updates before each, with their losses
        self._judged: list[_Update] = []
        self._unjudged: list[_Update] = []
        self._window: tuple[int, list[Tensor]] | None = None  # its first batch, and its losses so far

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if sum(isinstance(it, Rollback) for it in trainer.callbacks) > 1:
            raise MisconfigurationException("A Trainer takes one Rollback. Leave the others out.")
        self._began_finite = has_finite_weights(pl_module)
        trainer._steer(self, lambda: self._before_batch(trainer))

    def _before_batch(self, trainer: Trainer) -> bool:
        """Returns whether to leave the next batch out."""
        progress, number = trainer.progress, trainer.progress.logger_step
        if (progress.epoch, progress.batch) in self.skipped:
            return True
        if self._window is None:
            if number not in self._snapshots and (not self._snapshots or number % self.every_n_steps == 0):
                self._judge(trainer)
                self._take_snapshot(trainer, number)
            self._window = (progress.batch, [])
        return False

    def _take_snapshot(self, trainer: Trainer, number: int) -> None:
        """Of the older ones, only the newest from before the updates that a spike would leave out is needed."""
        oldest = max((it for it in self._snapshots if it <= number + 1 - self.skip), default=-1)
        self._snapshots = {it: snapshot for it, snapshot in self._snapshots.items() if it >= oldest}
        self._judged = [it for it in self._judged if it.number >= oldest]
        self._snapshots[number] = (trainer._snapshot(), self._losses.copy())

    @ignores_batch
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._window is None:  # a resumed run is finishing the hooks of a batch that it has not trained on
            return
        (first, losses), progress = self._window, trainer.progress
        if not trainer.is_filler_step:
            losses += [it.detach().mean(dtype=torch.float32) for it in _losses_in(outputs)]
        if trainer.fit_loop._should_accumulate():
            return
        self._window = None
        batches, window = range(first, progress.batch), trainer.accumulate_grad_batches
        self._unjudged.append(_Update(progress.logger_step, progress.epoch, batches, losses, window))
        is_last = progress.is_last_batch or -1 != trainer.fit_loop.max_steps <= trainer.global_step
        # On a GPU, reading the losses makes the host wait. It is put off until the host waits anyway.
        if trainer.strategy.root_device.type == "cpu" or is_last or trainer.validation_follows:
            self._judge(trainer, with_weights=is_last and self._began_finite)

    def _judge(self, trainer: Trainer, with_weights: bool = False) -> None:
        updates, self._unjudged = self._unjudged, []
        if not updates:
            return
        own = [[it.window * sum(loss.item() for loss in it.losses), len(it.losses)] for it in updates]
        if with_weights and not has_finite_weights(trainer.lightning_module):  # no later loss may come to show it
            own[-1][0] = math.nan
        totals = torch.tensor(own, dtype=torch.float32, device=trainer.strategy.root_device)
        totals = trainer.strategy.reduce_scalars(totals, "sum")
        for update, (total, count) in zip(updates, totals.tolist(), strict=True):
            self._judged.append(update)
            if not count and not trainer.lightning_module.automatic_optimization:
                raise MisconfigurationException("Rollback watches the loss. Have `training_step` return it.")
            if count and self._is_spike(total / count):
                self._go_back(trainer, update, total / count)
            if count:
                self._losses = [*self._losses[1 - _MOST_LOSSES :], total / count]

    def _is_spike(self, loss: float) -> bool:
        if not math.isfinite(loss) or len(self._losses) < _LEAST_LOSSES:
            return not math.isfinite(loss)
        mean = statistics.fmean(self._losses)
        if loss <= mean:
            return False
        deviation = math.sqrt(statistics.fmean([(it - mean) ** 2 for it in self._losses]))
        return loss > mean + self.sigmas * max(deviation, _LEAST_DEVIATION * abs(mean))

    def _go_back(self, trainer: Trainer, spike: _Update, loss: float) -> None:
        found = f"The loss was {loss:.4g} in epoch {spike.epoch}, batch {spike.batches[-1]}"
        if self.rollbacks >= self.max_rollbacks:
            raise RuntimeError(
                f"{found}, and Rollback has gone back {self.rollbacks} times already. Lower the learning rate, or raise"
                " `skip`, `sigmas` or `max_rollbacks`."
            )
        first = max(spike.number + 1 - self.skip, min(self._snapshots))
        left_out = [(it.epoch, batch) for it in self._judged if it.number >= first for batch in it.batches]
        number = max(it for it in self._snapshots if it <= first)
        snapshot, losses = self._snapshots[number]
        self.skipped, self.rollbacks, self._losses = (
            sorted({*self.skipped, *left_out}),
            self.rollbacks + 1,
            losses.copy(),
        )
        self._snapshots = {it: kept for it, kept in self._snapshots.items() if it <= number}
        self._judged = [it for it in self._judged if it.number < number]
        rank_zero_warn(
            f"{found}. Going back to step {snapshot['global_step']}, and leaving out {len(left_out)} batches from epoch"
            f" {left_out[0][0]}, batch {left_out[0][1]} on."
        )
        for logger in trainer.loggers:
            logger.log_metrics({"rollbacks": self.rollbacks}, step=trainer.progress.logger_step)
        trainer._go_back(snapshot, {"loss": loss if math.isfinite(loss) else None, "batches": len(left_out)})

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._forget_fit()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._forget_fit()

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": list(self.skipped), "rollbacks": self.rollbacks, "losses": list(self._losses)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skipped = [(epoch, batch) for epoch, batch in state_dict["skipped"]]
        self.rollbacks, self._losses = state_dict["rollbacks"], list(state_dict["losses"])


def _losses_in(outputs: Any) -> list[Tensor]:
    """Programs for Lightning 1.9 have a list of outputs, with an item for each optimizer."""
    if isinstance(outputs, list):
        return [loss for item in outputs for loss in _losses_in(item)]
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
    return [loss] if isinstance(loss, Tensor) else []
