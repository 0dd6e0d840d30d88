"""What it takes to repeat a run: its command, code, packages, machine and settings. Credentials are masked."""

from __future__ import annotations

import contextlib
import os
import platform
import subprocess
import sys
import tempfile
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

import fulmen
from fulmen.dialect import ENVIRONMENT_VARIABLE
from fulmen.storage.secrets import mask_settings, mask_words
from fulmen.trainer.runs.identity import arguments_of
from fulmen.trainer.runs.settings import flattened, plain

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

_SOURCE_FILES = (".py", ".ipynb", ".sh", ".toml", ".yaml", ".yml")  # the untracked files that may shape a run
_MOST_FILES, _MOST_WORD_LENGTH = 100, 2000
_LAUNCHERS = {"TORCHELASTIC_RUN_ID": "torchrun", "SLURM_STEP_ID": "srun", "OMPI_COMM_WORLD_SIZE": "mpirun"}
_LIMITS = ("max_epochs", "max_steps", "val_check_interval", "limit_val_batches")


def describe(trainer: Trainer) -> dict[str, Any]:
    """All but the commit, which `Checkout` finds out meanwhile."""
    # A spawned rank has its parent's `argv`, and an `orig_argv` that only says how to spawn it.
    words = sys.argv if "--multiprocessing-fork" in sys.orig_argv or not sys.orig_argv else sys.orig_argv[1:]
    command = [os.path.basename(sys.executable), *(word[:_MOST_WORD_LENGTH] for word in mask_words(words))]
    device = trainer.strategy.root_device
    hardware = {
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processes": trainer.world_size,
        "nodes": trainer.num_nodes,
        "strategy": type(trainer.strategy).__name__,
        "launcher": next((name for variable, name in _LAUNCHERS.items() if variable in os.environ), ""),
    }
    return {
        "command": command,
        "dialect": os.environ.get(ENVIRONMENT_VARIABLE, ""),  # set if Lightning's imports lead to fulmen
        "folder": os.getcwd(),
        "hardware": hardware,
        "packages": _packages(),
        "settings": _settings(trainer),
    }


def _packages() -> dict[str, str]:
    """From the names of the installed packages' folders. `importlib.metadata` would open a file for each."""
    found: dict[str, str] = {}
    for folder in reversed(sys.path):  # an earlier folder hides a later one
        with contextlib.suppress(OSError, TypeError):
            names = (it.removesuffix(".dist-info") for it in os.listdir(folder or ".") if it.endswith(".dist-info"))
            found.update((name.lower(), version) for name, _, version in (it.rpartition("-") for it in names))
    own = {"python": platform.python_version(), "torch": str(torch.__version__), "fulmen": fulmen.__version__}
    return own | ({"cuda": torch.version.cuda} if torch.version.cuda else {}) | dict(sorted(found.items())) | own


def _settings(trainer: Trainer) -> dict[str, Any]:
    """Those that the run's identity holds only as checksums."""
    datamodule, options = trainer.datamodule, trainer._context.options
    data = _numbers_of(datamodule)
    if datamodule is not None and getattr(datamodule, "_log_hyperparams", False):
        data |= hparams if isinstance(hparams := plain(datamodule.hparams), dict) else {}
    if isinstance(loader := trainer.fit_loop.data.source.instance, DataLoader):
        data["batch_size"] = loader.batch_size
    flags = {name: getattr(trainer, name) for name in _LIMITS}
    flags |= {"processes": trainer.world_size, "global_batch_size": options.global_batch_size}
    settings = {"module": _numbers_of(trainer.lightning_module), "data": data, "trainer": plain(flags)}
    return dict(flattened(mask_settings(settings) | {"config": options.cli_config or {}}))


def _numbers_of(owner: object) -> dict[str, Any]:
    """Text that the user has not asked to log may be private, so only the arguments that are numbers are kept."""
    return {name: value for name, value in arguments_of(owner).items() if isinstance(value, (int, float))}


class Checkout:
    """Asks git about the program's repository. git works beside the fit, so a large repository delays nothing."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        script = os.path.abspath(sys.argv[0] if sys.argv else "")
        is_users = os.path.isfile(script) and "-packages" not in script
        self.root = _repository_of(os.path.dirname(script) if is_users else os.getcwd())
        self._script = os.path.relpath(script, self.root).replace(os.sep, "/") if is_users and self.root else ""
        command = ["git", "--no-optional-locks", "-C", self.root, "status", "--porcelain=v2", "--branch", "-z"]
        with contextlib.suppress(OSError):  # there is no git
            if self.root:
                # Not a pipe: loader workers that are forked meanwhile would hold it open.
                self._output, nothing = tempfile.TemporaryFile(), subprocess.DEVNULL  # noqa: SIM115
                self._process = subprocess.Popen(
                    [*command, "--no-renames"], stdin=nothing, stdout=self._output, stderr=nothing
                )

    def answer(self, last_wait: float | None = None) -> dict[str, Any] | None:
        """git's answer, once. With `last_wait`, git is ended if it takes that many more seconds."""
        if (process := self._process) is None or (last_wait is None and process.poll() is None):
            return None
        self._process = None
        with self._output as output:
            try:
                process.wait(last_wait)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            output.seek(0)
            entries = output.read().decode(errors="replace").split("\0")
        headers = dict(it[2:].split(" ", 1) for it in entries if it.startswith("# "))
        if process.returncode or "branch.oid" not in headers:
            return None
        changed = [it.split(" ", 8 if it[0] == "1" else 10)[-1] for it in entries if it.startswith(("1 ", "u "))]
        new = [it[2:] for it in entries if it.startswith("? ")]
        changed += [it for it in new if it.endswith(_SOURCE_FILES) or self._script.startswith(it)]
        more = [f"and {len(changed) - _MOST_FILES} more"] * (len(changed) > _MOST_FILES)
        position = {"commit": headers["branch.oid"], "branch": headers["branch.head"]}
        return {"root": self.root, **position, "changed": changed[:_MOST_FILES] + more}


def _repository_of(folder: str) -> str:
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == (folder := os.path.dirname(folder)):
            return ""
    return folder
