"""The learning rate range test (Smith, 2017)."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from fulmen.core.callback import Callback
from fulmen.core.optimizer import LRSchedulerConfig
from fulmen.core.schedules import base_rates, set_rates
from fulmen.dialect import current_dialect
from fulmen.utilities.exceptions import MisconfigurationException, MissingAttributeError, TunerExit, check_choice
from fulmen.utilities.imports import require
from fulmen.utilities.parsing import lightning_getattr, lightning_hasattr, set_tuned_value
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn
from fulmen.utilities.seed import isolate_rng

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer

_SMOOTHING = 0.98
UPDATES_BY_DEFAULT = current_dialect().applies_found_rate


class LRFinderResult:
    """What a range test saw: `results["lr"]` and the smoothed `results["loss"]`, step by step."""

    def __init__(self, mode: str, lr_min: float, lr_max: float, num_training: int) -> None:
        self.mode = mode
        self.lr_min = lr_min
        self.lr_max = lr_max
        self.num_training = num_training
        self.results: dict[str, list[float]] = {"lr": [], "loss": []}
        self._optimal_idx: int | None = None

    _batch_losses: tuple[float, ...] = ()  # before smoothing

    def _rate_at(self, step: int) -> float:
        share = (step + 1) / self.num_training if step else 0
        if self.mode == "linear":
            return self.lr_min + share * (self.lr_max - self.lr_min)
        return self.lr_min * (self.lr_max / self.lr_min) ** share

    def suggestion(self, skip_begin: int = 10, skip_end: int = 1) -> float | None:
        """The rate at which the loss fell fastest, leaving out the ends; None if too few points remain."""
        rates, losses = self.results["lr"], self.results["loss"]
        usable = [index for index in range(skip_begin, len(losses) - skip_end) if math.isfinite(losses[index])]
        if len(usable) < 2:
            self._optimal_idx = None
            rank_zero_warn(
                f"No learning rate can be suggested from {len(losses)} steps, of which {skip_begin + skip_end} are"
                " skipped. Raise `num_training` and `max_epochs`, or lower `skip_begin`."
            )
            return None
        along = [rates[index] for index in usable] if current_dialect().loss_slope_per_rate else range(len(usable))
        spacing, curve = torch.tensor(along, dtype=torch.float32), torch.tensor([losses[index] for index in usable])
        self._optimal_idx = usable[int(torch.gradient(curve, spacing=[spacing.to(curve)])[0].argmin())]
        if self._is_noise(self._optimal_idx):
            rank_zero_warn(
                f"The suggested learning rate, {rates[self._optimal_idx]:.2g}, may be noise: the loss falls there by no"
                " more than it varies between batches. Raise `min_lr`, or choose a rate from `plot()`."
            )
        return rates[self._optimal_idx]

    def _is_noise(self, index: int) -> bool:
        """Whether the losses over the next tenfold of rates are within three standard errors of those before."""
        rates, losses = self.results["lr"], torch.tensor(self._batch_losses)
        span = max(5, sum(rates[index] < rate <= 10 * rates[index] for rate in rates))
        before, after = losses[max(index - span, 0) : index + 1], losses[index + 1 : index + 1 + span]
        if len(losses) != len(rates) or min(len(before), len(after)) < 3:
            return False
        error = (before.var() / len(before) + after.var() / len(after)).sqrt()
        return bool((before.mean() - after.mean()).abs() < 3 * error)

    def plot(self, suggest: bool = False, show: bool = False, ax: Any = None) -> Any:
        """A Matplotlib figure of loss against rate; `suggest` marks the suggestion."""
        pyplot = require("matplotlib.pyplot", extra="plot")
        ax = ax or pyplot.subplots()[1]
        ax.plot(self.results["lr"], self.results["loss"])
        ax.set(xlabel="Learning rate", ylabel="Loss", xscale="linear" if self.mode == "linear" else "log")
        if suggest and (rate := self.suggestion()) is not None:
            ax.plot(rate, self.results["loss"][self._optimal_idx or 0], marker="o", markersize=10, color="red")
        if show:
            pyplot.show()
        return ax.figure


class _Recorder(Callback):
    """Notes the rate and smoothed loss of each optimizer step, and stops the trial once the loss diverges."""

    def __init__(self, found: LRFinderResult, threshold: float | None, group: int) -> None:
        self.found, self.threshold, self.group = found, threshold, group
        self.average = self.best = self.rate = 0.0

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.rate = float(trainer.optimizers[0].param_groups[self.group]["lr"])

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not trainer._window_is_full:
            return
        loss = outputs.get("loss") if isinstance(outputs, dict) else None
        smoothed, steps = math.nan, len(self.found.results["lr"]) + 1
        if loss is not None:
            loss = trainer.fit_loop.running_loss.last() if trainer.dialect.running_loss else loss
            self.average = _SMOOTHING * self.average + (1 - _SMOOTHING) * float(loss)
            smoothed = self.average / (1 - _SMOOTHING ** (trainer.global_step + 1))
        diverged = self.threshold is not None and steps > 1 and smoothed > self.threshold * self.best
        trainer.should_stop = trainer.strategy.broadcast(diverged or trainer.should_stop)
        if smoothed < self.best or (loss is not None and not self.best):
            self.best = smoothed
        self.found.results["lr"].append(self.rate)
        self.found.results["loss"].append(smoothed)
        self.found._batch_losses += (math.nan if loss is None else float(loss),)


class LearningRateFinder(Callback):
    """Before the fit, raises the rate from `min_lr` to `max_lr` while watching the loss, then undoes those steps.

    The test ends early when the loss passes `early_stop_threshold` times its best. `update_attr` stores the
    suggestion in the module's `attr_name`, by default `lr` or `learning_rate`. `optimal_lr` holds the result.
    Parameter groups keep the ratios of their rates.
    """

    SUPPORTED_MODES = ("linear", "exponential")

    def __init__(
        self,
        min_lr: float = 1e-8,
        max_lr: float = 1,
        num_training_steps: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = UPDATES_BY_DEFAULT,
        attr_name: str = "",
    ) -> None:
        check_choice("mode", mode.lower(), self.SUPPORTED_MODES, ValueError)
        if (
            min(min_lr, max_lr) < 0
            or min_lr == max_lr
            or (min_lr == 0 and mode.lower() == "exponential")
            or num_training_steps < 1
        ):
            raise ValueError(
                f"Need two different rates above 0 and a step or more, not {min_lr}, {max_lr}, {num_training_steps}."
            )
        self._min_lr = min_lr
        self._max_lr = max_lr
        self._num_training_steps = num_training_steps
        self._mode = mode.lower()
        self._early_stop_threshold = early_stop_threshold
        self._update_attr = update_attr
        self._attr_name = attr_name
        self._early_exit = False
        self.optimal_lr: LRFinderResult | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.lr_find(trainer, pl_module)
        if trainer.ckpt_path is None and not trainer.fast_dev_run:
            with isolate_rng():  # Lightning opens the fit's data within the test, which decides the shuffle
                trainer.fit_loop.setup_data()

    def lr_find(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Run the test now."""
        if trainer.fast_dev_run:
            rank_zero_warn("No learning rate is searched for under `fast_dev_run`.")
        else:
            attribute = self._attribute(pl_module) if self._update_attr else None
            shares = self._shares(trainer, pl_module)
            self.optimal_lr = self._search(trainer, shares)
            if attribute and (rate := self.optimal_lr.suggestion()) is not None:
                set_tuned_value(pl_module, attribute, rate)
                if trainer.dialect.applies_found_rate:
                    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
                    rates = [rate * share for share in shares]
                    set_rates(trainer.optimizers[0], schedulers, rates, has_begun=trainer.global_step > 0)
                rank_zero_info(f"`{attribute}` is now {rate}.")
        if self._early_exit:
            raise TunerExit

    def _attribute(self, pl_module: LightningModule) -> str:
        names = [self._attr_name] if self._attr_name else ["lr", "learning_rate"]
        for name in names:
            if lightning_hasattr(pl_module, name):
                return name
        raise MissingAttributeError(
            f"Neither {type(pl_module).__name__} nor its hparams has any of {names} to store the rate in."
            " Add one, name another with `attr_name`, or pass `update_attr=False`."
        )

    def _shares(self, trainer: Trainer, pl_module: LightningModule) -> list[float]:
        """Each group's rate, as a share of the one that is searched for: the module's, or else the highest."""
        if len(trainer.optimizers) != 1:
            raise MisconfigurationException(f"The range test takes one optimizer, not {len(trainer.optimizers)}.")
        rates = base_rates(trainer.optimizers[0], has_begun=trainer.global_step > 0)
        names = [self._attr_name] if self._attr_name else ["lr", "learning_rate"]
        own = [lightning_getattr(pl_module, name) for name in names if lightning_hasattr(pl_module, name)]
        searched = next((it for it in own if isinstance(it, float) and it and it in rates), max(rates, default=0))
        return [rate / searched if searched else 1.0 for rate in rates]

    def _search(self, trainer: Trainer, shares: list[float]) -> LRFinderResult:
        found = LRFinderResult(self._mode, self._min_lr, self._max_lr, self._num_training_steps)
        with trainer._trials(_Recorder(found, self._early_stop_threshold, shares.index(1.0))) as run_trial:
            for group, share in zip(trainer.optimizers[0].param_groups, shares, strict=True):
                group["initial_lr"] = share  # so that the schedule's factor is the rate itself
            schedule = LambdaLR(trainer.optimizers[0], lambda step: found._rate_at(step))
            trainer.lr_scheduler_configs[:] = [LRSchedulerConfig(schedule, interval="step", opt_idx=0)]
            run_trial(self._num_training_steps)
        found.results = trainer.strategy.broadcast(found.results)
        return found
