"""A rank that is stuck in the program's own code is named, and does not keep the job from being ended."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
from small import loader, module, quiet

from fulmen.runtime.ranks import watchdog
from fulmen.strategies import DDPStrategy

pytestmark = pytest.mark.slow


def stuck_for(seconds):
    def ask_a_dead_server():
        time.sleep(seconds)

    def training_step(self, batch, batch_idx):
        if self.global_rank == 1 and self.global_step == 1:
            ask_a_dead_server()
        return self.loss(batch)

    return module(training_step=training_step)


def test_one_message_names_the_waiting_ranks_and_the_line_that_they_wait_for(impatient, monkeypatch, capfd):
    monkeypatch.setattr(watchdog, "STALL_SECONDS", 2.0)
    (trainer := quiet(devices=3, strategy="ddp_fork", max_epochs=1)).fit(stuck_for(8), loader(24))
    said = capfd.readouterr().err
    assert trainer.global_step == 4 and said.count("in ask_a_dead_server") == 1
    assert f"Ranks 0, 2 wait for:\n  rank 1, which is at {__file__}:" in said


def test_the_error_of_a_timeout_names_them_too(impatient):
    strategy = DDPStrategy(start_method="fork", timeout=timedelta(seconds=8))
    with pytest.raises(Exception, match=r"Rank 0 waits for:\n  rank 1, which is at .* in ask_a_dead_server"):
        quiet(devices=2, strategy=strategy).fit(stuck_for(60), loader(24))


def test_a_second_sigterm_ends_a_job_that_is_stuck(script, wait_for):
    source = """
    import pathlib, time
    from small import loader, module, quiet

    def training_step(self, batch, batch_idx):
        if self.global_rank == 1:
            pathlib.Path("stuck").touch()
            time.sleep(600)
        return self.loss(batch)

    quiet(devices=2, strategy="ddp_fork").fit(module(training_step=training_step), loader())
    """
    job = script(source, PYTHONPATH=os.fspath(Path(__file__).parents[2] / "support"))
    wait_for(Path("stuck").exists, 120)
    job.terminate()
    time.sleep(3)
    assert job.poll() is None
    job.terminate()
    assert "second SIGTERM" in job.communicate(timeout=60)[0] and job.returncode == 128 + signal.SIGTERM
