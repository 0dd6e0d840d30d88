"""`fulmen runs` and `fulmen report`, on folders that real runs wrote."""

import contextlib
import json
import math
import re
import shutil
from pathlib import Path

import pytest
from small import Small, loader, quiet

from fulmen.callbacks import ModelCheckpoint
from fulmen.command import report, runs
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
