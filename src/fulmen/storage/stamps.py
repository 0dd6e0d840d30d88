"""Which run wrote a checkpoint, read without loading its tensors."""

import warnings
from typing import Any

from fulmen.storage import files, serialization, shards
from fulmen.storage.files import AnyPath

_KEYS = {"id": str, "identity": dict, "order": list, "full": bool, "finite": bool, "is_at_limit": bool}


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
    return stamp_in(outline_of(path))
