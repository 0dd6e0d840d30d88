"""From one training batch to an update of the weights. docs/architecture.md has a picture of it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from fulmen._torch.shortcuts import zero_grad
from fulmen.core.optimizer import LightningOptimizer, LRSchedulerConfig, parse_optimizers
from fulmen.trainer.context import RunContext
from fulmen.trainer.progress import Progress, ProgressView, step_view
from fulmen.trainer.step.accumulation import Accumulation
from fulmen.trainer.step.combinations import changed_features, check_optimizer_count
from fulmen.trainer.step.outputs import Outputs
from fulmen.trainer.step.passes import Pass, Work
from fulmen.trainer.step.schedulers import step_schedulers
from fulmen.trainer.step.stages import SkipUpdate, Stage
from fulmen.utilities.exceptions import BadSetupError, MisconfigurationException

_CLOSURE_NOT_CALLED = (
    "The step's closure was never called, so nothing was trained. Your `optimizer_step`, or the optimizer's `step`,"
    " must call it or pass it on: `optimizer.step(closure=optimizer_closure)`."
)


class TrainStep:
    """Every update of a fit passes through `apply`, and every automatic one through `update` too.

    An optimizer is handed a closure and decides itself when to compute gradients, so the methods call each other in
    this order: `train`, `update`, `apply`, the optimizer's `step`, `finish`, `add_gradients`, the pass.
    """

    takes_several = False  # whether automatic optimization accepts more than one optimizer, as 1.9's does
    restarting = False  # as on the loops
    position = 0  # how many optimizers the latest batch has been through, in 1.9's record

    def __init__(self, context: RunContext, run_pass: Pass, stages: list[Stage]) -> None:
        self.context, self.run_pass, self.stages = context, run_pass, stages
        self.window = Accumulation(context)
        self.skips_backward = False  # for an epoch that only renews the statistics of batch norm layers
        self.frequencies: list[int] = []  # 1.9's: for how many batches in turn each optimizer is active
        self._outputs: Outputs | None = None  # of the latest pass, since an optimizer hands back only the loss
        self._unwrapped: list[Any] = []
        self._wrapped: list[LightningOptimizer] = []

    def train(self, arguments: tuple[Any, ...], index: int = 0) -> Any:
        """Train on one batch with the optimizer at `index`. Returns the `outputs` of `on_train_batch_end`."""
        hooks, strategy, window = self.context.hooks, self.context.strategy, self.window
        window.locate()
        optimizer = self.wrapped()[index] if hooks.module.automatic_optimization else None
        if optimizer is None:
            return self.run_pass.run(Work(None, arguments, window.size, window.begins, window.ends))

        work = Work(optimizer._optimizer, arguments, window.size, window.begins, window.ends, self.skips_backward)
        closure = partial(self.add_gradients, work)
        if window.ends or strategy.handles_gradient_accumulation:
            self.update(optimizer, closure)
        else:
            with strategy.block_backward_sync():  # ranks exchange gradients only in a window's last batch
                closure()
        outputs, self._outputs = self._outputs, None
        if outputs is None:
            raise MisconfigurationException(_CLOSURE_NOT_CALLED)
        return outputs

    def update(self, optimizer: LightningOptimizer, closure: Callable[[], Any]) -> None:
        """Have the module step an optimizer, and count the step."""
        hooks, progress = self.context.hooks, self.context.progress
        module = hooks.module
        if hooks.are_defaults(module.optimizer_step, optimizer.step):  # these two would only call `apply`
            hooks.run_as("optimizer_step", self.apply, optimizer._optimizer, closure)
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
                finish.step_optimizer = self.run_pass.step_optimizer  # type: ignore[attr-defined]
                return strategy.optimizer_step(optimizer, finish, **kwargs)
            return self.run_pass.step_optimizer(optimizer, finish)  # all that those two would do
        except SkipUpdate:
            return None

    def finish(self, optimizer: Any, closure: Callable[[], Any] | None) -> Any:
        """The closure that the optimizer calls: compute the gradients, and make them ready for the update."""
        loss = None if closure is None else closure()
        if self.window.ends:
            for stage in self.stages:
                stage(optimizer)
        return loss

    def add_gradients(self, work: Work) -> Tensor | None:
        """Run the pass, and return its loss."""
        self._outputs = outputs = self.run_pass.run(work)
        return outputs.get("loss")

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if not self.skips_backward:
            self.window.has_manual_gradients = True
            self.run_pass.manual_backward(loss, *args, **kwargs)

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

    # Optimizers and schedulers

    def build_optimizers(self) -> tuple[list[Any], list[LRSchedulerConfig]]:
        """The strategy calls this once the parameters are where they will stay."""
        hooks = self.context.hooks
        optimizers, configs, self.frequencies = parse_optimizers(hooks.on_module("configure_optimizers"), hooks.module)
        check_optimizer_count(self.context, len(optimizers))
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
        return {"gradients": self.window.state_dict(progress), **self.run_pass.state_dict()}

    def load_state_dict(self, ranks: list[dict[str, Any]]) -> list[str]:
        """Restore from every rank's position. Returns the reasons, if any, why that is not exact."""
        inexact = self.window.load_state_dict([it["gradients"] for it in ranks])
        return inexact + changed_features(self.context, ranks) + self.run_pass.load_state_dict(ranks)

    # Lightning's two paths to the step count, which programs assign to

    @property
    def optim_step_progress(self) -> ProgressView:
        return step_view(self.context.progress, self.context.tallies)

    @property
    def optim_progress(self) -> Any:
        return SimpleNamespace(
            optimizer=SimpleNamespace(step=self.optim_step_progress), optimizer_position=self.position
        )


def _no_more_gradients() -> None:
    """The closure for an update whose gradients are all there."""
