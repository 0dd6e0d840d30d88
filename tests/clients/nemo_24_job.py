"""nemo-toolkit: train a small `ModelPT` under `exp_manager`, and go on with the experiment."""

import json
import pathlib

import lightning.pytorch as pl
import torch
from nemo.core import ModelPT
from nemo.utils.exp_manager import exp_manager
from omegaconf import OmegaConf
from torch.utils.data import DataLoader
from weights import summary


class Small(ModelPT):
    def __init__(self, cfg, trainer=None):
        super().__init__(cfg, trainer)
        self.layer = torch.nn.Linear(4, 1)

    @classmethod
    def list_available_models(cls):
        return []

    def setup_training_data(self, config):
        self._train_dl = DataLoader(torch.randn(32, 4, generator=torch.Generator().manual_seed(1)), config.batch_size)

    def setup_validation_data(self, config):
        self._validation_dl = DataLoader(torch.randn(8, 4, generator=torch.Generator().manual_seed(2)), 4)

    def loss(self, batch):
        return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def on_validation_epoch_end(self):
        pass


def fit(epochs):
    pl.seed_everything(0)
    trainer = pl.Trainer(max_epochs=epochs, accelerator="cpu", logger=False, enable_checkpointing=False)
    resuming = {"resume_if_exists": True, "resume_ignore_no_checkpoint": True}
    exp_manager(
        trainer, {"exp_dir": "runs", "name": "small", "checkpoint_callback_params": {"save_top_k": 2}, **resuming}
    )
    config = {"train_ds": {"batch_size": 8}, "validation_ds": {}, "optim": {"name": "adam", "lr": 0.05}}
    model = Small(OmegaConf.create(config), trainer)
    trainer.fit(model)
    return summary(model, f"after {epochs}") | {f"steps {epochs}": trainer.global_step}


out = fit(2) | fit(4)
folder = pathlib.Path("runs/small/checkpoints")
out |= {f"file {path.name}": 1 for path in folder.iterdir()}
print(json.dumps(out))
