"""Checkpoints in S3, against moto's server on loopback."""

import csv
import os
import pickle

import fsspec.config
import pytest
import torch
from moto.server import ThreadedMotoServer

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.demos import BoringModel
from fulmen.loggers import CSVLogger
from fulmen.storage import files, serialization


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(endpoint, monkeypatch):
    # With keys and an endpoint given, the client looks nowhere else for either.
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "test", "secret": "test"})
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1", no_proxy="127.0.0.1")
    url = f"s3://bucket-{os.urandom(4).hex()}"
    files.get_filesystem(url).mkdir(url)
    return url


@pytest.mark.parametrize("values", [10, 2**24], ids=["one request", "multipart"])
def test_a_file_is_replaced_whole_or_not_at_all(bucket, values):
    path = f"{bucket}/run/loss=[1].ckpt"
    serialization.save(torch.ones(values), path)
    with pytest.raises(ZeroDivisionError), files.atomic_write(path) as file:
        file.write(bytes(4 * values))
        raise ZeroDivisionError
    with pytest.raises((pickle.PicklingError, AttributeError)):
        serialization.save(lambda: None, path)
    assert serialization.load(path).sum() == values
    assert files.listdir(f"{bucket}/run") == ["loss=[1].ckpt"]
    files.remove(f"{bucket}/run")
    assert files.listdir(bucket) == []


def test_errors_name_the_file(bucket):
    files.get_filesystem(bucket).pipe(f"{bucket}/a.ckpt", b"PK\x03\x04 cut")
    with pytest.raises(serialization.DamagedCheckpointError, match=f"{bucket}/a.ckpt"):
        serialization.load(f"{bucket}/a.ckpt")
    with pytest.raises(OSError, match=rf"{bucket}-missing/a\.ckpt.*bucket"):
        serialization.save(1, f"{bucket}-missing/a.ckpt")


def test_a_run_keeps_its_checkpoints_and_logs_there_and_resumes(bucket):
    class Model(BoringModel):
        def on_train_epoch_end(self):
            self.log("done", float(self.current_epoch))

    def fit(epochs):
        checkpoint = ModelCheckpoint(f"{bucket}/checkpoints", save_last=True)
        limits = {"max_epochs": epochs, "limit_train_batches": 2, "limit_val_batches": 0}
        trainer = L.Trainer(
            callbacks=[checkpoint], logger=CSVLogger(bucket, version=0), enable_progress_bar=False, **limits
        )
        trainer.fit(model := Model(), ckpt_path="last" if epochs > 2 else None)
        return trainer, model

    fit(2)
    trainer, model = fit(3)
    assert files.listdir(f"{bucket}/checkpoints") == ["epoch=2-step=6.ckpt", "last.ckpt"]
    with files.open_file(f"{bucket}/lightning_logs/version_0/metrics.csv", "r") as file:
        assert [row["done"] for row in csv.DictReader(file)] == ["0.0", "1.0", "2.0"]
    assert CSVLogger(bucket).version == 1
    reloaded = BoringModel.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert torch.equal(reloaded.layer.weight, model.layer.weight)
