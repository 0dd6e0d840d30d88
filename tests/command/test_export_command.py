"""`fulmen export`, read back with the safetensors library."""

import gc
import os
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokens import Words, assert_equal, batches_of, train, whole

from fulmen.command import export
from fulmen.storage import shards
from fulmen.strategies import FSDPStrategy


class Opaque:
    pass


def test_any_dtype_layout_and_size_of_piece(monkeypatch):
    monkeypatch.setattr(export, "_PIECE_BYTES", 64)
    table = torch.randn(9, 7)
    weights = {"flags": torch.tensor([True, False, True]), "half": table.bfloat16(), "count": torch.tensor(3)}
    weights |= {"table": table, "tied": table, "turned": table.T, "part": table[2:4, 1], "empty": torch.empty(0, 2)}
    state = {f"net.{name}": it for name, it in weights.items()} | {"network.other": table}
    torch.save({"state_dict": state, "hyper_parameters": {"unknown": Opaque()}}, "a.ckpt")
    assert export.main(["a.ckpt", "new/folder/a.safetensors", "--prefix", "net"]) == 0
    assert_equal(load_file("new/folder/a.safetensors"), weights)


def test_a_folder_of_shards(on_ranks):
    def run(fabric):
        model = Words(batches_of(2, 2))
        train(model, devices=2, strategy=FSDPStrategy(state_dict_type="sharded")).save_checkpoint("shards")
        return whole(model)

    weights = on_ranks(run)[0]
    assert export.main(["shards", "a.safetensors"]) == 0
    assert_equal(load_file("a.safetensors"), weights)

    stand_in = shards.open_lazily("shards", None)["state_dict"]["head.weight"]
    gc.disable()
    try:
        tensor = weakref.ref(shards.read(stand_in))
        assert tensor() is None, "each tensor must be freed before the next is read"
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.ckpt", "a.safetensors"], "no checkpoint at 'missing.ckpt'"),
        (["damaged.ckpt", "a.safetensors"], "damaged"),
        (["a.ckpt", "a.ckpt"], "must end in .safetensors"),
        (["a.ckpt", "a.safetensors", "--prefix", "model"], "'model.'. They start with net."),
    ],
)
def test_a_failure_is_one_line_and_leaves_no_file(arguments, words, capsys):
    torch.save({"state_dict": {"net.weight": torch.ones(99)}}, "a.ckpt")
    Path("damaged.ckpt").write_bytes(Path("a.ckpt").read_bytes()[:-9])
    assert export.main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line and sorted(os.listdir()) == ["a.ckpt", "damaged.ckpt"]
