"""neuralforecast: fit NHITS and LSTM with early stopping, save, reload, predict, cross-validate."""

import json

from neuralforecast import NeuralForecast
from neuralforecast.models import LSTM, NHITS
from neuralforecast.utils import AirPassengersDF as df

train, test = df[:-12], df[-12:]
common = {
    "h": 12,
    "input_size": 24,
    "max_steps": 40,
    "val_check_steps": 10,
    "early_stop_patience_steps": 3,
    "scaler_type": "standard",
    "random_seed": 1,
    "accelerator": "cpu",
}
nf = NeuralForecast(
    [NHITS(mlp_units=3 * [[32, 32]], **common), LSTM(encoder_hidden_size=16, decoder_hidden_size=16, **common)],
    freq="ME",
)
nf.fit(train, val_size=12)
pred = nf.predict()
nf.save("saved", overwrite=True)
again = NeuralForecast.load("saved").predict()
out = {f"mae_{m}": abs(pred[m].values - test.y.values).mean() for m in ("NHITS", "LSTM")}
out["reload_diff"] = abs(pred.NHITS.values - again.NHITS.values).max()
out["n_validations"] = len(nf.models[0].valid_trajectories)
out["last_val_loss"] = nf.models[0].valid_trajectories[-1][1]
cv = nf.cross_validation(df, n_windows=2, val_size=12)
out["cv_mae"] = abs(cv.NHITS - cv.y).mean()
print(json.dumps({k: round(float(v), 5) for k, v in out.items()}))
