"""The example is killed and started again, and exports what an unbroken run does."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from tokens import assert_equal

EXAMPLE = Path(__file__).parents[2] / "examples" / "lora.py"


def start(folder):
    command = [sys.executable, EXAMPLE, "--output", folder, "--steps", "5", "--save-every", "2", "--length", "16"]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )


def output_of(process):
    output = process.communicate(timeout=900)[0]
    assert process.returncode == 0, output[-4000:]
    return output


@pytest.mark.thorough
def test_killed_resumed_exported_and_generating(wait_for):
    killed = start("killed")
    wait_for(lambda: Path("killed/checkpoints/last.ckpt").exists() or killed.poll() is not None, 900)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    assert not Path("killed/export").exists() and Path("killed/checkpoints/last.ckpt").stat().st_size < 3 * 2**20
    outputs = [output_of(start(folder)) for folder in ("killed", "unbroken")]
    assert ".ckpt" in outputs[0] and "Generated: An exception is" in outputs[0]
    assert outputs[0].partition("Generated:")[2] == outputs[1].partition("Generated:")[2]
    assert_equal(load_file("killed/export/model.safetensors"), load_file("unbroken/export/model.safetensors"))
