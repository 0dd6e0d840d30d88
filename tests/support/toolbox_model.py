"""A small model with batch norm, dropout and shuffling, for the tests of callbacks."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L


class Net(L.LightningModule):
    def __init__(self, samples=24, batch_size=6, lr=0.05):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.1))
        self.head = nn.Linear(6, 1)
        inputs = torch.randn(samples, 4)
        self.data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
        self.batch_size, self.lr = batch_size, lr

    def forward(self, inputs):
        return self.head(self.backbone(inputs))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self(batch[0]), batch[1])
        self.log("error", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", nn.functional.mse_loss(self(batch[0]), batch[1]))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.data, batch_size=self.batch_size)

    test_dataloader = predict_dataloader = val_dataloader

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([it for it in self.parameters() if it.requires_grad], self.lr, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


class Rows(L.loggers.Logger):
    name, version = "rows", 0

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def series(self, name):
        return [(step, row[name]) for step, row in self.rows if name in row]


def trainer_with(*callbacks, **flags):
    defaults = {
        "enable_progress_bar": any(isinstance(it, L.callbacks.ProgressBar) for it in callbacks),
        "enable_checkpointing": any(isinstance(it, L.callbacks.Checkpoint) for it in callbacks),
        "enable_model_summary": False,
        "log_every_n_steps": 1,
    }
    return L.Trainer(callbacks=list(callbacks), **{"logger": Rows(), "max_epochs": 2, **defaults, **flags})


def fitted(*callbacks, model=None, ckpt_path=None, **flags):
    trainer = trainer_with(*callbacks, **flags)
    trainer.fit(model or Net(), ckpt_path=ckpt_path)
    return trainer


def assert_same_weights(first, second):
    torch.testing.assert_close(dict(first.state_dict()), dict(second.state_dict()), rtol=0, atol=0)
