"""Who started this process, which rank it is, and where the ranks meet."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from typing import Any

import torch

from fulmen.dialect import current_dialect
from fulmen.utilities.exceptions import MissingVariableError
from fulmen.utilities.imports import is_installed, require
from fulmen.utilities.rank_zero import log, rank_zero_warn
from fulmen.utilities.warnings import PossibleUserWarning


def is_interactive() -> bool:
    """Whether this is a notebook or a prompt, which has no script that could be started again."""
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


def find_free_network_port() -> int:
    """A port that nothing on this machine uses at the moment."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


class ClusterEnvironment(ABC):
    """Tells a strategy about the job. Subclass it, and pass an instance in `plugins`, for another scheduler."""

    @property
    @abstractmethod
    def creates_processes_externally(self) -> bool:
        """Whether something else has started every rank."""

    @property
    @abstractmethod
    def main_address(self) -> str:
        """The host of rank 0."""

    @property
    @abstractmethod
    def main_port(self) -> int:
        """The port on that host where the ranks meet."""

    @staticmethod
    def detect() -> bool:
        """Whether this process runs in such an environment."""
        return False

    @abstractmethod
    def world_size(self) -> int:
        """The number of processes on all machines."""

    @abstractmethod
    def global_rank(self) -> int:
        """This process's number in the job."""

    @abstractmethod
    def local_rank(self) -> int:
        """This process's number on its machine."""

    @abstractmethod
    def node_rank(self) -> int:
        """This machine's number."""

    def set_world_size(self, size: int) -> None:  # noqa: B027
        """Take the size that the flags imply, unless the scheduler decides it."""

    def set_global_rank(self, rank: int) -> None:  # noqa: B027
        """Take the rank that the flags imply, unless the scheduler decides it."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:  # noqa: B027
        """Refuse flags that contradict the scheduler."""

    def teardown(self) -> None:  # noqa: B027
        """Clean up after a run."""


class LightningEnvironment(ClusterEnvironment):
    """No scheduler. Several machines each run the script with MASTER_ADDR, MASTER_PORT and NODE_RANK set."""

    def __init__(self) -> None:
        super().__init__()
        self._main_port, self._global_rank, self._world_size = -1, 0, 1

    @property
    def creates_processes_externally(self) -> bool:
        return "LOCAL_RANK" in os.environ

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    def main_port(self) -> int:
        if self._main_port == -1:
            self._main_port = int(os.environ.get("MASTER_PORT") or find_free_network_port())
        return self._main_port

    @staticmethod
    def detect() -> bool:
        return True

    def world_size(self) -> int:
        return self._world_size

    def set_world_size(self, size: int) -> None:
        self._world_size = size

    def global_rank(self) -> int:
        return self._global_rank

    def set_global_rank(self, rank: int) -> None:
        self._global_rank = rank

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    def node_rank(self) -> int:
        return int(os.environ.get("NODE_RANK", os.environ.get("GROUP_RANK", 0)))

    def teardown(self) -> None:
        os.environ.pop("WORLD_SIZE", None)

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        chooses_port = type(self).main_port is LightningEnvironment.main_port and "MASTER_PORT" not in os.environ
        if num_nodes > 1 and chooses_port and not torch.distributed.is_initialized():
            raise ValueError(
                f"num_nodes={num_nodes}, but the machines have no place to meet. Set MASTER_ADDR and MASTER_PORT alike "
                "on all of them, and NODE_RANK on each."
            )


class _Scheduled(ClusterEnvironment):
    """A scheduler that starts every rank and describes it in environment variables."""

    _size_variable, _rank_variable, _local_rank_variable, _node_variable = "WORLD_SIZE", "RANK", "LOCAL_RANK", ""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT", 12910))

    def _text(self, variable: str) -> str:
        if variable not in os.environ:
            raise MissingVariableError(
                f"{type(self).__name__} needs {variable}, which is not set. Did the scheduler start this?"
            )
        return os.environ[variable]

    def _read(self, variable: str) -> int:
        return int(self._text(variable))

    def world_size(self) -> int:
        return self._read(self._size_variable)

    def global_rank(self) -> int:
        return self._read(self._rank_variable)

    def local_rank(self) -> int:
        return self._read(self._local_rank_variable)

    def node_rank(self) -> int:
        return int(os.environ.get(self._node_variable, 0))


class TorchElasticEnvironment(_Scheduled):
    """Processes started by `torchrun`."""

    _node_variable = "GROUP_RANK"

    @staticmethod
    def detect() -> bool:
        return "TORCHELASTIC_RUN_ID" in os.environ

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if num_devices * num_nodes != self.world_size():
            raise ValueError(
                f"torchrun started {self.world_size()} processes, but devices={num_devices} and num_nodes={num_nodes}"
                f" make {num_devices * num_nodes}. Set them to its --nproc-per-node and --nnodes. If the number of "
                "nodes may change, pass num_nodes=int(os.environ['GROUP_WORLD_SIZE'])."
            )


class KubeflowEnvironment(_Scheduled):
    """Kubeflow's PyTorchJob, with one process in each pod. It is never detected: pass it in `plugins`."""

    _node_variable = "RANK"

    @property
    def main_address(self) -> str:
        return super().main_address if "RANK" in os.environ else self._text("MASTER_ADDR")

    @property
    def main_port(self) -> int:
        return super().main_port if "RANK" in os.environ else self._read("MASTER_PORT")

    @staticmethod
    def detect() -> bool:
        """In the 1.9 dialect, whether this is such a pod. The Trainer never asks."""
        in_pod = {"KUBERNETES_PORT", "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"} <= set(os.environ)
        return in_pod and current_dialect().old_constructors and not TorchElasticEnvironment.detect()

    def local_rank(self) -> int:
        return 0


class SLURMEnvironment(_Scheduled):
    """Tasks started by `srun`.

    With `auto_requeue`, the Trainer saves and requeues the job when `requeue_signal` (SIGUSR1 by default) arrives.
    """

    _size_variable, _rank_variable = "SLURM_NTASKS", "SLURM_PROCID"
    _local_rank_variable, _node_variable = "SLURM_LOCALID", "SLURM_NODEID"

    def __init__(self, auto_requeue: bool = True, requeue_signal: signal.Signals | None = None) -> None:
        super().__init__()
        self.auto_requeue = auto_requeue
        self.requeue_signal = requeue_signal or getattr(signal, "SIGUSR1", None)
        tasks = int(os.environ.get("SLURM_NTASKS", 1))
        if tasks > 1 and "SLURM_NTASKS_PER_NODE" not in os.environ:
            raise RuntimeError(f"The job has --ntasks={tasks}, which SLURM may spread unevenly. Use --ntasks-per-node.")
        if tasks > 1 and "SLURM_STEP_ID" not in os.environ and shutil.which("srun"):
            rank_zero_warn(f"The job has {tasks} tasks: start the script with `srun`.", category=PossibleUserWarning)

    @property
    def main_address(self) -> str:
        # A step may have only some of the job's nodes.
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
        return os.environ.get("MASTER_ADDR") or self.resolve_root_node_address(nodes)

    @property
    def main_port(self) -> int:
        job = os.environ.get("SLURM_JOB_ID")
        return int(os.environ.get("MASTER_PORT") or (15000 + int(job[-4:]) if job else 12910))

    @staticmethod
    def detect() -> bool:
        # In an interactive allocation the user starts the processes, as on any machine.
        return "SLURM_NTASKS" in os.environ and SLURMEnvironment.job_name() not in ("bash", "interactive")

    @staticmethod
    def job_name() -> str | None:
        """The job's name, if there is a job."""
        return os.environ.get("SLURM_JOB_NAME")

    @staticmethod
    def job_id() -> int | None:
        """The job's number; None outside a job and in an interactive one."""
        job = os.environ.get("SLURM_JOB_ID", "")
        return int(job) if job.isdigit() and SLURMEnvironment.job_name() not in ("bash", "interactive") else None

    @staticmethod
    def resolve_root_node_address(nodes: str) -> str:
        """The first host of a node list such as "gpu[05-09,12],login"."""
        return re.split(r"[, ]", re.sub(r"\[([^,\]-]*)[^\]]*\]", r"\1", nodes))[0]

    def requeue(self) -> bool:
        """Ask SLURM to run this job again. Returns whether it agreed."""
        job = os.environ["SLURM_JOB_ID"]
        if "SLURM_ARRAY_JOB_ID" in os.environ:
            job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        with contextlib.suppress(OSError):
            if subprocess.call(["scontrol", "requeue", job]) == 0:
                log.info(f"SLURM job {job} is back in the queue.")
                return True
        log.warning(f"`scontrol requeue {job}` failed. Submit it again with `ckpt_path='last'` to continue it.")
        return False

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        for flag, value, variable, option in (
            ("devices", num_devices, "SLURM_NTASKS_PER_NODE", "--ntasks-per-node"),
            ("num_nodes", num_nodes, "SLURM_NNODES", "--nodes"),
        ):
            if int(os.environ.get(variable, value)) != value:
                raise ValueError(f"{flag}={value}, but the job has {option}={os.environ[variable]}. Make them equal.")


class LSFEnvironment(_Scheduled):
    """Tasks started by IBM LSF's `jsrun`."""

    _size_variable, _rank_variable = "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK"
    _local_rank_variable = "JSM_NAMESPACE_LOCAL_RANK"

    def __init__(self) -> None:
        if not os.environ.get("LSB_DJOB_RANKFILE"):
            raise ValueError("LSFEnvironment needs LSB_DJOB_RANKFILE, which is not set. Did LSF start this?")
        self._text("LSB_JOBID")
        with open(os.environ["LSB_DJOB_RANKFILE"]) as file:
            self._hosts = list(dict.fromkeys(file.read().split()[1:]))  # the first line is the launch node

    @property
    def main_address(self) -> str:
        return self._hosts[0]

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT") or 10000 + self._read("LSB_JOBID") % 1000)

    @staticmethod
    def detect() -> bool:
        return {"LSB_JOBID", "LSB_DJOB_RANKFILE", "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_SIZE"} <= set(os.environ)

    def node_rank(self) -> int:
        return self._hosts.index(socket.gethostname())


class MPIEnvironment(_Scheduled):
    """Processes started by `mpirun`. Needs mpi4py."""

    def __init__(self) -> None:
        world = self._world()
        self._rank = world.Get_rank()
        self._hosts = world.allgather(socket.gethostname())
        self._main_port = world.bcast(find_free_network_port(), root=0)

    @staticmethod
    def _world() -> Any:
        return require("mpi4py.MPI").COMM_WORLD

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", self._hosts[0])

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT", self._main_port))

    @staticmethod
    def detect() -> bool:
        # Importing mpi4py starts MPI, which can abort a process that mpirun did not start.
        launched = any(name.startswith(("OMPI_COMM_WORLD_", "PMI_", "PMIX_", "MV2_COMM_")) for name in os.environ)
        return launched and is_installed("mpi4py") and MPIEnvironment._world().Get_size() > 1

    def world_size(self) -> int:
        return len(self._hosts)

    def global_rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        return self._hosts[: self._rank].count(self._hosts[self._rank])

    def node_rank(self) -> int:
        return list(dict.fromkeys(self._hosts)).index(self._hosts[self._rank])


def detect_environment() -> ClusterEnvironment:
    """The environment that started this process. torchrun comes first, since schedulers may run it."""
    kinds: Any = (TorchElasticEnvironment, SLURMEnvironment, LSFEnvironment, MPIEnvironment, LightningEnvironment)
    return next(kind for kind in kinds if kind.detect())()
