"""Packages built on Lightning give the same numbers on fulmen. Each job prints its results as a last line of JSON."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

JOBS = sorted(pathlib.Path(__file__).parent.glob("*_job.py"))
# By a word in a job's name: the variable that names the Python of its environment.
ENVIRONMENTS = {"_vision_": "FULMEN_CLIENTS_VISION", "_24_": "FULMEN_CLIENTS_24"}


def results(folder, python, *command):
    os.mkdir(folder)
    run = subprocess.run([python, *command], cwd=folder, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr[-4000:]
    return json.loads(run.stdout.splitlines()[-1])


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.stem.removesuffix("_job"))
def test_the_numbers_are_lightnings(job):
    dialect = "1.9" if "_1x_" in job.name else "2.4" if "_24_" in job.name else "2"
    if dialect == "1.9":
        os.environ["PYTHONPATH"] = os.environ["FULMEN_CLIENTS_19"]
    python = next((os.environ[name] for word, name in ENVIRONMENTS.items() if word in job.name), sys.executable)
    expected = results("lightning", python, job)
    assert expected
    got = results("fulmen", python, "-m", "fulmen", "run", "--dialect", dialect, job)
    assert got == pytest.approx(expected, rel=1e-4, abs=1e-5)
