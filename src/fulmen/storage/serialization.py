"""Checkpoint files: written whole or not at all, checked when read, and read without running code from them."""

import contextlib
import errno
import os
import pickle
import re
import shutil
import tempfile
import types
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import torch

from fulmen._torch import private
from fulmen.storage import files, pickling
from fulmen.storage.files import AnyPath
from fulmen.storage.limits import Allowance, TooLargeError
from fulmen.storage.migrations import FORMAT_VERSION

_CHUNK_BYTES = 4 * 2**20
_ZIP_MAGIC = b"PK\x03\x04"
_PRE_ZIP_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")  # torch.save's format before torch 1.6
_ZIP_FOLDER_FLAG = 0x10
_DROPPED_FROM_KEY = re.compile(r", 'save_on_train_epoch_end': \w+\}$")


class DamagedCheckpointError(RuntimeError):
    """A checkpoint file is cut short, fails its checksums, or is no checkpoint at all."""


def save(obj: Any, path: AnyPath) -> None:
    """Stream `obj` to a local or remote `path` in `torch.save`'s format. A failure leaves the old file in place."""
    with files.atomic_write(path) as file:
        writer = _Writer(file)
        torch.save(obj, writer, pickle_module=pickling.as_pickle_module())  # type: ignore[arg-type]
        if writer.error:
            raise writer.error


def load(path_or_url: AnyPath | IO[bytes], map_location: Any = None, weights_only: bool | None = None) -> Any:
    """Verify and read a checkpoint from a path, a URL or a binary file.

    No code from the file runs unless `weights_only` is False, or is None with `TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1`.
    """
    name = _name_of(path_or_url)
    trusted = is_trusted(weights_only)
    with _open(path_or_url) as file:
        _verify(file, name, limited=not trusted)
        with naming_errors(name, runs_code=trusted):
            checkpoint = _read(file, name, map_location, trusted)
    if isinstance(checkpoint, dict):
        check_format(checkpoint, name)
        _name_callback_keys(checkpoint.get("callbacks"))
    return checkpoint


def is_trusted(weights_only: bool | None) -> bool:
    """Whether the user has said that this load may run code from the file."""
    return weights_only is False or (weights_only is None and _is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"))


def verify(path: AnyPath | IO[bytes]) -> bool:
    """Raise `DamagedCheckpointError` if the file is damaged. Return whether checksums covered all that it holds."""
    with _open(path) as file:
        return _verify(file, _name_of(path))


def load_outline(path: AnyPath | IO[bytes]) -> Any:
    """Read a file's structure, unverified: tensors have shapes but no data, and unknown objects are left as names."""
    with _open(path, whole=False) as file, naming_errors(_name_of(path)):
        return _read_with(pickling.SkippingUnpickler, file, _name_of(path), "meta")


def load_mapped(path: str) -> Any:
    """Read a local file, unverified, with tensors that take memory only once used. Unknown objects become names."""
    with open(path, "rb") as file, naming_errors(_name_of(path)):
        _read_with(pickling.SkippingUnpickler, file, _name_of(path), "meta")  # refuses all that is no plain archive
        unpickler = pickling.SkippingUnpickler.for_file(_name_of(path), Allowance(file.seek(0, os.SEEK_END)))
        file.seek(0)
        is_archive = private.archive_records(file) is not None
        source = path if is_archive else _without_descriptor(file, os.path.getsize(path))
        file.seek(0)
        return torch.load(source, "cpu", pickling.as_pickle_module(unpickler), weights_only=False, mmap=is_archive)


def check_expansion(file: IO[bytes]) -> None:
    """Raise if a default load would refuse this file, without reading its tensors."""
    with naming_errors(_name_of(file)):
        _read_with(pickling.SafeUnpickler, file, _name_of(file), "meta")


@contextlib.contextmanager
def naming_errors(name: str, runs_code: bool = False) -> Iterator[None]:
    """Have errors in unpickling name the file. With `runs_code`, those of the file's own classes pass unchanged."""
    try:
        yield
    except pickling.RefusedError as refusal:
        raise pickle.UnpicklingError(_explain(name, refusal)) from None
    except TooLargeError as error:
        raise _too_large(name, error) from None
    except Exception as error:
        if isinstance(error, EOFError) or "unexpected EOF" in str(error):
            raise _damaged(name, "it ends early") from error
        seeks_outside = isinstance(error, OSError) and error.errno == errno.EINVAL
        if seeks_outside or (isinstance(error, RuntimeError) and "PytorchStreamReader" in str(error)):
            raise _damaged(name, error) from error
        if runs_code or isinstance(error, (OSError, Warning)) or _is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
            raise
        kind = type(error) if isinstance(error, (MemoryError, RuntimeError)) else pickle.UnpicklingError
        raise kind(f"The checkpoint {name} could not be read: {error!s:.500}") from error


def check_format(checkpoint: dict[str, Any], name: str) -> None:
    """Refuse a checkpoint whose `fulmen` entry is newer than this release understands."""
    extras = checkpoint.get("fulmen")
    version = extras.get("format") if isinstance(extras, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise RuntimeError(
            f"The checkpoint {name} has format version {version}, and this release of fulmen reads up to version"
            f" {FORMAT_VERSION}. Upgrade fulmen to load it."
        )


class _Writer:
    """Keeps a write's error for later, since torch would replace it with one about file offsets."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.error: BaseException | None = None

    def write(self, data: memoryview) -> int:
        try:
            # Remote files buffer all that one call hands them.
            for start in range(0, 0 if self.error else len(data), _CHUNK_BYTES):
                self.file.write(data[start : start + _CHUNK_BYTES])
        except BaseException as error:
            self.error = error.with_traceback(None)  # its frames hold views of memory that torch is about to free
        return len(data)

    def flush(self) -> None:
        """`atomic_write` flushes."""


@contextlib.contextmanager
def _open(source: Any, whole: bool = True) -> Iterator[IO[bytes]]:
    """Give a seekable file. Remote data that is read `whole` is fetched once, though it is read twice."""
    with contextlib.ExitStack() as stack:
        if hasattr(source, "read"):
            file, seekable = source, source.seekable()
        elif str(source).startswith(("http://", "https://")):
            file, seekable = stack.enter_context(open(_download(str(source)), "rb")), True
        else:
            file, seekable = stack.enter_context(files.open_file(source)), files.is_local(source) or not whole
        if not seekable:
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy, _CHUNK_BYTES)
            copy.seek(0)
            file = copy
        yield file


def _download(url: str) -> str:
    """Fetch into torch.hub's cache, under a name that tells apart two URLs that both end in `last.ckpt`."""
    name = f"{zlib.crc32(url.encode()):08x}-{os.path.basename(url.partition('?')[0])}"
    path = os.path.join(torch.hub.get_dir(), "checkpoints", name)
    if not os.path.exists(path):
        from urllib.request import urlopen

        with urlopen(url) as response, files.atomic_write(path) as file:
            shutil.copyfileobj(response, file, _CHUNK_BYTES)
            file.flush()
            with open(file.name, "rb") as written:
                _verify(written, repr(url))
    return path


def _verify(file: IO[bytes], name: str, limited: bool = True) -> bool:
    start = file.tell()
    head = file.read(32)
    is_zip = head.startswith(_ZIP_MAGIC)
    if not is_zip and _PRE_ZIP_MAGIC not in head:
        lfs = head.startswith(b"version https://git-lfs")
        reason = "it is a Git LFS pointer; run `git lfs pull`" if lfs else "it does not start like a PyTorch file"
        raise _damaged(name, reason if head else "it is empty")
    try:
        is_checked = is_zip and _check_members(file, Allowance(file.seek(0, os.SEEK_END)) if limited else None)
    except TooLargeError as error:
        raise _too_large(name, error) from None
    except Exception as error:  # a flipped bit in the zip's directory can raise nearly anything
        raise _damaged(name, "it is cut short" if "not a zip" in str(error) else error) from error
    file.seek(start)
    return is_checked


def _check_members(file: IO[bytes], allowance: Allowance | None) -> bool:
    """Return whether every member has a checksum. They are 0 under `torch.serialization.set_crc32_options(False)`."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        for member in members:
            if member.external_attr & _ZIP_FOLDER_FLAG and member.file_size:  # torch would not read its bytes
                raise zipfile.BadZipFile(f"{member.filename} is marked as a folder")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile(f"{member.filename} is compressed in a way that torch cannot read")
            if member.compress_type == zipfile.ZIP_STORED and member.file_size != member.compress_size:
                raise zipfile.BadZipFile(f"{member.filename} has two different sizes")
            if allowance is not None:
                allowance.spend(member.file_size)
            if member.CRC:
                with archive.open(member) as data:
                    while data.read(_CHUNK_BYTES):
                        pass
        return all(member.CRC or not member.file_size for member in members)


def _read(file: IO[bytes], name: str, map_location: Any, trusted: bool) -> Any:
    if _is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
        return torch.load(file, map_location, weights_only=True, mmap=False)
    if trusted:
        return torch.load(file, map_location, pickling.as_pickle_module(), weights_only=False, mmap=False)
    return _read_with(pickling.SafeUnpickler, file, name, map_location)


def _read_with(unpickler: type[pickling.SafeUnpickler], file: IO[bytes], name: str, map_location: Any) -> Any:
    # Given its own unpickler, torch.load would also open TorchScript and tar archives, which bypass that unpickler.
    start, size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(start)
    records, source = private.archive_records(file), file
    if records is None:
        source = _without_descriptor(file, size)  # torch tries tar only on real files
    elif "constants.pkl" in records:
        raise pickling.RefusedError("TorchScript code")
    file.seek(start)
    reader = pickling.as_pickle_module(unpickler.for_file(name, Allowance(size)))
    return torch.load(source, map_location, reader, weights_only=False, mmap=False)


def _without_descriptor(file: Any, size: int) -> Any:
    def read(count: int = -1) -> bytes:
        return file.read(min(count, size))  # a real file first allocates all that is asked for

    return types.SimpleNamespace(
        read=read, **{it: getattr(file, it) for it in ("readline", "readinto", "seek", "tell")}
    )


def _name_callback_keys(states: Any) -> None:
    """Bring up to date the keys of callback state: classes before Lightning 1.5, and a longer text before 1.9."""
    for key in list(states) if isinstance(states, dict) else ():
        if isinstance(key, (type, pickling.Unloaded)):
            states[key.__name__ if isinstance(key, type) else key.rpartition(".")[2]] = states.pop(key)
        elif isinstance(key, str) and (shorter := _DROPPED_FROM_KEY.sub("}", key)) not in states:
            states[shorter] = states.pop(key)


def _explain(name: str, refusal: pickling.RefusedError) -> str:
    what = refusal.args[0]
    allow = f"allow it with `torch.serialization.add_safe_globals([{what}])`, or " if " " not in what else ""
    return (
        f"The checkpoint {name} holds {what}, and loading that could run code. If you trust the file, {allow}"
        "pass `weights_only=False` (or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1)."
        " See fulmen's docs/checkpoint-files.md#reading."
    )


def _too_large(name: str, error: TooLargeError) -> TooLargeError:
    return TooLargeError(f"The checkpoint {name} {error}. If you trust the file, pass `weights_only=False`.")


def _damaged(name: str, reason: object) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint {name} is damaged: {reason}.")


def _name_of(source: Any) -> str:
    return repr(str(getattr(source, "name", "<stream>") if hasattr(source, "read") else source))


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")
