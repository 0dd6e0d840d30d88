"""Lightning's classes for products that fulmen does not support. They import, and refuse to be built."""

from typing import Any, NoReturn

from fulmen.runtime.unsupported import Unsupported, refuse

_CLASSES_OF_PRODUCT = {
    "Apex": "ApexMixedPrecisionPlugin",
    "Bagua": "BaguaEnvironment BaguaStrategy",
    "Colossal-AI": "ColossalAIPrecisionPlugin ColossalAIStrategy",
    "DeepSpeed": "DeepSpeedLayerSummary DeepSpeedSummary",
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


def refuse_deepspeed(*args: Any, **kwargs: Any) -> NoReturn:
    """Stands in for each of the DeepSpeed functions, which packages import whether or not they use them."""
    refuse("DeepSpeed")


def refuse_first_fsdp(*args: Any, **kwargs: Any) -> NoReturn:
    """Stands in for Lightning's helpers around `FullyShardedDataParallel`, which our `FSDPStrategy` does not use."""
    raise NotImplementedError("fulmen shards with `fully_shard`. Use `FSDPStrategy`'s own arguments and state dicts.")
