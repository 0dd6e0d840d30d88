"""What can be passed in `plugins`: precision, checkpoint storage, cluster environments and layer syncing."""

from typing import TYPE_CHECKING

from fulmen.names.paths import names_of_lightning
from fulmen.runtime.deepspeed.precision import DeepSpeedPrecision
from fulmen.runtime.environments import (
    ClusterEnvironment,
    KubeflowEnvironment,
    LightningEnvironment,
    LSFEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from fulmen.runtime.layer_sync import LayerSync, TorchSyncBatchNorm
from fulmen.runtime.precision import DoublePrecision, FSDPPrecision, HalfPrecision, MixedPrecision, Precision
from fulmen.runtime.quantised import BitsandbytesPrecision
from fulmen.runtime.unsupported import TransformerEnginePrecision
from fulmen.runtime.xla.plugins import XLABf16Precision, XLACheckpointIO, XLAEnvironment, XLAPrecision
from fulmen.storage.checkpoint_io import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

__all__ = [
    "AsyncCheckpointIO",
    "BitsandbytesPrecision",
    "CheckpointIO",
    "ClusterEnvironment",
    "DeepSpeedPrecision",
    "DoublePrecision",
    "FSDPPrecision",
    "HalfPrecision",
    "KubeflowEnvironment",
    "LSFEnvironment",
    "LayerSync",
    "LightningEnvironment",
    "MPIEnvironment",
    "MixedPrecision",
    "Precision",
    "SLURMEnvironment",
    "TorchCheckpointIO",
    "TorchElasticEnvironment",
    "TorchSyncBatchNorm",
    "TransformerEnginePrecision",
    "XLABf16Precision",
    "XLACheckpointIO",
    "XLAEnvironment",
    "XLAPrecision",
]


if not TYPE_CHECKING:
    __getattr__ = names_of_lightning(__name__)
