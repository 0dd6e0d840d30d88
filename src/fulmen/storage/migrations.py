"""Bringing a checkpoint's `fulmen` entry from an earlier format to today's. docs/formats.md describes today's.

Each function takes one format to the next and spells out both, so that it stays right however the code changes.
"""

from collections.abc import Callable
from typing import Any

FORMAT_VERSION = 2

_LOG_OPTIONS_IN_1 = """prog_bar logger on_step on_epoch reduce_fx enable_graph sync_dist sync_dist_group
add_dataloader_idx rank_zero_only""".split()  # noqa: SIM905


def _logged_to_2(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    kept = ("hook", "name", "field", "loader_idx", "dtype", "latest", "total", "weight", "metric_attribute")
    return [
        {key: entry[key] for key in kept} | {"options": dict(zip(_LOG_OPTIONS_IN_1, entry["options"], strict=True))}
        for entry in entries
    ]


def _loaded_at_to_2(pair: Any) -> dict[str, Any] | None:
    return pair and {"epoch": pair[0], "random": pair[1]}


def _metric_object_to_2(state: dict[str, Any]) -> dict[str, Any]:
    values = dict(state)
    return {"updates": values.pop("_update_count"), "values": values}


def _position_to_2(old: dict[str, Any]) -> dict[str, Any]:
    settings, validation = old["settings"], old["validation"]
    return {
        "progress": old["progress"],
        "waiting": old["waiting"],
        "inexact": old["inexact"],
        "random": old["rng"],
        "finished_with_seed": old["finished_with_seed"],
        "data": old["data"]
        and {
            "feed": old["data"],
            "loaded_at": _loaded_at_to_2(old["data_loaded_at"]),
            "pass_is_fresh": old["pass_is_fresh"],
            "refetch": old["refetch"],
        },
        "epoch": {
            "outputs": old["outputs"],
            "outputs_are_lost": False,
            "logged": _logged_to_2(old["store"]),
            "collected": old["listener"],
        },
        "gradients": old["gradients"],
        "loss_weights": None,
        "micro_batch_size": None,
        "switches": {
            "accumulate_grad_batches": settings.get("accumulate", {}).get(""),
            "training": settings.get("training", {}),
            "requires_grad": settings.get("requires_grad", {}),
        },
        "metric_objects": {name: _metric_object_to_2(it) for name, it in old["metric_objects"].items()},
        "reports": dict(zip(("callbacks", "progress_bar", "loggers"), old["reports"], strict=True)),
        "validation": {
            "logged": _logged_to_2(validation["store"]),
            "steps_logged": validation["steps_logged"],
            "loaded_at": _loaded_at_to_2(validation["loaded_at"]),
            "has_run": validation["has_run"],
            "workers": validation["workers"],
        },
    }


def _callback_to_2(old: Any) -> dict[str, Any]:
    if isinstance(old, dict):  # ModelCheckpoint's
        return {
            "folder": old["dirpath"],
            "step_saved": old["_last_global_step_saved"],
            "path_saved": old["_last_checkpoint_saved"],
            "path_displaced": old["_displaced"],
            "current_score": old["current_score"],
            "waits_for_validation": old["_defer_save_until_validation"],
        }
    return {"stopped_under": old and dict(zip(("patience", "max_epochs", "max_steps"), old, strict=True))}


def _to_2(old: dict[str, Any]) -> dict[str, Any]:
    positions = {key: [_position_to_2(it) for it in old[key]] for key in ("ranks", "stopped_at") if key in old}
    callbacks = {key: _callback_to_2(state) for key, state in old.get("callbacks", {}).items()}
    return old | positions | {"format": 2, "callbacks": callbacks}


_TO_NEXT: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _to_2}


def upgraded(extras: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's `fulmen` entry in today's format. The given one is left as it is."""
    while extras.get("format") in _TO_NEXT:
        extras = _TO_NEXT[extras["format"]](extras)
    return extras
