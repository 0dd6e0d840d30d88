"""All that a run's record says about how to repeat it, for `fulmen show` and `fulmen diff`."""

import dataclasses
import os
import shlex
from typing import Any

from fulmen.history import checkpoints
from fulmen.history.runs import Found
from fulmen.storage.secrets import mask_settings, mask_words

_OF_A_START = ("time", "step", "host", "changed", "rollbacks", "seconds", "peak_memory")


def details_of(found: Found) -> dict[str, Any]:
    """The command, the code and the machine are those of the start that trained the run's checkpoint."""
    found.read()
    record, run = found.record, found.run
    attempts = record.attempts if record else []
    if record is None:
        files = [{"path": path} for path in checkpoints.in_folder(run.path)]
    else:
        kept = [it for it in record.checkpoints if "://" in it["path"] or os.path.exists(it["path"])]
        files = [
            {"path": found.from_here(it["path"]), **{key: it[key] for key in ("step", "full", "finite")}} for it in kept
        ]
    starts = [{key: it[key] for key in _OF_A_START if key in it} | _code_of(it) for it in attempts]
    details = dataclasses.asdict(run) | {"command": _command_of(found.attempt)}
    details |= {key: found.attempt.get(key) for key in ("folder", "git", "packages", "hardware")}
    details |= {"parent": record.parent if record else "", "starts": starts, "checkpoints": files}
    details["logs"] = [found.from_here(it) for it in (record.log_dirs if record else found.log_dirs)]
    details["evaluations"] = [dataclasses.asdict(it) for it in found.evaluations]
    return mask_settings(details)


def _code_of(attempt: dict[str, Any]) -> dict[str, str | None]:
    return {"command": _command_of(attempt), "commit": attempt.get("git", {}).get("commit")}


def _command_of(attempt: dict[str, Any]) -> str | None:
    if not (words := attempt.get("command")):
        return None
    if dialect := attempt.get("dialect"):
        words = ["fulmen", "run", "--dialect", dialect, *words[1:]]
    return shlex.join(mask_words(words))
