"""Which run wrote a checkpoint, read without loading its tensors."""

import contextlib
import json
import warnings
import zipfile
from typing import Any

from fulmen.storage import files, serialization, shards
from fulmen.storage.files import AnyPath

_KEYS = {"id": str, "identity": dict, "order": list, "full": bool, "finite": bool, "is_at_limit": bool}
_TEXT_BEGINS = "fulmen run stamp: "
_MOST_PICKLE_BYTES = 16 * 2**20


def with_text(stamp: dict[str, Any]) -> dict[str, Any]:
    """Add a copy of a stamp as one string, which `read_stamp` finds without unpickling the checkpoint."""
    return stamp | {"text": _TEXT_BEGINS + json.dumps(stamp)}


def is_there(path: AnyPath) -> bool:
    """Whether a checkpoint can be read from this path, also if its writer died while replacing a sharded one."""
    return files.exists(path) or shards.find_folder(path) is not None


def outline_of(path: AnyPath) -> dict[str, Any] | None:
    """A checkpoint without its data, or None if it is gone, damaged or in a format of the user's."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            folder = shards.find_folder(path)
            outline = serialization.load_outline(path if folder is None else f"{folder}/{shards.REST}")
    except Exception:
        return None
    return outline if isinstance(outline, dict) else None


def stamp_in(checkpoint: dict[str, Any] | None) -> dict[str, Any] | None:
    """The entry that names the run. Lightning and the first release wrote none."""
    extras = (checkpoint or {}).get("fulmen")
    stamp = extras.get("run") if isinstance(extras, dict) else None
    is_whole = isinstance(stamp, dict) and all(type(stamp.get(key)) is kind for key, kind in _KEYS.items())
    return stamp if is_whole and stamp and stamp["id"].isalnum() else None  # the id becomes the name of a file


def read_stamp(path: AnyPath) -> dict[str, Any] | None:
    pickled = _pickle_in(path)
    if pickled is not None and b"fulmen" not in pickled:
        return None
    if pickled is not None and pickled.count(_TEXT_BEGINS.encode()) == 1:
        text = pickled.partition(_TEXT_BEGINS.encode())[2].decode("latin-1")
        with contextlib.suppress(ValueError, RecursionError):
            return stamp_in({"fulmen": {"run": json.JSONDecoder().raw_decode(text)[0]}})
    return stamp_in(outline_of(path))


def _pickle_in(path: AnyPath) -> bytes | None:
    """All but the tensors of a file that `torch.save` wrote."""
    with contextlib.suppress(Exception), files.open_file(path) as file, zipfile.ZipFile(file) as archive:
        entry = next(it for it in archive.infolist() if it.filename.endswith("/data.pkl"))
        return archive.read(entry) if entry.file_size <= _MOST_PICKLE_BYTES else None
    return None
