"""What Lightning offers and we do not. The names import; using one says what to use instead."""

from typing import Any, NoReturn

from fulmen.runtime.precision import Precision
from fulmen.runtime.strategies.base import Strategy
from fulmen.utilities.exceptions import MisconfigurationException

_ALTERNATIVES = {
    "DeepSpeed": "strategy='fsdp', which also shards parameters, gradients and optimizer state",
    "FairScale": "strategy='fsdp', its successor in PyTorch",
    "Colossal-AI": "strategy='fsdp'",
    "Horovod": "strategy='ddp'",
    "Bagua": "strategy='ddp', with a `ddp_comm_hook` to compress gradients",
    "Hivemind": "strategy='ddp'",
    "bitsandbytes": "precision='bf16-true', or quantise the module yourself before training",
    "Transformer Engine": "precision='bf16-mixed', or torchao's float8 layers",
    "Apex": "precision='16-mixed', which is PyTorch's own mixed precision",
    "Neptune": "WandbLogger, MLFlowLogger or CometLogger",
    "Lightning AI's logger": "WandbLogger, MLFlowLogger or CometLogger",
    "quantization-aware training as a callback": "torchao",
    "IPU": "accelerator='cuda' or 'tpu'",
    "HPU": "accelerator='cuda', or register an Accelerator for the device",
}

# How the strategy and accelerator names of each product begin.
UNSUPPORTED_NAMES = {
    "deepspeed": "DeepSpeed",
    "ddp_sharded": "FairScale",
    "ddp_fully_sharded": "FairScale",
    "colossalai": "Colossal-AI",
    "horovod": "Horovod",
    "bagua": "Bagua",
    "ipu": "IPU",
    "hpu": "HPU",
}


class UnsupportedError(MisconfigurationException, NotImplementedError):
    """The program asks for an integration that fulmen does not have."""


def refuse(product: str) -> NoReturn:
    """Raise the error for one of the products above."""
    raise UnsupportedError(f"fulmen does not support {product}. Use {_ALTERNATIVES[product]}.")


class Unsupported:
    """A base for classes that exist so that imports and `isinstance` checks work."""

    product = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse(self.product)


class DeepSpeedStrategy(Unsupported, Strategy):
    """Not supported: use `FSDPStrategy`."""

    product = "DeepSpeed"


class DeepSpeedPrecision(Unsupported, Precision):
    """Not supported: use `FSDPStrategy` with the `precision` flag."""

    product = "DeepSpeed"


class BitsandbytesPrecision(Unsupported, Precision):
    """Not supported: use `precision="bf16-true"`."""

    product = "bitsandbytes"


class TransformerEnginePrecision(Unsupported, Precision):
    """Not supported: use `precision="bf16-mixed"`."""

    product = "Transformer Engine"
