"""Starting the ranks of one machine, and seeing to it that they end together."""

import contextlib
import copyreg
import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import types
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from fulmen.runtime.environments import LightningEnvironment, SLURMEnvironment
from fulmen.runtime.ranks import shutdown
from fulmen.runtime.ranks.control import Control
from fulmen.utilities.exceptions import SIGTERMException
from fulmen.utilities.rank_zero import rank_zero_only
from fulmen.utilities.seed import rng_state, set_rng_state

PREEMPTED = 128 + signal.SIGTERM
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_LAUNCHER_PID = "FULMEN_LAUNCHER_PID"
_LAST_RESORT_SECONDS = 120  # ranks end themselves when told to, but finish writing a checkpoint first


class Launcher(ABC):
    """Runs a function on every rank of this machine."""

    returns_results = False  # whether the ranks are other processes, so that results have to be sent back
    is_interactive_compatible = False

    @abstractmethod
    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` on each rank, and return what it returns here or, failing that, on the first."""

    def kill(self, signum: int) -> None:  # noqa: B027
        """Pass a signal on to the ranks that this launcher started."""


def _share_threads(processes: int) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        os.environ["OMP_NUM_THREADS"] = str(max(1, cores // processes))
        torch.set_num_threads(max(1, cores // processes))


def _ending(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"


def _meeting_place(environment: Any) -> dict[str, str]:
    return {"MASTER_ADDR": environment.main_address, "MASTER_PORT": str(environment.main_port)}


class SubprocessLauncher(Launcher):
    """This process becomes the machine's first rank, and starts the script again for each other one."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        strategy, environment = self._strategy, self._strategy.cluster_environment
        environment.validate_settings(num_devices=strategy.num_processes, num_nodes=strategy.num_nodes)
        strategy.release_lone_group()
        if strategy.num_processes > 1 and not dist.is_initialized():
            if not environment.creates_processes_externally:
                self._start_others()
            if not (isinstance(environment, SLURMEnvironment) and "SLURM_CPUS_PER_TASK" in os.environ):
                _share_threads(strategy.num_processes)  # with that option, each task has only its own cores already
        if os.name == "posix" and (launcher := os.environ.pop(_LAUNCHER_PID, None)):
            threading.Thread(target=_watch_launcher, args=(int(launcher),), daemon=True).start()
        return function(*args, **kwargs)

    def kill(self, signum: int) -> None:
        for child in shutdown.children:
            child.send_signal(signum)

    def _start_others(self) -> None:
        strategy, environment = self._strategy, self._strategy.cluster_environment
        commands = {rank: _command(rank) for rank in range(1, strategy.num_processes)}
        os.environ.update(_meeting_place(environment), LOCAL_RANK="0", NODE_RANK=str(environment.node_rank()))
        os.environ["WORLD_SIZE"] = str(strategy.num_processes * strategy.num_nodes)
        _share_threads(strategy.num_processes)
        for rank, (command, folder) in commands.items():
            variables = os.environ | {"LOCAL_RANK": str(rank), _LAUNCHER_PID: str(os.getpid())}
            shutdown.children.append(subprocess.Popen(command, env=variables, cwd=folder))
        leaving = threading.Event()
        observer = threading.Thread(target=_watch_children, args=(leaving,), daemon=True)
        observer.start()
        shutdown.at_exit(lambda: _wait_for_children(observer, leaving), priority=10)


def _command(local_rank: int) -> tuple[list[str], str | None]:
    """The command line that started this program, and the folder to run it in."""
    main = sys.modules["__main__"]
    if getattr(main, "__spec__", None) and main.__spec__ and main.__spec__.name != "__main__":
        command = [sys.executable, "-m", main.__spec__.name, *sys.argv[1:]]
    elif sys.argv[0] == "-c":
        command = [sys.executable, *sys.orig_argv[1:]]
    elif os.path.isfile(script := getattr(main, "__file__", None) or sys.argv[0]):
        command = [sys.executable, os.path.abspath(script), *sys.argv[1:]]
    else:
        raise RuntimeError("strategy='ddp' starts the script again, and this program has no file. Use 'ddp_fork'.")
    hydra = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if hydra is None or not hydra.initialized():
        return command, None
    # Hydra may have changed folder, and would give each rank an output folder of its own.
    runtime = hydra.get().runtime
    overrides = [f'hydra.run.dir="{runtime.output_dir}"', f"hydra.job.name=train_ddp_process_{local_rank}"]
    return [*command, *overrides, "hydra.output_subdir=null"], runtime.cwd


def _watch_launcher(pid: int) -> None:
    parent = os.getppid()
    try:
        while os.getppid() == parent:
            os.kill(pid, 0)
            time.sleep(0.5)
    except ProcessLookupError:
        pass
    shutdown.abort(f"Rank {rank_zero_only.rank} stops because the process that launched it has died.")


def _watch_children(leaving: threading.Event) -> None:
    while True:
        codes = [child.poll() for child in shutdown.children]
        for local_rank, code in enumerate(codes, start=1):
            too_soon = code is not None and not Control.ever_joined
            if not leaving.is_set() and (code not in (None, 0, PREEMPTED) or too_soon):
                shutdown.abort(f"The job stops because local rank {local_rank} {_ending(code)}.")
        if None not in codes:
            return
        time.sleep(0.05)


def _wait_for_children(observer: threading.Thread, leaving: threading.Event) -> None:
    """At exit. The launcher outlasts its ranks, so that its status is the job's and nothing is left behind."""
    if Control.ever_joined and shutdown.fatal_error() is None:
        observer.join()
        return
    leaving.set()
    observer.join(shutdown.GRACE_SECONDS + 2 if Control.ever_joined else 0)
    for child in shutdown.children:
        child.kill()


class _Parcel:
    """Carries objects to a spawned process, with tensors by value.

    torch would put them in shared memory, where the ranks would all update one set of weights and metric states.
    """

    def __init__(self, contents: Any) -> None:
        self.contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        reducers = multiprocessing.reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined]

        class Pickler(pickle.Pickler):
            dispatch_table = copyreg.dispatch_table | {
                kind: reduce for kind, reduce in reducers.items() if not reduce.__module__.startswith("torch.")
            }

            def reducer_override(self, obj: Any) -> Any:
                shared_on_purpose = type(obj) is torch.Tensor and obj.is_cpu and not obj.is_sparse and obj.is_shared()
                if shared_on_purpose:
                    return pickle.loads, (bytes(multiprocessing.reduction.ForkingPickler.dumps(obj)),)
                return NotImplemented

        buffer = io.BytesIO()
        torch.save(self.contents, buffer, types.SimpleNamespace(Pickler=Pickler, __name__="pickle"), 4)
        return bytes, (buffer.getvalue(),)


class MultiprocessingLauncher(Launcher):
    """Every rank is a spawned or forked process. The caller waits, and gets the first rank's return value."""

    returns_results = True

    def __init__(self, strategy: Any, start_method: str = "spawn") -> None:
        if start_method not in multiprocessing.get_all_start_methods():
            methods = ", ".join(["popen", *multiprocessing.get_all_start_methods()])
            raise ValueError(f"start_method={start_method!r} is not one of this system's: {methods}.")
        self._strategy, self._start_method = strategy, start_method
        self.is_interactive_compatible = start_method == "fork"
        self._processes: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_processes": []}

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        strategy, forks = self._strategy, self._start_method == "fork"
        strategy.release_lone_group()
        self._check_can_start()
        strategy.cluster_environment.validate_settings(strategy.num_processes, strategy.num_nodes)
        if isinstance(strategy.cluster_environment, LightningEnvironment):
            strategy.cluster_environment._main_port = -1  # the last launch's port may have been taken since
        variables = dict(os.environ) | _meeting_place(strategy.cluster_environment)
        job = (function, args, kwargs, None if forks else _settings())
        context: Any = multiprocessing.get_context(self._start_method)
        alive, keep_alive = context.Pipe(duplex=False)  # the ranks stop when the caller closes it, or dies
        inboxes, previous_handler = [], self._forward_sigterm()
        try:
            for rank in range(strategy.num_processes):
                inbox, outbox = context.Pipe(duplex=False)
                place = (variables | {"LOCAL_RANK": str(rank)}, strategy.num_processes, strategy.global_rank + rank)
                arguments = (job if forks else _Parcel(job), *place, outbox, alive, keep_alive if forks else None)
                process = context.Process(target=_run_rank, args=arguments, name=f"fulmen-rank-{rank}")
                process.start()
                self._processes.append(process)
                outbox.close()
                inboxes.append(inbox)
            return self._collect(inboxes, keep_alive)
        except KeyboardInterrupt:
            # A terminal has interrupted the ranks too, but a notebook interrupts this process alone.
            has_ended = any(process.join(0.5) or process.exitcode is not None for process in self._processes[:1])
            if not has_ended and os.name != "nt":  # there, `os.kill` ends a process outright
                self.kill(signal.SIGINT)
            self._wait_for_last_save()
            raise
        finally:
            keep_alive.close()
            deadline = time.monotonic() + _LAST_RESORT_SECONDS
            while time.monotonic() < deadline and any(process.is_alive() for process in self._processes):
                time.sleep(0.01)
            self.kill(_KILL)
            self._processes = []
            if previous_handler is not None:
                signal.signal(signal.SIGTERM, previous_handler)

    def kill(self, signum: int) -> None:
        for process in self._processes:
            if process.is_alive():
                os.kill(process.pid, signum)

    def _wait_for_last_save(self) -> None:
        """After Ctrl-C a fit finishes its step and saves, unless Ctrl-C is pressed again."""
        deadline = time.monotonic() + _LAST_RESORT_SECONDS
        try:
            while time.monotonic() < deadline and all(process.is_alive() for process in self._processes):
                time.sleep(0.01)
        except KeyboardInterrupt:
            self.kill(_KILL)

    def _check_can_start(self) -> None:
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            raise RuntimeError(
                "Each spawned rank imports the script, and this one starts training as it is imported. "
                'Move that under `if __name__ == "__main__":`.'
            )
        if self._start_method == "fork" and torch.cuda.is_initialized():
            raise RuntimeError(
                "CUDA is already in use in this process, and cannot be used in a fork of it. Restart, and put nothing "
                "on the GPU before launching; or use strategy='ddp' in a script."
            )
        if dist.is_initialized():
            raise RuntimeError("This process is already a rank of a job and cannot start another. Use strategy='ddp'.")

    def _forward_sigterm(self) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return None
        caller = os.getpid()

        def forward(signum: int, frame: Any) -> None:
            if os.getpid() == caller:
                self.kill(signum)

        return signal.signal(signal.SIGTERM, forward) or signal.SIG_DFL

    def _collect(self, inboxes: list[Any], keep_alive: Any) -> Any:
        """Wait for the ranks. Returns the first one's result, or raises the error that came first."""
        from multiprocessing.connection import wait

        reports: dict[int, tuple[float, str | None, bytes]] = {}
        failures: dict[int, float] = {}
        listening, running, deadline = list(inboxes), True, float("inf")
        while running:
            codes = [process.exitcode for process in self._processes]
            running = None in codes
            ready: list[Any] = wait(listening, 0.02)
            for inbox in ready:
                listening.remove(inbox)
                with contextlib.suppress(EOFError, OSError), inbox:
                    reports[inboxes.index(inbox)] = inbox.recv()
            for rank, code in enumerate(codes):
                if code not in (None, 0, PREEMPTED) and rank not in failures:
                    # The others' errors are likely to be consequences of a rank that died without a report.
                    failures[rank] = reports[rank][0] if rank in reports else -1 if code < 0 else time.time()
                    keep_alive.close()
                    deadline = min(deadline, time.monotonic() + _LAST_RESORT_SECONDS)
            if time.monotonic() > deadline:
                self.kill(_KILL)
        codes = [process.exitcode for process in self._processes]
        if not failures and PREEMPTED not in codes:
            return torch.load(io.BytesIO(reports[0][2]), "cpu", weights_only=False) if 0 in reports else None
        if all(codes[rank] == -signal.SIGTERM for rank in failures):
            raise SIGTERMException
        rank = min(failures, key=lambda rank: failures[rank])
        pid = self._processes[rank].pid
        if rank in reports:
            raise ProcessRaisedException(f"Local rank {rank} failed first:\n\n{reports[rank][1]}", rank, pid)
        name = signal.Signals(-codes[rank]).name if codes[rank] < 0 else None
        raise ProcessExitedException(f"Local rank {rank} {_ending(codes[rank])}.", rank, pid, codes[rank], name)


def _settings() -> dict[str, Any]:
    """What a forked rank inherits and a spawned one would lose."""
    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "rng": rng_state(devices=False),
    }


def _run_rank(
    job: Any, variables: dict[str, str], processes: int, rank: int, outbox: Any, alive: Any, inherited: Any
) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.update(variables)
    rank_zero_only.rank = rank
    if inherited is not None:
        inherited.close()
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and it would wait for them
    _share_threads(processes)
    threading.Thread(target=lambda: (alive.poll(None), shutdown.abort("")), daemon=True).start()
    try:
        function, args, kwargs, settings = torch.load(io.BytesIO(job), weights_only=False) if inherited is None else job
        if settings is not None:
            if settings["deterministic"]:
                torch.use_deterministic_algorithms(True, warn_only=settings["warn_only"])
            torch.backends.cudnn.benchmark = settings["benchmark"]
            set_rng_state(settings["rng"])
        result, buffer = function(*args, **kwargs), io.BytesIO()
        if variables["LOCAL_RANK"] == "0":
            torch.save(result, buffer, pickle_protocol=4)
            outbox.send((time.time(), None, buffer.getvalue()))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        outbox.send((time.time(), traceback.format_exc(), b""))
        sys.last_value = error  # for the farewell to the other ranks
        sys.exit(1)
