"""What every progress bar needs to know: descriptions, totals and the metrics to show."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from fulmen.core.callback import Callback

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer

REDRAW_SECONDS = 0.1


class ProgressBar(Callback):
    """Base of the progress bars. A subclass draws in the usual hooks, and gives `enable` and `disable`."""

    _trainer: Trainer | None = None
    _current_eval_dataloader_idx: int | None = None

    sanity_check_description = "Sanity Checking"
    train_description = "Training"
    validation_description = "Validation"
    test_description = "Testing"
    predict_description = "Predicting"

    @property
    def trainer(self) -> Trainer:
        """The Trainer whose progress is shown."""
        if self._trainer is None:
            raise TypeError(f"This {type(self).__name__} has no Trainer yet: it gets one when a run starts.")
        return self._trainer

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        if not trainer.is_global_zero:
            self.disable()

    @property
    def total_train_batches(self) -> float:
        """The training batches in this epoch; infinite if the loader has no length."""
        trainer = self.trainer
        if (
            trainer.max_epochs == -1
            and trainer.fit_loop.max_steps > 0
            and trainer.lightning_module.automatic_optimization
        ):
            left = (trainer.fit_loop.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
            return min(trainer.num_training_batches, self.train_batch_idx + left)
        return trainer.num_training_batches

    def _of_current_loader(self, batches: Any) -> float:
        return batches[self._current_eval_dataloader_idx or 0] if isinstance(batches, list) else batches

    @property
    def total_val_batches_current_dataloader(self) -> float:
        """The batches of the running validation loader."""
        trainer = self.trainer
        return self._of_current_loader(
            trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        )

    @property
    def total_test_batches_current_dataloader(self) -> float:
        """The batches of the running test loader."""
        return self._of_current_loader(self.trainer.num_test_batches)

    @property
    def total_predict_batches_current_dataloader(self) -> float:
        """The batches of the running prediction loader."""
        return self._of_current_loader(self.trainer.num_predict_batches)

    @property
    def total_val_batches(self) -> float:
        """The batches of one validation run over all loaders; 0 in an epoch that does not validate."""
        trainer, batches = self.trainer, self.trainer.num_val_batches
        if not trainer.enable_validation or (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1):
            return 0
        return sum(batches) if isinstance(batches, list) else batches

    @property
    def total_batches_current_epoch(self) -> float:
        """This epoch's training batches plus those of all its validation runs."""
        train, validation = self.total_train_batches, self.total_val_batches
        interval = getattr(self.trainer, "val_check_batch", None)
        if not validation or not interval or math.isinf(train):
            return train + validation
        before = 0
        if self.trainer.check_val_every_n_epoch is None:  # the interval then runs on across epochs
            before = self.trainer.progress.batches_done("completed", in_epoch=False) - self.train_batch_idx
        return train + validation * int((before + train) // interval - before // interval)

    @property
    def train_batch_idx(self) -> int:
        """The training batches done in this epoch."""
        return self.trainer.progress.batches_done("processed")

    @property
    def val_batch_idx(self) -> int:
        """The batches done in this validation run."""
        return self.trainer._evaluation_progress("validate").batches_done("processed")

    @property
    def test_batch_idx(self) -> int:
        """The batches done in this test run."""
        return self.trainer._evaluation_progress("test").batches_done("processed")

    @property
    def predict_batch_idx(self) -> int:
        """The batches done in this prediction run."""
        return self.trainer.predict_loop.batch_progress.current.processed

    def has_dataloader_changed(self, dataloader_idx: int) -> bool:
        """Note which evaluation loader is running, and say whether it is a new one."""
        changed = dataloader_idx != self._current_eval_dataloader_idx
        self._current_eval_dataloader_idx = dataloader_idx
        return changed

    def reset_dataloader_idx_tracker(self) -> None:
        """Forget the running loader, at the end of an evaluation."""
        self._current_eval_dataloader_idx = None

    def disable(self) -> None:
        """Stop drawing. Called on every rank but the first."""
        raise NotImplementedError(f"{type(self).__name__} must define `disable`.")

    def enable(self) -> None:
        """Draw again."""
        raise NotImplementedError(f"{type(self).__name__} must define `enable`.")

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print without breaking the bar."""
        print(*args, **kwargs)

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        """The values shown beside the bar. Override this to add or hide some."""
        standard = pl_module.get_progress_bar_dict() if trainer.dialect.old_hooks else get_standard_metrics(trainer)
        return {**standard, **trainer.progress_bar_metrics}

    def _standard_metrics(self, trainer: Trainer) -> dict[str, Any]:
        return get_standard_metrics(trainer)


def get_standard_metrics(trainer: Trainer, pl_module: LightningModule | None = None) -> dict[str, Any]:
    """What a bar shows unasked: the loggers' version and, in the 1.9 dialect, the running loss."""
    shown: dict[str, Any] = {}
    if trainer.dialect.running_loss and trainer.lightning_module.automatic_optimization:
        loss = trainer.fit_loop.running_loss.mean()
        shown["loss"] = f"{math.nan if loss is None else float(loss):.3g}"
        if getattr(trainer.lightning_module, "truncated_bptt_steps", 0):
            shown["split_idx"] = trainer.fit_loop.split_idx
    versions = list(dict.fromkeys(logger.version for logger in trainer.loggers))
    version = versions[0] if len(versions) == 1 else "_".join(map(str, versions))
    if version not in (None, ""):
        shown["v_num"] = version[-4:] if isinstance(version, str) else version
    return shown


def convert_inf(x: float | None) -> float | None:
    """A total as bars take it: None when it is unknown."""
    return x if x is not None and math.isfinite(x) else None
