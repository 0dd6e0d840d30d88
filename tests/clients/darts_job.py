"""darts: fit N-BEATS with checkpoints, reload the best, save and load the whole model, train on, predict."""

import json

import numpy as np
from darts.metrics import mae
from darts.models import NBEATSModel
from darts.utils.timeseries_generation import linear_timeseries, sine_timeseries
from pytorch_lightning.callbacks import EarlyStopping

series = (sine_timeseries(length=240, value_frequency=1 / 12) + linear_timeseries(length=240)).astype(np.float32)
train, val = series[:180], series[180:]
model = NBEATSModel(
    24,
    6,
    num_stacks=2,
    num_layers=2,
    layer_widths=32,
    n_epochs=4,
    random_state=1,
    model_name="m",
    work_dir=".",
    save_checkpoints=True,
    pl_trainer_kwargs={"accelerator": "cpu", "callbacks": [EarlyStopping("val_loss")]},
)
model.fit(train, val_series=val)
out = {"val_loss": model.trainer.callback_metrics["val_loss"], "epochs": model.epochs_trained}
pred = model.predict(12)
out["mae"] = mae(val, pred)
out["best_mae"] = mae(val, NBEATSModel.load_from_checkpoint("m", work_dir=".", best=True).predict(12))
model.save("model.pt")
out["reload_diff"] = abs(NBEATSModel.load("model.pt").predict(12).values() - pred.values()).max()
resumed = NBEATSModel.load_from_checkpoint("m", work_dir=".", best=False)
resumed.fit(train, val_series=val, epochs=6)
out.update(resumed_epochs=resumed.epochs_trained, resumed_mae=mae(val, resumed.predict(12)))
print(json.dumps({k: round(float(v), 5) for k, v in out.items()}))
