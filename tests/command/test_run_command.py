"""`fulmen run` is `python`, plus the alias. Few of these programs import torch, so they start quickly."""

import json
import os
import pathlib
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

FULMEN = [sys.executable, "-m", "fulmen"]
WHO = "import lightning, pytorch_lightning; print(lightning.__spec__.origin, pytorch_lightning.__spec__.origin)"
SELF_PORTRAIT = """
import json, sys
print(json.dumps([sys.argv, __name__, sys.path[0], sys.flags.optimize, sys.stdin.read(), "torch" in sys.modules]))
sys.exit(3)
"""


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def install_lightning(version):
    """Put a package that stands for the real one on PYTHONPATH."""
    for name in ("lightning", "pytorch_lightning"):
        pathlib.Path("site", name).mkdir(parents=True)
        pathlib.Path("site", name, "__init__.py").write_text("")
        pathlib.Path("site", f"{name}-{version}.dist-info").mkdir()
        pathlib.Path("site", f"{name}-{version}.dist-info", "METADATA").write_text(f"Name: {name}\nVersion: {version}")
    os.environ["PYTHONPATH"] = os.path.abspath("site")


@pytest.mark.parametrize(
    "arguments",
    [
        ["sub/portrait.py", "--dialect", "x", "--devices", "2", "-I", "a b"],
        ["-m", "sub.portrait", "--help"],
        ["-c", SELF_PORTRAIT, "-E"],
        ["-O", "-W", "ignore", "-X", "utf8", "sub/portrait.py"],
        ["missing.py"],
        ["-"],
    ],
    ids=["script", "module", "code", "flags", "missing", "stdin"],
)
def test_a_program_sees_what_it_sees_under_python(arguments):
    pathlib.Path("sub").mkdir()
    pathlib.Path("sub/portrait.py").write_text(SELF_PORTRAIT)
    plain = run(sys.executable, *arguments, input="print('typed')")
    ours = run(*FULMEN, "run", "--dialect=2", *arguments, input="print('typed')")
    assert (ours.returncode, ours.stdout, ours.stderr) == (plain.returncode, plain.stdout, plain.stderr)


def test_signals_reach_the_program_itself():
    code = "import os; print(os.getpid(), flush=True); input()"
    with subprocess.Popen([*FULMEN, "run", "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM


@pytest.mark.parametrize("start", [[*FULMEN, "run", "job.py"], [sys.executable, "job.py", "alias"]])
def test_the_alias_wins_over_an_installed_lightning_in_every_child(start):
    install_lightning("2.1.0")
    pathlib.Path("job.py").write_text(f"""
import multiprocessing, subprocess, sys
if __name__ == "__main__":
    if sys.argv[1:]:
        import fulmen
        fulmen.alias()
    subprocess.run([sys.executable, "-c", {WHO!r}])
    for method in multiprocessing.get_all_start_methods():
        child = multiprocessing.get_context(method).Process(target=exec, args=({WHO!r}, {{}}))
        child.start()
        child.join()
    exec({WHO!r})
""")
    assert run(*start).stdout.split() == ["fulmen"] * 10


def test_without_the_alias_nothing_is_shadowed():
    install_lightning("2.1.0")
    code = "import fulmen as L; L.pytorch.callbacks; import lightning; print(lightning.__file__); L.alias()"
    result = run(sys.executable, "-c", code)
    assert result.stdout.startswith(os.path.abspath("site"))
    assert "RuntimeError: The real `lightning` is already imported" in result.stderr


@pytest.mark.parametrize(
    ("installed", "variable", "option", "version"),
    [
        ("1.8.6", None, [], "1.9.5"),
        ("2.1.0", None, [], "2.1.4"),
        ("2.7.0", None, [], "2.6.6"),
        ("2.1.0", "1.9", [], "1.9.5"),
        ("1.8.6", "1.9", ["--dialect", "2"], "2.6.6"),
    ],
)
def test_the_dialect_is_chosen_and_shows_in_the_metadata(installed, variable, option, version):
    install_lightning(installed)
    os.environ.pop("FULMEN_DIALECT", None)
    os.environ.update({"FULMEN_DIALECT": variable} if variable else {})
    code = "from importlib.metadata import version as v; print(*map(v, ['lightning', 'pytorch-lightning']))"
    assert run(*FULMEN, "run", *option, "-c", code).stdout.split() == [version] * 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "--dialect", "3", "x.py"], "invalid choice"),
        (["run", "--device", "2", "x.py"], "unrecognized arguments: --device"),
        (["run", "-uI", "x.py"], "-I ignores PYTHONPATH"),
        (["run", "--devices", "0", "x.py"], "--devices 0"),
        (["run", "--devices", "2"], "name the program"),
        (["run", "--node-rank", "1", "x.py"], "--num-nodes 1"),
        (["run", "--strategy", "ddp_spawn", "x.py"], "starts its own processes"),
        (["train"], "'train' is not a command"),
    ],
)
def test_bad_usage_is_explained(arguments, words):
    result = run(*FULMEN, *arguments)
    assert result.returncode == 2
    assert words in result.stderr


def test_launch_options_reach_fabric_on_every_rank():
    pathlib.Path("job.py").write_text("""
import json, pathlib, sys
from lightning.fabric import Fabric
fabric = Fabric()
facts = [fabric.all_reduce(fabric.global_rank + 1.0, reduce_op="sum").item(), fabric.strategy.precision.precision]
pathlib.Path(f"rank{fabric.global_rank}").write_text(json.dumps([*facts, *sys.argv[1:]]))
""")
    result = run(*FULMEN, "run", "--devices=2", "--accelerator=cpu", "--precision=64-true", "job.py", "--n", "1")
    assert result.returncode == 0, result.stderr
    assert [json.loads(pathlib.Path(f"rank{n}").read_text()) for n in (0, 1)] == [[3, "64-true", "--n", "1"]] * 2


@pytest.mark.parametrize("flag", ["", " -E"])
def test_a_command_is_found_on_the_path(flag, monkeypatch):
    os.makedirs("bin")
    os.makedirs("mytrain")  # a checkout has a folder of the command's name
    with open("bin/mytrain", "w") as file:
        file.write(f"#!{sys.executable}{flag}\nimport sys, lightning\nprint(sys.argv[1], lightning.__version__)\n")
    os.chmod("bin/mytrain", 0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    command = [sys.executable, "-m", "fulmen", "run", "--dialect", "2.2", "mytrain", "fit"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "-E ignores PYTHONPATH" in done.stderr if flag else done.stdout.split() == ["fit", "2.2.5"]
