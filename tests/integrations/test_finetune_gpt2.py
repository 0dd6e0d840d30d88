import pydoc_data.topics
import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_gpt2.py"


def validation_losses(steps):
    command = [sys.executable, EXAMPLE, "text.txt", "--steps", str(steps), "--block-size", "32"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert output.returncode == 0, output.stderr[-4000:]
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): validation loss (\S+)", output.stdout)}


def test_the_loss_falls_and_a_second_run_continues():
    Path("text.txt").write_text(pydoc_data.topics.topics["exceptions"] + pydoc_data.topics.topics["try"], "utf-8")
    first, second = validation_losses(6), validation_losses(8)
    assert first[6] < first[0] - 0.2
    assert list(second) == [6, 8] and second[6] == first[6]
