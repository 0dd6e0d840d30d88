"""pytorch-forecasting: find a learning rate, fit a TFT, validate, reload the best checkpoint, predict."""

import json

import lightning.pytorch as pl
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from pytorch_forecasting import QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.data.examples import generate_ar_data
from pytorch_forecasting.tuning import Tuner  # the stock Tuner cannot reload its own temporary checkpoint here

pl.seed_everything(1)
data = generate_ar_data(seasonality=10.0, timesteps=60, n_series=8, seed=1).astype({"series": str})
train = TimeSeriesDataSet(
    data[data.time_idx < 54],
    time_idx="time_idx",
    target="value",
    group_ids=["series"],
    max_encoder_length=12,
    max_prediction_length=6,
    static_categoricals=["series"],
    time_varying_unknown_reals=["value"],
    add_relative_time_idx=True,
)
val = TimeSeriesDataSet.from_dataset(train, data, predict=True, stop_randomization=True)
tl, vl = train.to_dataloader(train=True, batch_size=32), val.to_dataloader(train=False, batch_size=32)
model = TemporalFusionTransformer.from_dataset(
    train,
    hidden_size=8,
    attention_head_size=1,
    hidden_continuous_size=4,
    loss=QuantileLoss(),
    reduce_on_plateau_patience=1,
)
finder = Tuner(pl.Trainer(accelerator="cpu", gradient_clip_val=0.1)).lr_find(
    model, tl, vl, min_lr=1e-4, max_lr=1.0, num_training=20, update_attr=False
)
model.hparams.learning_rate = 0.03
pl.seed_everything(2)
trainer = pl.Trainer(
    max_epochs=3,
    accelerator="cpu",
    gradient_clip_val=0.1,
    logger=CSVLogger("logs"),
    callbacks=[EarlyStopping("val_loss"), LearningRateMonitor(), ModelCheckpoint(monitor="val_loss")],
)
trainer.fit(model, tl, vl)
scores = trainer.validate(model, vl)[0]
best = TemporalFusionTransformer.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=False)
pred = best.predict(vl, return_y=True, trainer_kwargs={"accelerator": "cpu"})
out = {
    "lr_points": len(finder.results["lr"]),
    "val_loss": scores["val_loss"],
    "val_mae": scores["val_MAE"],
    "steps": trainer.global_step,
    "best": trainer.checkpoint_callback.best_model_score,
    "pred_mae": (pred.output - pred.y[0]).abs().mean(),
}
print(json.dumps({k: round(float(v), 5) for k, v in out.items()}))
