"""Ending a process whose job has failed, from a thread, since the main one may be blocked for good."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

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


def abort(reason: str, grace: float = GRACE_SECONDS) -> NoReturn:
    """Say why, wait a moment, then end this process and those that it started."""
    with _aborting:
        with contextlib.suppress(OSError, ValueError):
            print(f"\n{reason}", file=sys.stderr, flush=True)
        time.sleep(grace)
        while _writes:
            time.sleep(0.1)
        for process in (*children, *multiprocessing.active_children()):
            process.kill()
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)


def _forget_parent() -> None:
    global _aborting
    children.clear()
    _writes.clear()
    _aborting = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
