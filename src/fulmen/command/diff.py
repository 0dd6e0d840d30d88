"""`fulmen diff`: where two runs or two checkpoints differ, and by how much."""

import argparse
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from fulmen.history import search, settings
from fulmen.history.details import details_of
from fulmen.runtime.deepspeed import files as engine_files
from fulmen.storage import files, serialization, shards

# These hold paths, times and the run's id, which differ between any two runs.
_BOOKKEEPING = ("callbacks", "fulmen", "loops", "pytorch-lightning_version")
_TITLES = {"state_dict": "weights", "optimizer_states": "optimizer", "hyper_parameters": "hyperparameter"}
_CHUNK, _LINES_SHOWN = 2**22, 40


def _load(path: str) -> Any:
    if engine_files.is_engines_folder(path):
        raise ValueError(f"{path} is DeepSpeed's. Convert it to one file first.")
    if folder := shards.find_folder(path):
        return shards.open_lazily(folder, None)
    if not files.exists(path) or files.is_dir(path):
        raise FileNotFoundError(f"there is no checkpoint at {path!r}.")
    if not files.is_local(path):
        return serialization.load(path, "cpu")
    serialization.verify(path)
    return serialization.load_mapped(files.local_path(path))


def _flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(item, f"{name}.{key}" if " " in name else f"{name} {key}")
    elif isinstance(value, (list, tuple)) and any(isinstance(it, (Mapping, Tensor, list)) for it in value):
        yield from _flattened(dict(enumerate(value)), name)
    else:
        yield name, list(value) if isinstance(value, tuple) else value


def _entries(checkpoint: Any) -> dict[str, Any]:
    parts = checkpoint if isinstance(checkpoint, Mapping) else {"value": checkpoint}
    kept = {_TITLES.get(key, str(key)): value for key, value in parts.items() if key not in _BOOKKEEPING}
    return dict(entry for title, value in kept.items() for entry in _flattened(value, title))


def _tensor_difference(first: Tensor, second: Tensor) -> str | None:
    if first.shape != second.shape:
        return f"the shapes are {tuple(first.shape)} and {tuple(second.shape)}"
    count, gap, size = 0, torch.zeros(()), 0.0
    for ours, theirs in zip(
        *(shards.read(it).to_dense().reshape(-1).split(_CHUNK) for it in (first, second)), strict=True
    ):
        wide = torch.complex128 if ours.is_complex() or theirs.is_complex() else torch.float64
        ours, theirs = (it.detach().to(wide) for it in (ours, theirs))
        differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
        if differs.any():
            count, gap = count + int(differs.sum()), gap.maximum((ours - theirs)[differs].abs().max())
        size = max(size, float(ours.abs().nan_to_num(0, 0).max())) if len(ours) else size
    found = [f"{count} of {first.numel()} values differ, by up to {gap:.3g} (the largest is {size:.3g})"] * bool(count)
    found += [f"the dtypes are {first.dtype} and {second.dtype}"] * (first.dtype != second.dtype)
    return "; ".join(found) or None


def _difference(first: Any, second: Any) -> str | None:
    if hasattr(first, "__array__") and hasattr(second, "__array__") and "O" not in _kinds(first, second):
        return _tensor_difference(*(it if isinstance(it, Tensor) else torch.tensor(it) for it in (first, second)))
    return None if repr(first) == repr(second) else f"{first!r:.80} and {second!r:.80}"


def _kinds(*arrays: Any) -> str:
    """An "O" for each NumPy array that holds something other than numbers."""
    return "".join("" if getattr(it.dtype, "kind", "f") in "biufc" else "O" for it in arrays)


def _is_checkpoint(word: str) -> bool:
    if shards.find_folder(word) or engine_files.is_engines_folder(word):
        return True
    return not files.is_dir(word) and (files.exists(word) or word.endswith((".ckpt", ".pt", ".pth")))


def _entries_of_run(word: str) -> dict[str, Any]:
    """What was done and what came of it, without the paths, times and ids that differ between any two runs."""
    details = details_of(search.find_one(word))
    entries = {name: details[name] for name in ("status", "step", "command")}
    git = details["git"] or {}
    entries |= {"commit": git.get("commit"), "files that differ from the commit": git.get("changed")}
    given = {name: it for name, it in details["settings"].items() if not name.startswith("command.")}
    parts = {"setting": given, "metric": details["metrics"], "hardware": details["hardware"]}
    for title, part in (parts | {"package": details["packages"]}).items():
        entries |= settings.flat(part or {}, f"{title} ")
    return entries


def _read_both(first: str, second: str) -> list[dict[str, Any]]:
    if _is_checkpoint(first) or _is_checkpoint(second):
        return [_entries(_load(it)) for it in (first, second)]
    return [_entries_of_run(it) for it in (first, second)]


def main(arguments: list[str]) -> int:
    """As with `diff`, the status is 0 if they are the same, 1 if they differ, and 2 if one cannot be read."""
    parser = argparse.ArgumentParser(prog="fulmen diff", description="Show where two checkpoints or runs differ.")
    parser.add_argument("first", help="a checkpoint file or folder of shards; or a run's folder, id or name")
    parser.add_argument("second", help="another of the same kind")
    parser.add_argument("--all", action="store_true", help=f"list every difference, not the first {_LINES_SHOWN}")
    options = parser.parse_args(arguments)
    lines = []
    try:
        first, second = _read_both(options.first, options.second)
        for name in tqdm([*(first | second)], delay=2, leave=False, disable=None):
            if name not in first or name not in second:
                lines.append(f"{name}: only in {options.first if name in first else options.second}")
            elif found := _difference(first[name], second[name]):
                lines.append(f"{name}: {found}")
    except Exception as error:  # a damaged file can raise nearly anything
        print(f"fulmen diff: {error}", file=sys.stderr)
        return 2
    lines.sort(key=lambda line: line.startswith("weights") + 2 * line.startswith("optimizer"))  # the few come first
    for line in lines if options.all else lines[:_LINES_SHOWN]:
        print(line if line.isprintable() else ascii(line))
    more = " `--all` lists them all." if len(lines) > _LINES_SHOWN and not options.all else ""
    print(
        f"{len(lines)} of {len(first | second)} entries differ.{more}"
        if lines
        else f"All {len(first)} entries are the same."
    )
    return int(bool(lines))
