"""A command line and config files for any module and data module, built from their signatures by jsonargparse."""

from fulmen.cli.command_line import LightningCLI
from fulmen.cli.instantiate import (
    LRSchedulerCallable,
    LRSchedulerType,
    LRSchedulerTypeTuple,
    LRSchedulerTypeUnion,
    OptimizerCallable,
    ReduceLROnPlateau,
    instantiate_class,
)
from fulmen.cli.parser import ArgsType, LightningArgumentParser
from fulmen.cli.save_config import SaveConfigCallback
from fulmen.core.instantiate import instantiate_module

__all__ = [
    "ArgsType",
    "LRSchedulerCallable",
    "LRSchedulerType",
    "LRSchedulerTypeTuple",
    "LRSchedulerTypeUnion",
    "LightningArgumentParser",
    "LightningCLI",
    "OptimizerCallable",
    "ReduceLROnPlateau",
    "SaveConfigCallback",
    "instantiate_class",
    "instantiate_module",
]
