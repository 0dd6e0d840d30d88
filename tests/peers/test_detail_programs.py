"""Details of the interface give Lightning's result, or an error that its `except` clause would catch."""

import json
import pathlib

import pytest
from test_edge_programs import raised
from test_random_programs import differences


def with_our_errors(theirs, ours):
    """Their result, with our error in place of each of theirs that has one of our error's types."""
    if raised(theirs) and raised(ours):
        return ours if raised(theirs)[0] in raised(ours) else theirs
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        return list(map(with_our_errors, theirs, ours))
    return theirs


@pytest.mark.parametrize("dialect", ["2", "1.9"])
def test_detail_programs(run_on, dialect):
    script = pathlib.Path(__file__).with_name("detail_programs.py")
    theirs, ours = (json.loads(run_on(it, dialect, script).splitlines()[-1]) for it in ("lightning", "fulmen"))
    assert len(theirs) > 30
    assert [name for name, result in theirs.items() if raised(result)] == []
    found = [it for name in theirs for it in differences(with_our_errors(theirs[name], ours[name]), ours[name], name)]
    assert not found, "\n".join(found)
