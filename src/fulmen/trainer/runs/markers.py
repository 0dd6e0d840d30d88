"""The files by which a stopped job finds its way back, other than run records: SLURM's and the first release's."""

from __future__ import annotations

import json
import os
import re
import sys
import zlib
from typing import TYPE_CHECKING, Any

from fulmen.storage import files

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer


def requeue_checkpoints(folder: str) -> dict[int, str]:
    """The checkpoints of requeued SLURM jobs by their numbers, newest first."""
    matches = filter(None, (re.fullmatch(r"hpc_ckpt_(\d+)\.ckpt", name) for name in files.listdir(folder)))
    return dict(sorted(((int(match[1]), os.path.join(folder, match[0])) for match in matches), reverse=True))


def first_release_marker(trainer: Trainer) -> tuple[str, dict[str, Any]] | None:
    """The note that this command left on SIGTERM under the first release: its path, and its `folders`."""
    command = "\0".join([os.path.basename(sys.argv[0]), *sys.argv[1:], type(trainer.lightning_module).__qualname__])
    path = os.path.join(trainer.default_root_dir, f".preempted-{zlib.crc32(os.fsencode(command)):08x}.json")
    if not files.exists(path):
        return None
    with files.open_file(path) as file:
        return path, json.load(file)
