"""Starting XLA replicas, bringing back the first one's result, and seeing to it that they end together.

torch_xla forks a process for each chip and runs a thread in it for each device. It returns no results, and waits for
ever if one replica fails while the others are in a collective. So the replicas report through a temporary folder.
"""

import contextlib
import copy
import functools
import multiprocessing
import os
import pathlib
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.multiprocessing import ProcessRaisedException

from fulmen.runtime.launchers import Launcher
from fulmen.runtime.ranks import shutdown
from fulmen.runtime.xla import backend
from fulmen.runtime.xla.watch import ReplicaWatch
from fulmen.utilities.exceptions import SIGTERMException
from fulmen.utilities.rank_zero import set_thread_rank

_LAST_RESORT_SECONDS = 120  # replicas end themselves when told to, but finish writing a checkpoint first


class _Job(NamedTuple):
    call: tuple[Any, ...]  # the strategy, the function, its arguments and its keyword arguments
    folder: pathlib.Path
    caller: int


_jobs: list[_Job] = []  # forks inherit the job, so nothing of it has to be pickled
_one_thread_at_a_time = threading.Lock()


class XLALauncher(Launcher):
    """Runs a function on every XLA device of this machine. The caller waits, and gets the first one's result."""

    is_interactive_compatible = True

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self.returns_results = strategy.world_size > 1

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        strategy = self._strategy
        if not self.returns_results:
            return function(*args, **kwargs)
        if backend.has_started():
            raise RuntimeError(
                "This process has used an XLA device already, so it cannot start replicas. Restart, and put nothing on "
                "the device before launching; or use devices=1."
            )
        if "TORCHELASTIC_RUN_ID" in os.environ:
            raise RuntimeError("XLAStrategy starts its replicas itself. Run the script with python, not torchrun.")
        with tempfile.TemporaryDirectory(prefix="fulmen-xla-") as name, backend.cpu_devices(strategy.num_processes):
            folder = pathlib.Path(name)
            _jobs.append(_Job((strategy, function, args, kwargs), folder, os.getpid()))
            try:
                with _noting_sigterm(folder) if strategy.is_fitting else contextlib.nullcontext():
                    error = _run_replicas(folder)
            finally:
                _jobs.pop()
            if failures := sorted(folder.glob("failure-*")):
                _raise_again(failures[0])
            if error is not None:
                raise error
            return torch.load(folder / "result", "cpu", weights_only=False)


@contextlib.contextmanager
def _noting_sigterm(folder: pathlib.Path) -> Iterator[None]:
    """No replica is a main thread that could handle signals, but their processes inherit this handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.getsignal(signal.SIGTERM)

    def note(signum: int, frame: Any) -> None:
        (folder / "sigterm").touch()
        if callable(previous):
            previous(signum, frame)

    signal.signal(signal.SIGTERM, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


def _run_replicas(folder: pathlib.Path) -> BaseException | None:
    """Wait for the replicas, and stop them all if one fails or the caller is interrupted. Returns torch_xla's error."""
    launch, errors, over = backend.launcher(), [], threading.Event()

    def run() -> None:
        try:
            launch(_run_replica)
        except BaseException as error:
            errors.append(error)
        over.set()

    earlier = set(multiprocessing.active_children())
    processes: set[multiprocessing.process.BaseProcess] = set()
    threading.Thread(target=run, name="fulmen-xla-launch", daemon=True).start()
    try:
        while not over.wait(0.05) and not any(folder.glob("failure-*")) and not any(it.exitcode for it in processes):
            processes |= set(multiprocessing.active_children()) - earlier
    finally:
        (folder / "stop").touch()
        if not over.wait(_LAST_RESORT_SECONDS):
            for process in processes:
                process.kill()
    return errors[0] if errors else None


def _run_replica(rank: int) -> None:
    job, done, watch, failure = _jobs[-1], threading.Event(), None, None
    try:
        set_thread_rank(rank)
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and it would wait for them
        with contextlib.suppress(AttributeError):
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # on a pod, it is a pipe to ssh
        with _one_thread_at_a_time:
            backend.read_first_value()
            strategy, function, args, kwargs = copy.deepcopy(job.call) if backend.device_count() > 1 else job.call
        threading.Thread(target=_watch, args=(job, strategy, done), daemon=True).start()
        strategy.join()
        watch = ReplicaWatch(rank, functools.partial(_report, job.folder, rank))
        result = function(*args, **kwargs)
        backend.end_graph()  # the result may hang on a collective that all have to execute
        if strategy.local_rank == 0:
            torch.save(result, job.folder / "result", pickle_protocol=4)
    except BaseException as error:
        _report(job.folder, rank, failure := error)
    finally:
        if watch is not None:
            watch.leave(failure)
        done.set()


def _watch(job: _Job, strategy: Any, done: threading.Event) -> None:
    told = False
    while not done.wait(0.1):
        if (job.folder / "stop").exists() or os.getppid() != job.caller:
            shutdown.abort("")
        if not told and (told := (job.folder / "sigterm").exists()):
            strategy.flags.post(signal.SIGTERM.name)  # the name under which the Trainer posts it


def _report(folder: pathlib.Path, rank: int, error: BaseException) -> None:
    try:
        pickled = pickle.dumps(error)
        pickle.loads(pickled)
    except Exception:
        pickled = pickle.dumps(None)
    draft = folder / f"draft-{rank}-{threading.get_ident()}"
    draft.write_bytes(pickle.dumps((rank, os.getpid(), "".join(traceback.format_exception(error)), pickled)))
    draft.rename(folder / f"failure-{time.monotonic_ns():020}-{rank}")


def _raise_again(report: pathlib.Path) -> None:
    rank, pid, trace, pickled = pickle.loads(report.read_bytes())
    error, cause = pickle.loads(pickled), ProcessRaisedException(f"Rank {rank} failed first:\n\n{trace}", rank, pid)
    if error is None:
        raise cause
    raise error from None if isinstance(error, SIGTERMException) else cause
