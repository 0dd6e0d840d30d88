"""The scheduler's job that this process belongs to, and the file in which a requeued one keeps its run."""

from __future__ import annotations

import os
import re

from fulmen.runtime.environments import SLURMEnvironment
from fulmen.storage import files
from fulmen.trainer.runs import agent

_REQUEUE_FILE = re.compile(r"hpc_ckpt_(\d+)(_\w+)?\.ckpt")


def job() -> str:
    """What all starts of a job have in common, or "" outside SLURM and torchrun."""
    if (number := SLURMEnvironment.job_id()) is not None:
        return f"slurm {number}"
    name = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    name = agent.name() if name == "none" else name
    return f"torchrun {name}" if name else ""


def restarts() -> list[int]:
    """How often the job has been started again by SLURM, and within this start by torchrun."""
    counts = (os.environ.get(name, "") for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    return [int(count) if count.isdigit() else 0 for count in counts]


def array_task() -> str:
    """The job's number within an array of SLURM's, or an indexed job of Kubernetes."""
    return os.environ.get("SLURM_ARRAY_TASK_ID") or os.environ.get("JOB_COMPLETION_INDEX", "")


def may_be_restarted() -> bool:
    """Whether a fit looks for an earlier start of its job, though it was given no `ckpt_path`. All ranks agree."""
    return SLURMEnvironment.detect() or bool(job())


def requeue_path(folder: str, run_id: str) -> str:
    """No two runs share one, so array tasks that are warned together do not get in each other's way."""
    return os.path.join(folder, f"hpc_ckpt_{SLURMEnvironment.job_id() or 0}_{run_id}.ckpt")


def requeue_files(folder: str) -> list[str]:
    """Ours and Lightning's, which has only a number in the name. The highest number comes first."""
    matches = filter(None, map(_REQUEUE_FILE.fullmatch, files.listdir(folder)))
    return [os.path.join(folder, match[0]) for match in sorted(matches, key=lambda it: -int(it[1]))]


def is_requeue_file(path: str) -> bool:
    return _REQUEUE_FILE.fullmatch(os.path.basename(path)) is not None
