"""Lightning's classes for products that fulmen does not support. They import, and refuse to be built."""

from fulmen.runtime.unsupported import Unsupported

_CLASSES_OF_PRODUCT = {
    "Apex": "ApexMixedPrecisionPlugin",
    "Bagua": "BaguaEnvironment BaguaStrategy",
    "Colossal-AI": "ColossalAIPrecisionPlugin ColossalAIStrategy",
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
