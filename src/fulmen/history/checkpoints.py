"""The checkpoints of runs that have no record, such as Lightning's."""

import contextlib
import itertools
import math
import os
import pickletools
import re
import zipfile

from fulmen.history.logs import Curves


def in_folder(home: str) -> list[str]:
    """The newest last, and "last.ckpt" first, since it repeats another or was not chosen for its score."""
    folder = os.path.join(home, "checkpoints")
    names = [it for it in os.listdir(folder) if it.endswith(".ckpt")] if os.path.isdir(folder) else []
    names.sort(key=lambda it: (not it.startswith("last"), os.lstat(os.path.join(folder, it)).st_mtime))
    return [os.path.join(folder, name) for name in names]


def logged_step_of(path: str, curves: Curves) -> float:
    """The last step that was logged before a file was saved. With several optimizers, only its epoch tells that."""
    counters = {name: int(it) for name, it in re.findall(r"(?<!\w)(epoch|step)=(\d+)", os.path.basename(path))}
    counters = counters if "step" in counters else _counters_in(path) or counters
    steps, epochs = curves.get("epoch", ([], []))
    of_epoch = [step for step, epoch in zip(steps, epochs, strict=True) if epoch <= counters.get("epoch", math.inf)]
    return min(counters.get("step", math.inf) - 1, max(of_epoch, default=math.inf))


def _counters_in(path: str) -> dict[str, int]:
    """They are the first entries of the file's pickle, which is only read as a list of opcodes."""
    counters = {}
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:  # any other file has none
        entry = next(it for it in archive.namelist() if it.endswith("/data.pkl"))
        with archive.open(entry) as file:
            opcodes = itertools.islice(pickletools.genops(file.read(200)), 14)
            values = [value for opcode, value, _ in opcodes if "INT" in opcode.name or "UNICODE" in opcode.name]
        pairs = itertools.pairwise(values)
        counters = {str(key).removeprefix("global_"): it for key, it in pairs if type(it) is int and type(key) is str}
    return counters
