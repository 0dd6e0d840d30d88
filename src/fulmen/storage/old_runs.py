"""How earlier releases marked a run, so that what they left on disk is still found."""

import json
import os
import re
import sys
import zlib
from typing import Any

from fulmen.storage import files


def first_release_marker(root: str, module: str) -> tuple[str, dict[str, Any]] | None:
    """The note that this command left on SIGTERM before there were run records: its path, and its `folders`."""
    command = "\0".join([os.path.basename(sys.argv[0]), *sys.argv[1:], module])
    path = os.path.join(root, f".preempted-{zlib.crc32(os.fsencode(command)):08x}.json")
    if not files.exists(path):
        return None
    with files.open_file(path) as file:
        return path, json.load(file)


def command_checksum() -> int:
    """This command as release 0.1 put it in an identity."""
    words = [os.path.basename(sys.argv[0]), *sys.argv[1:], os.environ.get("SLURM_ARRAY_TASK_ID", "")]
    return zlib.crc32(ascii([word for word in words if not re.search(r"resume|ckpt|checkpoint|^last$", word)]).encode())
