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


@pytest.mark.parametrize("dialect", ["2", "1.9"])
def test_callback_state_passes_both_ways(dialect, run_on, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    script = PROGRAMS.with_name("toolbox_exchange.py")

    def load(framework):
        return json.loads(run_on(framework, dialect, script, "load").splitlines()[-1])

    run_on("lightning", dialect, script, "save")
    expected = load("lightning")
    assert load("fulmen") == expected

    Path("ours").mkdir()
    monkeypatch.chdir("ours")
    run_on("fulmen", dialect, script, "save")
    for path in Path().glob("*.pickle"):
        path.unlink()
    assert load("lightning") == {name: weights for name, weights in expected.items() if "Bar" not in name}


def test_the_habits_of_client_packages_match_lightning(run_on):
    outputs = (run_on(framework, "2", PROGRAMS.with_name("client_habits.py")) for framework in ("lightning", "fulmen"))
    theirs, ours = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert [name for name, result in theirs.items() if "error" in result] == []
    assert ours == theirs
