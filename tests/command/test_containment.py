"""A program under `fulmen verify` changes no real file."""

import subprocess
import sys
from pathlib import Path

import pytest

from fulmen.command import containment

pytestmark = pytest.mark.slow
LARGE = b"x" * 2_000_000


@pytest.fixture(params=["by the kernel too", "by Python alone"])
def run(request, tmp_path, monkeypatch):
    """Runs code in the mirror of a project, checks that nothing real has changed, and returns the process."""
    if request.param == "by Python alone":
        monkeypatch.setattr(containment, "_landlock_version", lambda: 0)
    real, scratch = tmp_path / "real", tmp_path / "scratch"
    (real / "project/results").mkdir(parents=True)
    for index in range(201):
        (real / f"project/results/{index}").write_text("kept")
    for name in ("project/model.pt", "beside.bin"):
        (real / name).write_bytes(LARGE)
    monkeypatch.chdir(real / "project")

    def contents():
        return {it: it.is_file() and (it.read_bytes(), it.stat().st_mode) for it in real.rglob("*")}

    def start(code):
        before, work = contents(), containment.mirror(Path.cwd(), scratch / "files")
        command = [sys.executable, "-c", f"import os, shutil, sys\nreal = sys.argv[1]\n{code}", str(real)]
        done = subprocess.run(
            command, cwd=work, capture_output=True, text=True, **containment.process_options(scratch, {})
        )
        assert contents() == before
        return done

    return start


def test_writes_within_the_mirror_succeed(run):
    done = run("""
open("../beside.bin", "ab").write(b"y")
assert os.path.getsize("../beside.bin") == 2_000_001
os.chmod("results/0", 0o600), os.rename("results/1", "moved"), open("results/2", "w").write("new")
assert (open("results/2").read(), open("results/3").read()) == ("new", "kept")
shutil.rmtree("results")
import torch
torch.save(1, "model.pt")
assert torch.load("model.pt") == 1
""")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "code",
    [
        "open(f'{real}/beside.bin', 'w')",
        "shutil.rmtree(f'{real}/project/results')",
        "os.makedirs(f'{real}/new')",
        "open('results/../model.pt', 'w'); os.remove(os.path.realpath('../beside.bin'))",
        "sys.exit(bool(os.system('rm results/*')))",
    ],
)
def test_other_writes_are_refused(run, code):
    assert run(code).returncode == 1
