"""Progress bars."""

from typing import TYPE_CHECKING

from fulmen.callbacks.progress.progress_bar import ProgressBar
from fulmen.callbacks.progress.rich_progress import RichProgressBar, RichProgressBarTheme
from fulmen.callbacks.progress.tqdm_progress import TQDMProgressBar
from fulmen.names.paths import names_of_lightning

__all__ = ["ProgressBar", "RichProgressBar", "RichProgressBarTheme", "TQDMProgressBar"]


if not TYPE_CHECKING:
    __getattr__ = names_of_lightning(__name__)
