"""Receiving the signals that ask a fit to stop, and clearing the way for its last save."""

import contextlib
import math
import os
import select
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from fulmen.data.waits import fetch_of_thread
from fulmen.data.worker_signals import workers_shielded
from fulmen.runtime.ranks import shutdown

STALL_SECONDS = 4.0  # after a signal, how long one batch may take to load
_ECHO_SECONDS = 2.0  # within which a launcher passes on a signal that its ranks have been sent already


class Stalled(BaseException):
    """Raised inside a loader that keeps a stopping run waiting. Retry loops around `Exception` let it through."""


def _is_closed(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, 0)
    return bool(poll.poll(0))


def output_is_closed() -> bool:
    return hasattr(select, "poll") and any(map(_is_closed, (1, 2)))


class Signals:
    """Handles some signals for the length of a `with` block. A handler of the user's still runs.

    `note` is told of each. If the main thread is stuck in a loader's C code, where no handler can run, another thread
    calls `take_over`.
    """

    def __init__(
        self, numbers: Iterable[int], note: Callable[[int], None], take_over: Callable[[], None], is_forwarded: bool
    ) -> None:
        self.numbers = list(numbers) if threading.current_thread() is threading.main_thread() else []
        self.note, self.take_over, self.is_forwarded = note, take_over, is_forwarded
        self.received: int | None = None  # the first signal
        self.is_training = False
        self._ctrl_c_at: float | None = None
        self._stalled: object = None  # the fetch that has taken too long
        self._sigterm_at: float | None = None
        self._nudges = 0  # the signals that we have sent to ourselves, and the watching thread has yet to read
        self._hears_signals = False  # whether that thread reads of each signal as it arrives
        self._is_nudged = self._is_taken_over = self._guards_output = False
        self._has_saved = threading.Event()
        self._over, self._undo, self._wake = threading.Event(), contextlib.ExitStack(), -1

    def __enter__(self) -> "Signals":
        self.previous = {number: signal.getsignal(number) for number in self.numbers}
        if not self.numbers:
            return self
        self._undo.enter_context(workers_shielded(self.numbers))
        if os.name == "posix":
            self._watch_for_stalls()
        for number in self.numbers:
            signal.signal(number, self._handle)
        _active.append(self)
        return self

    def __exit__(self, *_: Any) -> None:
        self._over.set()
        if self in _active:
            _active.remove(self)
            self._restore_handlers()
        self._undo.close()

    def _restore_handlers(self) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._wake != -1 and (other := signal.set_wakeup_fd(-1)) not in (-1, self._wake):
            signal.set_wakeup_fd(other)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._is_taken_over:
            self._is_taken_over = False
            self._ctrl_c_at = -math.inf  # so another Ctrl-C does not wait
            self._has_saved.wait()  # after any signal but Ctrl-C, the other thread ends the process
            raise KeyboardInterrupt
        is_first = self.received is None
        if self._is_nudged and not is_first:
            self._is_nudged = False
        else:
            self._receive(number, frame)
        if self._stalled is not None and self._stalled is fetch_of_thread.get(threading.get_ident()):
            raise Stalled

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self._ctrl_c_at is not None:
            if self.is_forwarded and time.monotonic() - self._ctrl_c_at < _ECHO_SECONDS:
                return
            raise KeyboardInterrupt
        self.note(number)
        if self._wake != -1 and not self._hears_signals:
            os.write(self._wake, bytes([number]))
        if self.received is None:
            self.received = number
            self.outlive_closed_output()
            self._outlive_workers()
        if number == signal.SIGINT:
            self._ctrl_c_at = time.monotonic()
            with contextlib.suppress(OSError, RuntimeError, ValueError):  # the signal may have come during a print
                print("\nSaving after this step. Press Ctrl-C again to leave at once.", file=sys.stderr)
        elif callable(handler := self.previous[number]):
            handler(number, frame)

    # What else the signal may have hit

    def _outlive_workers(self) -> None:
        """torch raises in the middle of the step when a loader's worker dies, as one that we did not start will."""
        if hasattr(signal, "SIGCHLD") and callable(handler := signal.getsignal(signal.SIGCHLD)):

            def tolerant(number: int, frame: FrameType | None) -> None:
                with contextlib.suppress(RuntimeError):
                    handler(number, frame)

            signal.signal(signal.SIGCHLD, tolerant)
            self._undo.callback(signal.signal, signal.SIGCHLD, handler)

    def outlive_closed_output(self) -> None:
        """The signal may also end a `tee` that reads our output. From now on, no print fails for that."""
        for descriptor in () if self._guards_output or os.name != "posix" else (1, 2):
            with contextlib.suppress(OSError):
                if stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                    self._relay(descriptor)
        self._guards_output = True

    def _relay(self, descriptor: int) -> None:
        original, (reader, writer) = os.dup(descriptor), os.pipe()
        os.dup2(writer, descriptor)
        os.close(writer)

        def copy() -> None:
            with open(reader, "rb", 0) as source, open(original, "wb", 0) as target:
                while data := source.read(select.PIPE_BUF):
                    with contextlib.suppress(OSError):
                        target.write(data)

        def restore() -> None:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno() if _is_closed(original) else original, descriptor)
            thread.join(1)

        thread = threading.Thread(target=copy, daemon=True)
        thread.start()
        self._undo.callback(restore)

    # Data that stalls

    def _watch_for_stalls(self) -> None:
        reader, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        if (other := signal.set_wakeup_fd(self._wake)) != -1:  # an event loop's, which must go on working
            signal.set_wakeup_fd(other)
        self._hears_signals = other == -1
        self._undo.callback(os.close, self._wake)
        self._undo.callback(os.write, self._wake, b"\0")  # ends the thread, though a fork may keep the pipe open
        threading.Thread(target=self._watch, args=(reader,), name="fulmen-signals", daemon=True).start()

    def _watch(self, reader: int) -> None:
        """Reads the signals as they arrive, which the main thread cannot while it is in C code."""
        stalls = None
        with open(reader, "rb", 0) as pipe:
            for number in iter(lambda: (pipe.read(1) or b"\0")[0], 0):
                if number in self.numbers and self._nudges:
                    self._nudges -= 1
                elif number in self.numbers:
                    self._end_on_second_sigterm(number)
                    if stalls is None:
                        (stalls := threading.Thread(target=self._end_stall, args=(number,), daemon=True)).start()

    def _end_on_second_sigterm(self, number: int) -> None:
        """A checkpoint that is being written is finished first."""
        if number == signal.SIGTERM:
            self._sigterm_at = self._sigterm_at or time.monotonic()
            if time.monotonic() - self._sigterm_at > _ECHO_SECONDS:
                shutdown.abort("Ending on a second SIGTERM.", status=128 + signal.SIGTERM)

    def _nudge(self, number: Any) -> None:
        self._nudges += self._hears_signals
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _end_stall(self, number: Any) -> None:
        main: Any = threading.main_thread().ident
        fetch, since = None, 0.0
        while not self._over.wait(0.1):
            if (now := fetch_of_thread.get(main)) is not fetch or now is None:
                fetch, since = now, time.monotonic()
            elif time.monotonic() - since > 1.5 * STALL_SECONDS and self.is_training:
                self._is_taken_over, self.received = True, self.received or number
                self._nudge(number)  # so that it stops in the handler, should the loader return after all
                self._stalled, self._is_nudged = None, False
                self.take_over()
                self._has_saved.set()
                self._over.wait()
            elif time.monotonic() - since > STALL_SECONDS and self._stalled is not fetch and self.is_training:
                self._stalled, self._is_nudged = fetch, True
                self._nudge(number)


_active: list[Signals] = []


def _after_fork() -> None:
    """A process that the program forks has no loop to tell, and gets the handlers that it would have had."""
    while _active:
        _active.pop()._restore_handlers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
