"""`python tests/release/store.py NAME`, run once on the code of a release, writes the folder `releases/NAME`.

The tests pick up every such folder. Never write one again: it stands for the files that users have.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import fsspec
import stored_runs
import torch

HERE = Path(__file__).resolve().parent
RELEASES = HERE / "releases"
PICKLES = ["module", "fitted-module", "trainer", "fitted-trainer", "fitted-manual-trainer", "fitted-guarded-trainer"]
# Under the alias, pickles name Lightning's modules in place of ours.
ALIAS_ROOTS = {"2": "lightning.pytorch", "1.9": "pytorch_lightning"}


def python(*arguments, **variables):
    """Run Python with this folder's modules at hand, and return what it printed."""
    environment = os.environ | {"PYTHONPATH": str(HERE)} | variables
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def under_alias(dialect, program, *arguments):
    imports = f"import sys, {ALIAS_ROOTS[dialect]}\n"
    return python("-m", "fulmen", "run", "--dialect", dialect, "-c", imports + program, *arguments)


def write_outcome(name, outcome):
    Path(f"{name}.json").write_text(json.dumps(outcome, indent=0) + "\n", encoding="utf-8")


def enter(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)


def store_pickle(kind):
    torch.save(original := stored_runs.to_pickle(kind), f"{kind}.pt")
    write_outcome(kind, stored_runs.train_on(original))


def store_cut_off_run(release):
    """The root folder of a run that failed in its last epoch, with its record."""
    enter(release / "cut-off")
    with contextlib.suppress(ConnectionError):
        stored_runs.fit_from_last(stored_runs.Crash())
    fsspec.filesystem("memory").get(stored_runs.ROOT, "root", recursive=True)
    write_outcome("root", stored_runs.outcome(stored_runs.fit_from_last()))


def store(release):
    store_cut_off_run(release)
    enter(release / "pickles")
    for kind in PICKLES:
        store_pickle(kind)
    enter(release / "other")
    write_outcome("fabric", stored_runs.fit_with_fabric())
    trainer = stored_runs.to_pickle("fitted-module-in-hyperparameters")
    trainer.save_checkpoint("module-in-hyperparameters.ckpt")
    write_outcome("module-in-hyperparameters", stored_runs.train_on(trainer.lightning_module.hparams.teacher))
    write_outcome("log", stored_runs.fit_with_log(stored_runs.EPOCHS))
    Path("log/metrics.csv").unlink()
    stored_runs.fit_with_log(1)
    for dialect in ALIAS_ROOTS:
        enter(release / f"alias-{dialect}")
        # Fetching one of Lightning's names is what renames the classes imported so far.
        under_alias(dialect, f"import store; {ALIAS_ROOTS[dialect]}.Trainer; store.store_pickle('fitted-trainer')")
    for name in stored_runs.RUNS:
        enter(release / "runs" / name)
        write_outcome("unbroken", stored_runs.fit(name))


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=os.environ.get("GLOO_SOCKET_IFNAME", "lo"))
    torch.set_num_threads(1)
    store(RELEASES / sys.argv[1])
