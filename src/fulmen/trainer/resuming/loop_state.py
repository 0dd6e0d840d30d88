"""A checkpoint's `loops` entry, in the layouts of Lightning 2.x and 1.9."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fulmen.trainer.progress import BATCH, EPOCH_END, EPOCH_START, STAGES, Progress, ProgressView

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_AUTOMATIC = {False: "epoch_loop.automatic_optimization.", True: "epoch_loop.batch_loop.optimizer_loop."}
_MANUAL = {False: "epoch_loop.manual_optimization.", True: "epoch_loop.batch_loop.manual_loop."}


def _counts(count: int, stages: tuple[str, ...] = ("ready", "completed")) -> dict[str, Any]:
    return {"total": dict.fromkeys(stages, count), "current": dict.fromkeys(stages, count)}


def _batches(progress: Progress) -> dict[str, Any]:
    return ProgressView(progress, "batch", "total_batches").state_dict() | {"is_last_batch": progress.is_last_batch}


def _evaluation(progress: Progress, nested: bool, prefix: str = "") -> dict[str, Any]:
    # An evaluation is never resumed part-way, so only its total is told.
    state = {"state_dict": {}, "batch_progress": _batches(Progress(total_batches=progress.total_batches))}
    if nested:
        state = {f"epoch_loop.{key}": it for key, it in state.items()} | {
            "state_dict": {},
            "dataloader_progress": _counts(0),
        }
    return {prefix + key: value for key, value in state.items()}


def dump_loops(trainer: Trainer) -> dict[str, Any]:
    """What Lightning needs to resume from our position."""
    progress, nested, fit_loop = trainer.progress, trainer.dialect.nested_loop_state, trainer.fit_loop
    automatic_steps = progress.global_step if trainer.lightning_module.automatic_optimization else 0
    optimizer = {"step": _counts(automatic_steps), "zero_grad": _counts(automatic_steps, (*STAGES[:2], "completed"))}
    own_states = fit_loop.data.feed.own_states() if fit_loop.data.feed is not None and not nested else []
    fit = {
        "state_dict": {"combined_loader": own_states} if own_states else {},
        "epoch_loop.state_dict": {"_batches_that_stepped": progress.logger_step},
        "epoch_loop.batch_progress": _batches(progress),
        "epoch_loop.scheduler_progress": _counts(0),
        **({"epoch_loop.batch_loop.state_dict": {}} if nested else {}),
        f"{_AUTOMATIC[nested]}state_dict": {},
        f"{_AUTOMATIC[nested]}optim_progress": {"optimizer": optimizer} | ({"optimizer_position": 0} if nested else {}),
        f"{_MANUAL[nested]}state_dict": {},
        f"{_MANUAL[nested]}optim_step_progress": _counts(progress.global_step - automatic_steps),
        **_evaluation(fit_loop.epoch_loop.val_loop.progress, nested, "epoch_loop.val_loop."),
        "epoch_progress": fit_loop.epoch_progress.state_dict(),
    }
    predict = _evaluation(trainer.predict_loop.progress, nested)
    predict["epoch_loop.batch_progress" if nested else "batch_progress"].pop("is_last_batch")
    return {
        "fit_loop": fit,
        "validate_loop": _evaluation(trainer.validate_loop.progress, nested),
        "test_loop": _evaluation(trainer.test_loop.progress, nested),
        "predict_loop": predict,
    }


def read_progress(checkpoint: dict[str, Any], trainer: Trainer) -> Progress:
    """The position from which Lightning would go on, in a checkpoint that has only its record."""
    global_step = checkpoint.get("global_step", 0)
    fit = (checkpoint.get("loops") or {}).get("fit_loop")
    if not fit:
        return Progress(epoch=checkpoint.get("epoch", 0), global_step=global_step, logger_step=global_step)
    batches, epochs = fit["epoch_loop.batch_progress"], fit["epoch_progress"]["current"]
    progress = Progress(
        epoch=epochs["completed"],
        batch=batches["current"]["processed"],
        total_batches=batches["total"]["processed"],
        global_step=global_step,
        logger_step=fit.get("epoch_loop.state_dict", {}).get("_batches_that_stepped", global_step),
        is_last_batch=batches.get("is_last_batch", False),
        phase=BATCH,
    )
    if epochs["ready"] == epochs["processed"]:  # saved at an epoch's end, or later
        was_cut_short = progress.batch and not progress.is_last_batch
        if not was_cut_short or trainer.fit_loop.max_steps == -1:
            progress.phase = EPOCH_END if epochs["processed"] > epochs["completed"] else EPOCH_START
        return progress
    redoes_batch, in_end_hooks = trainer.dialect.nested_loop_state, progress.batch > batches["current"]["completed"]
    progress.logger_step += not (redoes_batch and progress.is_last_batch)
    if in_end_hooks and redoes_batch and not progress.is_last_batch:
        progress.batch, progress.total_batches = progress.batch - 1, progress.total_batches - 1
    elif in_end_hooks and progress.is_last_batch and not redoes_batch:
        progress.phase, progress.is_last_batch = EPOCH_END, False  # straight on to the next epoch
    return progress
