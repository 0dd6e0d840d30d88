"""The callbacks and loggers that a Trainer has without being asked, and the order of all its callbacks."""

from collections.abc import Iterable
from typing import Any

from fulmen import callbacks as builtin
from fulmen.core.callback import Callback
from fulmen.loggers.csv_logs import CSVLogger
from fulmen.loggers.logger import DummyLogger
from fulmen.loggers.tensorboard import TensorBoardLogger
from fulmen.names import finder
from fulmen.runtime.environments import SLURMEnvironment
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.imports import entry_point_callbacks, is_installed
from fulmen.utilities.overrides import is_overridden
from fulmen.utilities.rank_zero import rank_zero_info


def as_list(value: Any) -> list[Any]:
    return (
        [] if value is None else list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    )


def make_loggers(flag: Any, root: str, fast_dev_run: Any) -> list[Any]:
    if not flag:
        return []
    loggers = as_list(flag) if flag is not True else []
    for logger in loggers:
        if not callable(getattr(logger, "log_metrics", None)) or isinstance(logger, type):
            raise TypeError(f"logger holds {logger!r}. Pass a Logger instance, a list of them, True or False.")
    if fast_dev_run:
        return [DummyLogger()]
    if flag is not True:
        return loggers
    kind = TensorBoardLogger if is_installed("tensorboard") or is_installed("tensorboardX") else CSVLogger
    return [kind(save_dir=root, version=SLURMEnvironment.job_id())]


def external_callbacks() -> list[Callback]:
    """Each of Lightning's packages has an entry-point group of its own. A program that imports neither gets both."""
    both = ["lightning.pytorch", "pytorch_lightning"]
    roots = ["fulmen", *([it for it in both if finder.is_served(it.partition(".")[0])] or both)]
    by_group = [entry_point_callbacks(f"{root}.callbacks_factory") for root in roots]
    found = list({type(callback): callback for callbacks in by_group for callback in callbacks}.values())
    if found:
        rank_zero_info(f"Installed packages add the callbacks {', '.join(type(it).__name__ for it in found)}.")
    return found


def make_callbacks(flags: dict[str, Any]) -> list[Callback]:
    """The user's callbacks, then a default for each kind that is enabled and missing."""
    callbacks = checked_callbacks(flags["callbacks"])
    add_checkpointing(callbacks, flags["enable_checkpointing"])
    add_timer(callbacks, flags["max_time"])
    add_progress_bar(callbacks, flags["enable_progress_bar"])
    add_summary(callbacks, flags["enable_model_summary"])
    return ordered(callbacks + external_callbacks())


def checked_callbacks(flag: object) -> list[Callback]:
    callbacks = as_list(flag)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            fix = f"Pass an instance: `{callback.__name__}()`" if isinstance(callback, type) else "Subclass `Callback`"
            raise TypeError(f"callbacks holds {callback!r}, which is not a callback. {fix}.")
    return callbacks


def _given(callbacks: list[Callback], kind: type) -> list[Callback]:
    return [callback for callback in callbacks if isinstance(callback, kind)]


def _is_missing(callbacks: list[Callback], kind: type, flag: str, is_enabled: bool) -> bool:
    given = _given(callbacks, kind)
    if given and not is_enabled:
        raise MisconfigurationException(f"{flag}=False contradicts the {type(given[0]).__name__} callback.")
    return is_enabled and not given


def add_checkpointing(callbacks: list[Callback], is_enabled: bool) -> None:
    if _is_missing(callbacks, builtin.Checkpoint, "enable_checkpointing", is_enabled):
        callbacks.append(builtin.ModelCheckpoint())


def add_timer(callbacks: list[Callback], max_time: Any) -> None:
    if max_time is not None and _given(callbacks, builtin.Timer):
        rank_zero_info("max_time gives way to the Timer callback.")
    elif max_time is not None:
        callbacks.append(builtin.Timer(duration=max_time, interval="step"))


def add_progress_bar(callbacks: list[Callback], is_enabled: bool) -> None:
    if _is_missing(callbacks, builtin.ProgressBar, "enable_progress_bar", is_enabled):
        callbacks.append(builtin.TQDMProgressBar())
    if len(_given(callbacks, builtin.ProgressBar)) > 1:
        raise MisconfigurationException("callbacks holds more than one progress bar. Keep one.")


def add_summary(callbacks: list[Callback], is_enabled: bool) -> None:
    if is_enabled and not _given(callbacks, builtin.ModelSummary):
        is_rich = _given(callbacks, builtin.RichProgressBar)
        callbacks.append(builtin.RichModelSummary() if is_rich else builtin.ModelSummary())


def ordered(callbacks: list[Callback]) -> list[Callback]:
    """Tuning comes first and checkpointing last, so that a checkpoint holds what the others did."""
    keys = [callback.state_key for callback in callbacks if is_overridden("state_dict", callback)]
    for key in keys:
        if keys.count(key) > 1:
            raise RuntimeError(f"Two callbacks would save their state as {key}. Give each its own `state_key`.")
    first = (builtin.BatchSizeFinder, builtin.LearningRateFinder)
    return sorted(callbacks, key=lambda it: isinstance(it, builtin.Checkpoint) - isinstance(it, first))


def with_module_callbacks(callbacks: list[Callback], from_module: Any) -> list[Callback]:
    """Add what `configure_callbacks` returned, in place of the Trainer's callbacks of those types."""
    added = as_list(from_module)
    if not added:
        return callbacks
    kept = [it for it in callbacks if type(it) is Callback or not any(isinstance(new, type(it)) for new in added)]
    return ordered(kept + added)
