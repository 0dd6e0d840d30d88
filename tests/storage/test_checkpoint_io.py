import os
import pickle
import threading

import pytest
import torch

import fulmen as L
from fulmen.demos.boring_classes import BoringModel
from fulmen.storage.checkpoint_io import AsyncCheckpointIO, TorchCheckpointIO, WrappingCheckpointIO


class Gated(TorchCheckpointIO):
    """Writes only while the gate is open, and never to a path with "full" in it."""

    def __init__(self):
        self.gate = threading.Event()

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        assert self.gate.wait(30)
        if "full" in path:
            raise OSError("No space left on device")
        super().save_checkpoint(checkpoint, path)


def test_bad_arguments_are_named():
    with pytest.raises(FileNotFoundError, match=r"gone\.ckpt"):
        TorchCheckpointIO().load_checkpoint("gone.ckpt")
    with pytest.raises(TypeError, match="storage_options"):
        TorchCheckpointIO().save_checkpoint({}, "a.ckpt", storage_options={})


def test_a_wrapper_is_given_only_its_missing_innermost_plugin():
    first = TorchCheckpointIO()
    io = AsyncCheckpointIO(WrappingCheckpointIO())
    io.checkpoint_io = first
    io.checkpoint_io = TorchCheckpointIO()
    assert io.checkpoint_io.checkpoint_io is first


def test_a_plugin_without_weights_only_is_not_passed_it():
    class Old(TorchCheckpointIO):
        def load_checkpoint(self, path, map_location=None):
            return {"path": path}

    assert WrappingCheckpointIO(Old()).load_checkpoint("a", weights_only=None) == {"path": "a"}


def test_async_saves_what_was_there_at_the_call():
    inner = Gated()
    io = AsyncCheckpointIO(inner)
    model = torch.nn.BatchNorm1d(2)
    checkpoint = {"state_dict": model.state_dict(), "tied": model.weight.data, "seen": [1], "loss": model.bias.sum()}
    io.save_checkpoint(checkpoint, "a.ckpt")
    model.weight.data += 1
    checkpoint["seen"].append(2)
    inner.gate.set()
    loaded = io.load_checkpoint("a.ckpt")
    assert (loaded["state_dict"]["weight"].tolist(), loaded["seen"], loaded["loss"]) == ([1, 1], [1], 0)
    assert loaded["tied"].data_ptr() == loaded["state_dict"]["weight"].data_ptr()
    assert loaded["state_dict"]._metadata == checkpoint["state_dict"]._metadata


def test_a_save_after_the_fit_is_stored_or_fails_before_it_returns():
    inner = Gated()
    trainer = L.Trainer(accelerator="cpu", max_steps=1, barebones=True, plugins=[AsyncCheckpointIO(inner)])
    trainer.fit(BoringModel())
    threading.Timer(0.3, inner.gate.set).start()
    trainer.save_checkpoint("a.ckpt")
    assert torch.load("a.ckpt")["global_step"] == 1
    with pytest.raises(OSError, match="No space"):
        trainer.save_checkpoint("full.ckpt")


def test_async_makes_a_third_save_wait():
    inner = Gated()
    io = AsyncCheckpointIO(inner)
    io.save_checkpoint({}, "1.ckpt")
    io.save_checkpoint({}, "2.ckpt")
    third = threading.Thread(target=io.save_checkpoint, args=({}, "3.ckpt"))
    third.start()
    third.join(0.2)
    assert third.is_alive()
    inner.gate.set()
    third.join()
    io.teardown()
    assert sorted(os.listdir()) == ["1.ckpt", "2.ckpt", "3.ckpt"]


def test_async_keeps_the_old_file_and_reports_when_the_new_one_fails():
    inner = Gated()
    io = AsyncCheckpointIO(inner)
    io.save_checkpoint({}, "old.ckpt")
    io.save_checkpoint({}, "full.ckpt")
    io.remove_checkpoint("old.ckpt")
    inner.gate.set()
    with pytest.raises(OSError, match="No space"):
        io.teardown()
    assert os.listdir() == ["old.ckpt"]
    io.save_checkpoint({}, "new.ckpt")
    io.remove_checkpoint("old.ckpt")
    io.teardown()
    assert os.listdir() == ["new.ckpt"]


def test_async_pickles_while_in_use():
    io = AsyncCheckpointIO()
    io.save_checkpoint({"a": 1}, "a.ckpt")
    copy = pickle.loads(pickle.dumps(io))
    io.teardown()
    assert copy.load_checkpoint("a.ckpt") == {"a": 1}
