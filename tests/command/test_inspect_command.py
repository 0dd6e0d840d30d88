import os
import pathlib

import torch

import fulmen as L
from fulmen.command.inspect import main
from fulmen.demos import BoringModel


class Touch:
    def __reduce__(self):
        return open, ("marker", "w")


def test_it_shows_position_hyperparameters_and_tensors_and_runs_nothing(capsys):
    model = BoringModel()
    model.hparams.update(lr=0.1, data=pathlib.Path("a"), hook=Touch(), **{"\x1b[2J": 1})
    trainer = L.Trainer(max_steps=3, barebones=True)
    trainer.fit(model)
    trainer.save_checkpoint("a.ckpt")
    pathlib.Path("marker").unlink(missing_ok=True)
    capsys.readouterr()
    assert main(["a.ckpt"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for fact in ("intact", "global_step 3", "lr: 0.1", "open, not loaded", "layer.weight float32 [2, 32]", "66 values"):
        assert fact in shown
    assert "\x1b" not in shown
    assert not os.path.exists("marker")


def test_a_damaged_file_is_reported_with_what_can_be_read(capsys):
    torch.save({"weight": torch.zeros(1000)}, "a.pt")
    data = bytearray(pathlib.Path("a.pt").read_bytes())
    data[len(data) // 2] ^= 1
    pathlib.Path("a.pt").write_bytes(data)
    assert main(["a.pt"]) == 1
    shown = capsys.readouterr().out
    assert "DAMAGED" in shown
    assert "[1000]" in shown


def test_other_files_get_one_line(capsys):
    pathlib.Path("notes.txt").write_text("hello")
    assert [main([name]) for name in ("notes.txt", "missing.ckpt", ".")] == [1, 1, 1]
    out, err = capsys.readouterr()
    assert "does not start like a PyTorch file" in out
    assert "missing.ckpt" in err
