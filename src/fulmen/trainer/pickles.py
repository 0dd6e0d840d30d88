"""Opening a Trainer that the first release pickled, when it had no `RunContext` and its loops held more."""

from __future__ import annotations

from typing import Any

from fulmen.dialect import DIALECTS
from fulmen.storage.migrations import upgraded
from fulmen.trainer.context import Options, RunContext
from fulmen.trainer.loops.switches import Switches
from fulmen.trainer.loops.training_data import TrainingData


def upgrade_trainer(trainer: Any) -> None:
    """Move each attribute to the part that holds it today."""
    old = vars(trainer)
    options = Options(
        compile=old.pop("_compile"),
        detect_anomaly=old.pop("_detect_anomaly"),
        use_distributed_sampler=old.pop("_use_distributed_sampler"),
        pad_evaluation=old.pop("_pad_evaluation"),
        replay_data=old.pop("_replay_data"),
        validation_seconds=old.pop("_val_check_time_interval"),
        train_loaders_mode=old.pop("_combine_train_loaders"),
        flags_of_19=old.pop("_legacy_flags"),
    )
    context = old["_context"] = RunContext(trainer, old.pop("_strategy"), options)
    context.dialect, context.progress = DIALECTS[old.pop("dialect").name], old.pop("progress")
    context.ckpt_path = old.pop("_ckpt_path")
    context.strategy._hooks = context.hooks
    context.hooks.module, context.hooks.datamodule = context.strategy.lightning_module, old.pop("_batch_datamodule")
    reports = old.pop("_reports")
    context.reports.replace_values(reports.by_reader())
    for name in ("_hooks", "_store", "_preempted", "is_filler_step", "_told_of_dropped_batches", "_told_of_19"):
        old.pop(name, None)

    _upgrade_fit_loop(trainer.fit_loop, trainer, context)
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.attach(trainer)
        loop.modes_before, loop._at_start = [], None
        loop.has_run, loop._loaded_at = vars(loop).pop("_has_run", False), _loaded_at(vars(loop).get("_loaded_at"))


def _upgrade_fit_loop(loop: Any, trainer: Any, context: RunContext) -> None:
    old = vars(loop)
    loop.data = data = TrainingData(context, old.pop("_data_source"))
    data.combined, data.feed, data.length = old.pop("_combined_loader"), old.pop("_feed"), old.pop("max_batches")
    data.full_length, data.pass_is_fresh = old.pop("_full_length", data.length), old.pop("_pass_is_fresh")
    data.loaded_at = _loaded_at(old.pop("_loaded_at"))
    loop.switches = Switches(context)
    if baseline := old.pop("_baseline"):
        loop.switches.at_start = baseline | {"accumulate_grad_batches": baseline["accumulate"][""]}
    if loop.stopped_at is not None:
        loop.stopped_at = upgraded({"format": 1, "ranks": [loop.stopped_at]})["ranks"][0]
    loop.validates, step = old.pop("_validates"), vars(loop.epoch_loop).pop("optimization")
    loop.attach(trainer)
    loop.epoch_loop.train_step.frequencies = step.frequencies
    loop.epoch_loop.train_step.window.has_manual_gradients = step.has_unused_gradients


def _loaded_at(pair: Any) -> Any:
    return pair and {"epoch": pair[0], "random": pair[1]}
