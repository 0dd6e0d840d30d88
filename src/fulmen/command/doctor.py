"""`fulmen doctor`: say what fulmen would run on, and whether a tiny model trains there.

The checks run in another process (`checkup.py`), so that this one can name the step in which they crash or hang.
"""

import argparse
import importlib.metadata
import json
import os
import pathlib
import platform
import shutil
import subprocess
import sys
import tempfile

import fulmen

_PACKAGES = ("torch", "torch-xla", "numpy", "torchmetrics", "lightning", "pytorch-lightning")
_VARIABLES = """CUDA_VISIBLE_DEVICES MASTER_ADDR MASTER_PORT NODE_RANK NCCL_SOCKET_IFNAME NCCL_P2P_DISABLE
NCCL_IB_DISABLE GLOO_SOCKET_IFNAME PJRT_DEVICE FULMEN_DIALECT""".split()  # noqa: SIM905
_LINES_OF_OUTPUT = 40


def main(arguments: list[str]) -> int:
    """Print the report. Returns 0 if all is well, and 1 if not."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if not os.path.isdir(options.folder):
        parser.error(f"--folder {options.folder}: give a folder that exists")
    if not options.timeout > 0:
        parser.error(f"--timeout {options.timeout:g}: give a number of seconds above 0")
    speaks = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"  # a cluster starts one for each rank
    if speaks:
        _print_versions()
    with tempfile.TemporaryDirectory(prefix="fulmen-doctor-") as name:
        notes = pathlib.Path(name)
        problem = _run_checkup(notes, options)
        if (notes / "folder").exists():
            shutil.rmtree((notes / "folder").read_text(), ignore_errors=True)
        if problem is None:
            if speaks:
                print("Ready.")
            return 0
        step = (notes / "step").read_text() if (notes / "step").exists() else "import torch and fulmen"
        output = (notes / "output").read_text(errors="replace").splitlines()[-_LINES_OF_OUTPUT:]
    print(f"{'FAILED':<12} to {step}, on {platform.node()}: {problem}", *output, sep="\n  ")
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fulmen doctor",
        description="Print the versions, devices, cluster and backend that fulmen would use, then train, save and "
        "resume a tiny model on them. On a cluster, start it as you would start your program.",
        epilog="The exit status is 0 if all is well. See docs/gpu.md#fulmen-doctor.",
        allow_abbrev=False,
    )
    devices = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE") or "auto"
    nodes = os.environ.get("GROUP_WORLD_SIZE") or os.environ.get("SLURM_NNODES") or "1"
    add = parser.add_argument
    add("--accelerator", default="auto", help="the kind of device, such as cpu, cuda, mps or tpu (default: auto)")
    add("--devices", default=devices, help="how many on each node, or which ones (default: the job's, or all)")
    add("--num-nodes", type=int, default=nodes, help="how many machines (default: the job's, or 1)")
    add("--folder", default=".", help="where to try a checkpoint, which is removed afterwards (default: here)")
    add("--timeout", type=float, default=120, help="seconds after which the checks count as hung (default: 120)")
    return parser


def _print_versions() -> None:
    versions = [f"fulmen {fulmen.__version__}", f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        versions += [f"{package} {found.version}" for found in importlib.metadata.distributions(name=package)][:1]
    print(f"{'Versions':<12} {', '.join(versions)}")
    print(f"{'System':<12} {platform.platform()}, {os.cpu_count()} cores")
    variables = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
    print(f"{'Variables':<12} {' '.join(variables) or 'none that matter'}", flush=True)


def _run_checkup(notes: pathlib.Path, options: argparse.Namespace) -> str | None:
    """What went wrong, if anything. The checks print their findings themselves; their other output is kept."""
    settings = json.dumps(vars(options) | {"doctor": os.getpid()})
    command = [sys.executable, "-m", "fulmen.command.checkup", str(notes), settings]
    with open(notes / "output", "wb") as output:
        try:
            status = subprocess.run(command, stderr=output, timeout=options.timeout, check=False).returncode
        except subprocess.TimeoutExpired:
            return f"it was not done after {options.timeout:g} seconds."
    if status == 0:
        return None
    return f"it was killed by signal {-status}." if status < 0 else f"it exited with status {status}."
