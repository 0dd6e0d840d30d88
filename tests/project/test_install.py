"""Installed outside the checkout, the package trains a Lightning program."""

import os
import pathlib
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

CHECKOUT = pathlib.Path(__file__).parents[2]
PROGRAM = """
import importlib.metadata, pathlib, sys
import fulmen, lightning as L
from lightning.pytorch.demos.boring_classes import BoringModel
package = pathlib.Path(fulmen.__file__).parent
is_typed = (package / "py.typed").exists() and (package / "pytorch/callbacks/__init__.pyi").exists()
trainer = L.Trainer(max_steps=3, logger=False, enable_progress_bar=False)
trainer.fit(BoringModel())
print(package.is_relative_to(sys.prefix), is_typed, trainer.global_step)
print(importlib.metadata.version("pytorch-lightning"))
"""


def run(*command):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(source, tmp_path):
    # A repository of the working tree, so that what is tested is what is there now, less what git ignores.
    repository = tmp_path / "repository"
    for name in ("src", "stubs"):
        shutil.copytree(CHECKOUT / name, repository / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, repository)
    git = ("git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Copy"]):
        run(*git, *arguments)

    # The new environment borrows this one's packages. Their `.pth` files, and so the checkout, stay out of sight.
    venv.create("env", symlinks=True)
    site = pathlib.Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    (site / "borrowed.pth").write_text(str(pathlib.Path(pytest.__file__).parents[1]))
    os.environ.pop("PYTHONPATH", None)
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check")
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", "dist", repository)
        (requirement,) = pathlib.Path("dist").iterdir()
    run("env/bin/python", "-m", "pip", "install", *offline, "--ignore-installed", "--no-compile", requirement)
    shutil.rmtree(repository)
    assert run("env/bin/fulmen", "run", "--dialect", "2", "-c", PROGRAM).split() == ["True", "True", "3", "2.6.6"]
