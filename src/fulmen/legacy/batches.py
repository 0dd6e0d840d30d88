"""A training batch in Lightning 1.9: each of its splits in time, with each active optimizer."""

from __future__ import annotations

import bisect
import itertools
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fulmen.core.optimizer import LRSchedulerConfig
from fulmen.trainer.step.train_step import Optimization
from fulmen.utilities.apply_func import apply_to_collection
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.grads import grad_norm
from fulmen.utilities.overrides import accepts, parameters_of, positional_names

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


class RunningLoss:
    """`fit_loop.running_loss`: the latest losses."""

    def __init__(self, window_length: int = 20) -> None:
        self.memory: deque[Tensor] = deque(maxlen=window_length)

    def append(self, loss: Tensor) -> None:
        self.memory.append(loss)

    def reset(self) -> None:
        self.memory.clear()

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


class BatchRunner(Optimization):
    """Adds `optimizer_idx`, `frequency`, `hiddens` and `training_step_end` around the core's `optimize`."""

    def __init__(self, trainer: Trainer, hooks_in_use: list[str]) -> None:
        super().__init__(trainer)
        self.index: int | None = None  # of the optimizer at work
        self.hiddens: Any = None
        self.splits: list[Any] = []  # the latest batch's outputs, by split and then by optimizer
        self._ends_step = "training_step_end" in hooks_in_use
        self._norm_order = trainer.track_grad_norm  # type: ignore[attr-defined]
        step = trainer.lightning_module.training_step
        self.takes_several = "optimizer_idx" in positional_names(step) or (
            trainer.dialect.legacy_api and accepts(step, 3)
        )
        self._needs_index = any(it.name == "optimizer_idx" and it.default is it.empty for it in parameters_of(step))
        if self._needs_index and not trainer.lightning_module.automatic_optimization and trainer.training:
            raise ValueError("Manual optimization passes no `optimizer_idx`. Take it out of `training_step`.")

    def _active(self, batch_idx: int) -> list[int]:
        """With frequencies, the optimizers take turns."""
        if not self.frequencies:
            return list(range(len(self.trainer.optimizers)))
        ends = list(itertools.accumulate(self.frequencies))
        return [bisect.bisect_right(ends, batch_idx % ends[-1])]

    def active_schedulers(self) -> list[LRSchedulerConfig]:
        active = self._active(self.trainer.progress.total_batches - 1)
        return [config for config in self.trainer.lr_scheduler_configs if (config.opt_idx or 0) in active]

    def run_batch(self, batch: Any, *position: Any) -> Any:
        trainer, module = self.trainer, self.trainer._hooks.module
        length = module.truncated_bptt_steps
        self.hiddens, self.splits = None, []
        splits = trainer._hooks.on_module("tbptt_split_batch", batch, length) if length else [batch]
        for trainer.fit_loop.split_idx, split in enumerate(splits):
            if module.automatic_optimization:
                outputs = [self._optimize(index, split, position) for index in self._active(trainer.progress.batch - 1)]
            else:
                outputs = [self.manual_outputs(self.step(split, *position, *([self.hiddens] if length else [])))]
            if outputs := [{key: it for key, it in output.items() if key != "hiddens"} for output in outputs]:
                self.splits.append(outputs)
        return self.nested(self.splits)

    def _optimize(self, index: int, split: Any, position: tuple[Any, ...]) -> dict[str, Any]:
        trainer, module = self.trainer, self.trainer._hooks.module
        optimizers, self.index = self.wrapped(), index
        several = len(optimizers) > 1
        arguments = (split, *position, *[index] * (several or self._needs_index))
        if several:
            module.toggle_optimizer(optimizers[index].optimizer, *[index] * accepts(module.toggle_optimizer, 2))
        outputs = self.optimize(
            optimizers[index], (*arguments, self.hiddens) if module.truncated_bptt_steps else arguments
        )
        if several:
            by_index = positional_names(module.untoggle_optimizer)[:1] == ["optimizer_idx"]
            module.untoggle_optimizer(index if by_index else optimizers[index].optimizer)
        if "loss" in outputs:
            accumulate = trainer.accumulate_grad_batches
            trainer.fit_loop.running_loss.append(outputs["loss"] if accumulate == 1 else outputs["loss"] * accumulate)
        self.index = None
        return outputs

    def nested(self, splits: list[Any]) -> Any:
        """A batch's outputs by split and optimizer, less the levels with one place only and the empty outputs."""
        module = self.trainer._hooks.module
        one_optimizer = len(self.trainer.optimizers) == 1 or not module.automatic_optimization
        splits = [kept for outputs in splits if (kept := [output for output in outputs if output])]
        splits = [outputs[0] for outputs in splits] if one_optimizer else splits
        if splits and not module.truncated_bptt_steps:
            return splits[0]
        return splits if splits or self.trainer.dialect.nested_step_outputs else {}

    def step(self, *arguments: Any) -> Any:
        output = super().step(*arguments)
        output = end_step(self.trainer, "training", output, self._ends_step)
        has_hiddens = isinstance(output, Mapping) and "hiddens" in output
        if has_hiddens != bool(self.trainer._hooks.module.truncated_bptt_steps) and (has_hiddens or output is not None):
            raise MisconfigurationException(
                "`training_step` must return a dict with 'hiddens' if, and only if, `truncated_bptt_steps` is set."
            )
        if has_hiddens:
            self.hiddens = apply_to_collection(output["hiddens"], Tensor, Tensor.detach)
        return output

    def after_hooks(self) -> None:
        if self._norm_order > 0 and not self.index:  # once for each batch, with the first optimizer
            trainer = self.trainer
            separator = trainer.loggers[0].group_separator if len(trainer.loggers) == 1 else "/"
            if norms := grad_norm(trainer.lightning_module, self._norm_order, separator):
                trainer._hooks.on_module("log_grad_norm", {name: it.round(decimals=4) for name, it in norms.items()})


def end_step(trainer: Trainer, stage: str, output: Any, has_hook: bool) -> Any:
    """A step's output after `*_step_end`. Without that hook, "dp" averages what its devices returned."""
    changed = trainer._hooks.on_module(f"{stage}_step_end", output) if has_hook else None
    if changed is not None:
        return changed
    reduce = getattr(trainer._strategy, f"{stage}_step_end", None)
    return output if reduce is None else reduce(output)
