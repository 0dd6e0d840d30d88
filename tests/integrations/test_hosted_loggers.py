"""The W&B, MLflow and Comet loggers against the real clients, offline or on a local store."""

import json
import os
import pickle
import socket
import zipfile
from pathlib import Path

import pytest
import torch

import fulmen as L
from fulmen.demos.boring_classes import BoringModel
from fulmen.loggers import CometLogger, MLFlowLogger, WandbLogger
from fulmen.utilities.exceptions import MisconfigurationException


@pytest.fixture(autouse=True)
def offline(isolated, tmp_path, monkeypatch):
    """Turn off the clients' telemetry and their probing of the machine, and fail on any outside connection."""
    os.environ.update(HOME=str(tmp_path), DO_NOT_TRACK="true", MLFLOW_DISABLE_TELEMETRY="true")
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_CONSOLE="off")
    os.environ.update(WANDB_X_DISABLE_STATS="true", WANDB_X_DISABLE_META="true", WANDB_X_DISABLE_MACHINE_INFO="true")
    os.environ.update(COMET_ERROR_TRACKING_ENABLE="false", COMET_AUTO_LOG_ENV_DETAILS="false")
    connect, attempts = socket.socket.connect, []

    def connect_locally(self, address):
        if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost"):
            attempts.append(address)
            raise OSError("Tests stay on this machine.")
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", connect_locally)
    yield
    assert attempts == []


class Model(BoringModel):
    def __init__(self, width=3, net=None):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        self.log("count", float(self.global_step))
        return super().training_step(batch, batch_idx)


def fit(logger):
    flags = {"enable_progress_bar": False, "limit_val_batches": 0, "log_every_n_steps": 1}
    trainer = L.Trainer(max_steps=3, logger=logger, **flags)
    trainer.fit(Model(net={"depth": 2}))
    return trainer


def test_wandb():
    import wandb

    logger = WandbLogger(name="first", project="tests", offline=True)
    try:
        trainer, run = fit(logger), logger.experiment
        logger.log_hyperparams({"activation": torch.nn.ReLU})
        logger.log_image("pictures", [torch.zeros(3, 4, 4, dtype=torch.uint8)], caption=["black"])
        logger.log_text("notes", columns=["text"], data=[["hello"]])
        with pytest.raises(ValueError, match="caption"):
            logger.log_image("pictures", [], caption=["one too many"])
        assert (run.summary["count"], run.summary["trainer/global_step"]) == (2, 2)
        assert dict(run.config) == {"width": 3, "net": {"depth": 2}, "activation": "ReLU"}
        assert Path(trainer.checkpoint_callback.best_model_path).parts[-4:-1] == ("tests", run.id, "checkpoints")
        assert pickle.loads(pickle.dumps(logger)).version == run.id
    finally:
        wandb.finish()
    assert {path.suffix for path in Path("wandb").glob("offline-run-*/files/media/*/*")} == {".png", ".json"}


@pytest.mark.parametrize("log_model", [True, "all"])
def test_wandb_checkpoints_become_artifacts(log_model):
    import wandb

    with pytest.raises(MisconfigurationException, match="offline"):
        WandbLogger(offline=True, log_model=log_model)
    try:
        fit(WandbLogger(log_model=log_model, checkpoint_name="my-weights"))
    finally:
        wandb.finish()
    (journal,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert all(word in journal.read_bytes() for word in (b"my-weights", b"model.ckpt", b"epoch=0-step=3.ckpt"))


@pytest.mark.parametrize("store", ["sqlite", "files"])
def test_mlflow(store, tmp_path):
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    uri = f"sqlite:///{tmp_path}/runs.db" if store == "sqlite" else None
    logger = MLFlowLogger("tests", "first", uri, tags={"team": "a"}, save_dir=str(tmp_path / "runs"), log_model=True)
    fit(logger)
    client, run = logger.experiment, logger.experiment.get_run(logger.run_id)
    assert (run.info.status, run.info.run_name, run.data.tags["team"]) == ("FINISHED", "first", "a")
    assert run.data.params == {"width": "3", "net/depth": "2"}
    names = {Path(it.path).name for it in client.list_artifacts(logger.run_id, "epoch=0-step=3")}
    assert names == {"epoch=0-step=3.ckpt", "metadata.yaml", "aliases.txt"}
    with pytest.warns(RuntimeWarning, match="count"):
        pickle.loads(pickle.dumps(logger)).log_metrics({"[count]": torch.tensor(9.0)}, 9)
    history = client.get_metric_history(logger.run_id, "count")
    assert sorted((it.step, it.value) for it in history) == [(0, 0), (1, 1), (2, 2), (9, 9)]


def test_mlflow_keeps_a_parameters_first_value_and_tags_a_later_one(tmp_path):
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    logger, tokenizers = MLFlowLogger("tests", save_dir=str(tmp_path / "runs")), [object(), object()]
    for epochs, tokenizer in enumerate(tokenizers):
        logger.log_hyperparams({"epochs": epochs, "tokenizer": tokenizer})
    data = logger.experiment.get_run(logger.run_id).data
    assert data.params == {"epochs": "0", "tokenizer": "<object object>"}
    assert {name: it for name, it in data.tags.items() if name.startswith("changed/")} == {"changed/epochs": "1"}


def test_comet():
    private = dict.fromkeys(("log_env_details", "log_code", "log_git_metadata", "log_git_patch"), False)
    logger = CometLogger(project="tests", online=False, save_dir="comet", auto_output_logging=False, **private)
    try:
        fit(logger)
        assert pickle.loads(pickle.dumps(logger)).version == logger.version
    finally:
        logger.experiment.end()
    (path,) = Path("comet").glob(f"{logger.version}*.zip")
    with zipfile.ZipFile(path) as archive:
        messages = [json.loads(line)["payload"] for line in archive.read("messages.json").splitlines()]
    metrics = [it["metric"] for it in messages if it.get("metric")]
    assert [(it["step"], it["metricValue"]) for it in metrics if it["metricName"] == "count"] == [
        (0, 0),
        (1, 1),
        (2, 2),
    ]
    assert "net/depth" in json.dumps(messages)
