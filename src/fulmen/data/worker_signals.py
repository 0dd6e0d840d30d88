"""Keeping a DataLoader's workers alive through a signal to the whole job, so that the step can finish and be saved.

A worker only installs handlers. Unlike a blocked or an ignored signal, a handler is not passed on to the programs that
a data set starts.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from multiprocessing.sharedctypes import RawValue
from typing import Any

from fulmen._torch.private import after_worker_signal_setup


class Shield:
    """Tells a process's workers, through shared memory, whether it is handling signals on their behalf."""

    def __init__(self) -> None:
        self.is_up = RawValue("b", 0)
        self.numbers = {int(signal.SIGTERM), int(signal.SIGINT)}

    def cover_this_worker(self) -> None:
        """Outlive the signals while the shield is up. Otherwise exit on them, as the loader expects at its end."""
        global _covered
        if _covered or os.name != "posix":
            return
        _covered = {number for number in self.numbers if signal.getsignal(number) != signal.SIG_IGN}
        _covered.add(signal.SIGTERM)
        for number in _covered:
            signal.signal(number, self._handle)
            signal.siginterrupt(number, False)
        # Python runs a handler only between instructions, and a worker that is told to end may be stuck in C.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        threading.Thread(target=self._listen, args=(reader,), daemon=True).start()

    def _handle(self, *_: Any) -> None:
        if not self.is_up.value:
            os._exit(0)

    def _listen(self, reader: int) -> None:
        while True:
            if signal.getsignal(os.read(reader, 1)[0]) == self._handle and not self.is_up.value:
                os._exit(0)


_shield: Shield | None = None  # this process's, for its workers
_covered: set[int] = set()  # in a worker: the signals that it handles


def shield() -> Shield:
    global _shield
    _shield = _shield or Shield()
    return _shield


@contextlib.contextmanager
def workers_shielded(numbers: Iterable[int]) -> Iterator[None]:
    """During the block, workers outlive these signals: those of our loops, and any that the block forks."""
    mine = shield()
    mine.numbers |= set(map(int, numbers))
    before, mine.is_up.value = mine.is_up.value, 1
    try:
        yield
    finally:
        mine.is_up.value = before


def _after_fork() -> None:
    global _shield, _covered
    parents, _shield = _shield, None
    if _covered:  # a child of a worker
        signal.set_wakeup_fd(-1)
        for number in _covered:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        _covered = set()
    if parents is not None and parents.is_up.value:  # the loader may be hidden inside an object of the user's
        after_worker_signal_setup(parents.cover_this_worker)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
