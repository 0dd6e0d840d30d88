"""The hooks that a module or a data module can override."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.overrides import default_hook
from fulmen.utilities.types import STEP_OUTPUT


class ModelHooks:
    """Hooks around a module's steps, epochs and runs."""

    # Supplied by `torch.nn.Module`.
    train: Any
    eval: Any
    zero_grad: Any

    def configure_model(self) -> None:
        """Create layers here, where a sharded strategy can place them. It runs at each entry point, so check first."""

    def configure_sharded_model(self) -> None:
        """The older name of `configure_model`."""

    def on_fit_start(self) -> None:
        """Runs once the module is on its device and the optimizers exist."""

    def on_fit_end(self) -> None:
        """Runs after training, once the module is back on the CPU."""

    def on_train_start(self) -> None:
        """Runs after the sanity check, before the first epoch."""

    def on_train_end(self) -> None:
        """Runs after the last epoch."""

    def on_train_epoch_start(self) -> None:
        """Runs before each epoch's first batch."""

    def on_train_epoch_end(self) -> None:
        """Runs after each epoch's last batch and its validation."""

    @default_hook
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        """Runs before each training step. Return -1 to skip the rest of the epoch."""

    @default_hook
    def on_train_batch_end(self, outputs: STEP_OUTPUT, batch: Any, batch_idx: int) -> None:
        """Runs after each training step, with what it returned."""

    @default_hook
    def on_before_zero_grad(self, optimizer: Optimizer) -> None:
        """Runs after the training step, before old gradients are cleared."""

    @default_hook
    def on_before_backward(self, loss: Tensor) -> None:
        """Runs before the backward pass, with the loss as scaled for it."""

    @default_hook
    def on_after_backward(self) -> None:
        """Runs after the backward pass. Gradients may still be scaled."""

    @default_hook
    def on_before_optimizer_step(self, optimizer: Optimizer, *optimizer_idx: int) -> None:
        """Runs on unscaled gradients, before clipping and the update."""

    def on_validation_start(self) -> None:
        """Runs as each validation run begins."""

    def on_validation_end(self) -> None:
        """Runs last in each validation run."""

    def on_validation_epoch_start(self) -> None:
        """Runs before the first validation batch."""

    def on_validation_epoch_end(self) -> None:
        """Runs after the last validation batch."""

    @default_hook
    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Runs before each validation step."""

    @default_hook
    def on_validation_batch_end(
        self, outputs: STEP_OUTPUT, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Runs after each validation step, with what it returned."""

    def on_test_start(self) -> None:
        """Runs as each test run begins."""

    def on_test_end(self) -> None:
        """Runs last in each test run."""

    def on_test_epoch_start(self) -> None:
        """Runs before the first test batch."""

    def on_test_epoch_end(self) -> None:
        """Runs after the last test batch."""

    @default_hook
    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Runs before each test step."""

    @default_hook
    def on_test_batch_end(self, outputs: STEP_OUTPUT, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Runs after each test step, with what it returned."""

    def on_predict_start(self) -> None:
        """Runs as each prediction run begins."""

    def on_predict_end(self) -> None:
        """Runs last in each prediction run."""

    def on_predict_epoch_start(self) -> None:
        """Runs before the first prediction batch."""

    def on_predict_epoch_end(self, *outputs: Any) -> None:
        """Runs after the last prediction batch."""

    @default_hook
    def on_predict_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Runs before each prediction step."""

    @default_hook
    def on_predict_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Runs after each prediction step, with what it returned."""

    def on_validation_model_zero_grad(self) -> None:
        """Frees the gradients ahead of a validation."""
        self.zero_grad()

    def on_validation_model_eval(self) -> None:
        """Puts the module in eval mode for validation."""
        self.eval()

    def on_validation_model_train(self) -> None:
        """Override to choose the mode after validation. Otherwise each submodule gets its earlier mode back."""
        self.train()

    def on_test_model_eval(self) -> None:
        """Puts the module in eval mode for testing."""
        self.eval()

    def on_test_model_train(self) -> None:
        """Override to choose the mode after testing. Otherwise each submodule gets its earlier mode back."""
        self.train()

    def on_predict_model_eval(self) -> None:
        """Puts the module in eval mode for prediction."""
        self.eval()


def _no_loader(owner: object, hook: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"{type(owner).__name__} has no `{hook}`. Define it, or pass loaders to the Trainer."
    )


class DataHooks:
    """Hooks that provide data and put it on the device."""

    def __init__(self) -> None:
        super().__init__()
        self.prepare_data_per_node = True
        self.allow_zero_length_dataloader_with_multiple_devices = False

    def prepare_data(self) -> None:
        """Download or preprocess here: it runs on one process per node, while the others wait. Assign no state."""

    def setup(self, stage: str) -> None:
        """Runs on every rank as "fit", "validate", "test" or "predict" begins."""

    def teardown(self, stage: str) -> None:
        """Runs on every rank as "fit", "validate", "test" or "predict" ends."""

    def train_dataloader(self) -> Any:
        """The training data: an iterable, or a collection of them."""
        raise _no_loader(self, "train_dataloader")

    def val_dataloader(self) -> Any:
        """The validation data: an iterable, or a collection of them."""
        raise _no_loader(self, "val_dataloader")

    def test_dataloader(self) -> Any:
        """The test data: an iterable, or a collection of them."""
        raise _no_loader(self, "test_dataloader")

    def predict_dataloader(self) -> Any:
        """The prediction data: an iterable, or a collection of them."""
        raise _no_loader(self, "predict_dataloader")

    @default_hook
    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Change a batch before it moves to the device."""
        return batch

    @default_hook
    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Move a batch. Override for a batch type that is neither a collection nor has a `to` method."""
        return move_data_to_device(batch, device)

    @default_hook
    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Change a batch once it is on the device."""
        return batch


class CheckpointHooks:
    """Hooks that add to checkpoints and read from them."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Runs with a checkpoint before its weights are loaded."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A chance to add to a checkpoint before it is written."""


class Hooks19:
    """Hooks that only Lightning 1.9 has. Overriding one brings in `fulmen.legacy`, which calls it."""

    truncated_bptt_steps = 0
    log_dict: Any

    def training_step_end(self, *args: Any, **kwargs: Any) -> Any:
        """Gets a step's output, gathered from all devices under "dp", and may return another."""

    validation_step_end = test_step_end = training_step_end

    def training_epoch_end(self, outputs: list[Any]) -> None:
        """Gets the outputs of all the epoch's steps."""

    validation_epoch_end = test_epoch_end = training_epoch_end

    def tbptt_split_batch(self, batch: Any, split_size: int) -> list[Any]:
        """Cut each sequence of a batch along its second dimension, for truncated backpropagation through time."""
        sequences = [part for part in batch if isinstance(part, (Tensor, list, tuple))]
        lengths = {len(part[0]) for part in sequences}
        if len(lengths) != 1 or isinstance(batch, Mapping):
            raise MisconfigurationException(
                f"Cannot split a batch with sequences of the lengths {sorted(lengths)}. Override `tbptt_split_batch`."
            )

        def cut(part: Any, window: slice) -> Any:
            if isinstance(part, (list, tuple)):
                return [sample[window] for sample in part]
            return part[:, window] if isinstance(part, Tensor) else part

        starts = range(0, lengths.pop(), split_size)
        return [[cut(part, slice(start, start + split_size)) for part in batch] for start in starts]

    def log_grad_norm(self, grad_norm_dict: dict[str, float]) -> None:
        """Logs the norms that `track_grad_norm` asks for."""
        self.log_dict(grad_norm_dict, logger=True, on_epoch=True, on_step=True)

    def get_progress_bar_dict(self) -> dict[str, Any]:
        """What the bar shows besides the logged values. Lightning called it until 1.6."""
        trainer = self.trainer  # type: ignore[attr-defined]
        return {} if trainer.progress_bar_callback is None else trainer.progress_bar_callback._standard_metrics(trainer)
