"""Strategies, and the registry of their names."""

from typing import TYPE_CHECKING

from fulmen.names.paths import names_of_lightning
from fulmen.runtime.deepspeed.strategy import DeepSpeedStrategy
from fulmen.runtime.resolve import StrategyRegistry
from fulmen.runtime.strategies.base import SingleDeviceStrategy, Strategy
from fulmen.runtime.strategies.ddp import DDPSpawnStrategy, DDPStrategy
from fulmen.runtime.strategies.dp import DataParallelStrategy
from fulmen.runtime.strategies.fsdp import FSDPStrategy
from fulmen.runtime.strategies.model_parallel import ModelParallelStrategy
from fulmen.runtime.strategies.parallel import ParallelStrategy
from fulmen.runtime.xla.base import SingleDeviceXLAStrategy, SingleTPUStrategy
from fulmen.runtime.xla.replicas import TPUSpawnStrategy, XLAStrategy
from fulmen.runtime.xla.spmd import XLAFSDPStrategy, XLASPMDStrategy

STRATEGY_REGISTRY = StrategyRegistry

__all__ = [
    "STRATEGY_REGISTRY",
    "DDPSpawnStrategy",
    "DDPStrategy",
    "DataParallelStrategy",
    "DeepSpeedStrategy",
    "FSDPStrategy",
    "ModelParallelStrategy",
    "ParallelStrategy",
    "SingleDeviceStrategy",
    "SingleDeviceXLAStrategy",
    "SingleTPUStrategy",
    "Strategy",
    "StrategyRegistry",
    "TPUSpawnStrategy",
    "XLAFSDPStrategy",
    "XLASPMDStrategy",
    "XLAStrategy",
]


if not TYPE_CHECKING:
    __getattr__ = names_of_lightning(__name__)
