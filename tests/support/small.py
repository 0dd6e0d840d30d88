"""A small module, its data and a quiet Trainer."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from fulmen.loggers import Logger

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"  # what "cpu" stands for: see on_cuda.py


def points(count=10):
    source = torch.Generator().manual_seed(count)
    return TensorDataset(torch.randn(count, 3, generator=source), torch.randn(count, 1, generator=source))


def loader(count=10, size=2, **options):
    return DataLoader(points(count), size, **options)


class Small(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


def module(**methods):
    """An instance of `Small` with these methods."""
    return type("Custom", (Small,), methods)()


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))


def quiet(**flags):
    off = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    saves = any(isinstance(it, L.callbacks.Checkpoint) for it in flags.get("callbacks", ()))
    limit = {} if "max_steps" in flags else {"max_epochs": 2}
    return L.Trainer(**{"accelerator": "cpu", "enable_checkpointing": saves, **off, **limit, **flags})


def fitted(model, *loaders, **flags):
    trainer = quiet(**flags)
    trainer.fit(model, *(loaders or [loader()]))
    return trainer


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
