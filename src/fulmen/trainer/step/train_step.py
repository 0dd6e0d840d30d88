"""What happens to one training batch: the step, the backward pass, the update and the schedulers."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fulmen import _torch
from fulmen.callbacks.early_stopping import describe_missing_monitor
from fulmen.core.optimizer import LightningOptimizer, LRSchedulerConfig
from fulmen.metrics.sync import note_skipped_step
from fulmen.trainer import stock
from fulmen.trainer.progress import ProgressView
from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_CLOSURE_NOT_CALLED = (
    "The step's closure was never called, so nothing was trained. Your `optimizer_step`, or the optimizer's `step`,"
    " must call it or pass it on: `optimizer.step(closure=optimizer_closure)`."
)


class Optimization:
    """Runs `training_step`, and under automatic optimization all that follows from its loss."""

    # Seams for `fulmen.legacy`.
    takes_several = False  # optimizers, under automatic optimization
    after_hooks: Any = None  # runs between `on_before_optimizer_step` and clipping

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.accumulating = False  # whether this batch only adds to the gradients
        self.has_unused_gradients = False  # whether a manual backward pass came after the latest step
        self.frequencies: list[int] = []
        self.has_stock_runtime = False
        self._wrapped: list[LightningOptimizer] = []

    def wrapped(self) -> list[LightningOptimizer]:
        """The optimizers as `self.optimizers()` hands them out. Callbacks may replace the Trainer's at any time."""
        current, wrapped = self.trainer._strategy.optimizers, self._wrapped
        if [it._optimizer for it in wrapped] != list(current):
            self._wrapped = wrapped = [LightningOptimizer(optimizer, self.trainer) for optimizer in current]
            for optimizer in wrapped:
                optimizer._on_after_step = self._count_manual_step
        return wrapped

    def _count_manual_step(self) -> None:
        if not self.trainer._hooks.module.automatic_optimization:
            self.trainer.progress.global_step += 1
            self.has_unused_gradients = False

    def run_batch(self, *arguments: Any) -> Any:
        """Train on one batch. Returns the `outputs` of `on_train_batch_end`."""
        trainer = self.trainer
        module = trainer._hooks.module
        if not module.automatic_optimization:
            return self.manual_outputs(self.step(*arguments))
        if (
            self.has_stock_runtime
            and trainer.accumulate_grad_batches == 1
            and trainer.gradient_clip_val is None
            and not trainer._fit_loop._skip_backward
            and stock.MODULE.are_kept_by(module)
            and stock.CALLBACK.are_kept_by(*trainer.callbacks)
        ):
            return self._optimize_directly(module, arguments)
        return self.optimize(self.wrapped()[0], arguments)

    def _optimize_directly(self, module: Any, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """What `optimize` comes to when none of its hooks does anything."""
        trainer = self.trainer
        optimizer, hooks, outputs = trainer._strategy.optimizers[0], trainer._hooks, None

        def closure() -> Tensor | None:
            nonlocal outputs
            loss = module.training_step(*arguments)
            loss, outputs = (loss, {}) if type(loss) is Tensor else self._split(loss)
            _torch.zero_grad(optimizer)
            if loss is not None:
                loss.backward()
                loss = outputs["loss"] = loss.detach()
            return loss

        hooks.current = "training_step"
        _torch.step_method(optimizer)(closure=closure)
        hooks.current = None
        trainer.progress.global_step += 1
        if outputs is None:
            raise MisconfigurationException(_CLOSURE_NOT_CALLED)
        return outputs

    def step(self, *arguments: Any) -> Any:
        trainer = self.trainer
        return trainer._hooks.on(trainer._strategy, "training_step", *arguments)

    def optimize(self, optimizer: LightningOptimizer, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """Forward, clear the gradients if this batch is the first to add to them, backward, and update if it is due."""
        trainer = self.trainer
        hooks, progress, accumulate = trainer._hooks, trainer.progress, trainer.accumulate_grad_batches
        batch_idx = progress.batch - 1
        outputs = None

        def closure() -> Tensor | None:
            nonlocal outputs
            loss = self.step(*arguments)
            loss, outputs = (loss, {}) if type(loss) is Tensor else self._split(loss)
            if loss is not None:
                loss = loss if accumulate == 1 else loss / accumulate
                outputs["loss"] = loss.detach()
            if trainer._fit_loop._skip_backward:
                return outputs.get("loss")
            if batch_idx % accumulate == 0:
                hooks.on_all("on_before_zero_grad", optimizer._optimizer)
                hooks.on(hooks.module, "optimizer_zero_grad", progress.epoch, batch_idx, optimizer._optimizer)
            if loss is None:
                trainer._strategy.backward_without_loss()
                note_skipped_step(trainer.fit_loop.epoch_loop.store)
                return None
            self.backward(loss)
            return outputs["loss"]

        if self.accumulating:
            with trainer._strategy.block_backward_sync():
                closure()
        else:
            hooks.on(hooks.module, "optimizer_step", progress.epoch, batch_idx, optimizer, closure)
            progress.global_step += 1
        if outputs is None:
            raise MisconfigurationException(_CLOSURE_NOT_CALLED)
        return outputs

    def _split(self, output: Any) -> tuple[Any, dict[str, Any]]:
        """A step's loss, and what else it returned."""
        if output is None or isinstance(output, Tensor):
            return output, {}
        if isinstance(output, Mapping) and output.get("loss") is not None:
            return output["loss"], dict(output)
        got = f"a dict with the keys {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise MisconfigurationException(
            f"`training_step` returned {got}. Return the loss, a dict with 'loss', or None."
        )

    def manual_outputs(self, output: Any) -> dict[str, Any]:
        if isinstance(output, Tensor):
            return {"loss": output.detach()}
        if output is not None and not isinstance(output, Mapping):
            raise MisconfigurationException(f"`training_step` returned {output!r}. Return a tensor, a dict or None.")
        return {
            key: it.detach() if key == "loss" and isinstance(it, Tensor) else it for key, it in (output or {}).items()
        }

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        hooks, strategy = self.trainer._hooks, self.trainer._strategy
        precision, module = strategy.precision_plugin, hooks.module
        strategy.pre_backward(loss)
        loss = precision.pre_backward(loss, module)
        hooks.on_all("on_before_backward", loss)
        hooks.on(module, "backward", loss, *args, **kwargs)
        precision.post_backward(loss, module)
        hooks.on_all("on_after_backward")
        strategy.post_backward(loss)

    def before_update(self, optimizer: Any) -> None:
        """Between the backward pass and the update: unscale, call the hook, clip."""
        trainer = self.trainer
        hooks = trainer._hooks
        trainer._strategy.precision_plugin.unscale_gradients(optimizer)
        hooks.on_all("on_before_optimizer_step", optimizer)
        if self.after_hooks is not None:
            self.after_hooks()
        if hooks.module.automatic_optimization:
            hooks.on(
                hooks.module,
                "configure_gradient_clipping",
                optimizer,
                gradient_clip_val=trainer.gradient_clip_val,
                gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            )

    def flush(self) -> None:
        """Apply gradients that were still accumulating when the data ended sooner than its length had said."""
        self.accumulating = False
        self.trainer.strategy.sync_gradients()
        for optimizer in self.wrapped():
            optimizer.step()
            self.trainer.progress.global_step += 1
        self.step_schedulers("step", plateau=False)
        self.trainer.progress.logger_step += 1

    def active_schedulers(self) -> list[LRSchedulerConfig]:
        return self.trainer._strategy.lr_scheduler_configs

    def step_schedulers(self, interval: str, plateau: bool) -> None:
        trainer = self.trainer
        hooks, progress = trainer._hooks, trainer.progress
        if not hooks.module.automatic_optimization or (interval == "step" and self.accumulating):
            return
        count = progress.batch if interval == "step" else progress.epoch + 1
        for config in self.active_schedulers():
            if config.interval != interval or config.reduce_on_plateau != plateau or count % config.frequency:
                continue
            value = trainer.callback_metrics.get(config.monitor or "") if plateau else None
            if plateau and value is None:
                owner = type(config.scheduler).__name__
                message = describe_missing_monitor(owner, str(config.monitor), trainer.callback_metrics)
                if config.strict:
                    raise MisconfigurationException(message)
                rank_zero_warn(message, category=RuntimeWarning)
                continue
            if plateau and trainer.world_size > 1:  # ranks that saw different values must not get different rates
                value = trainer.strategy.broadcast(move_data_to_device(value, "cpu"))
            hooks.on_module("lr_scheduler_step", config.scheduler, value)

    @property
    def optim_step_progress(self) -> ProgressView:
        """Lightning's path to the step count, which programs assign to. `optim_progress` is the other."""
        return ProgressView(self.trainer.progress, "global_step", "global_step")

    @property
    def optim_progress(self) -> Any:
        return SimpleNamespace(optimizer=SimpleNamespace(step=self.optim_step_progress))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_wrapped": []}
