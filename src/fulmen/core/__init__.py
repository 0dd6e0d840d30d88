"""What users subclass: the module, the data module and the callback."""

from typing import TYPE_CHECKING

from fulmen.core.callback import Callback
from fulmen.core.datamodule import LightningDataModule
from fulmen.core.module import LightningModule
from fulmen.names.paths import names_of_lightning

__all__ = ["Callback", "LightningDataModule", "LightningModule"]


if TYPE_CHECKING:
    from fulmen.pytorch.core import *  # noqa: F403
else:
    __getattr__ = names_of_lightning(__name__)
