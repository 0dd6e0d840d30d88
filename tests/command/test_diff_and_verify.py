"""`fulmen diff` and `fulmen verify`."""

import os
from pathlib import Path

import pytest
import torch
from small import Small, fitted

from fulmen.command import diff, verify


def test_diff_names_only_what_differs(capsys):
    for name in ("a.ckpt", "b.ckpt"):
        fitted(Small()).save_checkpoint(name)
    assert diff.main(["a.ckpt", "b.ckpt"]) == 0
    changed = torch.load("a.ckpt")
    changed["state_dict"]["net.0.bias"][1] += 0.5
    changed["optimizer_states"][0]["param_groups"][0]["lr"] = 0.2
    torch.save(changed | {"hyper_parameters": {"depth": 2}}, "b.ckpt")
    capsys.readouterr()
    assert diff.main(["a.ckpt", "b.ckpt"]) == 1
    hparam, weight, optimizer, _ = capsys.readouterr().out.splitlines()
    assert (hparam, optimizer) == ("hyperparameter depth: only in b.ckpt", "optimizer 0.param_groups.0.lr: 0.1 and 0.2")
    assert weight.startswith("weights net.0.bias: 1 of 4 values differ, by up to 0.5")
    assert diff.main(["a.ckpt", "missing.ckpt"]) == 2


PROGRAM = """
import pathlib, torch, fulmen as L

seen = []  # is in no checkpoint

class Forgets(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        seen.append(batch_idx)
        return self.net(batch).square().mean() / len(seen)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

L.seed_everything(int(pathlib.Path("settings/seed").read_text()))
pathlib.Path("settings/seed").write_text("overwritten")
saver = L.callbacks.ModelCheckpoint(pathlib.Path(__file__).with_name("saved"))
data = torch.utils.data.DataLoader(torch.ones(4, 2))
L.Trainer(accelerator="cpu", max_epochs=2, callbacks=[saver]).fit(Forgets(), data)
"""


@pytest.mark.slow
def test_verify_finds_state_that_is_not_saved_and_touches_nothing(capsys):
    Path("settings").mkdir()
    Path("settings/seed").write_text("3")
    Path("train.py").write_text(PROGRAM)
    assert verify.main(["train.py"]) == 1
    said = capsys.readouterr().out
    assert (
        "repeats exactly, over 8 batches" in said
        and "after 3 batches. The first difference is the loss of step 3" in said
    )
    assert sorted(os.listdir()) == ["settings", "train.py"] and Path("settings/seed").read_text() == "3"


@pytest.mark.slow
def test_verify_cannot_tell_without_a_fit(capsys):
    Path("train.py").write_text("raise SystemExit('no data')")
    assert (verify.main(["train.py"]), verify.main(["missing.py"])) == (2, 2)
    assert "no data\nfulmen verify: the program failed" in capsys.readouterr().err


ANY_DEVICES = """
import sys, torch, fulmen as L
from fulmen.demos import BoringModel

L.seed_everything(0)
model = BoringModel()
model.layer = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(32, 2), torch.nn.BatchNorm1d(2))
flags = {"global_batch_size": 12, "deterministic": True} if sys.argv[1] == "global" else {}
trainer = L.Trainer(accelerator="cpu", devices=4, strategy="ddp_fork", max_epochs=2, limit_val_batches=0, **flags)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(40, 32), batch_size=4, shuffle=True))
"""


@pytest.mark.slow
def test_verify_compares_numbers_of_devices(capsys):
    Path("train.py").write_text(ANY_DEVICES)
    assert verify.main(["--devices", "1,2", "train.py", "global"]) == 0
    said = capsys.readouterr().out
    assert "same bits on 1 and 2 devices, over 8 updates" in said and "resumed on 1, it goes on exactly" in said
    assert verify.main(["--devices", "1,2", "train.py", "plain"]) == 1
    assert "The first difference is the weights before step 1." in capsys.readouterr().out
    with pytest.raises(SystemExit):
        verify.main(["--devices", "3", "train.py"])
