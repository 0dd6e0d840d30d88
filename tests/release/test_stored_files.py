"""What a release stored still opens, and goes on to the results that the release got without a break."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import stored_runs
import torch
from store import RELEASES, under_alias

from fulmen.command import inspect
from fulmen.utilities.serialization import FORMAT_VERSION


def each(pattern, is_slow=lambda file: False):
    files = sorted(RELEASES.glob(f"*/{pattern}"))
    assert files
    cases = [pytest.param(it, marks=[pytest.mark.slow] if is_slow(it) else []) for it in files]
    return pytest.mark.parametrize("file", cases, ids=lambda it: it.relative_to(RELEASES).as_posix())


def starts_processes(file):
    return file.parent.name == "workers" or stored_runs.RUNS[file.parent.name].ranks > 1


def close_to(file, batches_before=0):
    expected = json.loads(file.with_suffix(".json").read_text())
    if batches_before and {"30a5e70", "ebe8897"} & set(file.parts):  # later releases save the module's counter
        expected["batches trained"] -= batches_before
    return pytest.approx(expected, rel=1e-5)  # logged values are float32


@each("runs/*/*.ckpt", is_slow=starts_processes)
def test_a_checkpoint_resumes_to_the_end_of_the_unbroken_run(file):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not bit for bit")
        outcome = stored_runs.fit(file.parent.name, ckpt_path=file)
    assert outcome == close_to(file.with_name("unbroken"), stored_runs.MOMENTS[file.stem])


@each("runs/*/*.ckpt")
def test_inspect_reads_a_checkpoint(file, capsys):
    assert inspect.main([str(file / "meta.pt" if file.is_dir() else file)]) == 0
    assert "global_step" in capsys.readouterr().out


@each("cut-off/root")
def test_last_finds_a_run_by_its_record_and_resumes_it(file):
    (record,) = file.rglob(".fulmen/*.json")
    trainer = stored_runs.fit_from_last(files=file)
    assert trainer.run_id == record.stem
    assert stored_runs.outcome(trainer) == close_to(file, 2 * stored_runs.BATCHES)


@each("other/fabric.ckpt")
def test_fabrics_checkpoint_resumes(file):
    assert stored_runs.fit_with_fabric(file) == close_to(file)
    assert not Path("fabric.ckpt").exists()  # a run from the start would have saved it


@each("other/log")
def test_a_csv_log_is_continued(file):
    shutil.copytree(file, "log")
    assert stored_runs.fit_with_log(stored_runs.EPOCHS, file.with_name("logged.ckpt")) == close_to(file)


@each("pickles/*.pt")
def test_a_pickle_trains_on(file):
    assert stored_runs.train_on(torch.load(file, weights_only=False)) == close_to(file)


@each("other/module-in-hyperparameters.ckpt")
def test_a_module_in_the_hyperparameters_trains_on(file):
    module = stored_runs.Automatic.load_from_checkpoint(file, weights_only=False)
    assert stored_runs.train_on(module.hparams.teacher) == close_to(file)


@pytest.mark.slow
@each("alias-*/*.pt")
def test_a_pickle_from_under_the_alias_trains_on(file):
    program = """import json, pathlib, torch, stored_runs
outcome = stored_runs.train_on(torch.load(sys.argv[1], weights_only=False))
pathlib.Path("outcome.json").write_text(json.dumps(outcome))"""
    under_alias(file.parent.name.removeprefix("alias-"), program, file)
    assert json.loads(Path("outcome.json").read_text()) == close_to(file)


def test_every_earlier_format_is_among_the_stored_files():
    files = RELEASES.glob("*/runs/automatic/epoch-end.ckpt")
    assert {torch.load(it, weights_only=False)["fulmen"]["format"] for it in files} >= set(range(1, FORMAT_VERSION))
