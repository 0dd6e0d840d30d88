"""What modules, optimizers, strategies and callbacks ask of their Trainer, so that none of them knows its loops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from fulmen.trainer.checkpoints import snapshots
from fulmen.trainer.loops.base import view_of
from fulmen.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    from torch import Tensor

    from fulmen.core.optimizer import LightningOptimizer, LRSchedulerConfig
    from fulmen.trainer.context import RunContext
    from fulmen.trainer.loops.evaluation import EvaluationLoop
    from fulmen.trainer.loops.fit import FitLoop
    from fulmen.trainer.progress import Progress
    from fulmen.trainer.states import TrainerState
    from fulmen.trainer.step.update import TrainStep


class TrainerServices:
    """These are for fulmen's own parts, and not for programs."""

    _context: RunContext
    _fit_loop: FitLoop
    state: TrainerState
    validate_loop: EvaluationLoop
    test_loop: EvaluationLoop
    _train_step: TrainStep = view_of("_fit_loop.epoch_loop.train_step")
    _frozen_base: Mapping[str, Any] | None = None

    @contextlib.contextmanager
    def _leaving_out(self, frozen_base: Mapping[str, Any] | None) -> Iterator[None]:
        """Within this block, `save_checkpoint` leaves out the frozen weights that still have these fingerprints."""
        self._frozen_base = frozen_base
        try:
            yield
        finally:
            self._frozen_base = None

    def _connect(self, module: Any) -> None:
        self._context.connect(module)

    def _build_optimizers(self) -> tuple[list[Any], list[LRSchedulerConfig]]:
        return self._train_step.build_optimizers()

    def _wrapped_optimizers(self) -> list[LightningOptimizer]:
        return self._train_step.wrapped()

    def _manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._train_step.manual_backward(loss, *args, **kwargs)

    def _step_optimizer(self, optimizer: Any, closure: Any, **kwargs: Any) -> Any:
        return self._train_step.apply(optimizer, closure, **kwargs)

    def _steer(self, callback: Any, leaves_out_next: Callable[[], bool]) -> None:
        """Until the fit ends, ask this callback before each batch. It sees to values that are not finite."""
        if self._context.strategy.holds_gradients:
            raise MisconfigurationException(
                f"{type(callback).__name__} does not work with {type(self._context.strategy).__name__}, whose state"
                " cannot be put back during a fit. Use strategy='ddp' or 'fsdp'."
            )
        self._context.steered_by, self._context.leaves_out_next = callback, leaves_out_next

    def _snapshot(self) -> dict[str, Any]:
        """Between two batches, on all ranks."""
        return snapshots.take(self._fit_loop.trainer)

    def _go_back(self, snapshot: dict[str, Any], reason: dict[str, Any]) -> NoReturn:
        raise snapshots.GoBack(snapshot, reason)

    def _evaluation_progress(self, stage: str) -> Progress:
        """The counters of "test", or of "validate", which within a fit are those of its validation."""
        if stage == "test":
            return self.test_loop.progress
        return (self._fit_loop.epoch_loop.val_loop if self.state.fn == "fit" else self.validate_loop).progress
