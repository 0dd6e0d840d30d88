"""Lightning's classes for products that fulmen does not support. They import, and refuse to be built."""

from typing import Any, NoReturn

from fulmen.runtime.unsupported import Unsupported, refuse

_CLASSES_OF_PRODUCT = {
    "Apex": "ApexMixedPrecisionPlugin",
    "Bagua": "BaguaEnvironment BaguaStrategy",
    "Colossal-AI": "ColossalAIPrecisionPlugin ColossalAIStrategy",
    "a summary class for DeepSpeed": "DeepSpeedLayerSummary DeepSpeedSummary",
    "FairScale": "DDPFullyShardedStrategy DDPShardedStrategy DDPSpawnShardedStrategy"
    " FullyShardedNativeMixedPrecisionPlugin ShardedNativeMixedPrecisionPlugin",
    "HPU": "HPUAccelerator HPUCheckpointIO HPUParallelStrategy HPUPrecisionPlugin SingleHPUStrategy",
    "Hivemind": "HivemindStrategy",
    "Horovod": "HorovodStrategy",
    "IPU": "IPUAccelerator IPUPrecisionPlugin IPUStrategy",
    "Lightning AI's logger": "LitLogger",
    "Neptune": "NeptuneLogger",
    "quantization-aware training as a callback": "QuantizationAwareTraining",
}

globals().update(
    (name, type(name, (Unsupported,), {"product": product, "__module__": __name__}))
    for product, names in _CLASSES_OF_PRODUCT.items()
    for name in names.split()
)


def refuse_first_fsdp(*args: Any, **kwargs: Any) -> NoReturn:
    """Stands in for Lightning's helpers around `FullyShardedDataParallel`, which our `FSDPStrategy` does not use."""
    raise NotImplementedError("fulmen shards with `fully_shard`. Use `FSDPStrategy`'s own arguments and state dicts.")


def deepspeed_param_size(p: Any) -> int:
    """The elements of a parameter that ZeRO stage 3 may have sharded."""
    return getattr(p, "ds_numel", p.numel())


def remove_module_hooks(model: Any) -> NoReturn:
    """Packages import this whether or not they use it."""
    refuse("removing DeepSpeed's hooks by hand")
