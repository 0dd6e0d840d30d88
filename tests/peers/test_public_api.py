"""Every public name, method and argument of Lightning is ours too, but for the list in left_out.txt."""

import fnmatch
import json
import pathlib
import re

import pytest

WALK = pathlib.Path(__file__).with_name("api_walk.py")
PACKAGES = {"2": ["lightning.pytorch", "lightning.fabric"], "1.9": ["pytorch_lightning", "lightning_fabric"]}


@pytest.fixture(scope="module")
def gaps(run_on, tmp_path_factory):
    found = {}
    for dialect, packages in PACKAGES.items():
        api = tmp_path_factory.mktemp("api") / "api.json"
        api.write_text(run_on("lightning", dialect, WALK, "describe", *packages).splitlines()[-1])
        assert len(json.loads(api.read_text())) > 400
        found[dialect] = json.loads(run_on("fulmen", dialect, WALK, "compare", api).splitlines()[-1])
    return found


@pytest.fixture(scope="module")
def left_out():
    lines = WALK.with_name("left_out.txt").read_text(encoding="utf-8").splitlines()
    return [pattern for line in lines if line and not line.startswith("#") for pattern in expand(line)]


def expand(pattern):
    match = re.search(r"\{(.+?)\}", pattern)
    if match is None:
        return [pattern]
    return [it for choice in match[1].split(",") for it in expand(pattern.replace(match[0], choice.strip(), 1))]


def matches(gap, pattern):
    return fnmatch.fnmatchcase(f".{gap}", f"*.{pattern}")


@pytest.mark.parametrize("dialect", PACKAGES)
def test_every_gap_is_listed(gaps, left_out, dialect):
    assert {gap: why for gap, why in gaps[dialect].items() if not any(matches(gap, it) for it in left_out)} == {}


def test_the_list_holds_only_real_gaps(gaps, left_out):
    assert [it for it in left_out if not any(matches(gap, it) for found in gaps.values() for gap in found)] == []
