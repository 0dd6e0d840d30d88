"""Programs drawn from seeds behave on fulmen as on Lightning: hooks, logs, files and weights."""

import ast
import itertools
import json
import math
import os
import pathlib

import pytest

HERE = pathlib.Path(__file__).parent
SEEDS = int(os.environ.get("PEER_SEEDS", 120))


def differences(theirs, ours, path=""):
    """Weights are compared by their hash; logged numbers may differ in the order of their sums."""
    if isinstance(theirs, dict) and isinstance(ours, dict) and theirs.keys() == ours.keys():
        for key in theirs:
            yield from differences(theirs[key], ours[key], f"{path}/{key}")
    elif isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        for index, pair in enumerate(zip(theirs, ours, strict=True)):
            yield from differences(*pair, f"{path}/{index}")
    elif isinstance(theirs, float) and isinstance(ours, float):
        if not math.isclose(theirs, ours, rel_tol=1e-5, abs_tol=1e-6):
            yield f"{path}: {theirs} against our {ours}"
    elif theirs != ours:
        yield f"{path}: {str(theirs)[:300]} against our {str(ours)[:300]}"


def saves_are_corrected(record):
    """Whether Lightning leaves the end unsaved, skips a save, or may rank by an old score. See docs/saving.md."""
    (plan, flags), trace = ast.literal_eval(record["program"]), record["trace"]
    saver, fits = plan["saver"], [trace[name] for name in ("fit", "again") if name in trace]
    at_validation = "check_val_every_n_epoch" in flags or saver.get("save_on_train_epoch_end") is False
    if at_validation and (not plan["val"] or plan["event"] == "minus_one" or "every_n_epochs" in saver):
        return True
    if "monitor" in saver:
        is_cut = "max_steps" in flags or plan["event"] in ("minus_one", "should_stop") or "again" in trace
        return is_cut or "every_n_train_steps" in saver or not trace["fit"]["files"]
    jumps = "every_n_train_steps" in saver and plan["style"] in ("manual", "two", "turns", "tbptt")
    return jumps or not all(f"step={it['position'][1]}." in "".join(it["files"]) for it in fits)


def drop_saves(trace):
    trace.pop("saves", None)
    for name, key in itertools.product(("fit", "again"), ("files", "keys")):
        trace.get(name, {}).pop(key, None)


@pytest.mark.parametrize("dialect", ["2", "1.9"])
def test_one_process(run_on, tmp_path, dialect):
    arguments = (HERE / "random_programs.py", dialect, 0, SEEDS, tmp_path)
    theirs, ours = (
        [
            json.loads(line)
            for line in run_on(framework, dialect, *arguments, timeout=1200).splitlines()
            if line.startswith("{")
        ]
        for framework in ("lightning", "fulmen")
    )
    valid = [pair for pair in zip(theirs, ours, strict=True) if "error" not in pair[0]["trace"]]
    assert len(valid) > 0.9 * SEEDS
    corrected = [pair for pair in valid if saves_are_corrected(pair[0])]
    assert len(corrected) < 0.8 * len(valid)
    for record in itertools.chain(*corrected):
        drop_saves(record["trace"])
    found = {(first["seed"], first["program"]): next(differences(first, second), None) for first, second in valid}
    assert not any(found.values()), "\n".join(f"{program}\n{it}" for program, it in found.items() if it)


def test_two_processes_in_19(run_on, tmp_path):
    results = {}
    for framework in ("lightning", "fulmen"):
        run_on(framework, "1.9", HERE / "random_ddp_programs.py", 8, tmp_path / framework)
        results[framework] = [json.loads((tmp_path / f"{framework}.{rank}").read_text()) for rank in (0, 1)]
    assert len(results["lightning"][0]) == 8
    assert not list(differences(results["lightning"], results["fulmen"]))
