"""Stochastic weight averaging (Izmailov et al., 2018)."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import swa_utils

from fulmen._torch.private import is_batch_norm
from fulmen.callbacks.averages import has_same_tensors, widen
from fulmen.callbacks.weight_averaging import refuse_sharding
from fulmen.core.callback import Callback
from fulmen.core.optimizer import LRSchedulerConfig
from fulmen.runtime.state import load_plain_state_dict
from fulmen.utilities.exceptions import MisconfigurationException, check_choice
from fulmen.utilities.rank_zero import rank_zero_info

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer


class SWALR(swa_utils.SWALR):
    """torch's, without the function that torch 2.9 keeps in its state, which a weights-only load would refuse."""

    given_rates: Sequence[float] = ()  # by group, also for groups that are yet to be added

    def get_lr(self) -> Any:
        for index, group in enumerate(self.optimizer.param_groups):
            if "swa_lr" not in group:
                group["swa_lr"] = _rate_of_group(self.given_rates, index)
        return super().get_lr()

    def state_dict(self) -> dict[str, Any]:
        return {key: it for key, it in super().state_dict().items() if key not in ("anneal_func", "given_rates")}


def _rate_of_group(rates: Sequence[float], index: int) -> float:
    return rates[min(index, len(rates) - 1)]


class StochasticWeightAveraging(Callback):
    """From `swa_epoch_start` (an epoch, or a share of `max_epochs`), anneals to `swa_lrs` and averages each epoch.

    The model ends with the average, also if the fit stops early. If it has batch norm, one more epoch of forward passes
    renews the statistics.
    """

    _accumulate_grad_batches: int | None = None  # the Trainer's own, while the statistics are renewed
    _saved_average: dict[str, Any] | None = None  # a checkpoint's, until the fit starts

    def __init__(
        self,
        swa_lrs: float | list[float],
        swa_epoch_start: int | float = 0.8,
        annealing_epochs: int = 10,
        annealing_strategy: str = "cos",
        avg_fn: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
        device: torch.device | str | None = torch.device("cpu"),  # noqa: B008
    ) -> None:
        rates = swa_lrs if isinstance(swa_lrs, list) else [swa_lrs]
        if not all(isinstance(rate, float) and rate > 0 for rate in rates):
            raise MisconfigurationException(f"`swa_lrs` must be a positive float or a list of them, not {swa_lrs!r}.")
        if not (0 <= swa_epoch_start <= 1 if isinstance(swa_epoch_start, float) else swa_epoch_start >= 1):
            raise MisconfigurationException(
                f"`swa_epoch_start` must be an epoch from 1 or a float from 0 to 1, not {swa_epoch_start!r}."
            )
        if avg_fn is not None and not callable(avg_fn):
            raise MisconfigurationException(f"`avg_fn` must be a function, not {avg_fn!r}.")
        if not isinstance(device, torch.device | str | None):
            raise MisconfigurationException(f"`device` must be a torch.device, a string or None, not {device!r}.")
        check_choice("annealing_strategy", annealing_strategy, ("cos", "linear"), ValueError)
        self._swa_lrs = swa_lrs
        self._swa_epoch_start = swa_epoch_start
        self._annealing_epochs = annealing_epochs
        self._annealing_strategy: Any = annealing_strategy
        self._avg_fn = avg_fn or self.avg_fn
        self._device = device
        self.n_averaged: Any = None
        self.momenta: dict[Any, float | None] = {}
        self._average_model: Any = None
        self._swa_scheduler: SWALR | None = None
        self._scheduler_state: dict[str, Any] | None = None
        self._init_n_averaged = 0
        self._latest_update_epoch = -1
        self._max_epochs = 0

    @property
    def swa_start(self) -> int:
        """The first epoch that is averaged, counting from 0."""
        return max(int(self._swa_epoch_start) - 1, 0)

    @property
    def swa_end(self) -> float:
        """The last epoch that is averaged."""
        return float("inf") if self._max_epochs == -1 else self._max_epochs - 1

    @staticmethod
    def pl_module_contains_batch_norm(pl_module: nn.Module) -> bool:
        """Whether the model has statistics that must be renewed."""
        return any(is_batch_norm(module) for module in pl_module.modules())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            refuse_sharding(self, trainer)
            pl_module.configure_model()  # the copy needs every layer
            self._copy(pl_module)
            self._swa_scheduler = self.n_averaged = None

    def _start_afresh(self) -> None:
        self._init_n_averaged, self._latest_update_epoch, self._scheduler_state = 0, -1, None

    def _copy(self, pl_module: LightningModule) -> None:
        self._average_model = copy.deepcopy(pl_module)
        widen(self._average_model)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(trainer.optimizers) != 1 or len(trainer.lr_scheduler_configs) > 1:
            raise MisconfigurationException("StochasticWeightAveraging takes one optimizer and at most one scheduler.")
        if self._saved_average is not None and not has_same_tensors(self._average_model, pl_module):
            self._copy(pl_module)  # which has the layers of the module's own `setup` by now
            load_plain_state_dict(self._average_model, self._saved_average)
        self._max_epochs, self._saved_average = trainer.max_epochs or 0, None
        if isinstance(self._swa_epoch_start, float):
            if self._max_epochs == -1:
                raise MisconfigurationException("With `max_epochs=-1`, give `swa_epoch_start` as a whole epoch.")
            self._swa_epoch_start = int(self._max_epochs * self._swa_epoch_start)
        if self._max_epochs != -1 and self.pl_module_contains_batch_norm(pl_module):
            trainer.fit_loop.max_epochs = self._max_epochs + 1
        if self._scheduler_state is not None:  # the checkpoint's scheduler is ours, not the module's
            self._start_averaging(trainer, pl_module)

    def _start_averaging(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizer = trainer.optimizers[0]
        groups = optimizer.param_groups
        given = self._swa_lrs if isinstance(self._swa_lrs, list) else [self._swa_lrs]
        if isinstance(self._swa_lrs, list) and len(given) < len(groups) and self._scheduler_state is None:
            raise MisconfigurationException(f"`swa_lrs` has {len(given)} rates for {len(groups)} parameter groups.")
        rates = [_rate_of_group(given, index) for index in range(len(groups))]
        for group, rate in zip(groups, rates, strict=False):
            group["initial_lr"] = rate
        last_epoch = (trainer.max_epochs or 0) if self._annealing_strategy == "cos" else -1
        self._swa_scheduler = SWALR(optimizer, rates, self._annealing_epochs, self._annealing_strategy, last_epoch)  # type: ignore[arg-type]
        self._swa_scheduler.given_rates = given
        if self._scheduler_state is not None:
            self._swa_scheduler.load_state_dict(self._scheduler_state)
            self._scheduler_state = None
        elif trainer.lr_scheduler_configs:
            replaced = type(trainer.lr_scheduler_configs[0].scheduler).__name__
            rank_zero_info(f"Weight averaging starts: SWALR, stepped each epoch, takes over from {replaced}.")
        trainer.lr_scheduler_configs[:] = [LRSchedulerConfig(self._swa_scheduler)]
        self._average_model.to(self._device or pl_module.device)
        self.n_averaged = torch.tensor(self._init_n_averaged, device=pl_module.device)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        resumed_in_renewal = trainer.current_epoch == self.swa_end + 1  # perhaps after that epoch's start
        if resumed_in_renewal and self.pl_module_contains_batch_norm(pl_module):
            self._start_renewal(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = trainer.current_epoch
        if self.swa_start <= epoch <= self.swa_end:
            if self._swa_scheduler is None:
                self._start_averaging(trainer, pl_module)
            if not self.n_averaged and not has_same_tensors(self._average_model, pl_module):
                self._copy(pl_module)
                self._average_model.to(self._device or pl_module.device)
            if epoch > self._latest_update_epoch and not any(map(is_lazy, pl_module.parameters())):
                self.update_parameters(self._average_model, pl_module, self.n_averaged, self._avg_fn)
                self._latest_update_epoch = epoch
        elif epoch == self.swa_end + 1 and self.n_averaged is not None and not trainer.fit_loop.restarting:
            self.transfer_weights(self._average_model, pl_module)
            self.reset_batch_norm_and_save_state(pl_module)
            self._start_renewal(trainer, pl_module)

    def _start_renewal(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._average_batch_norm_evenly(pl_module)
        trainer._skips_backward = True
        pl_module.zero_grad()  # the optimizer still steps, and would apply the last gradients to the average
        self._accumulate_grad_batches = self._accumulate_grad_batches or trainer.accumulate_grad_batches
        if trainer.dialect.swa_renews_in_one_step and isinstance(trainer.num_training_batches, int):
            trainer.accumulate_grad_batches = trainer.num_training_batches

    def on_train_epoch_end(self, trainer: Trainer, *args: Any) -> None:
        trainer._skips_backward = False

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer._skips_backward = False
        self._end_on_average(trainer, pl_module)

    def _renews_at_end(self, trainer: Trainer) -> bool:
        """Whether the fit has stopped before the epoch that gives batch norm the statistics of the average."""
        is_renewed = self._accumulate_grad_batches is not None or trainer.current_epoch > self.swa_end + 1
        return bool(self.n_averaged) and not is_renewed and self.pl_module_contains_batch_norm(trainer.lightning_module)

    def _end_on_average(self, trainer: Trainer, pl_module: LightningModule) -> None:
        renews = self._renews_at_end(trainer)
        if self._max_epochs != -1 and self.pl_module_contains_batch_norm(pl_module):
            trainer.fit_loop.max_epochs = self._max_epochs
        if self._accumulate_grad_batches is not None:
            trainer.accumulate_grad_batches, self._accumulate_grad_batches = self._accumulate_grad_batches, None
            self.reset_momenta()
        if self.n_averaged:
            self.transfer_weights(self._average_model, pl_module)
        if renews:
            self._renew_at_once(trainer, pl_module)

    def _renew_at_once(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._average_batch_norm_evenly(pl_module)
        for layer in self.momenta:
            if layer.num_batches_tracked is not None and layer.training:
                layer.num_batches_tracked.zero_()  # the first batch then replaces the statistics
        trainer._skips_backward = True
        try:
            trainer._run_forward_passes()
        finally:
            trainer._skips_backward = False
            self.reset_momenta()

    @staticmethod
    def transfer_weights(src_pl_module: nn.Module, dst_pl_module: nn.Module) -> None:
        """Copy one model's parameters into another."""
        for source, target in zip(src_pl_module.parameters(), dst_pl_module.parameters(), strict=True):
            target.detach().copy_(source.detach())

    def reset_batch_norm_and_save_state(self, pl_module: nn.Module) -> None:
        """Clear the batch norm statistics, and have the coming batches count equally in the new ones."""
        self._average_batch_norm_evenly(pl_module)
        for layer in self.momenta:
            layer.reset_running_stats()

    def _average_batch_norm_evenly(self, pl_module: nn.Module) -> None:
        for layer in pl_module.modules():
            if is_batch_norm(layer):
                self.momenta.setdefault(layer, layer.momentum)
                layer.momentum = None

    def reset_momenta(self) -> None:
        """Give the batch norm layers their own momentum back."""
        while self.momenta:
            layer, momentum = self.momenta.popitem()
            layer.momentum = momentum

    @staticmethod
    def update_parameters(average_model: nn.Module, model: nn.Module, n_averaged: Tensor, avg_fn: Callable) -> None:
        """Add `model` to the average, and count it in `n_averaged`."""
        is_first = not n_averaged
        for average, current in zip(average_model.parameters(), model.parameters(), strict=True):
            mean, new = average.detach(), current.detach().to(average.device)
            if is_first or not (mean.is_floating_point() or mean.is_complex()):
                mean.copy_(new)
            elif current.requires_grad or not bool((mean == new).all()):  # rounding must not move a frozen weight
                mean.copy_(avg_fn(mean, new, n_averaged.to(mean.device)))
        n_averaged.add_(1)

    @staticmethod
    def avg_fn(averaged_model_parameter: Tensor, model_parameter: Tensor, num_averaged: Tensor) -> Tensor:
        """The mean in which every model counts equally."""
        return averaged_model_parameter + (model_parameter - averaged_model_parameter) / (num_averaged + 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "n_averaged": 0 if self.n_averaged is None else int(self.n_averaged),
            "latest_update_epoch": self._latest_update_epoch,
            "scheduler_state": self._swa_scheduler and self._swa_scheduler.state_dict(),
            "average_model_state": None if self._average_model is None else self._average_model.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._init_n_averaged = state_dict["n_averaged"]
        self._latest_update_epoch = state_dict["latest_update_epoch"]
        self._scheduler_state = state_dict["scheduler_state"]
        if self._average_model is not None and state_dict["average_model_state"] is not None:
            self._saved_average = state_dict["average_model_state"]
            self._average_model.load_state_dict(self._saved_average, strict=False)
