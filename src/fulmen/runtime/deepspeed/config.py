"""DeepSpeed's configuration, from a file, a dict or the strategy's arguments."""

import copy
import json
import os
from collections.abc import Mapping
from typing import Any

from fulmen.utilities.exceptions import MisconfigurationException, check_choice

_ZERO = """stage contiguous_gradients overlap_comm allgather_partitions reduce_scatter allgather_bucket_size
reduce_bucket_size sub_group_size""".split()  # noqa: SIM905
_ASYNC_IO = ("block_size", "queue_depth", "single_submit", "overlap_events", "thread_count")
_RECOMPUTING = ("partition_activations", "cpu_checkpointing", "contiguous_memory_optimization")
_LOSS_SCALING = ("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale")


def read_config(config: Any) -> dict[str, Any]:
    """A copy of a dict, or the contents of a JSON file."""
    if isinstance(config, Mapping):
        return copy.deepcopy(dict(config))
    if not os.path.isfile(config):
        raise FileNotFoundError(f"DeepSpeedStrategy(config={str(config)!r}) names no file.")
    with open(config, "rb") as file:
        try:
            return json.load(file)
        except ValueError as error:
            raise MisconfigurationException(f"The DeepSpeed config {config} is not JSON: {error}.") from None


def config_from_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {
        "activation_checkpointing": {name: given[name] for name in (*_RECOMPUTING, "synchronize_checkpoint_boundary")},
        "aio": {name: given[name] for name in _ASYNC_IO},
    }
    if not given["zero_optimization"]:
        return config
    check_choice("stage", given["stage"], (0, 1, 2, 3), ValueError)
    if given["offload_parameters"] and given["stage"] != 3:
        raise ValueError(f"offload_parameters=True needs stage=3, not stage={given['stage']}.")
    zero = {name: given[name] for name in _ZERO}
    place = {"nvme_path": given["nvme_path"], "pin_memory": given["pin_memory"]}
    if given["offload_optimizer"]:
        count = given["optimizer_buffer_count"]
        zero["offload_optimizer"] = {"device": given["offload_optimizer_device"], "buffer_count": count, **place}
    if given["offload_parameters"]:
        buffers = {"buffer_count": given["params_buffer_count"], "buffer_size": given["params_buffer_size"]}
        zero["offload_param"] = {"device": given["offload_params_device"], "max_in_cpu": given["max_in_cpu"]}
        zero["offload_param"] |= buffers | place
    return config | {"zero_optimization": zero, "zero_allow_untested_optimizer": given["zero_allow_untested_optimizer"]}


def loss_scaling(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in _LOSS_SCALING}


def configured_precision(config: Mapping[str, Any]) -> str | None:
    """The precision that a configuration turns on, by our name for it."""
    names = {"fp16": "16-mixed", "bf16": "bf16-mixed", "bfloat16": "bf16-mixed"}
    return next((name for key, name in names.items() if config.get(key, {}).get("enabled") is True), None)


def completed(config: Mapping[str, Any], precision: str, scaling: dict[str, Any], batch_size: Any) -> dict[str, Any]:
    """The configuration for an engine, with what DeepSpeed's own defaults would get wrong for us filled in."""
    full = {"gradient_clipping": 0.0, "zero_force_ds_cpu_optimizer": False, **copy.deepcopy(dict(config))}
    if "train_batch_size" not in full:  # DeepSpeed needs one of the two, for its own reports only
        full.setdefault("train_micro_batch_size_per_gpu", batch_size if isinstance(batch_size, int) else 1)
    if configured_precision(full) is None and precision.startswith(("16", "bf16")):
        full |= {"fp16": {"enabled": True, **scaling}} if precision.startswith("16") else {"bf16": {"enabled": True}}
    if full.get("gradient_accumulation_steps", 1) == 1:
        # The engine then adds gradients up until it is stepped, so a window may have any length, and end early.
        full["managed_gradient_accumulation"] = False
        if full.get("zero_optimization", {}).get("stage", 0) < 2 and "zero_optimization" in full:
            full["zero_optimization"]["overlap_comm"] = False  # these stages exchange gradients in the step
    return full
