"""Optuna: search a learning rate, with its callback pruning the poor trials."""

import json

import lightning.pytorch as pl
import optuna
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from optuna_integration import PyTorchLightningPruningCallback


class Model(BoringModel):
    def __init__(self, lr):
        super().__init__()
        self.lr = lr

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def objective(trial):
    pl.seed_everything(1)
    pruning = PyTorchLightningPruningCallback(trial, "val_loss")
    trainer = pl.Trainer(accelerator="cpu", max_epochs=3, callbacks=[pruning], enable_checkpointing=False)
    trainer.fit(Model(trial.suggest_float("lr", 1e-4, 3e-2, log=True)))
    pruning.check_pruned()
    return trainer.callback_metrics["val_loss"].item()


study = optuna.create_study(sampler=optuna.samplers.RandomSampler(1), pruner=optuna.pruners.MedianPruner(2))
study.optimize(objective, n_trials=8)
pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
reported = sum(value for trial in study.trials for value in trial.intermediate_values.values())
print(json.dumps({"best": study.best_value, "pruned": len(pruned), "reported": reported}))
