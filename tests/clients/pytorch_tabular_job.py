"""pytorch-tabular: classify digits with early stopping, evaluate, save, reload, predict."""

import json

from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig
from sklearn.datasets import load_digits

df = load_digits(as_frame=True).frame.sample(frac=1, random_state=1)
train, val, test = df[:1200], df[1200:1500], df[1500:]
model = TabularModel(
    data_config=DataConfig(target=["target"], continuous_cols=list(df.columns[:-1])),
    model_config=CategoryEmbeddingModelConfig(task="classification", layers="32-16", learning_rate=1e-2),
    optimizer_config=OptimizerConfig(lr_scheduler="StepLR", lr_scheduler_params={"step_size": 2}),
    trainer_config=TrainerConfig(max_epochs=4, batch_size=64, accelerator="cpu", seed=1),
)
trainer = model.fit(train=train, validation=val, seed=1)
steps = trainer.global_step
scores = model.evaluate(test)[0]
pred = model.predict(test).filter(like="probability")
model.save_model("saved")
again = TabularModel.load_model("saved").predict(test).filter(like="probability")
out = {
    "steps": steps,
    "test_loss": scores["test_loss"],
    "test_accuracy": scores["test_accuracy"],
    "best": trainer.checkpoint_callback.best_model_score,
    "reload_diff": abs(pred.values - again.values).max(),
}
print(json.dumps({k: round(float(v), 5) for k, v in out.items()}))
