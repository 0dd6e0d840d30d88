"""Where metrics and hyperparameters go. The same loggers serve the Trainer and Fabric."""

from typing import TYPE_CHECKING

from fulmen.loggers.csv_logs import CSVLogger
from fulmen.loggers.logger import DummyLogger, Logger, rank_zero_experiment
from fulmen.loggers.tensorboard import TensorBoardLogger
from fulmen.utilities.imports import on_first_use

if TYPE_CHECKING:
    from fulmen.loggers.comet import CometLogger
    from fulmen.loggers.mlflow import MLFlowLogger
    from fulmen.loggers.wandb import WandbLogger

__all__ = [
    "CSVLogger",
    "CometLogger",
    "DummyLogger",
    "Logger",
    "MLFlowLogger",
    "TensorBoardLogger",
    "WandbLogger",
    "rank_zero_experiment",
]

# A default Trainer needs none of these.
_HOMES = {
    "CometLogger": "comet",
    "MLFlowLogger": "mlflow",
    "WandbLogger": "wandb",
}
if not TYPE_CHECKING:
    __getattr__, __dir__ = on_first_use(__name__, _HOMES)
