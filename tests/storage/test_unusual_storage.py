"""A save is whole on mounts without rename, on Windows with the file open, and on object stores."""

import errno
import os
import time
from pathlib import Path

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from small import Small, fitted, loader, quiet

from fulmen.callbacks import ModelCheckpoint
from fulmen.plugins import AsyncCheckpointIO, TorchCheckpointIO
from fulmen.storage import files, shards
from fulmen.storage.checkpoint_io import WrappingCheckpointIO


def refuse_renames(monkeypatch, number, when=lambda new: True):
    def replace(old, new, real=os.replace):
        if when(new):
            raise OSError(number, os.strerror(number))
        real(old, new)

    monkeypatch.setattr(os, "replace", replace)


@pytest.mark.parametrize("save_last", [True, "link"])
@pytest.mark.parametrize(("number", "when"), [(errno.ENOSYS, bool), (errno.EEXIST, os.path.lexists)])
def test_a_fit_on_a_mount_that_cannot_rename(monkeypatch, number, when, save_last):
    refuse_renames(monkeypatch, number, when)
    fitted(Small(), callbacks=[ModelCheckpoint("saved", save_last=save_last)])
    assert sorted(os.listdir("saved")) == ["epoch=1-step=10.ckpt", "last.ckpt"]
    assert torch.load("saved/last.ckpt")["global_step"] == 10


def test_a_copy_that_is_cut_off_leaves_a_whole_file_to_resume_from(monkeypatch):
    def copy(source, target, real=files.shutil.copyfileobj):
        if target.name.endswith("/last.ckpt") and os.path.exists("saved/.whole.last.ckpt"):
            raise KeyError("the job is gone")
        real(source, target)

    def train():
        trainer = quiet(max_epochs=3, callbacks=[ModelCheckpoint("saved", save_last=True, save_top_k=0)])
        trainer.fit(Small(), loader(), ckpt_path="last")
        return trainer

    refuse_renames(monkeypatch, errno.ENOSYS)
    with monkeypatch.context() as patches, pytest.raises(KeyError):
        patches.setattr(files.shutil, "copyfileobj", copy)
        train()
    assert train().ckpt_path.endswith(".whole.last.ckpt")
    assert os.listdir("saved") == ["last.ckpt"]


def test_a_file_that_is_open_for_a_moment_is_replaced_once_it_is_closed(monkeypatch):
    Path("file").write_bytes(b"old")
    refusals = iter([True, True, False])
    refuse_renames(monkeypatch, errno.EACCES, lambda _: next(refusals))
    with files.atomic_write("file") as file:
        file.write(b"new")
    assert (os.listdir(), Path("file").read_bytes()) == (["file"], b"new")


def test_a_replaced_file_keeps_its_permissions():
    Path("file").touch(0o600)
    with files.atomic_write("file") as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == 0o600
    assert os.stat("file").st_mode & 0o777 == 0o600


@pytest.mark.parametrize("copies", range(0, 9, 2))
def test_a_sharded_save_that_is_cut_off_on_an_object_store_leaves_a_whole_folder(monkeypatch, tmp_path, copies):
    def save(step):
        def write_tensors(tensors, folder):
            shards.write_by_exchange(0, lambda it, _: [it], {"weight": torch.full((2,), step)}, folder)

        shards.save({"step": step}, path, 0, lambda it, _: [it], write_tensors)

    def cp_file(self, old, new, real=MemoryFileSystem.cp_file, **options):
        if ".tmp/" not in new and next(left, None) is None:
            raise ConnectionError
        real(self, old, new, **options)

    path = f"memory://{tmp_path.name}/last.ckpt"
    save(1)
    for _ in range(2):  # the second must not take what the first left for the checkpoint to keep
        left = iter(range(copies))
        with monkeypatch.context() as patches:
            patches.setattr(MemoryFileSystem, "cp_file", cp_file)
            try:
                save(2)
            except ConnectionError:
                assert copies < 8
        found = shards.read(shards.open_lazily(shards.find_folder(path), None))
        assert found["weight"].tolist() == [found["step"]] * 2


def test_a_wrapper_waits_for_the_background_save_inside_it():
    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            time.sleep(0.2)
            super().save_checkpoint(*args, **kwargs)

    fitted(Small(), plugins=[WrappingCheckpointIO(AsyncCheckpointIO(Slow()))]).save_checkpoint("after.ckpt")
    assert os.path.exists("after.ckpt")
