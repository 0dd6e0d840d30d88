"""pytorch-forecasting 0.10 on Lightning 1.9 (*_epoch_end hooks, trainer.tuner): fit a TFT, reload, predict."""

import json
import os

# Lightning 1.9 has no weights_only argument; this script only loads checkpoints it wrote itself.
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"

import pytorch_lightning as pl
from pytorch_forecasting import QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.data.examples import generate_ar_data
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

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
    optimizer="adam",
    reduce_on_plateau_patience=1,
)
finder = pl.Trainer(gpus=0, gradient_clip_val=0.1, logger=False).tuner.lr_find(
    model, tl, vl, min_lr=1e-4, max_lr=1.0, num_training=20
)
model.hparams.learning_rate = 0.03
pl.seed_everything(2)
trainer = pl.Trainer(
    max_epochs=3,
    gpus=0,
    gradient_clip_val=0.1,
    logger=CSVLogger("logs"),
    callbacks=[EarlyStopping("val_loss"), LearningRateMonitor(), ModelCheckpoint(monitor="val_loss")],
)
trainer.fit(model, tl, vl)
scores = trainer.validate(model, vl)[0]
best = TemporalFusionTransformer.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
out = {
    "lr_points": len(finder.results["lr"]),
    "val_loss": scores["val_loss"],
    "val_mae": scores["val_MAE"],
    "steps": trainer.global_step,
    "best": trainer.checkpoint_callback.best_model_score,
    "pred_mae": (best.predict(vl) - next(iter(vl))[1][0]).abs().mean(),
}
print(json.dumps({k: round(float(v), 5) for k, v in out.items()}))
