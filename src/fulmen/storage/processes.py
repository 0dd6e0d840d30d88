"""Telling whether the process that left a file behind is still alive."""

import contextlib
import os
import socket
import sys
from typing import IO

if sys.platform != "win32":
    import fcntl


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
