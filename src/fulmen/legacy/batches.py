"""A training batch in Lightning 1.9: each of its splits in time, with each active optimizer."""

from __future__ import annotations

import bisect
import itertools
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fulmen.legacy.end_hooks import EndHooks
from fulmen.legacy.older.table import FLAGS
from fulmen.trainer.context import RunContext
from fulmen.trainer.step.assembly import assemble
from fulmen.trainer.step.schedulers import step_schedulers
from fulmen.trainer.step.update import TrainStep
from fulmen.utilities.apply_func import apply_to_collection
from fulmen.utilities.exceptions import BadTypeError, MisconfigurationException
from fulmen.utilities.grads import gradient_norms
from fulmen.utilities.overrides import accepts, parameters_of, positional_names
from fulmen.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


class RunningLoss:
    """`fit_loop.running_loss`: the latest losses."""

    def __init__(self, window_length: int = 20) -> None:
        self.memory: deque[Tensor] = deque(maxlen=window_length)

    def append(self, x: Tensor) -> None:
        self.memory.append(x)

    def reset(self, window_length: int | None = None) -> None:
        self.memory = deque(maxlen=window_length or self.memory.maxlen)

    def last(self) -> Tensor | None:
        return self.memory[-1].float() if self.memory else None

    def _over_window(self, reduce: Any) -> Tensor | None:
        # XLA would compile a graph for each length of the window.
        losses = [(loss.cpu() if loss.device.type == "xla" else loss).reshape(()) for loss in self.memory]
        return reduce(torch.stack(losses).float()) if losses else None

    def mean(self) -> Tensor | None:
        return self._over_window(torch.mean)

    def max(self) -> Tensor | None:
        return self._over_window(torch.max)

    def min(self) -> Tensor | None:
        return self._over_window(torch.min)


class BatchRunner(TrainStep):
    """Adds `optimizer_idx`, `frequency`, `hiddens` and `training_step_end` around `TrainStep.train`."""

    def __init__(self, trainer: Trainer, context: RunContext, end_hooks: EndHooks) -> None:
        super().__init__(context, *assemble(context, adapt_output=self._end_step))
        self.trainer, self.end_hooks = trainer, end_hooks
        self.index: int | None = None  # of the optimizer at work
        self.hiddens: Any = None
        self.splits_left = 0
        self._counts_batches = context.dialect.global_step_counts == "batches"
        self._norm_order = context.options.flags_of_19.get("track_grad_norm", -1)
        if self._norm_order > 0:
            self.stages.insert(-1, self._log_grad_norm)  # before clipping
        module, step = context.hooks.module, context.hooks.module.training_step
        self.takes_several = "optimizer_idx" in positional_names(step) or (
            context.dialect.old_hooks and accepts(step, 3)
        )
        self._needs_index = any(it.name == "optimizer_idx" and it.default is it.empty for it in parameters_of(step))
        if module.truncated_bptt_steps and "dataloader_iter" in positional_names(step):
            raise BadTypeError(
                "A step that takes `dataloader_iter` has no batch to split. Drop `truncated_bptt_steps`."
            )
        if self._needs_index and not module.automatic_optimization and trainer.training:
            raise ValueError("Manual optimization passes no `optimizer_idx`. Take it out of `training_step`.")

    def build_optimizers(self) -> Any:
        optimizers, configs = super().build_optimizers()
        older = [name for name in FLAGS if name in self.context.options.flags_of_19]
        if len(optimizers) > 1 and older and not self.context.dialect.older_release:
            rank_zero_warn(
                f"This program passes {older[0]}, so it is older than Lightning 1.9. Here `global_step` goes up for"
                " each optimizer; until 1.5 it went up once a batch. For that, use `fulmen run --dialect 1.5` or lower."
            )
        return optimizers, configs

    def update(self, optimizer: Any, closure: Any) -> None:
        super().update(optimizer, closure)
        if self._counts_batches and self.window.ends:
            self.context.progress.global_step -= 1  # `train` counts, once all optimizers have stepped

    def _count_manual_step(self) -> None:
        super()._count_manual_step()
        if self._counts_batches and not self.context.hooks.module.automatic_optimization:
            self.context.progress.global_step -= 1

    def close_short_window(self) -> bool:
        has_stepped = super().close_short_window()
        self.context.progress.global_step += has_stepped and self._counts_batches
        return has_stepped

    def index_of(self, optimizer: Any) -> int:
        optimizer = getattr(optimizer, "_optimizer", optimizer)
        return next((index for index, it in enumerate(self.trainer.optimizers) if it is optimizer), 0)

    def _active(self, batch_idx: int) -> list[int]:
        """With frequencies, the optimizers take turns."""
        if not self.frequencies:
            return super().active_optimizers()
        ends = list(itertools.accumulate(self.frequencies))
        return [bisect.bisect_right(ends, batch_idx % ends[-1])]

    def active_optimizers(self) -> list[int]:
        return self._active(self.context.progress.batch - 1)

    def step_schedulers(self, interval: str, plateau: bool) -> None:
        if interval != "step" or self.window.ends:
            active = self._active(self.context.progress.total_batches - 1)
            configs = [it for it in self.context.strategy.lr_scheduler_configs if (it.opt_idx or 0) in active]
            step_schedulers(self.context, configs, interval, plateau)

    def train(self, arguments: tuple[Any, ...], index: int = 0) -> Any:
        hooks, (batch, *position) = self.context.hooks, arguments
        length, by_split, self.hiddens = hooks.module.truncated_bptt_steps, [], None
        splits = hooks.on_module("tbptt_split_batch", batch, length) if length else [batch]
        for self.trainer.fit_loop.split_idx, split in enumerate(splits):
            self.splits_left = len(splits) - self.trainer.fit_loop.split_idx - 1
            if hooks.module.automatic_optimization:
                outputs = [self._train_with(index, (split, *position)) for index in self.active_optimizers()]
                self.position = len(outputs)
            else:
                outputs = [super().train((split, *position, *([self.hiddens] if length else [])))]
            by_split.append([{key: it for key, it in output.items() if key != "hiddens"} for output in outputs])
        if self._counts_batches and self.window.ends:
            self.context.progress.global_step += 1
        return self._nested(by_split)

    def _train_with(self, index: int, arguments: tuple[Any, ...]) -> dict[str, Any]:
        module, optimizers, self.index = self.context.hooks.module, self.context.strategy.optimizers, index
        several = len(optimizers) > 1
        arguments = (*arguments, *[index] * (several or self._needs_index))
        if several:
            module.toggle_optimizer(optimizers[index], *[index] * accepts(module.toggle_optimizer, 2))
        outputs = super().train((*arguments, self.hiddens) if module.truncated_bptt_steps else arguments, index)
        if several:
            by_index = positional_names(module.untoggle_optimizer)[:1] == ["optimizer_idx"]
            module.untoggle_optimizer(index if by_index else optimizers[index])
        if "loss" in outputs:
            size = self.window.size
            self.trainer.fit_loop.running_loss.append(outputs["loss"] if size == 1 else outputs["loss"] * size)
        self.index = None
        return outputs

    def _nested(self, splits: list[Any]) -> Any:
        """A batch's outputs by split and optimizer, without empty outputs and without levels that hold only one."""
        module = self.context.hooks.module
        one_optimizer = len(self.context.strategy.optimizers) == 1 or not module.automatic_optimization
        splits = [kept for outputs in splits if (kept := [output for output in outputs if output])]
        splits = [outputs[0] for outputs in splits] if one_optimizer else splits
        if splits and not module.truncated_bptt_steps:
            return splits[0]
        return splits if splits or self.context.dialect.nested_step_outputs else {}

    def _end_step(self, output: Any) -> Any:
        output = self.end_hooks.end_step("training", output)
        has_hiddens = isinstance(output, Mapping) and "hiddens" in output
        if has_hiddens != bool(self.context.hooks.module.truncated_bptt_steps) and (has_hiddens or output is not None):
            raise MisconfigurationException(
                "`training_step` must return a dict with 'hiddens' if, and only if, `truncated_bptt_steps` is set."
            )
        if has_hiddens:
            self.hiddens = apply_to_collection(output["hiddens"], Tensor, Tensor.detach)
        return output

    def _log_grad_norm(self, optimizer: Any) -> None:
        if not self.index:  # once for each batch, with the first optimizer
            hooks, loggers = self.context.hooks, self.context.settings.loggers
            separator = loggers[0].group_separator if len(loggers) == 1 else "/"
            if norms := gradient_norms(hooks.module, self._norm_order, separator):
                hooks.on_module("log_grad_norm", {name: it.round(decimals=4) for name, it in norms.items()})
