"""`fulmen run`: become `python`, or `torchrun`, with the import alias on."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig

from fulmen import compat

_PYTHONS_LONG_OPTIONS = ("--version", "--check-hash-based-pycs", "--help-")
_TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--no-python")
_ONE_PROCESS = ["--nproc-per-node=1", "--master-addr=127.0.0.1", "--master-port=0"]


def main(arguments: list[str]) -> int:
    """Replace this process with the program, so that signals, streams and the exit status are its own."""
    parser = _parser()
    ours, pythons = _split(arguments)
    options = parser.parse_args(ours)
    program = _find_command(pythons[0]) if pythons else None
    if blind := _flag_that_hides_the_alias(pythons if program is None else _pythons_options(program, pythons[1:])):
        fix = "Call fulmen.alias() instead" if program is None else f"Run {program} as a script, by its path"
        parser.error(f"Python's {blind} ignores PYTHONPATH, which carries the alias. {fix}.")
    try:
        compat.export_alias(vars(options).pop("dialect"))
    except ValueError as error:
        parser.error(f"FULMEN_DIALECT: {error}")
    if (name := vars(options).pop("name")) is not None:
        if not name.strip():
            parser.error("--name must not be empty")
        os.environ["FULMEN_RUN_NAME"] = name
    command = [sys.executable, *pythons] if program is None else [program, *pythons[1:]]
    restarts = vars(options).pop("max_restarts")
    starts_ranks = any(value is not None for value in vars(options).values())
    if restarts < 0:
        parser.error(f"--max-restarts {restarts} must be 0 or more")
    if starts_ranks or restarts:
        if not pythons:
            parser.error("name the program to launch")
        try:
            placement = _placement(options) if starts_ranks else _ONE_PROCESS
        except ValueError as error:
            parser.error(str(error))
        os.environ["FULMEN_AGENT_PID"] = "" if os.name == "nt" else str(os.getpid())
        command = command if starts_ranks else [sys.executable, "-m", "fulmen.command.restarted", *command]
        # Without the "--", torchrun would read the program's options too.
        command = [*_TORCHRUN, f"--max-restarts={restarts}", *placement, "--", *command]
    if os.name == "nt":  # there, exec starts a new process and returns to the shell at once
        signal.signal(signal.SIGINT, lambda *_: None)  # the console tells the program too, which must get to save
        return subprocess.call(command)
    os.execv(command[0], command)


def _find_command(word: str) -> str | None:
    """The path of a command such as `pytest`. What Python itself can run comes first, and then this environment's."""
    is_pythons = os.path.isfile(word) or os.path.isfile(os.path.join(word, "__main__.py"))
    if is_pythons or word.startswith("-") or os.path.dirname(word):
        return None
    return shutil.which(word, path=sysconfig.get_path("scripts")) or shutil.which(word)


def _pythons_options(program: str, arguments: list[str]) -> list[str]:
    """What the interpreter is given when a command is Python, or a script whose first line names Python."""
    if os.path.basename(program).startswith("python"):
        return arguments
    with open(program, "rb") as file:
        match = re.match(rb"#!.*python\S*(.*)", file.readline(1024))
    return os.fsdecode(match[1]).split() if match else []


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fulmen run",
        usage="%(prog)s [options] [Python's options] (script.py | -m module | -c code | command) [arguments]",
        description="Run a program as `python` would, with `lightning`, `pytorch_lightning` and `lightning_fabric`"
        " resolving to fulmen in it and in its Python children. A command, such as pytest, is looked for in this"
        " environment and then on the PATH.",
        epilog="See docs/migrating.md#fulmen-run.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--dialect",
        choices=compat.DIALECTS,
        metavar="{2,2.5,...,2.0,1.9,...,1.0}",
        help="the Lightning version to behave as (default: FULMEN_DIALECT, else the installed one's, else 2)",
    )
    parser.add_argument("--name", help="the run's name, by which ckpt_path='last' finds it (default: FULMEN_RUN_NAME)")
    parser.add_argument(
        "--max-restarts",
        "--max_restarts",
        type=int,
        default=0,
        metavar="N",
        help="start a program that dies again, up to N times; each fit goes on from its own last checkpoint",
    )
    add = parser.add_argument_group("launching", "Any of these starts one process per device, through torchrun.")
    add.add_argument(
        "--accelerator", choices=("auto", "cpu", "gpu", "cuda", "mps", "tpu"), help="the kind of device (default: auto)"
    )
    add.add_argument("--strategy", help="a strategy's registered name, such as ddp or fsdp")
    add.add_argument("--devices", help="how many on each node (default: 1), or which ones (0,2), or auto")
    add.add_argument("--precision", help="the number format, such as 32-true, bf16-mixed or 16-mixed")
    add.add_argument("--num-nodes", "--num_nodes", type=int, help="how many machines (default: 1)")
    add.add_argument("--node-rank", "--node_rank", type=int, help="this node's number, from 0")
    add.add_argument("--main-address", "--main_address", help="where node 0 is (default: 127.0.0.1)")
    add.add_argument(
        "--main-port",
        "--main_port",
        type=int,
        help="the port on node 0 (default: a free one, or 29400 with several nodes)",
    )
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our options come first. From the first word that is not one, all is Python's."""
    index = 0
    while index < len(arguments):
        word = arguments[index]
        if word != "-h" and (not word.startswith("--") or word == "--" or word.startswith(_PYTHONS_LONG_OPTIONS)):
            break
        index += 1 if "=" in word else 2
    return arguments[:index], arguments[index:]


def _flag_that_hides_the_alias(pythons: list[str]) -> str | None:
    words = iter(pythons)
    for word in words:
        match = re.fullmatch(r"-([^-cmWX]*)([cmWX]?)(.*)", word, re.DOTALL)
        if match is None or word in ("-", "--"):
            break
        if blind := re.search("[IE]", match[1]):
            return f"-{blind[0]}"
        if match[2] in ("c", "m"):
            break
        if match[2] and not match[3]:
            next(words, None)
    return None


def _placement(options: argparse.Namespace) -> list[str]:
    """Export the settings that `Fabric()` reads, and return torchrun's options."""
    nodes, devices = 1 if options.num_nodes is None else options.num_nodes, options.devices or "1"
    if not 0 <= (options.node_rank or 0) < nodes:
        raise ValueError(f"--node-rank {options.node_rank or 0} does not fit --num-nodes {nodes}")
    if not re.fullmatch(r"auto|-1|[1-9]\d*|\d+,|\d+(,\d+)+,?", devices):
        raise ValueError(f"--devices {devices}: give a number above 0, a list such as 0,2, or auto")
    if re.search("spawn|fork|notebook", options.strategy or ""):
        raise ValueError(f"--strategy {options.strategy} starts its own processes: use ddp, or drop these options")
    settings = {
        "CLI_USED": 1,
        "ACCELERATOR": options.accelerator,
        "STRATEGY": options.strategy,
        "DEVICES": devices,
        "NUM_NODES": nodes,
        "PRECISION": options.precision,
    }
    os.environ.update({f"LT_{name}": str(value) for name, value in settings.items() if value is not None})
    processes = _count_processes(options, devices)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // processes)))
    return [
        *(f"--nproc-per-node={processes}", f"--nnodes={nodes}", f"--node-rank={options.node_rank or 0}"),
        f"--master-addr={options.main_address or '127.0.0.1'}",
        f"--master-port={options.main_port or (29400 if nodes > 1 else _free_port())}",
    ]


def _count_processes(options: argparse.Namespace, devices: str) -> int:
    if options.strategy == "dp" or options.accelerator == "tpu":  # one process drives all the devices
        return 1
    if devices not in ("auto", "-1"):
        return len(devices.strip(",").split(",")) if "," in devices else int(devices)
    if options.accelerator == "cpu":
        return 1
    import torch

    return torch.cuda.device_count() or 1


def _free_port() -> int:
    import socket

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
