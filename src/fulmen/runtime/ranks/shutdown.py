"""How a rank ends: in order at exit, or from a thread when its job has failed and the main one may be blocked."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from fulmen.runtime.ranks.gpu import probe
from fulmen.storage.checkpoint_io import is_writing_in_background

GRACE_SECONDS = 4.0  # for the main thread to meet the error itself, run its hooks and begin a save

children: list[Any] = []  # the ranks that this process started
_writes: list[None] = []
_aborting = threading.Lock()


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Hold back `abort` while a checkpoint is being written."""
    _writes.append(None)
    try:
        yield
    finally:
        _writes.pop()


def abort(reason: str, blocked: bool = False, status: int = 1) -> NoReturn:
    """Print the reason, and end this process and its children. A main thread that is not `blocked` gets a moment."""
    with _aborting:
        if reason:
            with contextlib.suppress(OSError, ValueError):
                print(f"\n{reason}", file=sys.stderr, flush=True)
        time.sleep(0 if blocked else GRACE_SECONDS)
        # A write cannot get weights from a GPU that waits for a dead rank. One in the background has its own copy.
        while (_writes and not probe.is_stuck()) or is_writing_in_background():
            time.sleep(0.1)
        for process in (*children, *multiprocessing.active_children()):
            process.kill()
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status)


def at_exit(function: Callable[[], None], priority: int) -> None:
    """Like `atexit`, but also in a `multiprocessing` child and never in a fork. Higher priorities run first."""
    from multiprocessing.util import Finalize

    Finalize(None, function, exitpriority=priority)


def at_failure(function: Callable[[str], None]) -> None:
    """Call a function if an exception ends the program, before Python waits for threads that may never finish."""
    process = os.getpid()

    def call() -> None:
        if os.getpid() == process and (error := fatal_error()):
            function(error)

    with contextlib.suppress(RuntimeError):  # the main thread has finished already
        threading._register_atexit(call)  # type: ignore[attr-defined]


def one_line(error: BaseException) -> str:
    """An exception's type and the start of its message."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:500]


def fatal_error() -> str | None:
    """While the process exits: the exception that is ending it, in one line."""
    for error in (sys.exc_info()[1], getattr(sys, "last_value", None)):
        if error is not None and not isinstance(error, SystemExit):
            return one_line(error)
    return None


def _forget_parent() -> None:
    global _aborting
    vars(sys).pop("last_value", None)
    children.clear()
    _writes.clear()
    _aborting = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
