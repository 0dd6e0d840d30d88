"""`fulmen show`, `fulmen diff` of runs, and `fulmen watch`."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from small import Small, fitted, loader, module, quiet

from fulmen.callbacks import ModelCheckpoint
from fulmen.command import diff, runs, show, watch
from fulmen.history import search
from fulmen.loggers import CSVLogger
from fulmen.storage import run_notes
from fulmen.trainer.insight import vitals
from fulmen.trainer.runs import turns

KEY = "made-up-4711"


class Tuned(Small):
    stops_at = None

    def __init__(self, lr, api_key=KEY):
        super().__init__()
        self.save_hyperparameters()

    def on_train_epoch_start(self):
        if self.current_epoch == self.stops_at:
            raise ZeroDivisionError


def train(name, lr=0.1, stops_at=None):
    model, flags = Tuned(lr), {"logger": CSVLogger(".", ""), "callbacks": [ModelCheckpoint(save_last=True)]}
    model.stops_at, trainer = stops_at, quiet(run_name=name, **flags)
    with contextlib.suppress(ZeroDivisionError):
        trainer.fit(model, loader(), ckpt_path="last")
    return trainer.run_id


def git(*words):
    person = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *person, *words], text=True).strip()


def shown(capsys, *arguments):
    capsys.readouterr()
    assert show.main(list(arguments)) == 0
    return capsys.readouterr().out


def test_show_tells_how_to_repeat_a_run(capsys, monkeypatch):
    for name in ("train.py", "my model.py", "new.py", "data.bin"):
        Path(name).write_text("")
    git("init", "-q"), git("add", "train.py", "my model.py"), git("commit", "-qm", "Begin")
    Path("my model.py").write_text("changed")
    words = ["train.py", "--note", "it's $HOME", "--api-key", KEY]
    monkeypatch.setattr(sys, "argv", words), monkeypatch.setattr(sys, "orig_argv", ["python", *words])
    run_id = train("first", stops_at=1)
    assert train("first") == run_id

    details = json.loads(shown(capsys, "first", "--json"))
    assert shlex.split(details["command"])[1:] == [*words[:-1], "<hidden>"]
    assert (details["git"]["commit"], details["git"]["changed"]) == (
        git("rev-parse", "HEAD"),
        ["my model.py", "new.py"],
    )
    assert details["packages"]["torch"] == torch.__version__ and details["packages"]["pytest"] == pytest.__version__
    assert [it["step"] for it in details["starts"]] == [0, 5] and len(details["checkpoints"]) == 2
    assert details["settings"]["trainer.max_epochs"] == 2 and details["hardware"]["processes"] == 1
    text = shown(capsys, "first")
    assert details["command"] in text and "from step 5" in text and "last.ckpt" in text
    assert all(shown(capsys, word) == text for word in (run_id, run_id[:5], "version_0", "version_1"))
    assert not [
        path
        for path in Path().glob("version_*/**/*")
        if path.suffix != ".ckpt" and path.is_file() and KEY in path.read_text()
    ]


def test_a_start_that_trains_nothing_does_not_relabel_the_run(capsys):
    for rate in (0.1, 0.2, 0.3):
        turns._FITS.clear()  # as in a new start of the program
        train("first", rate)
    details = json.loads(shown(capsys, "first", "--json"))
    assert len(details["starts"]) == 3 and details["packages"]
    assert details["hparams"]["lr"] == details["settings"]["optimizer.lr"] == 0.1

    Path("version_9").mkdir(), Path("version_9/events.out.tfevents.1").touch()  # of a start that failed at once
    assert runs.main(["--json"]) == 0 and len(json.loads(capsys.readouterr().out)) == 1


def test_a_word_that_names_no_run_or_several(capsys):
    train("first"), train("second")
    for word, words in (("third", "is no run's"), (".", "fits 2 runs")):
        assert show.main([word]) == 1 and words in capsys.readouterr().err
    assert watch.main(["third", "--once"]) == 1


def test_diff_of_two_runs(capsys):
    train("first"), train("again"), train("faster", lr=0.2)
    assert diff.main(["first", "version_1"]) == 0
    capsys.readouterr()
    assert diff.main(["first", "faster"]) == 1
    assert capsys.readouterr().out.splitlines()[:-1] == ["setting lr: 0.1 and 0.2"]
    assert diff.main(["first", "none"]) == 2


@pytest.fixture
def quick_pulse(monkeypatch):
    monkeypatch.setattr(vitals, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(run_notes, "PULSE_SECONDS", 0.01)


def await_pulses(step, count=1):
    for _ in range(2000):
        pulses = search.find_one(".").pulses
        if [it.step for it in pulses] == [step] * count and pulses[0].values.get("train_loss", [])[-1:] == [101 - step]:
            return
        time.sleep(0.01)
    raise TimeoutError(pulses)


def logging_step(self, batch, batch_idx):
    self.log("train_loss", 100.0 - self.global_step)
    return self.loss(batch)


def test_watch_shows_a_live_run_then_a_stalled_one_then_none(quick_pulse, capsys, monkeypatch):
    def look(self, *_):
        await_pulses(self.global_step)
        if self.global_step == 4:
            frames.append(watch._Watched(None).frame())
            with monkeypatch.context() as later:
                later.setattr(run_notes, "_STALL_FACTOR", 0), later.setattr(run_notes, "_STALL_SECONDS", 0)
                frames.append(watch._Watched(None).frame())

    frames = []
    fitted(module(training_step=logging_step, on_train_batch_end=look), logger=CSVLogger(".", ""))
    assert re.search(r"running at step 4.*40% done, .* left.*train_loss +97 +\S{4}$", frames[0], re.DOTALL), frames[0]
    assert "stalled at step 4" in frames[1]
    assert watch.main(["--once"]) == 0 and "No run is training" in capsys.readouterr().out
    assert [it.suffix for it in Path("version_0/.fulmen").iterdir()] == [".json"]


def test_watch_shows_each_ranks_step(quick_pulse, on_ranks):
    def run(fabric):
        def look(self, *_):
            if self.global_step == 2:
                await_pulses(2, count=2)
                frames.append(watch._Watched(None).frame())
                fabric.barrier()

        frames = []
        fitted(
            module(training_step=logging_step, on_train_batch_end=look),
            logger=CSVLogger(".", ""),
            devices=2,
            strategy="ddp",
        )
        return frames[0]

    assert "step of rank 0: 2, 1: 2" in on_ranks(run)[0]
    assert [it.suffix for it in Path("version_0/.fulmen").iterdir()] == [".json"]
