"""A run finds its own checkpoint, never another's, and touches no other run's files."""

import functools
import json
import math
import os
import random
import shutil
import subprocess
import sys
import time
import zlib
from pathlib import Path

import fsspec
import pytest
import torch
from jobs import CTRL_C, EVENTS, KILL, QUIET, STEPS, TERM, Job, Model, Rows, fit, job, loader, unbroken, weights
from torch.utils.data import Subset

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.cli import LightningCLI
from fulmen.loggers import CSVLogger
from fulmen.storage import run_records, stamps

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_steps_yet():
    STEPS.clear()
    EVENTS.clear()


def saving(folder="models", **settings):
    return [ModelCheckpoint(folder, **{"save_last": True, "every_n_train_steps": 2, **settings})]


def records(root="."):
    return [run_records.read(path) for path in Path(root).rglob(".fulmen/*.json")]


def crash():
    raise ZeroDivisionError("a bad batch")


def crashed(step, **arguments):
    EVENTS[len(STEPS) + step] = crash
    with pytest.raises(ZeroDivisionError):
        fit(**arguments)
    STEPS.clear()


def contents(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*.ckpt")}


# The record


@slow
def test_the_record_says_what_was_trained_and_how_it_ended():
    ends = {"finished": lambda: None, "failed": crash, "interrupted": TERM, "dead": KILL}
    for status, event in ends.items():
        job(
            functools.partial(fit, None, Model, None, logger=CSVLogger("logs", version=status), callbacks=saving(None)),
            at={7: event},
        )
    found = {Path(record.home).name: record for record in records()}
    assert {name: record.current_status() for name, record in found.items()} == {it: it for it in ends}
    assert {name: it.step for name, it in found.items()} == {"finished": 12, "failed": 7, "interrupted": 8, "dead": 6}
    record = found["finished"]
    assert (record.identity["module"], record.hparams, record.log_dirs) == ("Model", {"lr": 0.02}, [record.home])
    assert {it["path"] for it in record.checkpoints} == {str(it.resolve()) for it in contents(record.home)}
    assert {stamps.read_stamp(it["path"])["id"] for it in record.checkpoints} == {record.id}
    assert found["failed"].error == "ZeroDivisionError: a bad batch"

    program = (
        "import glob, sys, fulmen.storage.run_records as r;"
        "print(len([*map(r.read, glob.glob('logs/*/*/.fulmen/*.json'))]), *sys.modules)"
    )
    count, *modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert count == "4" and "torch" not in modules


def test_a_run_on_another_host_is_dead_once_its_record_is_old(monkeypatch):
    seen = []
    EVENTS[1] = lambda: seen.extend(records())
    fit()
    assert seen[0].current_status() == "running"
    seen[0].attempts[-1]["host"] = "elsewhere"
    assert seen[0].current_status() == "running"
    seen[0].updated -= 3600
    assert seen[0].current_status() == "dead"


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 99}'])
def test_a_damaged_record_is_named_and_the_run_still_resumes(text):
    crashed(7, logger=True, callbacks=saving(None))
    (path,) = Path().rglob(".fulmen/*.json")
    Path(path).write_text(text)
    with pytest.raises(ValueError, match=os.path.basename(path)):
        run_records.read(path)
    fit(logger=True, callbacks=saving(None))
    assert STEPS[0] == 6


def test_a_finished_run_leaves_only_checkpoints_in_their_folder_and_a_bare_fit_nothing():
    fit(enable_checkpointing=False)
    assert os.listdir() == []
    fit(callbacks=saving("."))
    assert sorted(os.listdir()) == ["epoch=2-step=12.ckpt", "last.ckpt"]


# Finding it again


@slow
@pytest.mark.parametrize("stop", [KILL, TERM, CTRL_C], ids=["kill", "term", "ctrl-c"])
@pytest.mark.parametrize("logger", [True, False])
def test_the_same_command_goes_on_with_all_defaults(stop, logger):
    program = functools.partial(fit, logger=logger)
    stopped = job(program, at={6: stop})
    assert stop is KILL or "the same command with `ckpt_path='last'` goes on" in stopped.said
    again = job(program, argv=["--resume"])
    assert (again.steps[0], again.result) == (4 if stop is KILL else 7, unbroken(program))
    (record,) = records()
    assert f"Resuming run {record.id} at step {again.steps[0]}" in again.said
    assert [it.name for it in contents(".")] == ["epoch=2-step=12.ckpt"]
    third = job(program)
    assert len(third.steps) == 12 and "Starting afresh" in third.said and "has finished" in third.said


@slow
@pytest.mark.parametrize("moved", ["run", "run/models"])
@pytest.mark.parametrize("save_last", [True, None])
def test_a_moved_folder_resumes_and_tidies_up_after_itself(moved, save_last):
    program = lambda: fit(callbacks=saving(save_last=save_last))  # noqa: E731
    job(program, at={7: KILL}, folder="run")
    before = contents("run")
    shutil.copytree(moved, moved.replace("run", "copy"))
    for age, path in enumerate(contents("copy")):
        os.utime(path, (age, age))
    again = job(program, folder="copy")
    assert (again.steps[0], again.result) == (6, unbroken(program))
    assert {it.name for it in contents("copy")} - {"last.ckpt"} == {"epoch=2-step=12.ckpt"}
    assert contents("run") == before and "Warning" not in again.said


def test_a_run_on_remote_storage_resumes(tmp_path):
    root = f"memory://bucket{tmp_path}"
    expected = fit(ckpt_path=None, enable_checkpointing=False)
    crashed(7, logger=True, default_root_dir=root)
    assert (fit(logger=True, default_root_dir=root), STEPS[0]) == (expected, 4)
    names = [it.rpartition("/version_")[2] for it in fsspec.filesystem("memory").find(root) if it.endswith("ckpt")]
    assert names == ["0/checkpoints/epoch=2-step=12.ckpt"]


@slow
@pytest.mark.parametrize("folder", [None, "models"])
@pytest.mark.parametrize("differ", ["in their data", "only in their turn"])
def test_each_fold_of_a_program_has_its_own_run(folder, differ):
    def folds(ckpt_path="last"):
        L.seed_everything(0)
        models = [Model(), Model(), Model()]
        for fold, model in enumerate(models):
            rows = Subset(Rows(), range(fold, fold + 13)) if differ == "in their data" else Rows()
            trainer = L.Trainer(max_epochs=2, callbacks=saving(folder), **QUIET)
            trainer.fit(model, loader(rows, generator=torch.Generator().manual_seed(fold)), ckpt_path=ckpt_path)
            torch.manual_seed(0)
        return list(map(weights, models))

    job(folds, at={8 + 5: KILL})
    again = job(folds)
    assert again.result == unbroken(lambda: folds(None))
    assert again.steps[-12:] == [4, 5, 6, 7, *range(8)]


@slow
def test_a_program_that_skips_its_finished_folds_goes_on_with_the_right_one():
    def folds(*numbers):
        return [fit(loader(Rows(seed=fold)), callbacks=saving()) for fold in numbers][-1]

    job(lambda: folds(0, 1), at={12 + 5: KILL})
    again = job(lambda: folds(1))
    assert (again.steps[0], again.result) == (4, unbroken(lambda: folds(1)))


@slow
def test_runs_that_differ_only_in_a_seed_from_the_command_line_are_kept_apart():
    start = lambda seed, **how: job(lambda: fit(seed=seed, logger=True), argv=["--seed", str(seed)], **how)  # noqa: E731
    start(1, at={5: KILL})
    assert "Starting afresh" in start(2, at={9: KILL}).said
    assert (start(1).steps[0], start(2).steps[0]) == (4, 8)


@slow
def test_two_runs_that_cannot_be_told_apart_are_both_named_and_either_file_resumes():
    for step in (5, 9):
        job(lambda: fit(ckpt_path=None, callbacks=saving()), at={step: KILL})
    refused = job(lambda: fit(callbacks=saving()))
    assert refused.status == 1 and all(it in refused.said for it in ("models/last.ckpt", "models/last-v1.ckpt"))
    assert job(lambda: fit(ckpt_path="models/last-v1.ckpt", callbacks=saving())).steps[0] == 8


@slow
def test_a_run_that_is_still_training_is_not_taken_over(monkeypatch, wait_for):
    monkeypatch.setattr("fulmen.trainer.runs.locate._SECONDS_TO_DIE", 0)
    program = lambda: fit(callbacks=saving())  # noqa: E731
    first = Job(program, at={5: lambda: (Path("waiting").touch(), wait_for(Path("go").exists))})
    wait_for(Path("waiting").exists)
    second = job(program)
    Path("go").touch()
    assert (first.wait().status, second.status) == (0, 1) and f"process {first.process.pid}" in second.said


def test_settings_that_are_changed_in_order_to_resume_do_not_make_another_run(caplog):
    crashed(7, model=lambda: Model(resume=None, epochs=3, num_workers=0), callbacks=saving())
    fit(model=lambda: Model(0.5, resume="last", epochs=3, num_workers=0), max_epochs=1, callbacks=saving())
    assert STEPS[0] == 0 and "has lr=0.02, not 0.5" in caplog.text
    STEPS.clear()
    fit(model=lambda: Model(resume="last", epochs=4, num_workers=2), max_epochs=4, callbacks=saving())
    assert list(range(6, 16)) == STEPS


def test_the_same_trainer_is_extended_from_its_last_checkpoint():
    trainer = L.Trainer(max_epochs=1, callbacks=saving(None), **QUIET)
    trainer.fit(Model(), loader())
    first, trainer.fit_loop.max_epochs = trainer.run_id, 2
    trainer.fit(Model(), loader(), ckpt_path="last")
    assert (trainer.run_id, Path(trainer.ckpt_path).name, STEPS) == (first, "last.ckpt", list(range(8)))


@slow
def test_a_sweep_over_a_rate_that_is_no_hyperparameter_is_kept_apart():
    class Unsaved(Model):
        def __init__(self, rate):
            super().__init__()
            self.hparams.clear()
            self.rate = rate

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.rate)

    def start(rate, **how):
        return job(lambda: fit(model=lambda: Unsaved(rate), logger=True), argv=[f"--rate={rate}"], **how)

    start(0.1, at={5: KILL})
    assert (start(0.2).steps[0], start(0.1).steps[0]) == (0, 4)


def test_a_batch_that_is_fetched_again_for_a_hook_is_not_trained_again_at_another_batch_size():
    seen = []

    class Noting(Model):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            seen.extend(batch[:, 0].tolist())
            return loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert len(batch)

    crashed(2, model=Noting, max_epochs=1, callbacks=saving())
    with pytest.warns(UserWarning, match="batch size has changed from 4 to 3"):
        fit(torch.utils.data.DataLoader(Rows(), 3, shuffle=True), Noting, max_epochs=1, callbacks=saving())
    assert sorted(seen) == sorted(Rows().rows[:, 0].tolist())


def test_any_object_can_be_a_hyperparameter():
    class Space:
        shape = ()

    class LayerConfig:
        def __init__(self, width):
            self.width = width

    odd = {"space": Space(), "nan": math.nan, "set": {2, 1}, "act": functools.partial(max, key=abs), 3: torch.ones(2)}
    fit(model=lambda: Model(odd=odd, config=LayerConfig(3)), logger=CSVLogger("."), enable_checkpointing=False)
    hparams = records()[0].hparams
    assert (hparams["config"], hparams["odd"]["set"], hparams["odd"]["3"]) == ({"width": 3}, [1, 2], "Tensor")


def test_the_recipe_for_a_checkpoint_of_weights_only():
    trained = fit(callbacks=saving(save_weights_only=True))
    with pytest.raises(KeyError, match=r"restore=\['weights'\]"):
        fit(ckpt_path="models/last.ckpt")
    model = Model()
    L.Trainer(max_epochs=0, logger=False, **QUIET).fit(
        model, loader(), ckpt_path="models/last.ckpt", restore=["weights"]
    )
    assert weights(model) == trained


def test_a_branch_from_another_runs_file_leaves_that_runs_files():
    fit(max_epochs=1, callbacks=saving())
    before = contents("models")
    fit(model=lambda: Model(0.5), ckpt_path="models/last.ckpt", callbacks=saving())
    assert before.items() < contents("models").items()
    first, second = sorted(records(), key=lambda record: record.started)
    assert second.parent == first.id


@slow
def test_a_first_release_folder_and_its_marker_resume():
    job(lambda: fit(logger=True), at={6: TERM})
    folder = Path("lightning_logs/version_0/checkpoints").resolve()
    shutil.rmtree("lightning_logs/version_0/.fulmen")
    for path in sorted(folder.iterdir()):
        checkpoint = torch.load(path)
        del checkpoint["fulmen"]["run"]
        torch.save(checkpoint, path)
    marker = Path(f".preempted-{zlib.crc32(b'train.py' + bytes(1) + b'Model'):08x}.json")
    marker.write_text(json.dumps({"folders": [str(folder)], "only_for_resuming": str(folder / "last.ckpt")}))
    again = job(lambda: fit(logger=True))
    assert (again.steps[0], again.result) == (7, unbroken(fit))
    assert (marker.exists(), os.listdir(folder)) == (False, ["epoch=2-step=12.ckpt"])


@slow
def test_the_cli_resumes_and_tests_with_last():
    class Data(L.LightningDataModule):
        train_dataloader = test_dataloader = lambda self: loader()

    program = lambda: weights(LightningCLI(Model, Data).model)  # noqa: E731
    for name, logger in (("with_logger", True), ("without", False)):
        config = Path(f"{name}.json").resolve()
        config.write_text(json.dumps({"seed_everything": 1, "trainer": {**QUIET, "max_epochs": 3, "logger": logger}}))
        start = functools.partial(job, program, folder=name)
        start(argv=["fit", "-c", str(config)], at={6: TERM})
        again = start(argv=["fit", "-c", str(config), "--ckpt_path=last"])
        assert again.steps == [7, 8, 9, 10, 11]
        if logger:
            assert start(argv=["test", "-c", str(config), "--ckpt_path=last"]).result == again.result


def test_last_never_scores_untrained_weights():
    fit(callbacks=saving())
    trainer = L.Trainer(logger=False, callbacks=saving(), **QUIET)
    with pytest.raises(FileNotFoundError, match=r"no checkpoint to test.*lr=0\.02, not 0\.5"):
        trainer.test(Model(0.5), loader(), ckpt_path="last")


@pytest.mark.parametrize(
    "settings", [{}, {"save_last": "link"}, {"monitor": "step", "mode": "max"}, {"save_top_k": -1}]
)
def test_weights_that_are_not_finite_take_no_good_checkpoints_place(settings):
    class Diverging(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch * torch.nan if self.global_step == 6 else batch, batch_idx)

    with pytest.warns(UserWarning, match="not finite"):
        fit(model=Diverging, callbacks=saving(**settings))
    assert torch.load("models/last.ckpt")["global_step"] == 6
    assert Path("models/epoch=1-step=6.ckpt").exists()


@slow
def test_a_temporary_file_outlives_all_but_its_writer():
    Path("models").mkdir()
    mark = zlib.crc32(b"elsewhere")
    dead, other = (Path(f"models/.fulmen-{mark:08x}-{pid}-00.tmp") for pid in (7, 8))
    job(lambda: fit(callbacks=saving()), at={5: KILL})
    (record,) = records()
    record.attempts[-1].update(host="elsewhere", pid=7)
    run_records.write(record)
    stored = json.loads(Path(record.path).read_text())
    Path(record.path).write_text(json.dumps(stored | {"updated": time.time() - 3600}))
    for path in (dead, other):
        path.touch()
        os.utime(path, (0, 0))
    assert job(lambda: fit(callbacks=saving())).steps[0] == 4
    assert (dead.exists(), other.exists()) == (False, True)


# All of it at once


@slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("IDENTITY_SEEDS", 6))))
def test_runs_in_one_folder_that_are_killed_copied_and_restarted_at_random(seed):
    rng = random.Random(seed)
    folder, logger = rng.choice([("models", False), ("models", True), (None, True), (None, False)])

    def program(lr, data, settings):
        return fit(loader(Rows(data)), lambda: Model(lr), logger=logger, callbacks=saving(folder, **settings))

    runs = {}
    for name, (lr, data) in zip("abc", rng.sample([(0.02, 1), (0.02, 2), (0.1, 1), (0.1, 2)], 3), strict=True):
        settings = {"save_last": rng.choice([True, None]), "every_n_train_steps": rng.choice([1, 3])}
        runs[name] = functools.partial(program, lr, data, settings)
    root, saved, ids, left_behind = "0", dict.fromkeys(runs, 0), {}, {}

    while runs:
        if rng.random() < 0.25 and os.path.exists(root):
            left_behind[root] = contents(root)
            root = shutil.copytree(root, str(int(root) + 1), copy_function=shutil.copy)
        name, stop = rng.choice(sorted(runs)), rng.choice([KILL, KILL, TERM, crash, None])
        others = {path: data for path, data in contents(root).items() if stamps.read_stamp(path)["id"] != ids.get(name)}
        outcome = job(runs[name], at={rng.randrange(1, 6): stop} if stop else {}, folder=root, argv=["--run", name])
        assert others.items() <= contents(root).items()
        own = [stamps.outline_of(path) for path in contents(root) if path not in others]
        ids[name] = next((it["fulmen"]["run"]["id"] for it in own), None)
        assert not outcome.steps or outcome.steps[0] == saved[name]
        saved[name] = max((it["global_step"] for it in own), default=0)
        if outcome.status == 0:
            assert outcome.result == unbroken(runs.pop(name))
    assert left_behind == {old: contents(old) for old in left_behind}
