"""Watching every fit, at next to no cost, for a loss that goes wrong, a slow data loader and growing memory."""

from __future__ import annotations

import math
from collections import deque
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fulmen._torch.private import is_dtensor
from fulmen.trainer.context import RunContext
from fulmen.utilities.rank_zero import warn
from fulmen.utilities.warnings import PossibleUserWarning

if TYPE_CHECKING:
    from fulmen.trainer.insight.latest import LatestValues

# A loader is called slow only after this much waiting, so that a toy model with data in memory hears nothing.
_LEAST_SECONDS, _LEAST_SECONDS_A_BATCH, _LEAST_SHARE = 1.5, 0.01, 0.6
_MOST_BATCHES = 50  # between two checks, and between two that may end the fit, whatever `log_every_n_steps` is
# A loss has blown up once it stays above this many times its first size, and above a floor, for so many batches.
_BLOW_UP_FACTOR, _BLOW_UP_FLOOR, _BLOW_UP_BATCHES = 100, 10, 5
DIVERGED = "diverged"  # the flag by which one rank ends the fit on all


def largest(tensors: list[Any], device: torch.device) -> Tensor:
    """The largest magnitude in this rank's parts of the tensors, or NaN if they hold one. It stays on the device."""
    parts = [it.detach().to_local() if is_dtensor(it) else it.detach() for it in tensors]
    parts = [it.coalesce().values() if it.is_sparse else it for it in parts]
    parts = [it for it in parts if it.numel() and not it.is_meta and (it.is_floating_point() or it.is_complex())]
    return (
        torch.nn.utils.get_total_norm(parts, math.inf).float().to(device) if parts else torch.zeros((), device=device)
    )


def _sum_of_losses(outputs: Any) -> Any:
    """For 1.9's outputs, which are a list with an item for each optimizer or each split in time."""
    if isinstance(outputs, list):
        losses = [loss for item in outputs if isinstance(loss := _sum_of_losses(item), Tensor) and not loss.ndim]
        return sum(losses) if losses and losses[0].device.type != "xla" else None
    return outputs.get("loss") if isinstance(outputs, dict) else None


class Monitor:
    """Keeps each batch's loss, and looks at them all every `log_every_n_steps` batches."""

    def __init__(self, context: RunContext, ends_dead_fit: bool = True) -> None:
        self.context = context
        self.ends_dead_fit = ends_dead_fit and context.options.on_nonfinite == "end"
        self._began_with_nan = self._is_dead = self._has_told_of_end = False
        self._since_last_chance = 0  # batches since a check that could have ended the fit
        self._first_bad_loss: int | None = None  # the step from which no check has found all losses finite
        self.losses: list[tuple[int, Any]] = []  # the step and the outputs' loss of each batch since the last check
        self.waited = 0.0  # seconds spent fetching batches, which the epoch loop adds up
        self._elapsed, self._batches, self._since = 0.0, 0, 0.0
        self.awaited: deque[tuple[list[int], Tensor, Any, bool]] = deque()  # verdicts that the device has yet to send
        self.latest: LatestValues | None = None  # while `fulmen watch` may want them
        self._growth: Any = None
        self._loss_limit: Tensor | None = None  # on the device
        self._has_limit = False
        self._above_limit = (0, 0)  # the step since which the loss has been, and for how many batches

    @property
    def diverged_at(self) -> int | None:
        """The step since which the loss has been far too large, or not finite in a fit that has ended for that."""
        since, batches = self._above_limit
        if batches >= _BLOW_UP_BATCHES or (batches and self.context.diverged):
            return since
        return self._first_bad_loss if self.context.diverged else None

    def begin_training(self) -> None:
        """A weight may hold NaN from the start, as a placeholder. Then only the loss can show that the fit is dead."""
        self._began_with_nan = self._is_dead = self._has_told_of_end = False
        self._first_bad_loss, self._above_limit, self._has_limit = None, (0, 0), False
        self._growth = self._loss_limit = None
        device, self._elapsed, self._batches, self.waited = self.context.strategy.root_device, 0.0, 0, 0.0
        if not self.context.settings.barebones:
            from fulmen.trainer.insight.memory import Growth

            self._growth = Growth(device)
            self._loss_limit = torch.empty((), device=device) if device.type in ("cpu", "cuda") else None
        if self.ends_dead_fit and self._is_watched():
            self._send_for_verdicts([], device)

    def end_training(self) -> None:
        """Wait for the last verdicts, which come too late for a flag."""
        self.read_verdicts(wait=True)
        strategy = self.context.strategy
        strategy.flags.pending.discard(DIVERGED)
        if self.ends_dead_fit and any(strategy.exchange(self._is_dead, "the end of training")):
            self.end_fit()

    def end_fit(self) -> None:
        self.context.diverged = self.context.settings.should_stop = True

    def _is_watched(self) -> bool:
        return self.context.strategy.root_device.type in ("cpu", "cuda") and not self.context.options.guards_updates

    def begin_epoch(self) -> None:
        self._since = perf_counter()

    def note_batch(self, step: int, outputs: Any) -> None:
        loss = outputs.get("loss") if type(outputs) is dict else _sum_of_losses(outputs)
        if type(loss) is Tensor and not loss.is_cpu:
            loss = loss.clone() if loss.is_cuda else None  # the next replay of a CUDA graph overwrites its outputs
        self.losses.append((step, loss))
        if self.latest is not None and self.latest.is_wanted:
            self.latest.send()
        count = len(self.losses)
        if count + self._since_last_chance >= _MOST_BATCHES:
            self.check()
        elif count == self.context.settings.log_every_n_steps:
            self.check(may_end_fit=False)
        elif self.awaited:
            self.read_verdicts()

    def check(self, may_end_fit: bool = True) -> None:
        losses, self.losses, now = self.losses, [], perf_counter()
        has_news = bool(losses or self._since_last_chance)
        self._since_last_chance = 0 if may_end_fit else self._since_last_chance + len(losses)
        self._elapsed, self._batches, self._since = self._elapsed + now - self._since, self._batches + len(losses), now
        if not self.context.settings.barebones:
            self._check_waiting()
        if self._growth is not None and self._batches >= self._growth.due_at:
            self._check_memory()
        may_warn = "not finite" not in self.context.notices and not self.context.settings.barebones
        looks_on = not self._is_dead if self.ends_dead_fit else may_warn
        if not has_news or self.context.steered_by is not None:
            return
        if looks_on and self._is_watched():
            losses = losses or [(self.context.progress.global_step - 1, None)]
            self._send_for_verdicts(losses, self.context.strategy.root_device, may_end_fit)
        elif losses and self._loss_limit is not None and self.context.options.guards_updates:
            self._send_for_verdicts(losses, self.context.strategy.root_device)

    def _check_memory(self) -> None:
        if notice := self._growth.look(self._batches):
            self._growth = None
            self.context.warn_once("growing memory", notice)

    def _check_waiting(self) -> None:
        is_long = self.waited >= max(_LEAST_SECONDS, _LEAST_SECONDS_A_BATCH * self._batches)
        if is_long and self.waited >= _LEAST_SHARE * self._elapsed:
            self.context.warn_once(
                "slow loader",
                f"{min(self.waited / self._elapsed, 1):.0%} of the training time so far went on waiting for data. Raise"
                " the training loader's `num_workers`, or make its samples quicker to load.",
            )

    def _send_for_verdicts(
        self, losses: list[tuple[int, Any]], device: torch.device, may_end_fit: bool = False
    ) -> None:
        """The device is asked and not waited for. Its answer is read by `read_verdicts` once it has arrived."""
        usable = [(step, it) for step, it in losses if type(it) is Tensor and not it.ndim and it.device == device]
        weights = [] if self.context.options.guards_updates else list(self.context.hooks.module.parameters())
        if device.type == "cpu" and self._is_plainly_well([it for _, it in usable], weights):
            self._first_bad_loss = None
            return
        weights = [it for it in weights if it.requires_grad and not torch.nn.parameter.is_lazy(it)]
        # A weight may be infinite on purpose, as a forbidden transition in a CRF is.
        values = torch.stack([it for _, it in usable] + [largest(weights, device).clamp(max=1)])
        is_bad, arrival = ~values.isfinite(), None
        if usable and self._loss_limit is not None:
            if not self._has_limit:
                first = values.detach()[: min(2, len(usable))].abs().nan_to_num(0, 0).max()
                self._loss_limit, self._has_limit = (_BLOW_UP_FACTOR * first).clamp(min=_BLOW_UP_FLOOR), True
            is_bad = torch.cat([is_bad, values > self._loss_limit])
        if device.type == "cuda":
            is_bad = torch.empty(is_bad.shape, dtype=torch.bool, device="cpu", pin_memory=True).copy_(is_bad, True)
            arrival = torch.cuda.current_stream(device).record_event()
        self.awaited.append(([step for step, _ in usable + losses[-1:]], is_bad, arrival, may_end_fit))
        self.read_verdicts()

    def _is_plainly_well(self, losses: list[Tensor], weights: list[Any]) -> bool:
        """A quicker answer for the usual case, on a device whose numbers can be read without waiting."""
        if not losses or self._above_limit[1] or not (self._has_limit or self._loss_limit is None):
            return False
        trained = [it for it in weights if it.requires_grad]
        if not trained or not all(type(it) is torch.nn.Parameter and it.is_cpu and not it.is_sparse for it in trained):
            return False
        sums = torch.stack([it.data.sum() for it in trained])
        worst = torch.cat([torch.stack(losses), sums - sums]).abs().max()  # finite weights add only zeros
        return bool((worst < (math.inf if self._loss_limit is None else self._loss_limit)).numpy())

    def read_verdicts(self, wait: bool = False) -> None:
        while self.awaited:
            steps, is_bad, arrival, may_end_fit = self.awaited[0]
            if arrival is not None and wait:
                arrival.synchronize()
            elif arrival is not None and not arrival.query():
                return
            self.awaited.popleft()
            verdicts = is_bad.numpy()
            bad, too_large = verdicts[: len(steps) or 1], verdicts[len(steps) or 1 : -1]
            if self._above_limit[1] or too_large.any():
                self._judge_size(steps, too_large.tolist(), bad.tolist())
            if not steps:
                self._began_with_nan = bool(bad[-1])
            elif not self._is_dead and not self.context.options.guards_updates:
                self._judge(steps[bad.argmax()], bool(bad[:-1].any()), bool(bad[-1]), may_end_fit)

    def _judge_size(self, steps: list[int], too_large: list[bool], not_finite: list[bool]) -> None:
        since, batches = self._above_limit
        for step, is_large, is_bad in zip(steps, too_large, not_finite, strict=False):
            if not is_bad:
                since, batches = (since if batches else step, batches + 1) if is_large else (0, 0)
        self._above_limit = since, batches
        if batches >= _BLOW_UP_BATCHES and not any(not_finite):
            self.context.warn_once(
                "blown up",
                f"The loss has blown up: since step {since} it has been over {_BLOW_UP_FACTOR} times its size at the"
                " start. Lower the learning rate, or set `gradient_clip_val`.",
            )

    def _judge(self, step: int, loss_is_bad: bool, weights_are_bad: bool, may_end_fit: bool) -> None:
        if weights_are_bad and self._first_bad_loss is not None:
            step, loss_is_bad = self._first_bad_loss, True
        self._first_bad_loss = step if loss_is_bad else None
        weights_are_bad = weights_are_bad and (loss_is_bad or not self._began_with_nan)
        self._is_dead = weights_are_bad and self.ends_dead_fit and may_end_fit
        is_news = (loss_is_bad or weights_are_bad) and "not finite" not in self.context.notices
        if is_news or (weights_are_bad and self.ends_dead_fit and not self._has_told_of_end):
            self._report(step, loss_is_bad, weights_are_bad)
        if self._is_dead and self.context.strategy.world_size == 1:
            self.end_fit()
        elif self._is_dead:
            self.context.strategy.flags.post(DIVERGED)

    def _report(self, step: int, loss_is_bad: bool, weights_are_bad: bool) -> None:
        """Any rank may say this, as only one of them may have seen it."""
        strategy = self.context.strategy
        self.context.notices.add("not finite")
        rank = f" on rank {strategy.global_rank}" if strategy.world_size > 1 else ""
        if loss_is_bad:
            found = f"The loss{rank} was not finite, first in step {step}"
            found += ", and the weights now hold NaN." if weights_are_bad else "."
        else:
            found = f"A gradient{rank} was not finite in step {step} or shortly before: the weights now hold NaN."
        self._has_told_of_end = weights_are_bad and self.ends_dead_fit
        found += f" That ends the fit within {_MOST_BATCHES} batches." if self._has_told_of_end else ""
        advice = "Trainer(on_nonfinite='stop') finds the layer where it begins, and 'skip' leaves such updates out."
        warn(f"{found} {advice}", PossibleUserWarning)
