import runpy
import sys
from pathlib import Path


def test_the_benchmark_runs_and_finds_no_wait_in_our_steps(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--tiny", "--rounds", "1"])
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/gpu.py"), run_name="__main__")
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "| fulmen |" in line]
    assert [int(row[5]) for row in rows] == [0, 0, 0]
    assert max(float(row[6]) for row in rows) < 1e-3
