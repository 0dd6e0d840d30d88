"""Bringing a pickled Trainer's state to today's format, which `trainer.pickling` writes.

The first two releases pickled every inner part. Such a part is read here only as a bag of attributes.
"""

import dataclasses
from typing import Any

from fulmen.storage import migrations

FORMAT = 1

_LOOPS = {"validate": "validate_loop", "test": "test_loop", "predict": "predict_loop"}
_OPTIONS_OF_FIRST_RELEASE = {
    "compile": "_compile",
    "detect_anomaly": "_detect_anomaly",
    "use_distributed_sampler": "_use_distributed_sampler",
    "pad_evaluation": "_pad_evaluation",
    "replay_data": "_replay_data",
    "validation_seconds": "_val_check_time_interval",
    "train_loaders_mode": "_combine_train_loaders",
    "flags_of_19": "_legacy_flags",
}


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    if "attributes" in state and "format" in state:
        if state["format"] > FORMAT:
            raise ValueError("This Trainer was pickled by a later release of fulmen. Upgrade fulmen to load it.")
        return state
    old = dict(state)
    loops = {fn: old[name] for fn, name in _LOOPS.items()} | {"fit": old["_fit_loop"].epoch_loop.val_loop}
    own = _from_second_release(old) if "_context" in old else _from_first_release(old, list(loops.values()))
    if (stopped_at := old["_fit_loop"].stopped_at) is not None:
        position = {"format": 1 + ("_context" in state), "ranks": [stopped_at]}
        old["_fit_loop"].stopped_at = migrations.upgraded(position)["ranks"][0]
    reports = vars(own["reports"])
    return own | {
        "format": FORMAT,
        "attributes": old,
        "dialect": own["dialect"].name,
        "dialect_changes": {},
        "module": own["strategy"].lightning_module,
        "progress": dataclasses.asdict(own["progress"]),
        "reports": {
            "callbacks": reports["for_callbacks"],
            "progress_bar": reports["for_bar"],
            "loggers": reports["logged"],
        },
        "sources": {fn: loop._data_source.instance for fn, loop in loops.items()},
        "batches": {fn: dataclasses.asdict(loop._progress) for fn, loop in loops.items()},
    }


def _from_second_release(old: dict[str, Any]) -> dict[str, Any]:
    context, loop = old.pop("_context"), old["_fit_loop"]
    return {name: getattr(context, name) for name in ("dialect", "strategy", "progress", "reports")} | {
        "options": vars(context.options),
        "datamodule": context.hooks.datamodule,
        "tallies": vars(context.tallies),
        "context": {name: getattr(context, name) for name in ("ckpt_path", "micro_batch_size", "notices")},
        "train_source": loop.data.source.instance,
        "data": {name: getattr(loop.data, name) for name in ("combined", "length", "full_length")},
        "frequencies": loop.epoch_loop.train_step.frequencies,
    }


def _from_first_release(old: dict[str, Any], inference_loops: list[Any]) -> dict[str, Any]:
    loop = vars(old["_fit_loop"])
    for name in ("_hooks", "_store", "_preempted", "is_filler_step", "_told_of_dropped_batches", "_told_of_19"):
        old.pop(name, None)
    for name in ("_feed", "_full_length", "_pass_is_fresh", "_loaded_at", "_baseline", "_validates"):
        loop.pop(name, None)
    for inference in inference_loops:
        inference.has_run, inference._loaded_at = vars(inference).pop("_has_run", False), None
    return {
        "options": {name: old.pop(key) for name, key in _OPTIONS_OF_FIRST_RELEASE.items()},
        "dialect": old.pop("dialect"),
        "strategy": old.pop("_strategy"),
        "datamodule": old.pop("_batch_datamodule"),
        "progress": old.pop("progress"),
        "tallies": {},
        "reports": old.pop("_reports"),
        "context": {"ckpt_path": old.pop("_ckpt_path")},
        "train_source": loop.pop("_data_source").instance,
        "data": {"combined": loop.pop("_combined_loader")}
        | dict.fromkeys(("length", "full_length"), loop.pop("max_batches")),
        "frequencies": vars(loop["epoch_loop"]).pop("optimization").frequencies,
    }
