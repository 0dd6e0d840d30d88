"""However a run is told to stop, its finished steps are saved."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from jobs import CTRL_C, STEPS, TERM, Job, Model, Rows, fit, job, loader, unbroken
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from fulmen.callbacks import LambdaCallback, ModelCheckpoint
from fulmen.plugins import AsyncCheckpointIO, TorchCheckpointIO
from fulmen.runtime.ranks import shutdown
from fulmen.strategies import DDPStrategy
from fulmen.trainer.stopping import signals

pytestmark = pytest.mark.slow
TWO_RANKS = {"devices": 2, "strategy": "ddp_fork"}


@pytest.fixture(autouse=True)
def short_stalls(monkeypatch):
    monkeypatch.setattr(signals, "STALL_SECONDS", 1.0)


def saved_step():
    return torch.load("checkpoints/last.ckpt")["global_step"]


def to_whole_job(number):
    def send():
        subprocess.run(["kill", f"-{int(number)}", "--", f"-{os.getpgrp()}"], start_new_session=True, check=True)
        time.sleep(0.5)

    return send


def in_python():
    threading.Event().wait()


def in_c():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


class Stalling(Rows):
    """Stalls once this process has trained `steps` batches, or in a worker at its `loads`-th sample."""

    def __init__(self, wait=None, steps=None, loads=None, rank=None):
        super().__init__()
        self.wait, self.steps, self.loads, self.rank = wait, steps, iter(range(loads or 10**9)), rank

    def __getitem__(self, index):
        is_due = len(STEPS) == self.steps or next(self.loads, None) is None
        if is_due and self.rank in (None, int(os.environ.get("LOCAL_RANK", 0))):
            Path("stalled").touch()
            self.wait()
        return super().__getitem__(index)


def stopped_while_stalled(program, wait_for):
    stalled = Job(program)
    wait_for(Path("stalled").exists)
    time.sleep(0.5)  # for the steps on batches that are loaded already
    os.kill(stalled.process.pid, signal.SIGTERM)
    return stalled.wait()


@pytest.mark.parametrize(("wait", "steps"), [(in_python, 6), (in_python, 4), (in_c, 6)])
def test_sigterm_saves_while_the_data_stalls(wait, steps, wait_for):
    assert stopped_while_stalled(lambda: fit(loader(Stalling(wait, steps))), wait_for).status == 143
    again = job(lambda: fit(loader(Stalling())))
    assert (again.steps[0], again.result) == (steps, unbroken(fit))
    assert "Warning" not in again.said


def test_ctrl_c_in_a_stall_inside_c_saves_and_leaves_the_process_alive(wait_for):
    def long_call():
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # so that the call is not cut short
        try:
            ctypes.CDLL(None).sleep(4)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})

    def notebook():
        with pytest.raises(SystemExit):
            fit(loader(Stalling(long_call, 6)))
        return saved_step()

    stalled = Job(notebook)
    wait_for(Path("stalled").exists)
    os.kill(stalled.process.pid, signal.SIGINT)
    assert stalled.wait().result == 6


def test_sigterm_saves_while_a_worker_stalls(wait_for):
    assert stopped_while_stalled(lambda: fit(loader(Stalling(in_c, loads=8), num_workers=1)), wait_for).status == 143
    again = job(lambda: fit(loader(Stalling(), num_workers=1)))
    assert (again.steps[0], again.result) == (2, unbroken(lambda: fit(loader(num_workers=1))))


def test_sigterm_saves_while_the_second_of_two_loaders_stalls(wait_for):
    class Both(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch[0] + batch[1], batch_idx)

    stopped_while_stalled(lambda: fit([loader(), loader(Stalling(in_python, 6))], Both), wait_for)
    program = lambda: fit([loader(), loader(Stalling())], Both)  # noqa: E731
    again = job(program)
    assert (again.steps[0], again.result) == (6, unbroken(program))


@pytest.mark.parametrize("rank", [None, 1])
def test_sigterm_saves_while_the_data_of_ranks_stalls(rank, wait_for):
    stopped_while_stalled(lambda: fit(loader(Stalling(in_python, 3, rank=rank)), **TWO_RANKS), wait_for)
    assert saved_step() == 3
    again = job(lambda: fit(loader(Stalling()), **TWO_RANKS))
    assert "at step 3" in again.said
    assert "not bit for bit" in again.said if rank else again.result == unbroken(lambda: fit(**TWO_RANKS))


class Wrapped:
    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return (batch / 2 for batch in self.batches)


def started_earlier():
    data = loader(num_workers=1, persistent_workers=True)
    next(iter(data))
    return data


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["term", "ctrl-c"])
@pytest.mark.parametrize("data", [lambda: Wrapped(loader(num_workers=1)), started_earlier], ids=["wrapped", "earlier"])
def test_a_signal_to_the_whole_job_saves(data, number):
    program = lambda: fit(data())  # noqa: E731
    job(program, at={5: to_whole_job(number)})
    again = job(program)
    assert (again.steps[0], again.result) == (6, unbroken(program))


def test_workers_outlive_slurms_warning(monkeypatch, tmp_path):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > asked\n')
    Path("scontrol").chmod(0o755)
    variables = {"NTASKS": "1", "JOB_ID": "7", "JOB_NAME": "train", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    os.environ.update({f"SLURM_{name}": it for name, it in variables.items()}, PATH=f"{tmp_path}:{os.environ['PATH']}")

    def warn():
        to_whole_job(signal.SIGUSR1)()
        assert multiprocessing.active_children()

    program = lambda lr=0.02: fit(loader(num_workers=1), lambda: Model(lr), ckpt_path=None)  # noqa: E731
    job(program, at={5: warn})
    assert Path("asked").read_text() == "requeue 7\n"
    assert (job(lambda: program(lr=0.5)).steps[0], job(program).steps[0]) == (0, 6)


@pytest.mark.parametrize("signalled", [True, False])
def test_a_closed_output_pipe_loses_no_step(signalled):
    def close_output():
        reader, writer = os.pipe()
        for descriptor in (1, 2):
            os.dup2(writer, descriptor)
        if signalled:
            TERM()
        os.close(reader)

    def program():
        talk = LambdaCallback(on_train_batch_end=lambda *_: print("A step is done.", flush=True))
        return fit(callbacks=[talk], enable_progress_bar=True)

    assert job(program, at={5: close_output}).status == (143 if signalled else 1)
    again = job(program)
    assert (again.steps[0], again.result) == (6, unbroken(program))


def test_sigterm_in_the_closing_hooks_saves_the_last_step():
    def program(end=lambda *_: None):
        return fit(logger=True, callbacks=[LambdaCallback(on_train_end=end), ModelCheckpoint(every_n_epochs=2)])

    assert job(lambda: program(lambda *_: TERM())).status == 143
    again = job(program)
    assert (again.steps, again.result) == ([], unbroken(program))


def test_a_second_ctrl_c_leaves_at_once():
    stopped = job(fit, at={6: lambda: (CTRL_C(), CTRL_C(), Path("went on").touch())})
    assert (stopped.status, len(stopped.steps), Path("went on").exists()) == (1, 6, False)


@pytest.mark.parametrize("sent_to", ["the notebook", "the terminal"])
def test_ctrl_c_saves_on_forked_ranks(sent_to, monkeypatch):
    monkeypatch.setattr(shutdown, "GRACE_SECONDS", 0.3)

    def press():
        if torch.distributed.get_rank() == 0:
            os.kill(os.getppid() if sent_to == "the notebook" else 0, signal.SIGINT)
        time.sleep(2)

    program = lambda: fit(**TWO_RANKS)  # noqa: E731
    assert job(program, at={2: press}).status == 1
    assert saved_step() in (3, 4)
    assert job(program).result == unbroken(program)


def test_processes_that_the_program_starts_get_the_usual_signals():
    def start():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
        child.start()
        time.sleep(0.3)
        child.terminate()
        child.join()
        masks = subprocess.check_output(["grep", "SigBlk", "/proc/self/status"], text=True)
        assert (child.exitcode, int(masks.split()[1], 16)) == (-signal.SIGTERM, 0)

    if sys.platform != "linux":
        pytest.skip("reads /proc")
    assert len(job(fit, at={2: start}).steps) == 12


def test_a_background_save_is_finished_when_another_rank_fails(monkeypatch):
    monkeypatch.setattr(shutdown, "GRACE_SECONDS", 0.3)

    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            time.sleep(3)
            super().save_checkpoint(*args, **kwargs)

    def fail():
        assert torch.distributed.get_rank() == 0

    assert job(lambda: fit(plugins=[AsyncCheckpointIO(Slow())], **TWO_RANKS), at={3: fail}).status == 1
    assert os.listdir("checkpoints") == ["epoch=0-step=2.ckpt"]


def test_a_communication_hook_with_state_is_named_on_resuming():
    def program():
        hook = {"ddp_comm_state": powerSGD_hook.PowerSGDState(None), "ddp_comm_hook": powerSGD_hook.powerSGD_hook}
        return fit(devices=2, strategy=DDPStrategy(start_method="fork", **hook))

    job(program, at={2: TERM})
    assert "not bit for bit: the state of DDP's communication hook" in job(program).said
