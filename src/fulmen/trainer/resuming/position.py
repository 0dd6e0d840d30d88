"""Where a fit is, on one rank, in enough detail to go on bit for bit: a checkpoint's `fulmen` entry holds these.

A position has the `Progress`, the listeners that an interrupted hook had yet to reach, the random state, the place in
the data, running metrics and any gradients that were still accumulating.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fulmen._torch import is_dtensor
from fulmen.metrics.store import metric_objects, metric_state
from fulmen.runtime.state import plain_key
from fulmen.trainer.progress import (
    BATCH,
    BATCH_END,
    EPOCH_END,
    EPOCH_START,
    HOOK_OF_PHASE,
    STEP,
    VALIDATION,
    VALIDATION_END,
)
from fulmen.utilities.apply_func import apply_to_collection
from fulmen.utilities.overrides import may_read_argument

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_PLAIN = (Tensor, int, float, str, bool, type(None))


def stored(data: Any) -> Any:
    """A copy on the host that later steps cannot change."""
    return apply_to_collection(data, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))


def is_storable(data: Any) -> bool:
    """Whether this is made of nothing but what a weights-only load reads."""
    if type(data) in (list, tuple, dict):
        return all(map(is_storable, [*data.keys(), *data.values()] if isinstance(data, dict) else data))
    return type(data) in _PLAIN


def settings(trainer: Trainer) -> dict[str, Any]:
    """What hooks may switch during a fit, and a resumed run would not otherwise know."""
    module = trainer.lightning_module
    modes = getattr(trainer.fit_loop.epoch_loop.val_loop, "_modes", None) or [
        (it, it.training) for it in module.modules()
    ]
    training = {id(submodule): mode for submodule, mode in modes}
    return {
        "accumulate": {"": trainer.accumulate_grad_batches},
        "training": {plain_key(name): training.get(id(it)) for name, it in module.named_modules()},
        "requires_grad": {plain_key(name): it.requires_grad for name, it in module.named_parameters()},
    }


def _changed_settings(trainer: Trainer) -> dict[str, Any]:
    now, baseline = settings(trainer), trainer.fit_loop._baseline
    return {
        kind: {name: it for name, it in now[kind].items() if before.get(name, it) != it}
        for kind, before in baseline.items()
    }


def apply_settings(trainer: Trainer, changed: dict[str, Any]) -> None:
    module = trainer.lightning_module
    trainer.accumulate_grad_batches = changed.get("accumulate", {}).get("", trainer.accumulate_grad_batches)
    for kind, parts in (("training", module.named_modules()), ("requires_grad", module.named_parameters())):
        for name, part in parts if changed.get(kind) else ():
            if plain_key(name) in changed[kind]:
                setattr(part, kind, changed[kind][plain_key(name)])


def waiting_listeners(trainer: Trainer) -> list[Any] | None:
    """The listeners that the current phase's hook has yet to reach, or None if it is not running."""
    hook = HOOK_OF_PHASE.get(trainer.progress.phase)
    running = hook is not None and trainer._hooks.turn[0] is not None and not trainer.sanity_checking
    return trainer._hooks.waiting(hook or "") if running else None


def _reads(trainer: Trainer, listeners: list[Any], position: int) -> bool:
    module = trainer.lightning_module
    return any(may_read_argument(it.on_train_batch_end, position + (0 if it is module else 2)) for it in listeners)


def capture(trainer: Trainer, stopping: bool = False) -> dict[str, Any]:
    """This rank's position. With `stopping`, one from which a longer run goes on."""
    fit_loop, module = trainer.fit_loop, trainer.lightning_module
    epoch_loop, feed = fit_loop.epoch_loop, fit_loop._feed
    val_loop, progress = epoch_loop.val_loop, dataclasses.replace(trainer.progress)
    waiting = None if stopping else waiting_listeners(trainer)
    inexact, refetch, outputs = [], False, None
    if progress.phase == STEP:
        progress.batch, progress.total_batches = progress.batch - 1, progress.total_batches - 1
        progress.phase, progress.is_last_batch, refetch = BATCH, False, True
        inexact.append("it was saved in the middle of a training step, which is done again")
    elif progress.phase == BATCH_END and waiting:
        refetch = _reads(trainer, waiting, 1)
        if _reads(trainer, waiting, 0):
            outputs = stored(epoch_loop.outputs)
            if not is_storable(outputs):
                waiting, refetch, outputs = [], False, None
                inexact.append(
                    "`on_train_batch_end` of its last batch is skipped, as the step's outputs are not tensors"
                )
    refetch = refetch and feed is not None and epoch_loop._iterator is None

    before = val_loop.before if progress.phase == VALIDATION else None
    snapshot = before or val_loop.snapshot()
    metrics = metric_objects(module)
    if before is not None:  # the validation is redone, so what it has counted so far must go
        metrics = {name: it for name, it in metrics.items() if it._update_count == before["updates"].get(name)}
    accumulating = not progress.is_last_batch and progress.batch % trainer.accumulate_grad_batches != 0
    within_epoch = progress.phase not in (EPOCH_START, EPOCH_END)
    # In manual optimization, only the user knows whether gradients are being accumulated.
    keeps_gradients = within_epoch and (accumulating or not module.automatic_optimization)
    keeps_gradients = keeps_gradients or epoch_loop.optimization.has_unused_gradients
    gradients = {name: it.grad for name, it in module.named_parameters() if keeps_gradients and it.grad is not None}
    reports, listener = trainer._reports, epoch_loop.listener
    epochs_trained = progress.epoch + (progress.phase == EPOCH_END or (within_epoch and progress.is_last_batch))
    if epoch_loop.store.in_steps and trainer.training:
        reports.publish()
    return {
        "progress": dataclasses.asdict(progress),
        "waiting": waiting and [trainer._hooks.label(it) for it in waiting],
        "inexact": inexact,
        "rng": snapshot["rng"],
        "finished_with_seed": torch.initial_seed() if epochs_trained == trainer.max_epochs else None,
        "data": feed and feed.state_dict(feed.fetched - refetch),
        "data_loaded_at": fit_loop._loaded_at,
        "pass_is_fresh": fit_loop._pass_is_fresh,
        "refetch": refetch,
        "outputs": outputs,
        "gradients": stored(
            {plain_key(name): it.to_local() if is_dtensor(it) else it for name, it in gradients.items()}
        ),
        "settings": _changed_settings(trainer),
        "store": stored(epoch_loop.store.state_dict()),
        "metric_objects": stored({name: metric_state(it) for name, it in metrics.items() if it._update_count}),
        "reports": [stored({key: it for key, it in values.items() if is_storable(it)}) for values in reports.all()],
        "listener": listener and listener.state_dict(),
        "validation": {
            "store": stored(val_loop.store.state_dict()) if progress.phase == VALIDATION_END else [],
            "steps_logged": snapshot["steps_logged"],
            "loaded_at": None if val_loop._combined_loader is None else val_loop._loaded_at,
            "has_run": val_loop._has_run,
            "workers": snapshot["workers"],
        },
    }
