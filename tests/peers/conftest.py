"""Tests here compare fulmen with the real Lightning, each in a process of its own."""

import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def lightning_19():
    """The folder that holds Lightning 1.9.5, for PYTHONPATH."""
    folder = os.environ.get("FULMEN_LIGHTNING_19", "")
    if not os.path.isdir(os.path.join(folder, "pytorch_lightning")):
        pytest.fail("FULMEN_LIGHTNING_19 must name a folder that holds Lightning 1.9.5. `make test-peers` sets it.")
    return folder


@pytest.fixture(scope="session")
def run_on(request):
    """`run_on("lightning" or "fulmen", "2" or "1.9", *Python's arguments)` returns what the program printed."""

    def run(framework, dialect, *arguments, timeout=600):
        command, environment = [sys.executable], dict(os.environ)
        if framework == "fulmen":
            command += ["-m", "fulmen", "run", "--dialect", dialect]
        elif dialect == "1.9":
            environment["PYTHONPATH"] = request.getfixturevalue("lightning_19")
        command += map(str, arguments)
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
        assert result.returncode == 0, f"{framework} {dialect} failed:\n{result.stderr[-4000:]}"
        return result.stdout

    return run
