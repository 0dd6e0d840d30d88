"""Finding the largest batch that fits in memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fulmen.core.callback import Callback
from fulmen.utilities.exceptions import MisconfigurationException, TunerExit, check_choice
from fulmen.utilities.memory import garbage_collection_cuda, is_oom_error
from fulmen.utilities.parsing import lightning_getattr, lightning_hasattr, set_tuned_value
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule
    from fulmen.trainer.trainer import Trainer


class _DatasetSize(Callback):
    """Notes how many samples the running loaders hold."""

    samples = float("inf")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note(trainer.train_dataloader)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self._note(trainer.val_dataloaders)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note(trainer.test_dataloaders)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note(trainer.predict_dataloaders)

    def _note(self, loaders: Any) -> None:
        self.samples = _most_samples(loaders)


def _most_samples(loaders: Any) -> float:
    loaders = getattr(loaders, "flattened", loaders)
    if isinstance(loaders, dict | list | tuple):
        return max(map(_most_samples, loaders.values() if isinstance(loaders, dict) else loaders), default=float("inf"))
    try:
        return len(loaders.dataset)
    except (AttributeError, TypeError, NotImplementedError):
        return float("inf")


class BatchSizeFinder(Callback):
    """Doubles `batch_arg_name` from `init_val` until memory runs out, the data is used up or `max_val` is reached.

    "binsearch" then bisects, and takes `margin` off the result. The trials are undone, and the size is stored in
    the module or data module and in `optimal_batch_size`.
    """

    SUPPORTED_MODES = ("power", "binsearch")

    def __init__(
        self,
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
    ) -> None:
        check_choice("mode", mode.lower(), self.SUPPORTED_MODES, ValueError)
        if not 0 <= margin < 1:
            raise ValueError(f"`margin` is a share of the size, from 0 to below 1, not {margin}.")
        if min(steps_per_trial, init_val, max_trials + 1, max_val) < 1:
            raise ValueError(
                "`steps_per_trial`, `init_val` and `max_val` must be 1 or more, and `max_trials` 0 or more."
            )
        self.optimal_batch_size: int | None = init_val
        self._mode = mode.lower()
        self._steps_per_trial = steps_per_trial
        self._init_val = init_val
        self._max_trials = max_trials
        self._batch_arg_name = batch_arg_name
        self._margin = margin
        self._max_val = max_val
        self._early_exit = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str | None = None) -> None:
        if trainer.world_size > 1:
            raise MisconfigurationException("Search for the batch size on one device, then train on many.")
        if not trainer._data_comes_from_hook:
            raise MisconfigurationException(
                "A loader passed to the Trainer has a fixed batch size. Build it in the module's or data module's"
                f" dataloader hook, from `self.{self._batch_arg_name}`."
            )
        if not lightning_hasattr(pl_module, self._batch_arg_name):
            raise MisconfigurationException(
                f"No {self._batch_arg_name!r} in the module, the data module or their hparams: set `batch_arg_name`."
            )

    def scale_batch_size(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Run the search now."""
        if trainer.fast_dev_run:
            rank_zero_warn("No batch size is searched for under `fast_dev_run`.")
            self.optimal_batch_size = None
        else:
            size, data = lightning_getattr(pl_module, self._batch_arg_name), _DatasetSize()
            with trainer._trials(data, changes_data=True) as run_trial:
                try:
                    size = self.optimal_batch_size = self._search(trainer, run_trial, data)
                finally:
                    set_tuned_value(pl_module, self._batch_arg_name, size)
            rank_zero_info(f"`{self._batch_arg_name}` is now {size}.")
        if self._early_exit:
            if trainer.state.fn == "fit":  # so that `trainer.train_dataloader` shows the new size
                trainer.fit_loop.setup_data(iterate=False)
            raise TunerExit

    def _search(self, trainer: Trainer, run_trial: Callable[[int], None], data: _DatasetSize) -> int:
        modern = trainer.dialect.batch_size_margin
        fits, fails, size = 0, None, min(self._init_val, self._max_val)
        if not self._max_trials:
            return size
        for _ in range(self._max_trials + (not modern)):
            if self._fits(trainer, run_trial, size):
                fits = size
            else:
                fails = size
            if fails is None and fits < min(data.samples, self._max_val):
                size = int(min(2 * fits, self._max_val, float("inf") if modern else data.samples))
            elif fails is not None and fails - fits > 1 and (not fits or self._mode == "binsearch"):
                size = (fits + fails) // 2
            else:
                break
        if not fits:
            raise ValueError(f"Even `{self._batch_arg_name}={fails}` runs out of memory.")
        return max(int(fits * (1 - self._margin)), 1) if self._mode == "binsearch" and modern else fits

    def _fits(self, trainer: Trainer, run_trial: Callable[[int], None], size: int) -> bool:
        set_tuned_value(trainer.lightning_module, self._batch_arg_name, size)
        try:
            run_trial(self._steps_per_trial)
            fits = True
        except RuntimeError as error:
            if not is_oom_error(error):
                raise
            fits = False
        if not fits:  # only here has the traceback let go of the failed step's tensors
            garbage_collection_cuda()
        rank_zero_info(f"Batch size {size} {'fits' if fits else 'runs out of memory'}.")
        return fits

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.scale_batch_size(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self.scale_batch_size(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.scale_batch_size(trainer, pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.scale_batch_size(trainer, pl_module)
