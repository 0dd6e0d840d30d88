"""A small model and its data, for the jobs of packages that bring no model of their own."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}


class Regression(pl.LightningModule):
    def __init__(self, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.body, self.head = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)

    def loss(self, batch):
        return (self.head(self.body(batch).tanh()) - batch.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def train_dataloader(self):
        return DataLoader(torch.randn(32, 4, generator=torch.Generator().manual_seed(1)), 8)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([it for it in self.parameters() if it.requires_grad], self.hparams.rate, 0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]
