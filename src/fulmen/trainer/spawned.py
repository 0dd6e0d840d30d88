"""Bringing the outcome of a run in spawned processes back to the caller's module and Trainer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fulmen.callbacks import Checkpoint, ModelCheckpoint
from fulmen.runtime import originals
from fulmen.runtime.state import load_plain_state_dict
from fulmen.trainer.context import RunContext
from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.overrides import is_overridden

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def collect(trainer: Trainer, context: RunContext, results: Any) -> dict[str, Any] | None:
    """On every rank, once the run is over. The first rank of each machine returns the outcome to its caller."""
    changed = trainer.state.fn == "fit" or trainer.ckpt_path is not None
    weights = trainer.strategy.lightning_module_state_dict() if changed else None
    thawed = originals.thawed(trainer.lightning_module) if changed else {}
    if trainer.local_rank != 0:
        return None
    record = originals.record_of(trainer.lightning_module)
    savers = [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]
    outcome = {
        "results": results,
        "weights": weights,
        "originals": (record.left_out, record.trained, thawed),
        "reports": context.reports.by_reader(),
        "callbacks": {callback.state_key: callback.state_dict() for callback in trainer.callbacks},
        "folders": {saver.state_key: saver.dirpath for saver in savers},
    }
    position = (context.progress, context.ckpt_path, trainer.state, trainer.should_stop, context.run)
    return {**move_data_to_device(outcome, "cpu"), "position": position, "diverged": context.diverged}


def adopt(trainer: Trainer, context: RunContext, outcome: dict[str, Any] | None) -> Any:
    """In the caller. Returns what the run returned."""
    if outcome is None:  # the first rank ended the program with `sys.exit(0)`
        return None
    module = trainer.lightning_module
    if outcome["weights"] is not None:
        if is_overridden("configure_model", module) and not trainer.strategy.is_sharded:
            module.configure_model()
        left_out, trained, thawed = outcome["originals"]
        originals.rely_on(module, left_out)
        originals.record_of(module).trained |= trained
        originals.keep(module, thawed)  # this module has not been trained, so it still has them
        if trainer.precision == "64-true":
            trainer.precision_plugin.convert_module(module)  # or the weights would be rounded to float32
        # Layers that `setup` made exist only in the other processes.
        load_plain_state_dict(module, outcome["weights"], strict=False)
    context.progress, context.ckpt_path, trainer.state, trainer.should_stop, context.run = outcome["position"]
    context.diverged = outcome["diverged"]
    context.reports.replace_values(outcome["reports"])
    for callback in trainer.callbacks:
        if callback.state_key in outcome["folders"]:
            callback.dirpath = outcome["folders"][callback.state_key]  # type: ignore[attr-defined]
        if state := outcome["callbacks"].get(callback.state_key):
            callback.load_state_dict(state)
    return outcome["results"]


def report_failure(trainer: Trainer, context: RunContext, error: BaseException) -> None:
    """Tell the launching process's callbacks. Its weights are untrained, and must not replace what the ranks saved."""
    context.may_save = False
    try:
        for callback in trainer.callbacks:
            if not isinstance(callback, Checkpoint):
                callback.on_exception(trainer, trainer.lightning_module, error)
    finally:
        context.may_save = True
