"""Details of the interface give Lightning's result, or an error that its `except` clause would catch."""

import ast
import functools
import json
import pathlib

import pytest
from test_edge_programs import raised
from test_random_programs import differences

SCRIPT = pathlib.Path(__file__).with_name("detail_programs.py")


def programs():
    """Each program with each dialect that it is for. They are read from the text, since importing needs Lightning."""
    for node in ast.parse(SCRIPT.read_text()).body:
        for mark in getattr(node, "decorator_list", ()):
            if isinstance(mark, ast.Call) and ast.unparse(mark.func) == "program":
                yield from ((dialect, node.name) for dialect in [it.value for it in mark.args] or ["2", "1.9"])


@pytest.fixture(scope="module")
def results(run_on):
    """Lightning's and ours, by program. One process runs all of a dialect, since starting it takes most of the time."""

    @functools.cache
    def of(dialect):
        return [json.loads(run_on(it, dialect, SCRIPT).splitlines()[-1]) for it in ("lightning", "fulmen")]

    return of


def with_our_errors(theirs, ours):
    """Their result, with our error in place of each of theirs that has one of our error's types."""
    if raised(theirs) and raised(ours):
        return ours if raised(theirs)[0] in raised(ours) else theirs
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        return list(map(with_our_errors, theirs, ours))
    return theirs


def test_there_are_programs_for_both_dialects():
    assert all(sum(dialect == it for it, _ in programs()) > 30 for dialect in ("2", "1.9"))


@pytest.mark.parametrize(("dialect", "name"), sorted(programs()))
def test_a_detail_program(results, dialect, name):
    theirs, ours = (it[name] for it in results(dialect))
    assert not raised(theirs), theirs
    found = list(differences(with_our_errors(theirs, ours), ours, name))
    assert not found, "\n".join(found)
