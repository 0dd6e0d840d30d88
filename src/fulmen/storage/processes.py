"""Telling whether the process that left a file behind is still alive."""

import contextlib
import os
import socket
import sys
from typing import IO

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_held: dict[str, tuple[int, int]] = {}  # by path: the process that called `hold`, and its descriptor


def host() -> str:
    return socket.gethostname()


def exists(pid: int) -> bool:
    """Whether this host has such a process. Where that cannot be asked, it is taken to."""
    if os.name != "posix":
        return True
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, PermissionError)
    return True


def birth(pid: int) -> str | None:
    """What tells a living process from others that had its number, also before a reboot. None without Linux's /proc."""
    try:
        with open(f"/proc/{pid}/stat") as stat, open("/proc/sys/kernel/random/boot_id") as boot:
            state, *fields = stat.read().rpartition(")")[2].split()
            return "ended" if state == "Z" else f"{boot.read(8)}-{fields[18]}"
    except OSError:
        return None


def is_running(pid: int, born: str | None) -> bool | None:
    """Whether the process that had this number and `birth` is still there. None where that cannot be asked."""
    return exists(pid) and birth(pid) == born if os.name == "posix" else None


def _try_lock(descriptor: int, only_asks: bool) -> None:
    """The system drops such a lock when its process dies. Forks do not inherit it, and NFS shows it to other hosts."""
    if sys.platform == "win32":
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        if only_asks:
            msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)
    else:
        fcntl.lockf(descriptor, (fcntl.LOCK_SH if only_asks else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def hold(path: str) -> bool:
    """Keep a file locked until `release`, or until this process ends. False if it cannot be locked."""
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        _held[path] = os.getpid(), os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _try_lock(_held[path][1], only_asks=False)
    except OSError:
        if path in _held:
            os.close(_held.pop(path)[1])
        return False
    return True


def release(path: str) -> None:
    if path in _held:
        os.close(_held.pop(path)[1])
    if not is_held(path):
        with contextlib.suppress(OSError):
            os.remove(path)


def is_held(path: str) -> bool:
    if _held.get(path, (None,))[0] == os.getpid():  # closing a second descriptor would drop our own lock
        return True
    with contextlib.suppress(OSError), open(path, "rb") as file:
        try:
            _try_lock(file.fileno(), only_asks=True)
        except (BlockingIOError, PermissionError):
            return True
    return False


def lock(file: IO[bytes]) -> None:
    """Mark an open file as in use until it is closed, where the filesystem has locks."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def is_locked(path: str) -> bool:
    if sys.platform == "win32":
        return False
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
