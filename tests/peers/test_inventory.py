"""The inventory has what the installed Lightning has."""

import json
import pathlib

import pytest

from fulmen.names import inventory

SCRIPT = pathlib.Path(__file__).parents[2] / "docs" / "build_inventory.py"
KINDS = ("class", "interface", "function")


@pytest.mark.parametrize(("dialect", "release"), [("2", "2.6"), ("1.9", "1.9")])
def test_every_class_and_function_is_listed(run_on, dialect, release):
    modules = json.loads(run_on("lightning", dialect, SCRIPT).splitlines()[-1])["modules"]
    defined = [(place, name) for place, its in modules.items() for name, (kind, _) in its.items() if kind in KINDS]
    assert len(defined) > 1500
    assert [it for it in defined if inventory.find(*it, release) is None] == []
