"""What users subclass: the module, the data module and the callback."""

from fulmen.core.callback import Callback
from fulmen.core.datamodule import LightningDataModule
from fulmen.core.module import LightningModule

__all__ = ["Callback", "LightningDataModule", "LightningModule"]
