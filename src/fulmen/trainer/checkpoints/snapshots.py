"""Checkpoints in host memory, and taking a running fit back to one by the code that resumes."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from torch.nn.parameter import is_lazy

from fulmen.callbacks import Checkpoint, Timer
from fulmen.trainer.checkpoints import restoring, saving
from fulmen.trainer.runs.identity import savers_of
from fulmen.trainer.stopping import preemption
from fulmen.utilities.apply_func import leaves

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


class GoBack(Exception):
    """Raised on all ranks together, to leave the epoch. The fit loop then calls `go_back`."""

    def __init__(self, snapshot: dict[str, Any], reason: dict[str, Any]) -> None:
        super().__init__()
        self.snapshot, self.reason = snapshot, reason


def _host_copy(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Hyperparameters do not change, and may hold what cannot be copied."""
    copies: dict[int, Any] = {id(it): it for key, it in checkpoint.items() if key.endswith("hyper_parameters")}
    for tensor in leaves([it for it in checkpoint.values() if id(it) not in copies]):
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor if is_lazy(tensor) else tensor.detach().to("cpu", copy=True)
    return copy.deepcopy(checkpoint, copies)


def take(trainer: Trainer) -> dict[str, Any]:
    """On all ranks. Savers, timers and the callback that steers the fit must remember what happens afterwards."""
    with trainer.strategy.keeping_shards():
        checkpoint, steering = saving.dump_together(trainer), trainer._context.steered_by
    for callback in trainer.callbacks:
        if isinstance(callback, (Checkpoint, Timer)) or callback is steering:
            checkpoint["callbacks"].pop(callback.state_key, None)
            checkpoint["fulmen"]["callbacks"].pop(callback.state_key, None)
    return _host_copy(checkpoint)


def go_back(trainer: Trainer, request: GoBack) -> None:
    loop, context, parts = trainer.fit_loop, trainer._context, frozenset(restoring.PARTS)
    checkpoint = _host_copy(request.snapshot)  # an optimizer keeps the tensors that it is given
    if context.run is not None and context.run.record.attempts:
        steps = {"from_step": trainer.global_step, "to_step": checkpoint["global_step"]}
        context.run.record.attempts[-1].setdefault("rollbacks", []).append(steps | request.reason)
    context.hooks.leave_all()
    loop.epoch_loop.abandon()
    loop.stopped_at = None
    trainer.lightning_module.zero_grad()
    restoring.restore_modules(trainer, checkpoint, parts)
    restoring.restore_training(trainer, checkpoint, parts)
    assert loop.resuming is not None
    loop.resuming.load_data()
    loop.resuming.enter()

    # The files of the abandoned steps go only once a checkpoint of the run as it now is can take their place.
    abandoned = [(saver, saver.forget_later_files(trainer)) for saver in savers_of(trainer)]
    if any(paths for _, paths in abandoned):
        kept = preemption.save_resume_point(trainer, together=True)
        for saver, paths in abandoned:
            saver.remove_files(trainer, [path for path in paths if path != kept])
