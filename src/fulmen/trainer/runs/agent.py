"""The torchrun agent above this process, known by the folder that it gives each start: AGENT/attempt_N/RANK."""

from __future__ import annotations

import contextlib
import os
import signal
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from fulmen.runtime.ranks.shutdown import one_line
from fulmen.storage.secrets import mask_text
from fulmen.utilities.rank_zero import log

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

PID_VARIABLE = "FULMEN_AGENT_PID"  # set by `fulmen run`, whose program may start its ranks itself
_WAITS_FOR_PEERS = (os.path.join("torch", "distributed", ""), os.path.join("fulmen", "runtime", "ranks", ""))


def _folder() -> Path | None:
    folder = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent
    return folder if folder.parent.name.startswith("attempt_") and folder.is_dir() else None


def name() -> str:
    """Random for each agent, or "" without one."""
    return "" if (folder := _folder()) is None else folder.parents[1].name


def will_restart() -> bool:
    """Whether the agent starts this program again if it fails."""
    return _folder() is not None and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def meet(trainer: Trainer) -> dict[str, str]:
    """Return each of the job's agents, with a mark of its present start. Ends a job whose error has recurred.

    The count of restarts would not do as that mark, since it stays the same when a node joins.
    """
    if (folder := _folder()) is None:
        return {}
    _error_file(folder, trainer).unlink(missing_ok=True)  # the program has caught that error
    mine = (name(), f"{folder.parent.name} {folder.parent.stat().st_mtime_ns}", _recurring_error(folder))
    agents = trainer.strategy.exchange(mine, "the start of a run")
    if error := next((error for *_, error in agents if error), ""):
        _end_job(trainer, f"The job is not started again, since its last two starts both ended with this:\n  {error}")
    return {agent: start for agent, start, _ in agents}


def note_error(trainer: Trainer, error: BaseException) -> None:
    """Leave the error for the next start to see, unless it only shows that another rank has gone."""
    frames = traceback.extract_tb(error.__traceback__)
    is_own = isinstance(error, Exception) and not any(part in frames[-1].filename for part in _WAITS_FOR_PEERS)
    if is_own and (folder := _folder()) is not None:
        place = f"step {trainer.global_step}, at {frames[-1].filename}:{frames[-1].lineno}"
        with contextlib.suppress(OSError):
            _error_file(folder, trainer).write_text(f"{place}\n{mask_text(one_line(error))}", encoding="utf-8")


def _error_file(folder: Path, trainer: Trainer) -> Path:
    return folder / f"fulmen-error-{trainer.global_rank}.txt"


def _recurring_error(folder: Path) -> str:
    def first_error(attempt: int) -> tuple[str, str]:
        paths = folder.parents[1].glob(f"attempt_{attempt}/*/fulmen-error-*.txt")
        first = min(paths, key=lambda path: path.stat().st_mtime_ns, default=None)  # the others follow from it
        return ("", "") if first is None else first.read_text(encoding="utf-8").partition("\n")[::2]

    attempt = int(folder.parent.name.removeprefix("attempt_"))
    place, error = first_error(attempt - 1)
    return f"{error} ({place})" if place and place == first_error(attempt - 2)[0] else ""


def _end_job(trainer: Trainer, reason: str) -> None:
    """An agent has no status that means "do not restart", so it is sent SIGTERM."""
    if trainer.local_rank == 0:
        log.error(reason)
    trainer.strategy.barrier("the end of the job")
    is_agents_child = hasattr(os, "getsid") and os.getsid(0) == os.getpid()  # it gives each child a session
    pid = int(os.environ.get(PID_VARIABLE) or (os.getppid() if is_agents_child else 0))
    if pid > 1 and trainer.local_rank == 0:
        os.kill(pid, signal.SIGTERM)
    raise SystemExit(1)
