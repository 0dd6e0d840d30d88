"""A running average of the weights, used for validation and kept when training ends."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from fulmen._torch.private import is_dtensor
from fulmen.callbacks.averages import Average, has_same_tensors, tensors_of
from fulmen.core.callback import Callback
from fulmen.runtime.state import plain_key
from fulmen.runtime.strategies.sharded import ShardedStrategy, reshard
from fulmen.utilities.apply_func import apply_to_collection
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.overrides import ignores_batch
from fulmen.utilities.rank_zero import rank_zero_warn
from fulmen.utilities.types import STEP_OUTPUT

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer


def refuse_sharding(callback: Callback, trainer: Trainer) -> None:
    """A second copy of the model cannot follow parameters that a strategy has cut into shards."""
    if isinstance(trainer.strategy, ShardedStrategy) or trainer.strategy.holds_gradients:
        raise MisconfigurationException(
            f"{type(callback).__name__} needs whole parameters, which {type(trainer.strategy).__name__} does not keep."
            " Use DDP or one device; WeightAveraging also works with FSDP."
        )


class _Shards(torch.nn.Module):
    """This rank's shards of a module's tensors, as a plain module that shares their memory and can be copied."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        reshard(module)
        for index, tensor in enumerate(module.parameters()):
            self.register_parameter(f"parameter_{index}", torch.nn.Parameter(_local(tensor), tensor.requires_grad))
        for index, buffer in enumerate(module.buffers()):
            self.register_buffer(f"buffer_{index}", _local(buffer))


def _local(tensor: Any) -> torch.Tensor:
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()


class WeightAveraging(Callback):
    """Keeps a `torch.optim.swa_utils.AveragedModel`, which takes all the arguments; `should_update` says when.

    From its first update on, the average is what validation sees, what checkpoints hold as `state_dict`, and
    what the model holds after the fit. It is kept in at least float32. Under FSDP, each rank averages its own shards.
    """

    _swapped = False
    _is_sharded = False
    _trained: Sequence[torch.Tensor] = ()  # the module's own tensors, while it holds the average

    def __init__(self, device: torch.device | str | int | None = None, use_buffers: bool = True, **kwargs: Any) -> None:
        self._device = torch.device(device) if isinstance(device, str) else device
        self._use_buffers = use_buffers
        self._kwargs = kwargs
        self._average_model: Any = None
        self._latest_update_step = 0
        self._latest_update_epoch = -1

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Whether to update after the given optimizer step or epoch (both count from 0). By default, each step."""
        return step_idx is not None

    @property
    def _has_average(self) -> bool:
        return self._average_model is not None and bool(self._average_model.n_averaged)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._is_sharded, self._average_model = isinstance(trainer.strategy, ShardedStrategy), None
        if not self._is_sharded:
            refuse_sharding(self, trainer)
            pl_module.configure_model()  # the copy needs every layer
            self._copy(pl_module, pl_module.device if self._device is None else self._device)

    def _start_afresh(self) -> None:
        self._latest_update_step, self._latest_update_epoch = 0, -1

    def _has_unsaved_average(self, trainer: Trainer) -> bool:
        return self._latest_update_epoch >= 0  # such updates come after the epoch's steps and validation

    def _copy(self, module: torch.nn.Module, device: Any) -> None:
        self._average_model = Average(module, device, use_buffers=self._use_buffers, **self._kwargs)

    def _live(self, pl_module: LightningModule) -> torch.nn.Module:
        """What is averaged. Shards, lazy weights and the layers of the module's `setup` come after our `setup`."""
        live = _Shards(pl_module) if self._is_sharded else pl_module
        if self._average_model is None or not (self._has_average or has_same_tensors(self._average_model.module, live)):
            self._copy(live, self._device)
        return live

    def _update(self, pl_module: LightningModule) -> None:
        live = self._live(pl_module)
        self._average_model.update_parameters(live)

    @ignores_batch
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Any, batch_idx: int
    ) -> None:
        steps = trainer.global_step
        if steps > self._latest_update_step and self.should_update(step_idx=steps - 1):
            self._update(pl_module)
            self._latest_update_step = steps

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = trainer.current_epoch
        if epoch > self._latest_update_epoch and self.should_update(epoch_idx=epoch):
            self._update(pl_module)
            self._latest_update_epoch = epoch

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_on_average(trainer, pl_module)

    def _end_on_average(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_average:
            self._copy_average_to_current(pl_module)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and self._has_average:
            self._swap_models(pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._swapped:
            self._swap_models(pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_validation_epoch_end(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return {"latest_update_step": self._latest_update_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._latest_update_step = state_dict["latest_update_step"]

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._average_model is None:
            return
        current = average = checkpoint["state_dict"]
        if self._swapped:
            current = self._other_state(trainer, pl_module)
        elif self._has_average and self._is_sharded:
            average = self._other_state(trainer, pl_module)
        if self._has_average and not self._is_sharded:
            average = self._average_model.module.state_dict()
        checkpoint["state_dict"] = {plain_key(name): value for name, value in average.items()}
        checkpoint["current_model_state"] = current
        rest = self._average_model.state_dict().items()
        checkpoint["averaging_state"] = {name: value for name, value in rest if not name.startswith("module.")}

    def _other_state(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        """The weights that the module does not hold now, in the form in which the strategy saves them."""
        self._swap_models(pl_module)
        state = apply_to_collection(trainer.strategy.lightning_module_state_dict(), torch.Tensor, torch.clone)
        self._swap_models(pl_module)
        return state

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if (self._average_model is None and not self._is_sharded) or trainer.state.fn != "fit":
            return  # an evaluation wants the average, which the model has just loaded
        live = self._live(pl_module)
        self._average_model.module.load_state_dict(live.state_dict())
        if "current_model_state" in checkpoint:
            if not self._is_sharded:  # a module in half precision has rounded it
                self._average_model.module.load_state_dict(checkpoint["state_dict"], strict=False)
            self._average_model.load_state_dict(checkpoint["averaging_state"], strict=False)
            saved = checkpoint["current_model_state"]
            trainer.strategy.load_module_state_dict(pl_module, saved, strict=False)
        else:
            rank_zero_warn(f"The checkpoint holds no average, so {type(self).__name__} starts a new one.")

    def _swap_models(self, pl_module: LightningModule) -> None:
        """The average itself stays where it is, since the module's dtype may be too narrow to give it back."""
        live = list(tensors_of(self._live(pl_module)))
        if self._swapped:
            for current, trained in zip(live, self._trained, strict=True):
                current.data.copy_(trained)
            self._trained = ()
        else:
            pairs = zip(live, tensors_of(self._average_model.module), strict=True)
            self._trained = [current.data.to(average.device, copy=True) for current, average in pairs]
            self._copy_average_to_current(pl_module)
        self._swapped = not self._swapped

    def _copy_average_to_current(self, pl_module: LightningModule) -> None:
        live = self._live(pl_module)
        for average, current in zip(tensors_of(self._average_model.module), tensors_of(live), strict=True):
            current.data.copy_(average.data)


def _decayed(decay: float, average: torch.Tensor, current: torch.Tensor, count: Any) -> torch.Tensor:
    """torch's own version is a closure, which would keep the callback from pickling."""
    return decay * average + (1 - decay) * current


class EMAWeightAveraging(WeightAveraging):
    """An exponential moving average, updated every `update_every_n_steps` from `update_starting_at_step`.

    From `update_starting_at_epoch` on, it is also updated at each epoch's end.
    """

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        decay: float = 0.999,
        update_every_n_steps: int = 1,
        update_starting_at_step: int | None = None,
        update_starting_at_epoch: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"`decay` must lie between 0 and 1, not {decay}.")
        super().__init__(device, use_buffers, avg_fn=functools.partial(_decayed, decay), **kwargs)
        self.update_every_n_steps = update_every_n_steps
        self.update_starting_at_step = update_starting_at_step
        self.update_starting_at_epoch = update_starting_at_epoch

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        every, first_epoch = self.update_every_n_steps, self.update_starting_at_epoch
        if step_idx is not None and step_idx >= (self.update_starting_at_step or 0) and every > 0:
            return step_idx % every == 0
        return epoch_idx is not None and first_epoch is not None and epoch_idx >= first_epoch
