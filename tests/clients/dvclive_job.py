"""DVCLive's logger, outside any repository: its series of values, its summary and the checkpoints that it keeps."""

import json
import os
import pathlib

os.environ["DVC_NO_ANALYTICS"] = "1"

import lightning.pytorch as pl
from dvclive.lightning import DVCLiveLogger
from dvclive.utils import parse_metrics
from regression import QUIET, Regression

logger = DVCLiveLogger(save_dvc_exp=False, dvcyaml=None, log_model=True)
pl.Trainer(logger=logger, max_epochs=2, **QUIET).fit(Regression())
history, latest = parse_metrics(logger.experiment)
losses = [float(row["loss"]) for name, rows in sorted(history.items()) if name.endswith("loss.tsv") for row in rows]
results = {f"loss {index}": loss for index, loss in enumerate(losses)}
results |= {"step": latest["step"], "kept": len(list(pathlib.Path("dvclive").rglob("*.ckpt")))}
print(json.dumps(results))
