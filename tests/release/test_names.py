"""A program written against a release keeps working: its modules, names, arguments and flags are all still there."""

import importlib

import public_names
import pytest
from store import RELEASES, under_alias

each_release = pytest.mark.parametrize("release", sorted(RELEASES.glob("[!.]*")), ids=lambda it: it.name)


@each_release
def test_every_module_imports(release):
    missing = []
    for path in (release / "modules.txt").read_text().split():
        try:
            importlib.import_module(path)
        except ImportError as error:
            missing.append(f"{path}: {error}")
    assert not missing, "\n".join(missing)


@each_release
def test_our_names_take_the_same_calls(release):
    faults = public_names.faults(release, "fulmen")
    assert not faults, "\n".join(faults)


@pytest.mark.slow
@each_release
@pytest.mark.parametrize("dialect", ["2", "1.9"])
def test_lightnings_names_take_the_same_calls(release, dialect):
    program = "import public_names; print(*public_names.faults(sys.argv[1], 'lightning'), sep='\\n')"
    faults = under_alias(dialect, program, release).strip()
    assert not faults, faults


@each_release
def test_the_command_keeps_its_flags(release):
    for words in map(str.split, (release / "commands.txt").read_text().splitlines()):
        command = [word for word in words if not word.startswith("-")]
        assert set(words) <= {*command, *public_names.command_words(*command)}


@pytest.mark.parametrize(
    ("now", "is_broken"),
    [
        ("(a, b=1, *, c=None)", False),
        ("(a=0, b=1, c=None, d=2, **more)", False),
        ("(b, a=1, *, c=None)", True),
        ("(a, *, b=1, c=None)", True),
        ("(a, /, b=1, *, c=None)", True),
        ("(a, b=2, *, c=None)", True),
        ("(a, b, *, c=None)", True),
        ("(a, b=1)", True),
        ("(a, b=1, *, c=None, d)", True),
        ("", True),
    ],
)
def test_the_comparison_tells_a_break_from_an_extension(now, is_broken):
    assert any(public_names.broken_calls("(a, b=1, *, c=None)", now)) == is_broken
