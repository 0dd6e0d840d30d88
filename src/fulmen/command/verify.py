"""`fulmen verify`: whether a program's training repeats, and resumes after a kill, bit for bit."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from fulmen.command import containment

Trace = dict[tuple[int, int, int], tuple[int, str, int]]  # by batch, order in it and rank: the step, part and checksum


class _CannotTell(Exception):
    """The program did not get as far as the end of a fit."""


def _run(command: list[str | Path], folder: Path, plan: dict[str, Any], title: str, end: str = "ended") -> Trace:
    print(f"{title} ...", file=sys.stderr, flush=True)
    folder.mkdir()
    here = Path.cwd()
    work = containment.mirror(here, folder / "files")
    # The program's own file is the mirror's too, since it may write beside itself.
    words = [
        str(work / it.relative_to(here) if isinstance(it, Path) and it.is_relative_to(here) else it) for it in command
    ]
    options = containment.process_options(folder.parent, {"FULMEN_VERIFY": json.dumps({"folder": str(folder), **plan})})
    with open(folder / "output", "wb") as output:
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(words, cwd=work, start_new_session=True, **options, **streams)
    try:
        process.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            if sys.platform == "win32":  # there, ranks and workers end as they notice that it has gone
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)  # its workers and other ranks
    if not (folder / end).exists() and not (folder / "ended").exists():
        said = (folder / "output").read_text(errors="replace").strip().splitlines()[-20:]
        what = f"failed with status {process.returncode}" if process.returncode else "trained nothing with a Trainer"
        raise _CannotTell("\n".join([*said, f"fulmen verify: the program {what}."]))
    trace: Trace = {}
    for path in folder.glob("trace-*.jsonl"):
        order, latest = 0, None
        for batch, step, part, checksum in map(json.loads, path.read_text().splitlines()):
            order, latest = order + 1 if batch == latest else 0, batch
            trace[batch, order, int(path.stem.partition("-")[2])] = (step, part, checksum)
    return trace


def _first_difference(expected: Trace, got: Trace) -> str | None:
    for key in sorted(expected.keys() | got.keys()):
        if expected.get(key) != got.get(key):
            step, part, _ = expected.get(key) or got[key]
            rank = f" on rank {key[2]}" if any(other[2] for other in expected) else ""
            return (
                f"{part} step {step}{rank}" if key in expected and key in got else f"that one run ends at step {step}"
            )
    return None


def _verify(command: list[str | Path], scratch: Path, batches: int) -> int:
    plan: dict[str, Any] = {"batches": batches}
    first = _run(command, scratch / "first", plan, "Run 1 of 3")
    count = max(first)[0]
    if where := _first_difference(first, _run(command, scratch / "second", plan, "Run 2 of 3")):
        print(f"The program does not repeat. The first difference between two runs is {where}.")
        return 1
    print(f"The program repeats exactly, over {count} batches.")
    half = _half_of(count)
    _run(command, scratch / "killed", plan | {"save_after": half}, "Run 3 of 3, until it is killed", "killed")
    resumed = _run(command, scratch / "resumed", plan | {"resume": str(scratch / "killed" / "probe.ckpt")}, "Resuming")
    if where := _first_difference({key: it for key, it in first.items() if key[0] >= half}, resumed):
        print(f"It does not resume exactly after {half} batches. The first difference is {where}.")
        return 1
    print(f"Killed and resumed after {half} batches, it goes on exactly.")
    return 0


def _verify_devices(command: list[str | Path], scratch: Path, updates: int, counts: list[int]) -> int:
    def run(name: str, count: int, title: str, end: str = "ended", **plan: Any) -> Trace:
        return _run(command, scratch / name, {"batches": updates, "devices": count, **plan}, f"{title} on {count}", end)

    first = run("first", counts[0], "Running")
    for count in counts[1:]:
        if where := _first_difference(first, run(f"on-{count}", count, "Running")):
            print(f"The results on {counts[0]} and {count} devices differ. The first difference is {where}.")
            print("The same bits need a seed, and `Trainer(global_batch_size=..., deterministic=True)`.")
            return 1
    updates_made = max(first)[0]
    print(f"The program gives the same bits on {' and '.join(map(str, counts))} devices, over {updates_made} updates.")
    half = _half_of(updates_made)
    run("killed", counts[-1], "Running until it is killed", "killed", save_after=half)
    resumed = run("resumed", counts[0], "Resuming", resume=str(scratch / "killed" / "probe.ckpt"))
    moved = f"Killed on {counts[-1]} after {half} updates and resumed on {counts[0]}"
    if where := _first_difference({key: it for key, it in first.items() if key[0] >= half}, resumed):
        print(f"{moved}, it does not go on exactly. The first difference is {where}.")
        return 1
    print(f"{moved}, it goes on exactly.")
    return 0


def _half_of(count: int) -> int:
    if count < 2:
        raise _CannotTell("fulmen verify: it takes at least two steps to try resuming.")
    return max(1, count // 2 - (count > 4))  # off the middle, where an epoch is likely to end


def _device_counts(text: str) -> list[int]:
    counts = [int(word) if word.strip().isdecimal() else 0 for word in text.split(",")]
    if len(counts) < 2 or len(set(counts)) < len(counts) or min(counts) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be two or more different numbers of devices, such as 1,3")
    return counts


def main(arguments: list[str]) -> int:
    """The status is 0 if the program repeats and resumes, 1 if it does not, and 2 if that could not be found out."""
    parser = argparse.ArgumentParser(
        prog="fulmen verify",
        description="Find out whether a program repeats and resumes exactly. Its first fit is run twice, and once more"
        " with a kill and a resume, in temporary folders.",
        epilog="The exit status is 0 if all runs agree, 1 if not, and 2 if that could not be found out."
        " See docs/diagnosing.md#whether-a-program-repeats.",
    )
    parser.add_argument("--batches", type=int, default=100, help="how many batches to compare at most (default: 100)")
    parser.add_argument(
        "--devices",
        type=_device_counts,
        metavar="N,M",
        help="compare runs on these numbers of devices instead, and resume on another number; --batches counts updates",
    )
    parser.add_argument("--dialect", help="the Lightning version to behave as, such as 1.9 or 2")
    parser.add_argument("program", help="the Python file to run")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the arguments to pass to the program")
    options = parser.parse_args(arguments)
    if options.batches < 2:
        parser.error(f"--batches {options.batches} must be at least 2")
    dialect = ["--dialect", options.dialect] if options.dialect else []
    program = Path(os.path.abspath(options.program))
    command = [sys.executable, "-m", "fulmen", "run", *dialect, program, *options.arguments]
    try:
        if not os.path.isfile(options.program):
            raise _CannotTell(f"fulmen verify: there is no file {options.program!r}.")
        with tempfile.TemporaryDirectory(prefix="fulmen-verify-") as scratch:
            if options.devices:
                return _verify_devices(command, Path(scratch).resolve(), options.batches, options.devices)
            return _verify(command, Path(scratch).resolve(), options.batches)
    except _CannotTell as reason:
        print(reason, file=sys.stderr)
        return 2
