"""The base of all callbacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from fulmen.utilities.overrides import default_hook
from fulmen.utilities.types import STEP_OUTPUT

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer
    from fulmen.utilities.types import Resumable


class Callback:
    """Code that runs at fixed points of a run. Override the hooks you need; each runs before the module's own."""

    _declares_hooks = True
    # The module's methods of these names, for the length of a run.
    log: Callable[..., None]
    log_dict: Callable[..., None]

    @property
    def state_key(self) -> str:
        """Names this callback's state in a checkpoint. Instances of one stateful class need different keys."""
        return type(self).__qualname__

    def _generate_state_key(self, **kwargs: Any) -> str:
        return f"{type(self).__qualname__}{kwargs!r}"

    def state_dict(self) -> dict[str, Any]:
        """What to keep in checkpoints."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    def _exact_part(self, trainer: Trainer) -> Resumable | None:
        """What a built-in callback needs to resume exactly, beyond a `state_dict` that has Lightning's keys."""
        return None

    def _start_afresh(self) -> None:
        """A built-in callback forgets here what it knew of another module."""

    def _has_unsaved_average(self, trainer: Trainer) -> bool:
        """Whether the module will end on an average that a checkpoint saved earlier in this step may lack."""
        return False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Runs on every rank as fit, validate, test or predict begins."""

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Runs on every rank as fit, validate, test or predict ends."""

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs before the short validation that precedes training."""

    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs after the short validation that precedes training."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Runs when an error or a signal interrupts the run."""

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """A chance to add to a checkpoint before it is written."""

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Runs with a checkpoint that is being restored."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs once the module is on its device and the optimizers exist."""

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs after training, once the module is back on the CPU."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs after the sanity check, before the first epoch."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs after the last epoch."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs before each epoch's first batch."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs after each epoch's last batch and its validation."""

    @default_hook
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Runs before each training step."""

    @default_hook
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Any, batch_idx: int
    ) -> None:
        """Runs after each training step, with what it returned."""

    @default_hook
    def on_before_zero_grad(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """Runs after the training step, before old gradients are cleared."""

    @default_hook
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        """Runs before the backward pass, with the loss as scaled for it."""

    @default_hook
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs after the backward pass. Gradients may still be scaled."""

    @default_hook
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer, *optimizer_idx: int
    ) -> None:
        """Runs on unscaled gradients, before clipping and the update."""

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs as each validation run begins."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs last in each validation run."""

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs before the first validation batch."""

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs after the last validation batch."""

    @default_hook
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Runs before each validation step."""

    @default_hook
    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Runs after each validation step, with what it returned."""

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs as each test run begins."""

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs last in each test run."""

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs before the first test batch."""

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs after the last test batch."""

    @default_hook
    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Runs before each test step."""

    @default_hook
    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Runs after each test step, with what it returned."""

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs as each prediction run begins."""

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs last in each prediction run."""

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs before the first prediction batch."""

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule, *outputs: Any) -> None:
        """Runs after the last prediction batch."""

    @default_hook
    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Runs before each prediction step."""

    @default_hook
    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Runs after each prediction step, with what it returned."""
