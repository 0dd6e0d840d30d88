"""`mlflow.pytorch.autolog()` into a local folder: the metrics that it records, and the checkpoint that it keeps."""

import json
import os

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_ALLOW_FILE_STORE="true")

import lightning.pytorch as pl
import mlflow
import torch
from regression import QUIET, Regression

mlflow.set_tracking_uri(f"file:{os.path.abspath('runs')}")
mlflow.pytorch.autolog(log_models=False)
with mlflow.start_run() as run:
    pl.Trainer(logger=False, max_epochs=3, **QUIET).fit(Regression())
client, run_id = mlflow.MlflowClient(), run.info.run_id
results = {f"val_loss {it.step}": it.value for it in client.get_metric_history(run_id, "val_loss")}
saved = torch.load(client.download_artifacts(run_id, "checkpoints/latest_checkpoint.pth", "."), weights_only=False)
results |= {"step": saved["global_step"], "weight": float(saved["state_dict"]["head.weight"].sum())}
print(json.dumps(results))
