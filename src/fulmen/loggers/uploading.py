"""When the loggers of hosted services upload checkpoints, and which."""

import functools
import os
from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from fulmen.loggers.logger import Logger, to_python
from fulmen.utilities.exceptions import check_choice
from fulmen.utilities.rank_zero import rank_zero_only

if TYPE_CHECKING:
    from fulmen.pytorch.callbacks import ModelCheckpoint

_DESCRIBED_OPTIONS = ("monitor", "mode", "save_last", "save_top_k", "save_weights_only", "_every_n_train_steps")


class UploadingLogger(Logger):
    """Uploads checkpoints: with `log_model=True` those that are left at the end, with "all" each as it is written."""

    def __init__(self, log_model: str | bool) -> None:
        super().__init__()
        check_choice("log_model", log_model, (False, True, "all", None))
        self._log_model = log_model
        self._logged_model_time: dict[str, float] = {}
        self._checkpoint_callbacks: dict[int, Any] = {}

    def after_save_checkpoint(self, checkpoint_callback: "ModelCheckpoint") -> None:
        if self._uploads_at_once(checkpoint_callback):
            self._scan_and_log_checkpoints(checkpoint_callback)
        elif self._log_model:
            self._checkpoint_callbacks[id(checkpoint_callback)] = checkpoint_callback

    def _uploads_at_once(self, callback: Any) -> bool:
        return bool(self._log_model == "all" or (self._log_model and callback.save_top_k == -1))

    @abstractmethod
    def _upload(self, path: str, about: dict[str, Any], aliases: list[str]) -> None:
        """Send one file, with its description."""

    def _upload_kept_checkpoints(self) -> None:
        for callback in self._checkpoint_callbacks.values():
            self._scan_and_log_checkpoints(callback)

    @rank_zero_only
    def _scan_and_log_checkpoints(self, checkpoint_callback: Any) -> None:
        """Upload the callback's files that changed since the last call, oldest first."""
        callback, best = checkpoint_callback, getattr(checkpoint_callback, "best_model_path", "")
        options = {name: getattr(callback, name) for name in _DESCRIBED_OPTIONS if hasattr(callback, name)}
        for written, path, score, _ in scan_checkpoints(callback, self._logged_model_time):
            about = {"score": to_python(score), "original_filename": os.path.basename(path)}
            aliases = ["latest", "best"] if path == best else ["latest"]
            self._upload(path, about | {type(callback).__name__: options}, aliases)
            self._logged_model_time[path] = written


def reads_each_checkpoint(logger: Any, callback: Any) -> bool:
    """Whether the logger's `after_save_checkpoint` may open the file, which must then be on disk."""
    method = getattr(logger.after_save_checkpoint, "__func__", None)
    if method is UploadingLogger.after_save_checkpoint:
        return logger._uploads_at_once(callback)
    return method is not Logger.after_save_checkpoint


def scan_checkpoints(
    checkpoint_callback: Any, logged_model_time: dict[str, float]
) -> list[tuple[float, str, Any, str]]:
    """The callback's files that were written since their time in the dict, oldest first: (time, path, score, tag)."""
    state = functools.partial(getattr, checkpoint_callback)
    kept = {state("last_model_path", ""): (state("current_score", None), "latest")}
    kept[state("best_model_path", "")] = (state("best_model_score", None), "best")
    kept |= {path: (score, "best_k") for path, score in state("best_k_models", {}).items()}
    found = [(os.path.getmtime(path), path, *about) for path, about in kept.items() if os.path.isfile(path)]
    return sorted((it for it in found if it[0] != logged_model_time.get(it[1])), key=lambda it: it[:2])
