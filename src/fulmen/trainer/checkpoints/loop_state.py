"""A checkpoint's `loops` entry, in the layouts of Lightning 2.x and 1.9."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fulmen.trainer.progress import (
    BATCH,
    BATCH_END,
    EPOCH_END,
    EPOCH_START,
    STEP,
    STEP_STAGES,
    Progress,
    Tallies,
    step_view,
)

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_AUTOMATIC = {False: "epoch_loop.automatic_optimization.", True: "epoch_loop.batch_loop.optimizer_loop."}
_MANUAL = {False: "epoch_loop.manual_optimization.", True: "epoch_loop.batch_loop.manual_loop."}


def _counts(total: int = 0, current: int = 0, stages: tuple[str, ...] = STEP_STAGES) -> dict[str, Any]:
    return {"total": dict.fromkeys(stages, total), "current": dict.fromkeys(stages, current)}


def evaluation_state(loop: Any) -> dict[str, Any]:
    """The record of a validation, test or prediction loop."""
    batches = loop.batch_progress.state_dict()
    if loop.name == "predict":
        del batches["is_last_batch"]
    if not loop.context.dialect.nested_loop_state:
        return {"state_dict": {}, "batch_progress": batches}
    loaders = _counts(*loop.loaders_done)
    return {
        "state_dict": {},
        "dataloader_progress": loaders,
        "epoch_loop.state_dict": {},
        "epoch_loop.batch_progress": batches,
    }


def _optimizer_counts(fit_loop: Any, is_automatic: bool) -> dict[str, Any]:
    context, zero_stages = fit_loop.context, ("ready", "started", "completed")
    if not is_automatic:
        return {"step": _counts(), "zero_grad": _counts(stages=zero_stages)}
    progress, window = context.progress, fit_loop.epoch_loop.train_step.window
    steps, in_step = step_view(progress, context.tallies).state_dict(), progress.phase == STEP
    # The gradients are cleared as a window begins, so once more than there are steps while one is open.
    is_open = not window.begins if in_step else progress.phase != EPOCH_START and window.is_open()
    cleared = _counts(steps["total"]["completed"] + is_open, steps["current"]["completed"] + is_open, zero_stages)
    for counts in steps.values():
        counts["ready"] += in_step and window.ends
    return {"step": steps, "zero_grad": cleared}


def fit_state(fit_loop: Any) -> dict[str, Any]:
    """`fit_loop.state_dict()`."""
    context, epoch_loop = fit_loop.context, fit_loop.epoch_loop
    progress, nested = context.progress, context.dialect.nested_loop_state
    is_automatic = getattr(context.strategy.lightning_module, "automatic_optimization", True)
    own_states = fit_loop.data.feed.own_states() if fit_loop.data.feed is not None and not nested else []
    position = {"optimizer_position": epoch_loop.train_step.position} if nested else {}
    manual_steps = _counts() if is_automatic else _counts(progress.global_step, progress.global_step)  # never reset
    return {
        "state_dict": {"combined_loader": own_states} if own_states else {},
        "epoch_loop.state_dict": {"_batches_that_stepped": progress.logger_step},
        "epoch_loop.batch_progress": epoch_loop.batch_progress.state_dict(),
        "epoch_loop.scheduler_progress": epoch_loop.scheduler_progress.state_dict(),
        **({"epoch_loop.batch_loop.state_dict": {}} if nested else {}),
        f"{_AUTOMATIC[nested]}state_dict": {},
        f"{_AUTOMATIC[nested]}optim_progress": {"optimizer": _optimizer_counts(fit_loop, is_automatic), **position},
        f"{_MANUAL[nested]}state_dict": {},
        f"{_MANUAL[nested]}optim_step_progress": manual_steps,
        **{f"epoch_loop.val_loop.{key}": it for key, it in epoch_loop.val_loop.state_dict().items()},
        "epoch_progress": fit_loop.epoch_progress.state_dict(),
    }


def dump_loops(trainer: Trainer) -> dict[str, Any]:
    """What Lightning needs to resume from our position."""
    return {
        f"{name}_loop": getattr(trainer, f"{name}_loop").state_dict() for name in ("fit", "validate", "test", "predict")
    }


def _ending(state: dict[str, Any], end: str) -> dict[str, Any] | None:
    """The entry that both layouts end with these words."""
    return next((value for key, value in state.items() if key.endswith(end)), None)


def load_evaluation_state(loop: Any, state: dict[str, Any]) -> None:
    """Take the counts. A pass that they were saved in is done again, so it is left out of the total."""
    if (batches := _ending(state, "batch_progress")) is None:
        return
    progress, current = loop.progress, batches["current"]["ready"]
    progress.phase, progress.is_last_batch = BATCH, batches.get("is_last_batch", False)
    is_over = progress.is_last_batch and current == batches["current"]["completed"]
    progress.batch, progress.total_batches = current, max(batches["total"]["ready"] - (0 if is_over else current), 0)
    if (loaders := _ending(state, "dataloader_progress")) is not None:
        loop.loaders_done = (loaders["total"]["completed"], loaders["current"]["completed"])


def load_tallies(fit_loop: Any, state: dict[str, Any]) -> int:
    """Restore the counts that steer nothing. Returns the optimizer steps that the record has."""
    automatic = (_ending(state, ".optim_progress") or {}).get("optimizer", {}).get("step", _counts())
    steps = max(automatic, _ending(state, "optim_step_progress") or _counts(), key=lambda it: it["total"]["completed"])
    schedulers = state.get("epoch_loop.scheduler_progress", _counts())
    total, current = schedulers["total"]["completed"], schedulers["current"]["completed"]
    steps_before = steps["total"]["completed"] - steps["current"]["completed"]
    fit_loop.context.tallies = Tallies(total, total - current, steps_before)
    validation = {key: value for key, value in state.items() if ".val_loop." in key}
    load_evaluation_state(fit_loop.epoch_loop.val_loop, validation)
    return steps["total"]["completed"]


def load_fit_state(fit_loop: Any, state: dict[str, Any]) -> None:
    """Set the counters so that they read as in the record."""
    progress, batches, epochs = (
        fit_loop.progress,
        state["epoch_loop.batch_progress"],
        state["epoch_progress"]["current"],
    )
    current = batches["current"]
    if epochs["ready"] == epochs["processed"] and current["ready"] == current["completed"]:
        progress.phase = EPOCH_END if epochs["processed"] > epochs["completed"] else EPOCH_START
    elif current["ready"] > current["completed"]:
        progress.phase = STEP if current["ready"] > current["processed"] else BATCH_END
    else:
        progress.phase = BATCH
    progress.epoch, progress.global_step = epochs["completed"], load_tallies(fit_loop, state)
    progress.batch, progress.total_batches = current["ready"], batches["total"]["ready"]
    progress.is_last_batch = batches.get("is_last_batch", False)
    progress.logger_step = state.get("epoch_loop.state_dict", {}).get("_batches_that_stepped", progress.global_step)


def settle(progress: Progress, redoes_batch: bool) -> None:
    """After `load_fit_state`: count the interrupted batch as done, or as not begun, and close a finished epoch."""
    if progress.phase == STEP or (progress.phase == BATCH_END and redoes_batch):
        progress.batch, progress.total_batches, progress.phase = progress.batch - 1, progress.total_batches - 1, BATCH
    elif progress.phase == EPOCH_END or (progress.phase != EPOCH_START and progress.is_last_batch and not redoes_batch):
        progress.epoch, progress.batch, progress.is_last_batch, progress.phase = (
            progress.epoch + 1,
            0,
            False,
            EPOCH_START,
        )
    elif progress.phase == BATCH_END:
        progress.phase = BATCH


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
