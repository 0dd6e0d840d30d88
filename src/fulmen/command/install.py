"""`fulmen install`: pip, with a small stand-in in the place of each of Lightning's distributions."""

import argparse
import base64
import hashlib
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from fulmen.dialect import LAST_RELEASES

# Each distribution, and the packages that it holds.
_PACKAGES = {
    "lightning": ("lightning",),
    "pytorch-lightning": ("pytorch_lightning", "lightning_fabric"),
    "lightning-fabric": ("lightning_fabric",),
}
_LABEL = "+fulmen"  # pip prefers a version with a label to the same one without, and pins ignore the label
_MODULE = '''"""Installed by `fulmen install`. It hands its name to fulmen."""

from fulmen.compat import stand_in_for

stand_in_for(__name__)
'''
# What packages use without asking for it, since Lightning brings it. fulmen itself brings the rest.
_BROUGHT = ("fsspec[http]", "lightning-utilities", "packaging", "torchmetrics", "typing-extensions")
_EXTRA = ("hydra-core", "jsonargparse[signatures]<5", "matplotlib", "omegaconf", "rich", "tensorboardX")
_EXTRAS = {"extra": _EXTRA, "pytorch-extra": _EXTRA, "all": _EXTRA, "pytorch-all": _EXTRA}
_EXTRAS |= dict.fromkeys(("deepspeed", "strategies", "pytorch-strategies"), ("deepspeed",))  # type: ignore[arg-type]


def main(arguments: list[str]) -> int:
    """Return pip's exit status."""
    parser = argparse.ArgumentParser(
        prog="fulmen install",
        usage="%(prog)s [--replace] [--dry-run] [pip's options] PACKAGE ...",
        description="Install packages into this environment as `pip install` would, but with fulmen in the place of"
        " Lightning, whichever version they ask for. Their programs then run on fulmen without `fulmen run`. All other"
        " arguments go to pip.",
        allow_abbrev=False,
    )
    parser.add_argument("--replace", action="store_true", help="remove the real Lightning if it is installed")
    parser.add_argument("--dry-run", action="store_true", help="tell what would be installed, and change nothing")
    options, for_pip = parser.parse_known_args(arguments)
    if not for_pip:
        parser.error("name a package, or a requirements file with -r")
    if importlib.util.find_spec("pip") is None:
        parser.error(f"this environment has no pip. Add it with `{sys.executable} -m ensurepip`.")
    real = _real_lightning()
    if real and not options.replace:
        parser.error(
            f"the real {' and '.join(real)} is installed. Remove it with --replace, or keep it and use pip and"
            " `fulmen run`."
        )
    with tempfile.TemporaryDirectory() as folder:
        try:
            versions = real | _versions_wanted(Path(folder), for_pip)
            wheels = [write_wheel(Path(folder), name, version) for name, version in versions.items()]
            _pip("--find-links", folder, *["--dry-run"] * options.dry_run, *map(str, wheels), *for_pip)
        except subprocess.CalledProcessError as error:
            return error.returncode
    return 0


def _pip(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "install", *arguments], check=True)


def _real_lightning() -> dict[str, str]:
    """The versions that are installed. The alias's own records, under `fulmen run`, list no files."""
    found = (it for name in _PACKAGES for it in metadata.distributions(name=name) if it.files)
    return {_canonical(it.name): it.version for it in found if not it.version.endswith(_LABEL)}


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _versions_wanted(folder: Path, for_pip: list[str]) -> dict[str, str]:
    """Let pip choose among a stand-in for each release. For one that we do not know, it reads the index's record."""
    for last in LAST_RELEASES:
        minor, _, patches = last.rpartition(".")
        for name in _PACKAGES:
            for patch in range(int(patches) + 1):
                write_wheel(folder, name, f"{minor}.{patch}")
    report = folder / "report.json"
    _pip("--dry-run", "--quiet", "--report", str(report), "--find-links", str(folder), *for_pip)
    chosen = [it["metadata"] for it in json.loads(report.read_text(encoding="utf-8"))["install"]]
    return {_canonical(it["name"]): it["version"] for it in chosen if _canonical(it["name"]) in _PACKAGES}


def _requirements(name: str, version: str) -> list[str]:
    plain = list(_BROUGHT)
    if name == "lightning":  # programs that ask for one name often import the other
        plain.append("pytorch-lightning")
    if version < "1.9":
        plain.append("tensorboard")
    return plain + [f'{it}; extra == "{extra}"' for extra, its in _EXTRAS.items() for it in its]


def write_wheel(folder: Path, name: str, version: str) -> Path:
    """Write a wheel that pip takes for this version of one of Lightning's distributions."""
    version = version.partition("+")[0] + _LABEL
    stem = f"{name.replace('-', '_')}-{version}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Summary: A stand-in that loads fulmen"]
    fields += [f"Provides-Extra: {extra}" for extra in _EXTRAS]
    fields += [f"Requires-Dist: {requirement}" for requirement in _requirements(name, version)]
    contents = {f"{package}/__init__.py": _MODULE for package in _PACKAGES[name]}
    contents[f"{stem}.dist-info/METADATA"] = "\n".join(fields) + "\n"
    contents[f"{stem}.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = [f"{path},sha256={_digest(text)},{len(text)}\n" for path, text in contents.items()]
    contents[f"{stem}.dist-info/RECORD"] = "".join(record) + f"{stem}.dist-info/RECORD,,\n"
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in contents.items():
            wheel.writestr(member, text)
    return path


def _digest(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
