"""Claiming a file's name while the file is being written, so that no other job picks it meanwhile."""

import contextlib
import os
import re
import time
import zlib

from fulmen.storage import files, processes

_NAME = re.compile(r"\.fulmen-[0-9a-f]{8}\.claim")
_SECONDS_TO_SIGN = 5  # between creating a claim and writing into it whose it is


def claim(path: str, owner: str) -> bool:
    """Take a name for a run, unless another holds it or its file exists. `release` it once the file is there."""
    marker = _marker(path)
    try:
        files.makedirs(os.path.dirname(marker))
        if files.exists(marker) and _is_abandoned(marker, owner):
            files.remove(marker)
        with files.open_file(marker, "xb") as file:
            file.write(f"{processes.host()}\n{os.getpid()}\n{owner}".encode())
    except FileExistsError:
        return not files.exists(marker) and not files.is_dir(os.path.dirname(marker))  # the save will report that
    except (OSError, ValueError, NotImplementedError):  # some stores cannot create a file only if it is new
        return True
    if files.exists(path):  # its writer has finished since the caller looked
        release(path)
        return False
    return True


def release(path: str) -> None:
    with contextlib.suppress(OSError):
        files.remove(_marker(path))


def clear_abandoned(folder: str, owner: str) -> None:
    """Remove the claims that dead processes, or this run's earlier starts, have left in a folder."""
    with contextlib.suppress(OSError):
        for name in filter(_NAME.fullmatch, files.listdir(folder)):
            if _is_abandoned(marker := files.join(folder, name), owner):
                files.remove(marker)


def _marker(path: str) -> str:
    folder, name = os.path.split(path)
    return files.join(folder, f".fulmen-{zlib.crc32(os.fsencode(name)):08x}.claim")


def _is_abandoned(marker: str, owner: str) -> bool:
    try:
        with files.open_file(marker) as file:
            host, pid, run = file.read(1000).decode().split("\n")
        is_here = host == processes.host()
        return (is_here and not processes.exists(int(pid))) or (
            run == owner and not (is_here and int(pid) == os.getpid())
        )
    except ValueError:
        return time.time() - files.modified(marker) > _SECONDS_TO_SIGN
    except FileNotFoundError:
        return False
