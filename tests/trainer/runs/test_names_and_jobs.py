"""Named runs, restarted jobs, and the files by which a run is found."""

import contextlib
import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from jobs import EVENTS, KILL, QUIET, STEPS, TERM, Job, Model, fit, job, loader, send, unbroken, weights

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.command import runs
from fulmen.loggers import CSVLogger
from fulmen.storage import run_records, stamps
from fulmen.trainer.runs import turns

slow = pytest.mark.slow
WARN = send(signal.SIGUSR1)
if sys.version_info < (3, 14):  # from then on, an annotation is evaluated only if somebody asks for it
    Unimported = str


def first_step(crash_at=None, **arguments):
    """Fit as a new program would."""
    for record in (STEPS, EVENTS, turns._FITS):
        record.clear()
    if crash_at is not None:
        EVENTS[crash_at] = lambda: 1 / 0
    with contextlib.suppress(ZeroDivisionError):
        fit(**{"logger": CSVLogger("logs"), **arguments})
    return STEPS[0] if STEPS else None


@pytest.fixture
def slurm(monkeypatch):
    Path("scontrol").write_text("#!/bin/sh\ntouch requeued\n")
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")

    def enter(number, restarts=0):
        variables = {"NTASKS": 1, "JOB_NAME": "train", "JOB_ID": number, "RESTART_COUNT": restarts}
        for name, value in (variables | dict.fromkeys(("PROCID", "LOCALID", "NODEID"), 0)).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return enter


def test_a_name_finds_its_run_whatever_has_changed_and_shows_in_the_list(monkeypatch, capsys):
    assert (first_step(5, run_name="one"), first_step(9, run_name="two")) == (0, 0)
    monkeypatch.setenv("FULMEN_RUN_NAME", "one")
    assert first_step(model=lambda: Model(0.5, source="novels"), seed=3) == 4
    assert first_step(model=lambda: Model(0.5)) is None  # it has finished, and is not trained again
    capsys.readouterr()
    runs.main(["--json"])
    assert {it["name"]: it["step"] for it in json.loads(capsys.readouterr().out)} == {"one": 12, "two": 9}


def test_a_name_that_is_used_for_another_model_says_what_to_do():
    def wider():
        model = Model()
        model.more = torch.nn.Linear(1, 1)
        return model

    first_step(5, run_name="baseline")
    with pytest.raises(RuntimeError, match=r"'baseline' has weights of other shapes.*another name"):
        first_step(model=wider, run_name="baseline")


class Rated(Model):
    rate = 0.1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


def test_a_finished_run_does_not_pass_for_one_with_another_rate(monkeypatch):
    first_step(model=Rated, run_name="baseline", max_epochs=1)
    monkeypatch.setattr(Rated, "rate", 0.5)
    with pytest.raises(RuntimeError, match=r"has finished, so nothing would be trained .* lr from 0\.1 to 0\.5"):
        first_step(model=Rated, run_name="baseline", max_epochs=1)
    assert first_step(model=Rated, run_name="baseline", max_epochs=2) == 4


def test_a_trainer_without_a_logger_evaluates_a_run_that_had_the_default_one():
    trained, fresh = Model(), Model()
    L.Trainer(max_epochs=1, **QUIET).fit(trained, loader())
    L.Trainer(logger=False, **QUIET).test(fresh, loader(), ckpt_path="best")
    assert weights(fresh) == weights(trained)


def test_an_empty_name_is_refused():
    with pytest.raises(ValueError, match="run_name=' '"):
        L.Trainer(run_name=" ")


def test_the_command_passes_a_name_on():
    program = "import os; print(os.environ['FULMEN_RUN_NAME'])"
    assert subprocess.check_output([sys.executable, "-m", "fulmen", "run", "--name", "a b", "-c", program]) == b"a b\n"


def test_a_doubt_stops_before_training_and_either_way_out_works(monkeypatch):
    first_step(5)
    before = {path: path.read_bytes() for path in Path("logs").rglob("*") if path.suffix in (".ckpt", ".json")}
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--augment"])
    with pytest.raises(RuntimeError, match="did not have --augment") as refusal:
        first_step()
    assert not STEPS and before == {path: path.read_bytes() for path in before}
    assert first_step(1, run_name="new") == 0
    assert first_step(ckpt_path=str(refusal.value).partition("pass ckpt_path='")[2].partition("'")[0]) == 4


def test_a_rate_that_shows_only_in_the_optimizer_is_not_taken_over(monkeypatch):
    def at(rate):
        return type("Net", (Model,), {"configure_optimizers": lambda self: torch.optim.SGD(self.parameters(), rate)})

    first_step(5, model=at(0.1))
    with pytest.raises(RuntimeError, match=r"began with lr=0\.1, not 0\.01"):
        first_step(model=at(0.01))
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--lr", "0.01"])
    assert first_step(model=at(0.01)) == 0


def test_the_checkpoints_are_enough_without_the_hidden_record():
    first_step(5)
    shutil.rmtree("logs/lightning_logs/version_0/.fulmen")
    assert first_step() == 4


def test_other_runs_checkpoints_are_told_apart_without_unpickling_them(monkeypatch):
    first_step(model=lambda: Model(0.5), callbacks=[ModelCheckpoint("saved", every_n_train_steps=1, save_top_k=-1)])
    shutil.rmtree("logs")
    monkeypatch.setattr(stamps, "outline_of", lambda path: pytest.fail(f"{path} was unpickled"))
    assert first_step(1, callbacks=[ModelCheckpoint("saved")]) == 0


@pytest.mark.parametrize("keeps_record", [True, False])
def test_best_is_found_by_a_new_trainer(keeps_record):
    class Scored(Model):
        def on_train_epoch_end(self):
            self.log("loss", [0.9, 0.2, 0.5][self.current_epoch])

    def saver():
        return [ModelCheckpoint(monitor="loss", save_last=True)]

    first_step(model=Scored, callbacks=saver())
    if not keeps_record:
        shutil.rmtree("logs/lightning_logs/version_0/.fulmen")
    tester = L.Trainer(logger=CSVLogger("logs"), callbacks=saver(), **QUIET)
    tester.test(Scored(), loader(), ckpt_path="best")
    assert Path(tester.ckpt_path).name == "epoch=1-step=8.ckpt"
    with pytest.raises(ValueError, match=r"no best checkpoint.*lr=0\.02, not 0\.5"):
        L.Trainer(logger=CSVLogger("logs"), callbacks=saver(), **QUIET).test(Scored(0.5), loader(), ckpt_path="best")


def test_a_trainer_that_has_fitted_takes_no_other_runs_best():
    first_step()
    trainer = L.Trainer(max_epochs=1, logger=CSVLogger("logs"), callbacks=[ModelCheckpoint(save_top_k=0)], **QUIET)
    trainer.fit(model := Model(), loader())
    with pytest.raises(ValueError, match="none was saved"):
        trainer.test(model, loader(), ckpt_path="best")


def test_loggers_that_ask_together_get_a_version_each_and_leave_no_claim():
    first, second = CSVLogger("logs"), CSVLogger("logs")
    assert (first.version, second.version) == (0, 1)
    os.makedirs(first.log_dir)  # a program may make the folder itself
    first_step(logger=first)
    del second
    gc.collect()
    assert os.listdir("logs/lightning_logs") == ["version_0"]


def test_an_identity_calls_no_resolver_and_shows_no_secret(monkeypatch):
    from omegaconf import OmegaConf

    class Configured(Model):
        def __init__(self, width):
            super().__init__()
            whole = {"width": width, "model": {"lr": 0.1, "size": "${width}", "hub": "${oc.env:HUB}"}}
            self.save_hyperparameters(OmegaConf.create(whole).model, logger=False)

    monkeypatch.setenv("HUB", "private-4711")
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", "private-4711", "private-4711"])
    assert [first_step(5, model=lambda width=width: Configured(width)) for width in (1, 2, 1)] == [0, 0, 4]
    assert not [it for it in Path().rglob("*") if it.is_file() and b"private-4711" in it.read_bytes()]


@pytest.mark.parametrize(("error", "step"), [(torch.OutOfMemoryError, 4), (ValueError, 0)])
def test_a_retry_after_a_fault_of_the_machine_may_flip_a_switch(error, step):
    class Frugal(Model):
        def __init__(self, saves_memory):
            super().__init__()
            self.saves_memory = saves_memory
            self.hparams.pop("saves_memory", None)

        def on_train_batch_start(self, batch, batch_idx):
            steps.append(self.global_step)
            if self.global_step == 5 and not self.saves_memory:
                raise error

    for saves_memory in (False, True):
        steps = []
        with contextlib.suppress(error):
            L.Trainer(max_epochs=2, logger=False, **QUIET).fit(Frugal(saves_memory), loader(), ckpt_path="last")
    assert steps[0] == step


def test_an_argument_that_is_only_kept_tells_runs_apart():
    class Wide(Model):
        def __init__(self, width: Unimported):
            super().__init__()
            self.hparams.pop("width")
            self._width = width

    assert [first_step(5, model=lambda width=width: Wide(width)) for width in ("thin", "wide", "thin")] == [0, 0, 4]


@slow
def test_a_lock_shows_a_run_on_another_host_to_be_alive_and_a_recent_write_does_not(monkeypatch, wait_for):
    monkeypatch.setattr("fulmen.trainer.runs.locate._SECONDS_TO_DIE", 0)

    def on(host):
        socket.gethostname = lambda: host
        return fit(callbacks=[ModelCheckpoint("saved")])

    first = Job(lambda: on("a"), at={5: lambda: (Path("waiting").touch(), wait_for(Path("go").exists), KILL())})
    wait_for(Path("waiting").exists)
    assert "is still running" in job(lambda: on("b")).said
    Path("go").touch()
    first.wait()
    (path,) = Path().rglob(".fulmen/*.json")
    assert run_records.read(path).current_status() == "running"
    assert job(lambda: on("b")).steps[0] == 4
    assert not list(Path().rglob("*.lock"))


@slow
def test_a_requeued_job_takes_its_own_furthest_file_and_a_new_job_none(slurm):
    def start(number, restarts, **how):
        slurm(number, restarts)
        return job(lambda: fit(ckpt_path=None, logger=True), **how)

    assert start(7, 0, at={1: WARN}).steps == [0, 1] and Path("requeued").exists()
    assert start(8, 0, at={2: WARN}).steps == [0, 1, 2]
    assert start(7, 1, at={4: TERM}).steps == [2, 3, 4, 5, 6]
    last = start(7, 2)
    assert (last.steps[0], last.result) == (7, unbroken(fit))
    assert [it.name.split("_")[2] for it in Path().glob("hpc_*")] == ["8"]
    after_the_fit = start(7, 3)
    assert (after_the_fit.steps, after_the_fit.result) == ([], last.result)


@slow
def test_slurms_warning_is_left_to_a_programs_handler_and_does_not_kill_a_test(slurm):
    def with_handler():
        signal.signal(signal.SIGUSR1, lambda *_: Path("handled").touch())
        return fit(ckpt_path=None)

    class Warned(Model):
        def test_step(self, batch, batch_idx):
            WARN()

    slurm(7)
    assert len(job(with_handler, at={2: WARN}).steps) == 12
    assert (Path("handled").exists(), Path("requeued").exists()) == (True, False)
    assert job(lambda: L.Trainer(logger=False, **QUIET).test(Warned(), loader())).status == 0
    assert Path("requeued").exists()


def test_a_restart_under_torchrun_goes_on_unasked(monkeypatch):
    def start(name, restarts):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", name)
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        return first_step(5, ckpt_path=None, devices=1)

    assert [start("a", 0), start("b", 1), start("a", 1)] == [0, 0, 4]


def test_a_finished_run_is_extended_by_higher_limits():
    first_step(max_epochs=1)
    assert first_step() == 4
    model = Model()
    L.Trainer(logger=CSVLogger("logs"), **QUIET).test(model, loader(), ckpt_path="last")
    assert weights(model) == fit(ckpt_path=None, enable_checkpointing=False)
