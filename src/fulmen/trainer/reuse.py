"""A callback or a Trainer that is used again with another module, as in a loop over folds."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from fulmen.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

# These are kept apart from the objects, which users pickle and copy. The first goes by `id`, as a callback that is a
# dataclass has no hash.
_latest_module: dict[int, weakref.ref[Any]] = {}
_left_at: weakref.WeakKeyDictionary[Any, tuple[Any, ...]] = weakref.WeakKeyDictionary()


def _meets_another_module(user: object, module: Any) -> bool:
    """Note the module that a callback or Trainer works on now, and tell whether it last worked on another."""
    if (reference := _latest_module.get(id(user))) is None:
        weakref.finalize(user, _latest_module.pop, id(user), None)
    _latest_module[id(user)] = weakref.ref(module)
    if reference is None or (before := reference()) is module:
        return False
    # A later stage may wrap the trained network in a new module.
    return before is None or {*map(id, _trainable(before))}.isdisjoint(map(id, _trainable(module)))


def _trainable(module: Any) -> list[Any]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _place(trainer: Trainer) -> tuple[Any, ...]:
    return trainer.current_epoch, trainer.global_step, trainer.max_epochs, trainer.max_steps


def begin_fit(trainer: Trainer) -> bool:
    """Have callbacks forget another module's fit. Returns whether the Trainer's counters still are that fit's.

    A program that has set the counters or the limits since then has said how far the new module should go.
    """
    for callback in trainer.callbacks:
        if _meets_another_module(callback, trainer.lightning_module):
            callback._start_afresh()
    is_another = _meets_another_module(trainer, trainer.lightning_module)
    return is_another and trainer.global_step > 0 and _left_at.get(trainer) == _place(trainer)


def end_fit(trainer: Trainer) -> None:
    _left_at[trainer] = _place(trainer)


def refuse_used_counters(trainer: Trainer) -> None:
    raise MisconfigurationException(
        f"This Trainer has fitted another module for {trainer.global_step} steps, which would count against this one's"
        " max_epochs and max_steps. Make a new Trainer for each module, or raise `trainer.fit_loop.max_epochs` first."
    )
