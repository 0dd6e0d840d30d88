"""Odd flags and bad input give Lightning's result, or its type of exception."""

import json
import pathlib

import pytest
from test_random_programs import differences


def raised(result):
    return result.get("raises") if isinstance(result, dict) else None


@pytest.mark.parametrize("dialect", ["2", "1.9"])
def test_edge_programs(run_on, dialect):
    script = pathlib.Path(__file__).with_name("edge_programs.py")
    theirs, ours = (json.loads(run_on(it, dialect, script).splitlines()[-1]) for it in ("lightning", "fulmen"))
    found = []
    for name in theirs:
        if not (raised(theirs[name]) and raised(ours[name])):
            found += differences(theirs[name], ours[name], name)
        elif dialect == "2" and raised(theirs[name])[0] not in raised(ours[name]):  # the types are 2.x's in both
            found.append(f"{name}: {theirs[name]} against our {ours[name]}")
    assert len(theirs) > 100
    assert not found, "\n".join(found)
