"""From one training batch to an update of the weights. docs/architecture.md has a picture of it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fulmen._torch.shortcuts import step_with, zero_grad
from fulmen.core.optimizer import LightningOptimizer, LRSchedulerConfig, parse_optimizers
from fulmen.metrics.sync import note_skipped_step
from fulmen.trainer.context import RunContext
from fulmen.trainer.progress import Progress, ProgressView, step_view
from fulmen.trainer.step.accumulation import Accumulation
from fulmen.trainer.step.guard import Guard, SkipUpdate
from fulmen.trainer.step.micro_batches import MicroBatches
from fulmen.trainer.step.outputs import manual_outputs, split_loss
from fulmen.trainer.step.schedulers import step_schedulers
from fulmen.trainer.step.weighted_loss import WeightedLoss
from fulmen.utilities.exceptions import BadSetupError, MisconfigurationException

_CLOSURE_NOT_CALLED = (
    "The step's closure was never called, so nothing was trained. Your `optimizer_step`, or the optimizer's `step`,"
    " must call it or pass it on: `optimizer.step(closure=optimizer_closure)`."
)
_NO_LOSS = "`training_step` returned None, so its batch trains nothing. If that is not intended, return the loss."


class TrainStep:
    """Every update of a fit passes through `apply`, and every automatic one through `update` too.

    An optimizer is handed a closure and decides itself when to compute gradients, so the methods call each other in
    this order: `train`, `update`, `apply`, the optimizer's `step`, `finish`, `add_gradients`.
    """

    takes_several = False  # whether automatic optimization accepts more than one optimizer, as 1.9's does
    restarting = False  # as on the loops
    position = 0  # how many optimizers the latest batch has been through, in 1.9's record
    adapt_output: Callable[[Any], Any] | None = None  # given what `training_step` returned, before anything else is

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.window = Accumulation(context)
        # What is done to an optimizer's gradients, in this order, between the last backward pass and the update.
        self.stages: list[Callable[[Any], None]] = [self.unscale, self.announce_step, self.clip]
        self.skips_backward = False  # for an epoch that only renews the statistics of batch norm layers
        self.frequencies: list[int] = []  # 1.9's: for how many batches in turn each optimizer is active
        self.outputs: dict[str, Any] | None = None  # of the latest call of `add_gradients`
        self.weighted_loss = WeightedLoss(context) if context.options.weighted_loss else None
        self.micro_batches = MicroBatches(self) if context.options.micro_batch_size is not None else None
        if self.weighted_loss is not None:
            self.stages.insert(self.stages.index(self.announce_step), self.weighted_loss.normalise)
        self.guard = None if context.options.on_nonfinite == "warn" else Guard(self)
        if self.guard is not None:
            self.stages.insert(0, self.guard.check)
        self._unwrapped: list[Any] = []
        self._wrapped: list[LightningOptimizer] = []

    def train(self, arguments: tuple[Any, ...], index: int = 0) -> Any:
        """Train on one batch with the optimizer at `index`. Returns the `outputs` of `on_train_batch_end`."""
        hooks, strategy, window = self.context.hooks, self.context.strategy, self.window
        window.locate()
        if self.guard is not None:
            self.guard.begin_batch(arguments)
        if not hooks.module.automatic_optimization:
            output = hooks.on(strategy, "training_step", *arguments)
            strategy.post_training_step()
            return manual_outputs(output if self.adapt_output is None else self.adapt_output(output))

        optimizer = self.wrapped()[index]
        closure = partial((self.micro_batches or self).add_gradients, optimizer._optimizer, arguments)
        if window.ends or strategy.handles_gradient_accumulation:
            self.update(optimizer, closure)
        else:
            with strategy.block_backward_sync():  # ranks exchange gradients only in a window's last batch
                closure()
            if self.guard is not None and self.guard.stops:  # now, while this batch can still be run again
                self.guard.check(optimizer._optimizer)
        outputs, self.outputs = self.outputs, None
        if outputs is None:
            raise MisconfigurationException(_CLOSURE_NOT_CALLED)
        return outputs

    def update(self, optimizer: LightningOptimizer, closure: Callable[[], Any]) -> None:
        """Have the module step an optimizer, and count the step."""
        hooks, progress = self.context.hooks, self.context.progress
        module = hooks.module
        if hooks.are_defaults(module.optimizer_step, optimizer.step):  # these two would only call `apply`
            outer, hooks.current = hooks.current, "optimizer_step"
            self.apply(optimizer._optimizer, closure)
            hooks.current = outer
        else:
            hooks.on(module, "optimizer_step", progress.epoch, progress.batch - 1, optimizer, closure)
        if self.window.ends:
            progress.global_step += 1

    def apply(self, optimizer: Any, closure: Callable[[], Any] | None, **kwargs: Any) -> Any:
        """Step an optimizer through the strategy. Manual optimization enters here, from `LightningOptimizer.step`."""
        strategy, finish = self.context.strategy, partial(self.finish, optimizer, closure)
        links = (strategy.optimizer_step, strategy.precision_plugin.optimizer_step)
        try:
            if kwargs or not self.context.hooks.are_defaults(*links):
                return strategy.optimizer_step(optimizer, finish, **kwargs)
            return step_with(optimizer, finish)  # all that those two would do
        except SkipUpdate:
            return None

    def finish(self, optimizer: Any, closure: Callable[[], Any] | None) -> Any:
        """The closure that the optimizer calls: compute the gradients, and make them ready for the update."""
        loss = None if closure is None else closure()
        if self.window.ends:
            for stage in self.stages:
                stage(optimizer)
        return loss

    def add_gradients(self, optimizer: Any, arguments: tuple[Any, ...]) -> Tensor | None:
        """Run `training_step`, clear the gradients if a window begins, and run the backward pass."""
        if not torch.is_grad_enabled():  # some optimizers call their closure under `no_grad`
            with torch.enable_grad():
                return self.add_gradients(optimizer, arguments)
        context, window = self.context, self.window
        hooks, strategy = context.hooks, context.strategy
        outer, hooks.current = hooks.current, "training_step"
        output = hooks.find(strategy, "training_step")(*arguments)
        hooks.current = outer
        strategy.post_training_step()
        if self.adapt_output is not None:
            output = self.adapt_output(output)

        loss, outputs = (output, {}) if type(output) is Tensor else split_loss(output)
        self.outputs, detached = outputs, None
        if loss is not None:
            loss = loss if window.size == 1 else loss / window.size
            outputs["loss"] = detached = loss.detach()
        if self.skips_backward:
            return detached
        if window.begins:
            self.clear_gradients(optimizer)
        if self.weighted_loss is not None:
            loss = self.weighted_loss.weigh(window, loss, outputs)
        elif loss is not None and window.share != 1:
            loss = loss * window.share
        if self.guard is not None and loss is not None:
            self.guard.losses.append(loss.detach())
        if loss is None:
            context.warn_once("no loss", _NO_LOSS)
            strategy.backward_without_loss()
            note_skipped_step(context.reports.store)
        else:
            hooks.current = "backward"
            hooks.find(strategy, "backward")(loss, optimizer)
            hooks.current = outer
        return detached

    def clear_gradients(self, optimizer: Any) -> None:
        hooks, progress = self.context.hooks, self.context.progress
        hooks.on_all("on_before_zero_grad", optimizer)
        if hooks.are_defaults(hooks.module.optimizer_zero_grad):
            zero_grad(optimizer)
        else:
            hooks.on(hooks.module, "optimizer_zero_grad", progress.epoch, progress.batch - 1, optimizer)

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.window.has_manual_gradients = True
        if self.guard is not None:
            self.guard.losses.append(loss.detach())
        self.context.hooks.on(self.context.strategy, "backward", loss, None, *args, **kwargs)

    def skip_batch(self) -> None:
        """The loader has given None for a batch. A window still begins or ends with it."""
        context, window = self.context, self.window
        window.locate()
        context.warn_once("no batch", "The training loader gave None for a batch, which is left out.")
        if context.strategy.meet(f"no batch/{context.progress.total_batches}") is None:
            raise RuntimeError(
                f"The training loader gave None on rank {context.strategy.global_rank}, while other ranks train. Give"
                " any batch in its place, and have `training_step` return None for it."
            )
        if window.begins and context.hooks.module.automatic_optimization:
            for optimizer in context.strategy.optimizers:
                zero_grad(optimizer)
        elif window.ends and context.hooks.module.automatic_optimization:
            self._update_without_batch()

    def _update_without_batch(self) -> None:
        self.context.strategy.sync_gradients()
        for index in self.active_optimizers():
            self.update(self.wrapped()[index], _no_more_gradients)

    def close_short_window(self) -> bool:
        """Apply the gradients of a window that the end of the data has cut short. Returns whether there was one."""
        strategy, window = self.context.strategy, self.window
        was_open, window.ends = not window.is_full(), True
        if not was_open or not self.context.hooks.module.automatic_optimization:
            return False
        if strategy.handles_gradient_accumulation:  # it counts the batches itself, and no batch has come
            return False
        self._update_without_batch()
        return True

    # The stages

    def unscale(self, optimizer: Any) -> None:
        self.context.strategy.precision_plugin.unscale_gradients(optimizer)

    def announce_step(self, optimizer: Any) -> None:
        self.context.hooks.on_all("on_before_optimizer_step", optimizer)

    def clip(self, optimizer: Any) -> None:
        hooks, settings = self.context.hooks, self.context.settings
        module, value = hooks.module, settings.gradient_clip_val
        if value is None and hooks.are_defaults(module.configure_gradient_clipping, module.clip_gradients):
            return
        if module.automatic_optimization:
            options = {"gradient_clip_val": value, "gradient_clip_algorithm": settings.gradient_clip_algorithm}
            hooks.on(module, "configure_gradient_clipping", optimizer, **options)

    # Optimizers and schedulers

    def build_optimizers(self) -> tuple[list[Any], list[LRSchedulerConfig]]:
        """The strategy calls this once the parameters are where they will stay."""
        hooks = self.context.hooks
        optimizers, configs, self.frequencies = parse_optimizers(hooks.on_module("configure_optimizers"), hooks.module)
        if len(optimizers) > 1 and (self.weighted_loss or self.micro_batches):
            raise MisconfigurationException(
                f"weighted_loss and micro_batch_size work with one optimizer, and there are {len(optimizers)}."
                " Use one with several parameter groups."
            )
        if len(optimizers) > 1 and hooks.module.automatic_optimization and not self.takes_several:
            raise BadSetupError(
                f"`configure_optimizers` returned {len(optimizers)} optimizers. Set `self.automatic_optimization ="
                " False` and step them yourself, or give `training_step` an `optimizer_idx` as in Lightning 1.9."
            )
        return optimizers, configs

    def wrapped(self) -> list[LightningOptimizer]:
        """The optimizers as `self.optimizers()` hands them out. Callbacks may replace the Trainer's at any time."""
        current = [*self.context.strategy.optimizers]
        if current != self._unwrapped:
            self._unwrapped = current
            self._wrapped = [LightningOptimizer(optimizer, self.context.settings) for optimizer in current]
            for optimizer in self._wrapped:
                optimizer._on_after_step = self._count_manual_step
        return self._wrapped

    def _count_manual_step(self) -> None:
        if not self.context.hooks.module.automatic_optimization:
            self.context.progress.global_step += 1
            self.window.has_manual_gradients = False

    def active_optimizers(self) -> list[int]:
        """The indices of the optimizers that the current batch trains with."""
        return list(range(len(self.context.strategy.optimizers)))

    def step_schedulers(self, interval: str, plateau: bool) -> None:
        if interval != "step" or self.window.ends:
            step_schedulers(self.context, self.context.strategy.lr_scheduler_configs, interval, plateau)

    # Resuming

    def state_dict(self, progress: Progress) -> dict[str, Any]:
        """This rank's entries in a position."""
        return {
            "gradients": self.window.state_dict(progress),
            "loss_weights": self.weighted_loss and self.weighted_loss.state_dict(),
            "micro_batch_size": self.context.micro_batch_size if self.micro_batches else None,
        }

    def load_state_dict(self, ranks: list[dict[str, Any]]) -> list[str]:
        """Restore from every rank's position. Returns the reasons, if any, why that is not exact."""
        context, mine = self.context, ranks[self.context.strategy.global_rank % len(ranks)]
        inexact = self.window.load_state_dict([it["gradients"] for it in ranks])
        if mine["gradients"] and (mine["loss_weights"] is None) != (self.weighted_loss is None):
            inexact.append("weighted_loss was changed in the middle of an accumulation window")
        elif mine["gradients"] and self.weighted_loss is not None:
            self.weighted_loss.load_state_dict([it["loss_weights"] for it in ranks])
        if context.options.micro_batch_size == "auto":
            context.micro_batch_size = mine["micro_batch_size"]
        elif mine["micro_batch_size"] != context.micro_batch_size:
            inexact.append(f"micro_batch_size was {mine['micro_batch_size']}, and is {context.micro_batch_size}")
        return inexact

    # Lightning's two paths to the step count, which programs assign to

    @property
    def optim_step_progress(self) -> ProgressView:
        return step_view(self.context.progress, self.context.tallies)

    @property
    def optim_progress(self) -> Any:
        return SimpleNamespace(
            optimizer=SimpleNamespace(step=self.optim_step_progress), optimizer_position=self.position
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "outputs": None, "_unwrapped": [], "_wrapped": []}


def _no_more_gradients() -> None:
    """The closure for an update whose gradients are all there."""
