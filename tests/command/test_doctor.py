import os
import subprocess
import sys

import pytest
import torch

from fulmen.command.doctor import main

pytestmark = pytest.mark.slow


def test_it_trains_saves_and_resumes_on_two_devices_and_leaves_nothing(capfd):
    assert main(["--devices", "2"]) == 0
    report = " ".join(capfd.readouterr().out.split())
    backend, device = ("nccl", "cuda:1") if torch.cuda.device_count() else ("gloo", "cpu, cpu")
    facts = f"torch {torch.__version__.split('+')[0]}", device, f"DDPStrategy, backend {backend}", "Ranks ok, 2"
    for fact in (*facts, "Training ok", "Resuming ok", "Ready."):
        assert report.count(fact) == 1, fact
    assert os.listdir() == []


def test_it_names_the_step_that_failed_and_the_cause(capfd):
    assert main(["--accelerator", "cuda", "--devices", "99"]) == 1
    report = capfd.readouterr().out
    assert "FAILED       to choose the devices" in report and "Ready" not in report
    assert "finds no device here" in report or "asks for GPUs" in report


@pytest.mark.cpu_only("no device is used")
def test_it_reports_a_torch_that_cannot_be_imported_and_a_hang(tmp_path):
    def report(source):
        (tmp_path / "torch.py").write_text(source)
        command = [sys.executable, "-m", "fulmen", "doctor", "--timeout", "3"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 1 and "Versions" in done.stdout and "to import torch" in done.stdout
        return done.stdout

    assert "libcudnn is missing" in report("raise ImportError('libcudnn is missing')")
    assert "not done after 3 seconds" in report("import time; time.sleep(600)")


@pytest.mark.parametrize("arguments", [["--folder", "absent"], ["--timeout", "0"], ["--num-nodes", "two"]])
def test_bad_options_are_named(capsys, arguments):
    with pytest.raises(SystemExit):
        main(arguments)
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]
