"""The built-in callbacks."""

from fulmen.callbacks.early_stopping import EarlyStopping
from fulmen.callbacks.lr_monitor import LearningRateMonitor
from fulmen.callbacks.model_checkpoint import Checkpoint, ModelCheckpoint
from fulmen.callbacks.model_summary import ModelSummary, RichModelSummary
from fulmen.callbacks.progress import ProgressBar, RichProgressBar, TQDMProgressBar
from fulmen.callbacks.timer import Timer
from fulmen.core.callback import Callback

__all__ = [
    "Callback",
    "Checkpoint",
    "EarlyStopping",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "ProgressBar",
    "RichModelSummary",
    "RichProgressBar",
    "TQDMProgressBar",
    "Timer",
]
