"""The built-in callbacks and the Tuner give Lightning's weights, rates, logs and saved state."""

import json
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("toolbox_programs.py")


@pytest.mark.parametrize("dialect", ["2", "1.9"])
def test_toolbox_programs_match_lightning(dialect, run_on, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # 1.9 cannot reload its Tuner's files otherwise
    outputs = (run_on(framework, dialect, PROGRAMS) for framework in ("lightning", "fulmen"))
    theirs, ours = (json.loads(output.splitlines()[-1], parse_constant=str) for output in outputs)
    assert [name for name, result in theirs.items() if "error" in result] == []
    assert ours == theirs
