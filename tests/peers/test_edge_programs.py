"""Odd flags and bad input give Lightning's result, or its type of exception."""

import json
import pathlib

import pytest
from test_random_programs import differences

# Lightning leaves these programs' final weights in no file. By name, the file that holds them here.
SAVED_ENDS = {
    "flags {'val_check_interval': 2.0}": "epoch=1-step=6.ckpt",
    "manual, never steps": "epoch=1-step=0.ckpt",
    "manual, raw optimizer": "epoch=1-step=0.ckpt",
}


def raised(result):
    return result.get("raises") if isinstance(result, dict) else None


@pytest.mark.parametrize("dialect", ["2", "1.9"])
def test_edge_programs(run_on, dialect):
    script = pathlib.Path(__file__).with_name("edge_programs.py")
    theirs, ours = (json.loads(run_on(it, dialect, script).splitlines()[-1]) for it in ("lightning", "fulmen"))
    found = []
    for name, file in SAVED_ENDS.items():
        theirs[name][3] = [file]
    assert "empty" in ours.pop("empty training data")["text"]  # Lightning ends such a fit as if it had trained
    del theirs["empty training data"]
    for name in theirs:
        if not (raised(theirs[name]) and raised(ours[name])):
            found += differences(theirs[name], ours[name], name)
        elif dialect == "2" and raised(theirs[name])[0] not in raised(ours[name]):  # the types are 2.x's in both
            found.append(f"{name}: {theirs[name]} against our {ours[name]}")
    assert len(theirs) > 100
    assert not found, "\n".join(found)
