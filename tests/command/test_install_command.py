"""`fulmen install`, in an environment of its own and with no index."""

import importlib.metadata
import os
import pathlib
import subprocess
import sysconfig
import venv
import zipfile

import pytest

import fulmen

PROGRAM = """
import importlib.metadata, pinning, pytorch_lightning, lightning
from lightning.pytorch.core import saving
print(lightning.__version__, importlib.metadata.version("lightning"), saving.__spec__.origin, pinning.NAME)
"""


def wheel(name, version, *requirements):
    fields = [
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
        *(f"Requires-Dist: {it}" for it in requirements),
    ]
    name = name.replace("-", "_")
    with zipfile.ZipFile(f"wheels/{name}-{version}-py3-none-any.whl", "w") as file:
        file.writestr(f"{name}/__init__.py", f"NAME = {name!r}")
        file.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(fields))
        file.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        file.writestr(f"{name}-{version}.dist-info/RECORD", "")


@pytest.mark.slow
def test_a_package_gets_fulmen_for_the_lightning_that_it_pins(tmp_path):
    venv.create("env", symlinks=True)
    site = pathlib.Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    # Importing pip here would break every later import of setuptools in this process.
    (site / "pip").symlink_to(importlib.metadata.distribution("pip").locate_file("pip"))
    (site / "fulmen").symlink_to(pathlib.Path(fulmen.__file__).parent)
    os.mkdir("wheels")
    for name in ("fsspec", "lightning-utilities", "packaging", "torchmetrics", "typing-extensions"):
        wheel(name, "1.0")
    wheel("lightning", "2.3.1")
    wheel("pinning", "1.0", "lightning>2.2.1,<2.4")
    os.environ.pop("PYTHONPATH", None)

    def python(*arguments):
        return subprocess.run(["env/bin/python", *arguments], capture_output=True, text=True, timeout=300)

    offline = ("--no-index", "--find-links", "wheels", "--no-compile", "--disable-pip-version-check")
    assert python("-m", "pip", "install", *offline, "lightning").returncode == 0
    refused = python("-m", "fulmen", "install", *offline, "pinning")
    assert refused.returncode == 2 and "the real lightning is installed" in refused.stderr
    done = python("-m", "fulmen", "install", "--replace", *offline, "pinning")
    assert done.returncode == 0, done.stderr
    assert python("-c", PROGRAM).stdout.split() == ["2.3.3", "2.3.3", "fulmen", "pinning"]
    assert (site / "torchmetrics").exists()
