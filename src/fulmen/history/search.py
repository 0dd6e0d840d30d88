"""Finding the runs below a folder, or the one that a user names."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from fulmen.history import logs
from fulmen.history.runs import Found, Run
from fulmen.storage import run_records

_SHORTEST_ID = 4


def find_runs(roots: Sequence[str]) -> list[Found]:
    """Each run that has a record, and each other folder that holds a logger's files."""
    found, unrecorded, seen = [], [], set()
    for root in roots:
        if not os.path.isdir(root):
            raise NotADirectoryError(f"there is no folder {root!r}.")
        for folder, folders, names in os.walk(root):
            if (inode := _inode(folder)) in seen:
                folders.clear()
                continue
            seen.add(inode)
            folder = os.path.normpath(folder)
            if run_records.FOLDER in folders:
                found += [Found.of_record(path, folder) for path in run_records.paths_in(folder)]
            unrecorded += [folder] if logs.holds_logs(names) else []
            folders[:] = [
                it for it in folders if not it.startswith(".") and it not in ("site-packages", "node_modules")
            ]
    claimed = {_inode(folder) for it in found for folder in _folders_of(it)}
    _give_logs_to_the_latest(found)
    found += [Found(Run(folder), [folder]) for folder in unrecorded if _inode(folder) not in claimed]
    return sorted(found, key=lambda it: re.sub(r"\d+", lambda digits: digits[0].zfill(12), it.run.path))


def _give_logs_to_the_latest(found: list[Found]) -> None:
    """Fits that share a logger each count from step 0, so the folder's curves are those of the last of them."""
    taken: set[str] = set()
    for each in sorted(found, key=lambda it: -it.record.updated if it.record else 0):
        each.log_dirs = [folder for folder in each.log_dirs if folder not in taken]
        taken.update(each.log_dirs)


def _inode(folder: str) -> tuple[int, int] | str:
    """What all spellings of a folder have in common. Some mounts number no file."""
    try:
        status = os.stat(folder)
    except OSError:
        return folder
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(folder)


def _folders_of(found: Found) -> list[str]:
    """Those that it has logged to, also in later tests."""
    return [*found.log_dirs, *(os.path.join(found.run.path, it.log_dir) for it in found.evaluations if it.log_dir)]


def read_all(found: Sequence[Found]) -> Iterable[tuple[Run, logs.Curves]]:
    """Read one run after the other, with a progress bar if that takes long."""
    from tqdm import tqdm

    return ((each.run, each.read()) for each in tqdm(found, unit="run", delay=2, leave=False, disable=None))


def find_named(word: str, root: str = ".") -> list[Found]:
    """The runs in the folder `word`, or else those below `root` with that id, name or end of their path."""
    if os.path.isdir(word):
        found = find_runs([word])
        if len(found) == 1 and found[0].record is None:  # a resumed run keeps its record in its first folder
            beside = find_runs([os.path.normpath(os.path.join(word, os.pardir))])
            found = [it for it in beside if _inode(word) in map(_inode, _folders_of(it))] or found
        if found:
            return found
    found, ending = find_runs([root]), os.sep + os.path.normpath(word)
    named = [it for it in found if word in (it.run.name, it.run.id)]
    named = named or [it for it in found if (os.sep + it.run.path).endswith(ending)]
    named = named or [it for it in found if len(word) >= _SHORTEST_ID and (it.run.id or "").startswith(word)]
    if not named:
        raise FileNotFoundError(f"{word!r} is no run's folder, id or name. `fulmen runs` lists those below a folder.")
    return named


def find_one(word: str, root: str = ".") -> Found:
    first, *others = named = find_named(word, root)
    if others:
        listed = ", ".join(" ".join(filter(None, [it.run.id, it.run.path])) for it in named[:5])
        raise ValueError(
            f"{word!r} fits {len(named)} runs: {listed}{', ...' * (len(named) > 5)}. Give an id or folder."
        )
    return first


def _shared_parts(paths: list[list[str]]) -> int:
    places = enumerate(zip(*paths, strict=False))
    return next((place for place, parts in places if len(set(parts)) > 1), min(map(len, paths)))


def labels_of(runs: Sequence[Run]) -> tuple[str, list[str]]:
    """The folder that holds all the runs, and for each its name, or else its path from there, or else its id."""
    paths = [os.path.abspath(run.path).split(os.sep) for run in runs]
    depth = min(_shared_parts(paths), *(len(it) - 1 for it in paths))
    # Under Hydra, and with a root folder for each run, the paths differ only at their starts.
    tail = _shared_parts([it[:depth:-1] for it in paths])
    labels = [run.name or os.sep.join(it[depth : len(it) - tail]) for run, it in zip(runs, paths, strict=True)]
    if len({run.path for run in runs}) == 1 and len(runs) > 1:
        return runs[0].path, [run.name or run.id or run.path for run in runs]
    uses = Counter(labels)
    labels = [it if uses[it] == 1 else f"{it} {(run.id or run.path)[:6]}" for run, it in zip(runs, labels, strict=True)]
    folder = os.sep.join(paths[0][:depth]) or os.sep
    return folder if os.path.isabs(runs[0].path) else os.path.relpath(folder), labels


def ranking_metric(runs: Sequence[Run]) -> str | None:
    """The one that most runs monitor."""
    return next((name for name, _ in Counter(run.monitor for run in runs if run.monitor).most_common(1)), None)


def mode_among(runs: Sequence[Run], metric: str) -> str:
    """A saver's `mode` counts for more than the guess from the name."""
    modes = [run.modes[metric] for run in sorted(runs, key=lambda it: it.chosen_by != metric) if metric in run.modes]
    return "max" if modes[:1] == ["max"] else "min"


def best_first(runs: Sequence[Run], metric: str | None) -> list[Run]:
    """Those without a value come last, after those whose row is of weights that had diverged."""
    sign = -1 if mode_among(runs, metric or "") == "max" else 1

    def place(run: Run) -> tuple[bool, bool, float]:
        value, step = run.metrics.get(metric or ""), run.checkpoint_step or run.step or 0
        return value is None, run.diverged_at is not None and run.diverged_at < step, sign * (value or 0)

    return sorted(runs, key=place)
