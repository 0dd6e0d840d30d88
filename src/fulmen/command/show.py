"""`fulmen show`: what one run was, and what it takes to repeat it."""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

from fulmen.command.runs import print_json
from fulmen.history import scores, search, text
from fulmen.history.details import details_of
from fulmen.history.text import cell

_MAIN_PACKAGES = """python torch cuda fulmen numpy torchvision torchaudio torchmetrics torch_xla transformers peft timm
datasets deepspeed""".split()  # noqa: SIM905


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={'nan' if value is None else cell(value)}" for name, value in values.items())


def _facts(details: dict[str, Any], shows_all: bool) -> Iterator[tuple[str, str]]:
    yield "run", "  ".join(filter(None, [details["name"], details["path"], details["id"] and f"(id {details['id']})"]))
    divergence = f", diverged at step {details['diverged_at']}" * (details["diverged_at"] is not None)
    yield "status", f"{details['status']} at step {cell(details['step']) or 'unknown'}{divergence}"
    yield "error", details["error"]
    yield "began from", details["parent"] and f"run {details['parent']}"
    yield "command", details["command"] or "not recorded"
    yield "in folder", details["folder"] or ""
    if git := details["git"]:
        yield "commit", f"{git['commit']} on {git['branch']}, in {git['root']}"
        yield "differing files", ", ".join(git["changed"]) or "none"
    elif details["command"]:
        yield "commit", "none: the program is in no git repository, or git gave no answer"
    if packages := details["packages"]:
        names = list(packages) if shows_all else [it for it in _MAIN_PACKAGES if it in packages]
        more = f", and {len(packages) - len(names)} more (--all)" * (len(names) < len(packages))
        yield "packages", ", ".join(f"{name} {packages[name]}" for name in names) + more
    if machine := details["hardware"]:
        devices = f"{machine['processes']} x {machine['device']} on {text.count(machine['nodes'], 'node')}"
        devices += f" by {machine['launcher']}" if machine.get("launcher") else ""
        cores = f"{machine['cores']} cores, {text.count(machine['threads'], 'thread')}"
        yield "hardware", f"{devices}, {machine['strategy']}; {machine['system']}, {cores}"
    yield "logs", ", ".join(details["logs"])


def _starts(details: dict[str, Any]) -> Iterator[list[str]]:
    for start in details["starts"]:
        notes = [*start.get("changed", [])]
        notes += [f"went back from step {it['from_step']} to {it['to_step']}" for it in start.get("rollbacks", [])]
        if start["commit"] not in (None, (details["git"] or {}).get("commit")):
            notes.append(f"commit {start['commit'][:7]}")
        notes += [start["command"]] if start["command"] not in (None, details["command"]) else []
        notes += [text.shares(start["seconds"])] if "seconds" in start else []
        notes += [f"peak memory {used}"] if (used := text.memory(start.get("peak_memory", {}))) else []
        yield [_when(start["time"]), start["host"], f"from step {start['step']}", "; ".join(notes)]


def _checkpoints(details: dict[str, Any]) -> Iterator[list[str]]:
    for file in details["checkpoints"]:
        is_best = file["path"] == details["checkpoint"] and bool(details["chosen_by"])
        notes = [f"step {file['step']}"] if "step" in file else []
        notes += [f"the best by {details['chosen_by']}"] * is_best + ["weights only"] * (not file.get("full", True))
        yield [file["path"], ", ".join(notes + ["its weights are not finite"] * (not file.get("finite", True)))]


def _scores(details: dict[str, Any]) -> Iterator[list[str]]:
    for name, value in details["metrics"].items():
        notes = ["of one batch"] * (name in details["of_one_batch"])
        notes += [f"at step {details['measured_at'][name]}"] if name in details["measured_at"] else []
        if not scores.is_gauge(name):
            yield [name, "nan" if value is None else cell(value), " ".join(notes)]


def _settings(details: dict[str, Any], shows_all: bool) -> Iterator[list[str]]:
    """The hyperparameters come first. What the command or another entry says already is left out."""
    seen = set()
    for name, value in sorted(details["settings"].items(), key=lambda it: ("." in it[0], it[0].partition(".")[0])):
        is_repeated = (
            name.startswith(("module.", "data.", "config.")) and (name.rpartition(".")[2], repr(value)) in seen
        )
        is_unset = "." in name and (value is None or value is False)
        seen.add((name.rpartition(".")[2], repr(value)))
        if shows_all or not (is_repeated or is_unset or name.startswith(("command.", "_"))):
            yield [name, str(value)]


def _text(details: dict[str, Any], shows_all: bool) -> str:
    of = f"of {details['checkpoint']}" if details["checkpoint"] else "at the end"
    evaluations = [
        [_when(it["time"]), it["stage"], f"of step {it['step']}", _pairs(it["scores"])] for it in details["evaluations"]
    ]
    sections = {
        f"Values {of}": list(_scores(details)),
        "Later evaluations": evaluations,
        "Settings": list(_settings(details, shows_all)),
        "Starts": list(_starts(details)),
        "Checkpoints": list(_checkpoints(details)),
        "Problems": [[it] for it in details["problems"]],
    }
    parts = [f"{text.printable(title)}\n{text.table(rows, '  ')}" for title, rows in sections.items() if rows]
    return "\n\n".join([text.table([it for it in _facts(details, shows_all) if it[1]]), *parts])


def main(arguments: list[str]) -> int:
    """The status is 1 unless the word names exactly one run."""
    parser = argparse.ArgumentParser(prog="fulmen show", description="Tell what it takes to repeat a run.")
    parser.add_argument("run", metavar="RUN", help="its folder, or the id or name of a run below the current folder")
    parser.add_argument("--all", action="store_true", help="list every package and every setting")
    parser.add_argument("--json", action="store_true", help="print all that is known of the run, for scripts")
    options = parser.parse_args(arguments)
    try:
        details = details_of(search.find_one(options.run))
    except (OSError, ValueError) as error:
        print(text.printable(f"fulmen show: {error}"), file=sys.stderr)
        return 1
    if options.json:
        print_json(details)
    else:
        print(_text(details, options.all))
    return 0
