"""Doing and saying things on the first process only."""

import functools
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from fulmen.utilities.warnings import LightningDeprecationWarning

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))
_LIGHTNING_LOGGERS = [
    f"{root}{child}"
    for root in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric")
    for child in ("", ".utilities.rank_zero")
] + ["lightning"]


def _passes_lightning_loggers(record: logging.LogRecord) -> bool:
    """Programs quieten Lightning by the names of its loggers, so those levels hold for us too."""
    known = logging.root.manager.loggerDict
    return all(record.levelno >= getattr(known.get(name), "level", 0) for name in _LIGHTNING_LOGGERS)


def _without_tokens(text: Any) -> Any:
    """Our messages name paths, and a URL may hold a password or a signature."""
    if not isinstance(text, str) or "://" not in text:
        return text
    from fulmen.storage.secrets import mask_tokens

    return mask_tokens(text)


def _masks_record(record: logging.LogRecord) -> bool:
    record.msg = _without_tokens(record.msg)
    return True


class _FallbackHandler(logging.Handler):
    """Serves the handlers put on Lightning's loggers, and stderr unless the program has set up the root logger."""

    def emit(self, record: logging.LogRecord) -> None:
        known = logging.root.manager.loggerDict
        for handler in {it for name in _LIGHTNING_LOGGERS for it in getattr(known.get(name), "handlers", ())}:
            if record.levelno >= handler.level and getattr(handler, "stream", None) is not sys.stderr:
                handler.handle(record)
        if not logging.root.handlers:
            print(self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("fulmen")
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
log.addFilter(_passes_lightning_loggers)
log.addFilter(_masks_record)
log.addHandler(_FallbackHandler())

_replica = threading.local()


def set_thread_rank(rank: int | None) -> None:
    """Give this thread a rank of its own, where replicas are threads of one process."""
    _replica.rank = rank


def _rank_from_environment() -> int:
    ranks = (os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK"))
    return int(next(filter(None, ranks), 0))


class _RankZeroOnly:
    """Decorates a function so that it runs on rank 0 and returns `default` elsewhere."""

    def __init__(self) -> None:
        self._process_rank = _rank_from_environment()

    @property
    def rank(self) -> int:
        rank = getattr(_replica, "rank", None)
        return self._process_rank if rank is None else rank

    @rank.setter
    def rank(self, rank: int) -> None:
        if getattr(_replica, "rank", None) is None:
            self._process_rank = rank
            if (utilities := sys.modules.get("lightning_utilities.core.rank_zero")) is not None:
                utilities.rank_zero_only.rank = rank
        else:
            _replica.rank = rank

    def __call__(self, fn: Callable[..., Any], default: Any = None) -> Callable[..., Any]:
        @functools.wraps(fn)
        def on_rank_zero(*args: Any, **kwargs: Any) -> Any:
            return fn(*args, **kwargs) if self.rank == 0 else default

        return on_rank_zero


rank_zero_only = _RankZeroOnly()
"""A decorator: the function runs only in the first process."""


def warn(message: str | Warning, category: type[Warning] = UserWarning) -> None:
    """Warn on any rank, pointing at the nearest line that is not ours."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(_without_tokens(message), category, stacklevel=level)


@rank_zero_only
def rank_zero_debug(*args: Any, stacklevel: int = 4, **kwargs: Any) -> None:
    """Log at debug level on rank 0."""
    log.debug(*args, stacklevel=stacklevel, **kwargs)


@rank_zero_only
def rank_zero_info(*args: Any, stacklevel: int = 4, **kwargs: Any) -> None:
    """Log at info level on rank 0."""
    log.info(*args, stacklevel=stacklevel, **kwargs)


@rank_zero_only
def rank_zero_warn(
    message: str | Warning, stacklevel: int | None = None, category: type[Warning] = UserWarning, **kwargs: Any
) -> None:
    """Warn on rank 0."""
    if stacklevel is None and not kwargs:
        warn(message, category)
    else:
        warnings.warn(message, category, stacklevel=stacklevel or 3, **kwargs)


def rank_zero_deprecation(message: str | Warning, stacklevel: int | None = None, **kwargs: Any) -> None:
    """Warn of a deprecation on rank 0."""
    rank_zero_warn(message, stacklevel, **{"category": LightningDeprecationWarning, **kwargs})


def rank_prefixed_message(message: str, rank: int | None) -> str:
    """The message, marked with the rank if there is one."""
    return message if rank is None else f"[rank: {rank}] {message}"


class WarningCache(set):
    """Says each distinct message once."""

    def _once(self, say: Callable[..., None], message: str, **kwargs: Any) -> None:
        if message not in self:
            self.add(message)
            say(message, **kwargs)

    def warn(self, message: str, **kwargs: Any) -> None:
        self._once(rank_zero_warn, message, **kwargs)

    def deprecation(self, message: str, **kwargs: Any) -> None:
        self._once(rank_zero_deprecation, message, **kwargs)

    def info(self, message: str, **kwargs: Any) -> None:
        self._once(rank_zero_info, message, **kwargs)
