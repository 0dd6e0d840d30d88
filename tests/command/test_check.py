"""`fulmen check` reads a project, and runs none of it."""

import json
import pathlib
import zipfile

import pytest

from fulmen.command import check

PROJECT = """\
open("ran", "w")
import lightning.pytorch as pl
from lightning.pytorch.callbacks import LateStopping
from lightning.pytorch.loops.fetchers import _DataFetcher, _PrefetchDataFetcher

def annotated(fetcher: _DataFetcher, trainer):
    trainer._signal_connector.teardown()
    return _PrefetchDataFetcher(), isinstance(fetcher, _DataFetcher)

class Base(pl.callbacks.EarlyStopping): ...

class Stopper(Base):
    def _log_info(self): ...
    def _run_early_stopping_check(self, trainer): ...

class Monitor(pl.callbacks.LearningRateMonitor):
    def helper(self):
        return self._remap_keys, self.log_momentum

try:
    from lightning.pytorch.utilities.gone import anything
except ImportError:
    anything = None
"""


def write(name, text):
    path = pathlib.Path("project", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def test_each_gap_has_its_file_and_line(capsys):
    write("model.py", "\ufeff" + PROJECT)
    write("config.yaml", "trainer:\n  logger:\n    - class_path: lightning.pytorch.loggers.NeptuneLogger\n")
    write("env/pyvenv.cfg", "")
    write("env/other.py", "from lightning import Nothing")
    assert check.main(["project", "--json"]) == 1
    gaps = [
        (pathlib.Path(it["file"]).name, it["line"], it["kind"]) for it in json.loads(capsys.readouterr().out)["gaps"]
    ]
    kinds = {3: "missing", 7: "member", 8: "unusable", 13: "ignored", 18: "member"}
    assert gaps == [("config.yaml", 3, "unusable"), *(("model.py", *it) for it in kinds.items())]
    assert check.main(["project"]) == 1 and "model.py:3: `lightning.pytorch.callbacks.LateS" in capsys.readouterr().out
    assert not list(pathlib.Path().rglob("ran"))


@pytest.mark.parametrize(
    ("code", "requirement", "dialect"),
    [
        ("pl.Trainer(devices=1)", "lightning>=2.0\nlightning-utilities==0.11", "2"),
        ("pl.Trainer()", "pytorch_lightning[extra]>2.2.1,<=2.4.0  # lightning<2", "2.4"),
        ("pl.Trainer()", "lightning<2.3", "2.2"),
        ("pl.Trainer()", "lightning~=2.1.0", "2.1"),
        ("pl.Trainer()", "lightning~=2.1", "2"),
        ("pl.Trainer(gpus=1)", "pytorch-lightning==1.4.2", "1.4"),
        ("pl.Trainer(gpus=1)", "", "1.9"),
        ("pl.utilities.cloud_io.load", "", "1.9"),
        ("class Model(pl.LightningModule):\n  def validation_epoch_end(self, outputs): ...", "", "1.9"),
    ],
)
def test_the_dialect_follows_from_pins_and_code(code, requirement, dialect):
    write("train.py", f"import pytorch_lightning as pl\n{code}")
    write("requirements.txt", requirement)
    result = check.check("project")
    assert (result["dialect"], result["gaps"], bool(result["reason"])) == (dialect, [], dialect != "2")


def test_a_wheel_a_notebook_and_an_installed_package(monkeypatch):
    with zipfile.ZipFile("one.whl", "w") as wheel:
        wheel.writestr("one/model.py", PROJECT)
    cell = {"cell_type": "code", "source": ["%pip install x\n", "from lightning import Nothing"]}
    write("two.ipynb", json.dumps({"cells": [cell]}))
    write("three_of_them/__init__.py", PROJECT)
    monkeypatch.syspath_prepend("project")
    counts = [len(check.check(it)["gaps"]) for it in ("one.whl", "project/two.ipynb", "three-of-them")]
    assert counts == [5, 1, 5] and not list(pathlib.Path().rglob("ran"))


def test_a_file_that_cannot_be_read_does_not_pass():
    write("model.py", "import lightning\n\nprint 'old'")
    assert [(it["line"], it["kind"]) for it in check.check("project")["gaps"]] == [(3, "unread")]


@pytest.mark.parametrize("target", ["no-such-thing", "project", "no/such.whl"])
def test_nothing_to_read_is_an_error(target, capsys):
    write("notes.txt", "")
    with pytest.raises(SystemExit, match="2"):
        check.main([target])
    assert target in capsys.readouterr().err
