"""What Lightning offers and we do not. The names import; using one says what to use instead."""

from typing import Any, NoReturn

from fulmen.runtime.precision import Precision
from fulmen.utilities.exceptions import MisconfigurationException

_ALTERNATIVES = {
    "a summary class for DeepSpeed": "ModelSummary",
    "removing DeepSpeed's hooks by hand": "`trainer.strategy.deepspeed_engine.destroy()`",
    "FairScale": "strategy='fsdp', its successor in PyTorch",
    "Colossal-AI": "strategy='fsdp'",
    "Horovod": "strategy='ddp'",
    "Bagua": "strategy='ddp', with a `ddp_comm_hook` to compress gradients",
    "Hivemind": "strategy='ddp'",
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


class TransformerEnginePrecision(Unsupported, Precision):
    """Not supported: use `precision="bf16-mixed"`."""

    product = "Transformer Engine"
