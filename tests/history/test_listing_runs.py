"""`fulmen runs` and `fulmen report`, on folders that real runs wrote."""

import contextlib
import itertools
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from small import Small, fitted, loader, module, quiet

import fulmen as L
from fulmen.callbacks import LearningRateMonitor, ModelCheckpoint
from fulmen.cli import LightningCLI
from fulmen.command import report, runs, show
from fulmen.history import logs, search
from fulmen.loggers import CSVLogger, TensorBoardLogger


class Scored(Small):
    fails = False

    def __init__(self, best=0.25, betas=(0.9, 0.99), name="shared"):
        super().__init__()
        self.save_hyperparameters()

    def validation_step(self, batch, batch_idx):
        if self.fails and self.current_epoch == 2:
            raise ZeroDivisionError("planned")
        self.log_dict(
            {"val_loss": [0.5, self.hparams.best, 0.75][self.current_epoch], "accuracy": self.current_epoch % 2}
        )


def train(logger, fails=False, ckpt_path=None, **hparams):
    model, saver = Scored(**hparams), ModelCheckpoint(monitor="val_loss", save_last=True)
    model.fails = fails
    with contextlib.suppress(ZeroDivisionError):
        quiet(logger=logger, callbacks=[saver], max_epochs=3).fit(model, loader(), loader(), ckpt_path=ckpt_path)


def listed(capsys, *arguments):
    capsys.readouterr()
    assert runs.main([*arguments, "--json"]) == 0
    return {Path(run["path"]).name: run for run in json.loads(capsys.readouterr().out)}


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
@pytest.mark.parametrize("has_record", [True, False])
def test_a_runs_best_values_and_checkpoint(kind, has_record, capsys):
    train(kind("logs", name="", version="run"))
    if not has_record:  # as Lightning leaves it
        shutil.rmtree("logs/run/.fulmen")
    run = listed(capsys)["run"]
    assert (run["status"], run["step"]) == ("finished" if has_record else "unknown", 15)
    assert run["metrics"] == {"val_loss": 0.25, "accuracy": 1} and run["hparams"]["betas"] == [0.9, 0.99]
    assert Path(run["checkpoint"]) == Path("logs/run/checkpoints/epoch=1-step=10.ckpt")


def test_a_resumed_run_is_one_run_and_the_table_has_the_best_first(capsys):
    train(CSVLogger("."), best=0.3)
    train(CSVLogger("."), fails=True, best=0.1)
    assert listed(capsys)["version_1"]["error"] == "ZeroDivisionError: planned"
    train(CSVLogger("."), ckpt_path="last", best=0.1)
    found = listed(capsys)
    assert [(name, it["status"], it["resumed_at"]) for name, it in found.items()] == [
        ("version_1", "finished", [10]),
        ("version_0", "finished", []),
    ]
    runs.main([])
    assert capsys.readouterr().out.split("\n\n")[1].split()[:5] == ["run", "status", "step", "best", "val_loss"]


def test_damaged_files_hide_no_run(capsys):
    bomb = "a: &a [1,1,1,1,1,1,1,1,1]\n" + "".join(
        f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefghi", "bcdefghij", strict=True)
    )
    contents = {
        "record/.fulmen/abc.json": "{",
        "bomb/hparams.yaml": bomb,
        "code/hparams.yaml": "lr: !!python/object/apply:os.mkdir [made]\nclip: .inf",
        "binary/metrics.csv": "\0\1\2\n\3",
        "spreadsheet/metrics.csv": "\ufeffStep;loss;note\r\n\r\n0;0,5;first\r\n;;\r\n1;nan;\r\n2;0,25;\r\n",
    }
    for name, text in contents.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(text, encoding="utf-8")
    found = listed(capsys)
    assert {name: bool(run["problems"]) for name, run in found.items()} == {
        **dict.fromkeys(("record", "bomb", "binary"), True),
        **dict.fromkeys(("code", "spreadsheet"), False),
    }
    assert found["spreadsheet"]["metrics"] == {"loss": 0.25} and not Path("made").exists()


@pytest.mark.parametrize("command", [runs, report])
def test_a_wrong_path_is_one_line(command, capsys):
    assert command.main(["nowhere"]) == 1
    assert capsys.readouterr().err.count("\n") == 1


def test_the_report_keeps_spikes_and_gaps_and_text_as_text():
    values = [9.0 if step == 12345 else math.nan if step == 777 else 1.0 for step in range(20000)]
    Path("run").mkdir()
    Path("run/metrics.csv").write_text(
        "step,</script><b>@DATA@\n" + "".join(f"{step},{it}\n" for step, it in enumerate(values))
    )
    assert report.main(["run"]) == 0
    page = Path("report.html").read_text(encoding="utf-8")
    ((name, curve),) = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])["runs"][0]["curves"]
    points = dict(zip(curve["x"], curve["y"], strict=True))
    assert (name, points[12345], points[777]) == ("</script><b>@DATA@", 9, None) and len(points) < 1000
    assert "<b>@" not in page


def table(capsys, *arguments):
    """The heading, and each row as a dict."""
    capsys.readouterr()
    assert runs.main(list(arguments)) == 0
    heading, body = capsys.readouterr().out.split("\n\n")
    assert max(map(len, body.splitlines())) <= 100
    titles, *rows = (line for line in body.splitlines() if not line.startswith("--wide"))
    starts = [it.start() for it in re.finditer(r"\S+", titles)]
    cut = [[line[a:b].strip() for a, b in itertools.pairwise([*starts, None])] for line in rows]
    return " ".join(heading.split()), [dict(zip(titles.split(), row, strict=True)) for row in cut]


def scripted(errors, saver=None, logger=None, **flags):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", errors[self.current_epoch])
        self.log("val_acc", self.current_epoch / 4 + (batch_idx == 0), on_step=True, on_epoch=True)

    def test_step(self, batch, batch_idx):
        self.log("test_acc", 0.875)

    model = module(validation_step=validation_step, test_step=test_step)
    flags = {"max_epochs": len(errors), "callbacks": [saver or ModelCheckpoint()], **flags}
    return fitted(model, loader(), loader(4), logger=CSVLogger(".", "") if logger is None else logger, **flags)


@pytest.mark.parametrize("has_record", [True, False])
def test_a_row_is_that_of_its_checkpoint_and_a_diverged_run_says_so(has_record, capsys):
    scripted([0.1, 90.0, 1e6])
    scripted([0.6, 0.5, 0.4])
    scripted([0.9, 0.3, math.nan], ModelCheckpoint(monitor="val_loss", filename="best"))
    for folder in [] if has_record else list(Path().glob("*/.fulmen")):
        shutil.rmtree(folder)
    heading, rows = table(capsys)
    assert "the lowest val_loss first" in heading and "checkpoint" in heading
    assert [(it["run"], it["val_loss"], it["val_acc_epoch"], it["checkpoint"]) for it in rows] == [
        ("version_2", "0.3", "0.75", "best.ckpt"),
        ("version_1", "0.4", "1", "epoch=2-step=15.ckpt"),
        ("version_0", "1e+06", "1", "epoch=2-step=15.ckpt"),
    ]
    assert (rows[0]["status"], rows[2]["status"]) == ("diverged at 14", "diverged at 9")


def test_a_value_from_before_the_checkpoint_is_marked_and_needs_no_log(capsys):
    scripted([0.6, 0.5, 0.4], logger=False, max_steps=13)
    heading, (row,) = table(capsys)
    assert (row["val_loss"], row["checkpoint"]) == ("0.5@10", "epoch=2-step=13.ckpt") and "@" in heading


def test_fits_that_share_a_logger_keep_their_own_values(capsys):
    logger = CSVLogger(".", "")
    scripted([0.6, 0.5], ModelCheckpoint("first"), logger), scripted([0.9, math.nan], ModelCheckpoint("second"), logger)
    assert [(it["status"], it["val_loss"]) for it in table(capsys)[1]] == [
        ("finished", "0.5"),
        ("diverged at 9", "nan"),
    ]


def test_a_later_test_joins_the_run_whose_weights_it_is_of(capsys):
    trainer = scripted([0.9, 0.3, 0.5], saver := ModelCheckpoint(monitor="val_loss"))
    model = trainer.lightning_module
    trainer.test(model, loader(), verbose=False)
    assert table(capsys)[1][0]["test_acc"] == "0.875@15"
    best = type(model).load_from_checkpoint(saver.best_model_path)
    quiet(logger=CSVLogger(".", "")).test(best, loader(), verbose=False)
    quiet(logger=CSVLogger(".", "")).test(type(model)(), loader(), saver.best_model_path, verbose=False)
    assert [(it["run"], it["test_acc"]) for it in table(capsys)[1]] == [("version_0", "0.875")]

    best.net[0].weight.data.zero_()  # no longer the checkpoint's weights
    quiet(logger=CSVLogger(".", "")).test(best, loader(), verbose=False)
    assert listed(capsys).keys() == {"version_0", "version_3"}


class Rows(L.LightningDataModule):
    def __init__(self, batch_size, fold):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader(4, self.hparams.batch_size)

    val_dataloader = train_dataloader


def test_what_was_swept_is_shown_once_and_filters_and_groups(capsys):
    for rate, fold in itertools.product((0.4, 0.2), (0, 1)):
        model = module(
            configure_optimizers=lambda self, rate=rate: torch.optim.SGD(self.parameters(), rate),
            validation_step=lambda self, *_, loss=10 * rate + fold: self.log("val_loss", loss),
        )
        flags = {"callbacks": [LearningRateMonitor()], "gradient_clip_val": 1 + (rate == 0.4 and fold), "max_epochs": 1}
        quiet(logger=CSVLogger(f"sweep/{rate}-{fold}"), log_every_n_steps=1, **flags).fit(model, Rows(2, fold))
    _, rows = table(capsys)
    assert list(rows[0]) == ["run", "status", "step", "fold", "gradient_clip_val", "lr", "val_loss"]
    assert [it["run"] for it in rows] == ["0.2-0", "0.2-1", "0.4-0", "0.4-1"]
    assert [it["val_loss"] for it in table(capsys, "--where", "lr=2e-1", "--where", "val_loss>2")[1]] == ["3"]
    heading, groups = table(capsys, "--group-by", "lr")
    assert [list(it.values()) for it in groups] == [["0.2", "2", "2.5 +- 0.71"], ["0.4", "2", "4.5 +- 0.71"]]
    assert "over fold" in heading
    for flags in (["--where", "rat=1"], ["--where", "lr"], ["--group-by", "rat"], ["--sort", "rat"]):
        assert runs.main(flags) == 1 and flags[1].partition("=")[0] in capsys.readouterr().err


def test_rates_that_a_schedule_derives_are_not_shown_as_swept(capsys):
    class Scheduled(Scored):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), self.hparams.best)
            return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.best, total_steps=10)]

    for rate in (0.01, 0.03):
        fitted(Scheduled(rate), logger=CSVLogger("."))
    assert list(table(capsys)[1][0]) == ["run", "status", "step", "best"]


def test_a_clis_config_counts_and_a_wide_sweep_fits(capsys, monkeypatch):
    for patience in (3, 4):
        callbacks = (
            f'[{{"class_path": "EarlyStopping", "init_args": {{"monitor": "val_loss", "patience": {patience}}}}}]'
        )
        words = [f"--trainer.callbacks={callbacks}", f"--model.name={'long/' * 20}{patience}", "--trainer.max_epochs=1"]
        monkeypatch.setattr("sys.argv", ["train.py", *words])
        flags = {"accelerator": "cpu", "enable_progress_bar": False, "default_root_dir": f"root{patience}"}
        cli = LightningCLI(Scored, run=False, trainer_defaults=flags, seed_everything_default=0)
        cli.trainer.fit(cli.model, loader(), loader())
    _, rows = table(capsys)
    assert [(it["patience"], it["name"][-6:]) for it in rows] == [("3", "long/3"), ("4", "long/4")]


def test_one_bad_cell_costs_one_cell_and_repeated_steps_replace_the_earlier(capsys):
    Path("run").mkdir()
    Path("run/metrics.csv").write_text("val_loss,step\n0.9,9\n  \noops,14\n0.8,19\n0.1,29\n0.5,x\n0.7,19\n0.4,24\n")
    (found,) = search.find_runs(["."])
    assert found.read() == {"val_loss": ([9, 19, 24], [0.9, 0.7, 0.4])}
    assert found.run.problems[0].endswith("hold no number: 2")


def test_event_files_are_read_as_tensorboard_reads_them():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    writer = TensorBoardLogger(".", "", "run").experiment
    for step, tag in itertools.product((0, 1, 300, 2**40), ("a", "x" * 21, "gr\u00f6\u00dfe/" * 30)):
        writer.add_scalar(tag, step / 8, step)
        writer.add_histogram("weights", torch.arange(99.0), step)
        writer.add_text("note", "\0" * 40, step)
    writer.close()
    theirs = EventAccumulator("run").Reload()
    assert logs.read_curves("run", []) == {
        tag: ([it.step for it in theirs.Scalars(tag)], [it.value for it in theirs.Scalars(tag)])
        for tag in theirs.Tags()["scalars"]
    }


def test_the_records_of_release_0_1_are_listed_and_shown(capsys, monkeypatch):
    monkeypatch.chdir(stored := Path(__file__).parents[1] / "release/releases/ebe8897")
    found = [it for it in search.find_runs([str(stored)]) if it.run.id]
    assert len(found) == len(list(stored.rglob(".fulmen/*.json"))) > 0
    for each in found:
        assert show.main([each.run.id]) == 0 and each.run.id in capsys.readouterr().out
        each.read()
        assert each.run.problems == [] and each.run.checkpoint


@pytest.mark.slow
def test_a_closed_pipe_ends_it_quietly():
    scripted([0.5])
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-m", "fulmen", "runs"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")
