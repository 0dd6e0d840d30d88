"""The file loggers under Fabric's paths, where the first argument is `root_dir` and stays the folder as given."""

from fulmen.loggers.csv_logs import CSVLogger
from fulmen.loggers.tensorboard import TensorBoardLogger


class FabricCSVLogger(CSVLogger):
    root_dir = CSVLogger.save_dir


class FabricTensorBoardLogger(TensorBoardLogger):
    root_dir = TensorBoardLogger.save_dir
