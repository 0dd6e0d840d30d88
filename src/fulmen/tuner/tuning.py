"""The searches as calls of their own, apart from any fit."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from fulmen.callbacks.batch_size_finder import BatchSizeFinder
from fulmen.callbacks.lr_finder import UPDATES_BY_DEFAULT, LearningRateFinder, LRFinderResult
from fulmen.core.datamodule import LightningDataModule
from fulmen.core.module import LightningModule
from fulmen.utilities.exceptions import BadValueError, MisconfigurationException, check_choice
from fulmen.utilities.seed import isolate_rng

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_METHODS = ("fit", "validate", "test", "predict")


class Tuner:
    """Runs a search with a Trainer's settings, and leaves the model and the Trainer as they were."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def lr_find(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
        method: str = "fit",
        min_lr: float = 1e-8,
        max_lr: float = 1,
        num_training: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = UPDATES_BY_DEFAULT,
        attr_name: str = "",
    ) -> LRFinderResult | None:
        """Run `LearningRateFinder`'s range test. `update_attr` is on by default, except in the 1.9 dialect."""
        check_choice("method", method, ("fit",))
        finder = LearningRateFinder(min_lr, max_lr, num_training, mode, early_stop_threshold, update_attr, attr_name)
        self._run(finder, method, model, train_dataloaders, val_dataloaders, dataloaders, datamodule)
        return finder.optimal_lr

    def scale_batch_size(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
        method: str = "fit",
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
    ) -> int | None:
        """Run `BatchSizeFinder`'s search for the Trainer's `method`, and return the size that it stored."""
        check_choice("method", method, _METHODS, ValueError)
        finder = BatchSizeFinder(mode, steps_per_trial, init_val, max_trials, batch_arg_name, margin, max_val)
        self._run(finder, method, model, train_dataloaders, val_dataloaders, dataloaders, datamodule)
        return finder.optimal_batch_size

    def _run(self, finder: Any, method: str, model: Any, train: Any, val: Any, other: Any, datamodule: Any) -> None:
        trainer, fitting = self._trainer, method == "fit"
        if any(loaders is not None for loaders in ([other] if fitting else [train, val])):
            right = "`train_dataloaders` and `val_dataloaders`" if fitting else "`dataloaders`"
            raise MisconfigurationException(f"With `method={method!r}`, pass the data as {right}.")
        if any(isinstance(callback, type(finder)) for callback in trainer.callbacks):
            raise BadValueError(f"The Trainer has a {type(finder).__name__} already: use that or the Tuner, not both.")
        if getattr(trainer.strategy.launcher, "returns_results", False):
            raise MisconfigurationException(
                "A search in spawned or forked processes cannot hand its result back. Tune on one device or with"
                f" `strategy='ddp'`, or add a {type(finder).__name__} to the Trainer's callbacks."
            )
        finder._early_exit = True
        trainer.callbacks = [finder, *trainer.callbacks]
        modes = {} if fitting else {module: module.training for module in model.modules()}
        try:
            # An evaluation has opened its data and switched modes by the time the search starts.
            with contextlib.nullcontext() if fitting else isolate_rng():
                getattr(trainer, method)(model, *([train, val] if fitting else [other]), datamodule=datamodule)
        finally:
            for module, training in modes.items():
                module.training = training
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not finder]
