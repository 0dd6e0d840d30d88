"""Local and remote files behind one set of functions. Local paths never import fsspec, which is slow to load."""

import contextlib
import errno
import os
import posixpath
import re
import shutil
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from fulmen.storage import processes

AnyPath = str | os.PathLike[str]

_TEMPORARY_NAME = re.compile(r"\.fulmen-([0-9a-f]{8})-(\d{1,9})-[0-9a-f]+\.tmp")
# An upload to these becomes visible only when it is committed, and a rename there is a copy.
_OBJECT_STORES = ("s3://", "s3a://", "gs://", "gcs://")
# What a mount answers when it lacks an operation, or lacks it for a name that is taken.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EXDEV, errno.EPERM, errno.EEXIST, errno.EBUSY)
_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # in seconds, while Windows refuses to touch a file that is open
_writes_until_sweep: dict[str, int] = {}


def get_filesystem(path: AnyPath, **kwargs: Any) -> Any:
    """Return the fsspec filesystem that holds `path`."""
    from fsspec.core import url_to_fs

    return url_to_fs(str(path), **kwargs)[0]


def is_local(path: AnyPath) -> bool:
    """Tell whether `path` is on this machine's own filesystem."""
    return "://" not in str(path) or str(path).startswith(("file://", "local://"))


def local_path(path: AnyPath) -> str:
    """Return a local `path` in the form that `open` takes: no `file://`, and `~` expanded."""
    return os.path.expanduser(str(path).removeprefix("file://").removeprefix("local://"))


def join(folder: AnyPath, *names: str) -> str:
    """`os.path.join`, but a remote path gets forward slashes on Windows too."""
    return (os.path if is_local(folder) else posixpath).join(str(folder), *names)


def exists(path: AnyPath) -> bool:
    """Tell whether a file or folder is at `path`."""
    return os.path.exists(local_path(path)) if is_local(path) else get_filesystem(path).exists(str(path))


def is_dir(path: AnyPath) -> bool:
    """Tell whether a folder is at `path`."""
    return os.path.isdir(local_path(path)) if is_local(path) else get_filesystem(path).isdir(str(path))


def listdir(path: AnyPath) -> list[str]:
    """Return the sorted names in a folder, or none if there is no such folder."""
    try:
        if is_local(path):
            return sorted(os.listdir(local_path(path)))
        filesystem = get_filesystem(path)
        filesystem.invalidate_cache(str(path))
        return sorted(name.rstrip("/").rpartition("/")[2] for name in filesystem.ls(str(path), detail=False))
    except (FileNotFoundError, NotADirectoryError):
        return []


def makedirs(path: AnyPath) -> None:
    """Create a folder and its parents, unless they exist."""
    if is_local(path):
        os.makedirs(local_path(path) or ".", exist_ok=True)
    elif not str(path).startswith(_OBJECT_STORES):  # these have no folders
        get_filesystem(path).makedirs(str(path), exist_ok=True)


def remove(path: AnyPath) -> None:
    """Remove a file, a link or a whole folder, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if not is_local(path):
            _remove_remote(get_filesystem(path), str(path))
        elif is_dir(path) and not os.path.islink(local_path(path)):
            shutil.rmtree(local_path(path))
        else:
            _once_closed(os.remove, local_path(path))


def _once_closed(operation: Callable[..., None], *paths: str) -> None:
    """Try again for a few seconds, in case another program has one of the files open."""
    for pause in _PAUSES:
        try:
            return operation(*paths)
        except PermissionError as error:
            if error.errno != errno.EACCES:
                raise
            time.sleep(pause)
    return operation(*paths)


def _remove_remote(filesystem: Any, path: str) -> None:
    """fsspec's `rm` would read the brackets of `loss=[1].ckpt` as a pattern, and remove another file."""
    if not filesystem.isdir(path):
        filesystem.rm_file(path)
        return
    for name in filesystem.ls(path, detail=False):
        _remove_remote(filesystem, name)
    with contextlib.suppress(OSError):  # in an object store, a folder goes with its last file
        filesystem.rmdir(path)


def modified(path: AnyPath) -> float:
    """Return when `path` was last written, in seconds since the epoch."""
    if is_local(path):
        return os.path.getmtime(local_path(path))
    if is_dir(path):  # object stores keep no time for a folder
        return max((modified(f"{path}/{name}") for name in listdir(path)), default=0.0)
    return get_filesystem(path).modified(str(path)).timestamp()


def size(path: AnyPath) -> int:
    """Return a file's length in bytes."""
    return os.path.getsize(local_path(path)) if is_local(path) else get_filesystem(path).size(str(path)) or 0


def open_file(path: AnyPath, mode: str = "rb", **kwargs: Any) -> IO[Any]:
    """Open a local or remote file, with the arguments of `open`."""
    if is_local(path):
        return open(local_path(path), mode, **kwargs)
    return get_filesystem(path).open(str(path), mode, **kwargs)


@contextlib.contextmanager
def atomic_write(path: AnyPath) -> Iterator[IO[bytes]]:
    """Give a binary file that replaces `path` whole when the block ends, or not at all. Missing folders are made.

    A failure is raised as an `OSError` with the system's reason and `path` as its file name.
    """
    try:
        makedirs(os.path.dirname(str(path)))
        if is_local(path):
            yield from _write_local(local_path(path))
        elif str(path).startswith(_OBJECT_STORES):
            yield from _upload(str(path))
        else:
            yield from _write_remote(str(path))
    except OSError as error:
        if error.errno is None:
            raise type(error)(f"Could not write {str(path)!r}: {error}") from error
        raise OSError(error.errno, error.strerror, str(path)) from error


def _write_local(path: str) -> Iterator[IO[bytes]]:
    if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe must not be renamed over
        with open(path, "wb") as file:
            yield file
        return
    with temporary_beside(path) as temporary:
        with open(temporary, "xb") as file:
            processes.lock(file)
            copy_permissions(path, temporary)
            yield file
            _sync(file)
        if not rename(temporary, path):
            _move_by_copying(temporary, path)
    sync_folder(os.path.dirname(path))


def rename(old: str, new: str) -> bool:
    """Give a local file or folder another name, in place of what has it. False if the filesystem will not."""
    try:
        _once_closed(os.replace, old, new)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EACCES):
            raise
        return False
    return True


def _move_by_copying(temporary: str, path: str) -> None:
    """A kill may leave `path` cut short. So a whole copy lies beside it meanwhile, where resuming finds it."""
    folder, name = os.path.split(path)
    spare = os.path.join(folder, f".whole.{name}")
    if os.path.lexists(path):
        remove(spare)
        if rename(temporary, spare):
            temporary = spare
        else:
            _copy_local(temporary, spare)
        with contextlib.suppress(PermissionError):  # on Windows, an open file can still be written over
            os.remove(path)
    _copy_local(temporary, path)
    remove(temporary)
    remove(spare)


def _copy_local(old: str, new: str) -> None:
    with open(old, "rb") as source, open(new, "wb") as target:
        copy_permissions(old, new)
        shutil.copyfileobj(source, target)
        _sync(target)


def _sync(file: IO[bytes]) -> None:
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def copy(old: str, new: str) -> None:
    """Copy a file within one filesystem. Only on an object store does the copy appear all at once."""
    if is_local(old):
        _copy_local(local_path(old), local_path(new))
    else:
        get_filesystem(old).cp_file(old, new)


def copy_permissions(old: str, new: str) -> None:
    """Give a local file or folder the mode and the group of another, if that exists and the filesystem has them."""
    with contextlib.suppress(OSError):
        status = os.stat(old)
        os.chmod(new, stat.S_IMODE(status.st_mode))
        if hasattr(os, "chown"):
            os.chown(new, -1, status.st_gid)


def check_writable(folder: str) -> None:
    """Raise the `OSError` that a write into this folder would. A local folder that is missing is not made."""
    if is_local(folder):
        folder = os.path.abspath(local_path(folder))
        while not os.path.lexists(folder) and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
    else:
        makedirs(folder)
    with temporary_beside(join(folder, "trial")) as temporary, open_file(temporary, "wb") as file:
        file.write(b"trial")
    with contextlib.suppress(OSError):
        remove(temporary)


def _write_remote(path: str) -> Iterator[IO[bytes]]:
    filesystem = get_filesystem(path)
    with temporary_beside(path) as temporary:
        with filesystem.open(temporary, "wb") as file:
            yield file
        if re.search(r"[*?[]", temporary):  # `mv` would read it as a pattern
            filesystem.cp_file(temporary, path)
            filesystem.rm_file(temporary)
        else:
            filesystem.mv(temporary, path)


def _upload(path: str) -> Iterator[IO[bytes]]:
    file = get_filesystem(path).open(path, "wb", autocommit=False)
    try:
        with file:
            yield file
    except BaseException:
        file.discard()
        raise
    file.commit()


def sync_folder(folder: AnyPath) -> None:
    """Make the renames in a local folder survive a power cut, where the filesystem offers that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(local_path(folder) or ".", os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def temporary_beside(path: str) -> Iterator[str]:
    """Give a free name beside `path`, which says who is writing. What is under it is removed if the block fails."""
    folder = os.path.dirname(path) or "."
    _sweep(folder)
    temporary = f"{folder}/.fulmen-{_host_mark(processes.host())}-{os.getpid()}-{os.urandom(4).hex()}.tmp"
    try:
        yield temporary
    except BaseException:
        with contextlib.suppress(OSError):
            remove(temporary)
        raise


def _sweep(folder: str) -> None:
    """Remove the temporary files of dead writers."""
    if _writes_until_sweep.get(folder):
        _writes_until_sweep[folder] -= 1
        return
    with contextlib.suppress(OSError, NotImplementedError):
        names = listdir(folder)
        if len(names) >= 100:  # list a crowded folder less often, so that a write's cost does not grow with it
            _writes_until_sweep[folder] = len(names) // 100
        for match in filter(None, map(_TEMPORARY_NAME.fullmatch, names)):
            path = f"{folder}/{match[0]}"
            # A file's age proves nothing, as a job can be suspended for days. The lock speaks for a writer in another
            # container, whose process this one cannot see.
            is_gone = match[1] == _host_mark(processes.host()) and not processes.exists(int(match[2]))
            if is_gone and not (is_local(path) and processes.is_locked(local_path(path))):
                remove(path)


def clear_temporaries(folder: AnyPath, host: str, pid: int) -> None:
    """Remove what one writer left in a folder. The caller knows that it is dead, which no other host can see."""
    for match in filter(None, map(_TEMPORARY_NAME.fullmatch, listdir(folder))):
        path = f"{folder}/{match[0]}"
        is_its = (match[1], int(match[2])) == (_host_mark(host), pid)
        if is_its and not (is_local(path) and processes.is_locked(local_path(path))):
            remove(path)


def _host_mark(host: str) -> str:
    return f"{zlib.crc32(host.encode()):08x}"
