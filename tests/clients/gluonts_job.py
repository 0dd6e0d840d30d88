"""GluonTS: fit DeepAR on an endless stream with validation, train on from it, save, reload, forecast."""

import json
import os
import pathlib

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # GluonTS keeps its own objects in the checkpoints it reloads

import lightning.pytorch as pl
import numpy as np
from gluonts.dataset.common import ListDataset
from gluonts.model.predictor import Predictor
from gluonts.torch import DeepAREstimator

pl.seed_everything(1)
series = ListDataset([{"start": "2020-01-01", "target": np.sin(np.arange(120) / 4 + n) + n} for n in range(4)], "D")
estimator = DeepAREstimator(
    "D", 6, hidden_size=8, batch_size=8, num_batches_per_epoch=5, trainer_kwargs={"max_epochs": 3, "accelerator": "cpu"}
)
output = estimator.train_model(series, validation_data=series)
continued = estimator.train_from(output.predictor, series)
pathlib.Path("saved").mkdir()
continued.serialize(pathlib.Path("saved"))
pl.seed_everything(2)
results = {
    **output.trainer.callback_metrics,
    "steps": output.trainer.global_step,
    "forecast": sum(forecast.mean.sum() for forecast in output.predictor.predict(series)),
    "continued": sum(forecast.mean.sum() for forecast in Predictor.deserialize(pathlib.Path("saved")).predict(series)),
}
print(json.dumps({name: float(value) for name, value in results.items()}))
