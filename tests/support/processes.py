"""Fixtures for tests that start processes. `tests/conftest.py` makes them available everywhere."""

import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

from fulmen import Fabric
from fulmen.runtime.ranks import shutdown, watchdog
from fulmen.utilities.rank_zero import rank_zero_only


@pytest.fixture(autouse=True)
def imports_for_forks(request):
    """Each forked rank would otherwise spend seconds on importing these."""
    if request.node.get_closest_marker("slow"):
        for module in (
            "torch._dynamo",
            "torch.distributed.checkpoint",
            "torch.distributed.fsdp",
            "fulmen.trainer.trainer",
        ):
            importlib.import_module(module)


@pytest.fixture
def on_ranks():
    """Runs `function(fabric)` on forked ranks, and returns every rank's result."""

    def run(function, count=2, **flags):
        fabric = Fabric(accelerator="cpu", devices=count, **{"strategy": "ddp_fork", **flags})
        return fabric.launch(lambda fabric: fabric.gather_objects(function(fabric)))

    return run


@pytest.fixture
def script(tmp_path):
    """Writes a script and starts it in a session of its own, whose processes end with the test."""
    started = []

    def start(source, *launcher, name="script.py", **variables):
        (tmp_path / name).write_text(textwrap.dedent(source))
        process = subprocess.Popen(
            [sys.executable, *launcher, name],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(shutdown, "GRACE_SECONDS", 0.3)


@pytest.fixture
def wait_for():
    def wait(condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return wait


@pytest.fixture(autouse=True)
def no_rank_is_left():
    yield
    rank_zero_only.rank = 0
    assert not [child for child in multiprocessing.active_children() if child.name.startswith("fulmen")]
