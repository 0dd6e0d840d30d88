"""Where metrics and hyperparameters go. The same loggers serve the Trainer and Fabric."""

from fulmen.loggers.csv_logs import CSVLogger
from fulmen.loggers.logger import DummyLogger, Logger, rank_zero_experiment
from fulmen.loggers.tensorboard import TensorBoardLogger

__all__ = ["CSVLogger", "DummyLogger", "Logger", "TensorBoardLogger", "rank_zero_experiment"]
