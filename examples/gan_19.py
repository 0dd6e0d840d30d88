"""A small GAN in plain Lightning 1.9 style, which learns to draw numbers around 3.

fulmen run --dialect 1.9 examples/gan_19.py [any Trainer flag, such as --max_epochs 20]
"""

import argparse

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, TensorDataset


def network(inputs, width):
    return nn.Sequential(nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, 1))


class GAN(pl.LightningModule):
    def __init__(self, noise=4, width=32, lr=2e-3):
        super().__init__()
        self.save_hyperparameters()
        self.generator, self.critic = network(noise, width), network(1, width)

    def forward(self, count):
        return self.generator(torch.randn(count, self.hparams.noise, device=self.device))

    def training_step(self, batch, batch_idx, optimizer_idx):
        (real,) = batch
        fake = self(len(real))
        if optimizer_idx == 0:
            return softplus(-self.critic(fake)).mean()
        return softplus(-self.critic(real)).mean() + softplus(self.critic(fake.detach())).mean()

    def training_epoch_end(self, outputs):
        for index, name in enumerate(("generator", "critic")):
            self.log(name, torch.stack([batch[index]["loss"] for batch in outputs]).mean(), prog_bar=True)

    def configure_optimizers(self):
        parts = (self.generator, self.critic)
        return [torch.optim.Adam(part.parameters(), self.hparams.lr, betas=(0.5, 0.9)) for part in parts], []


if __name__ == "__main__":
    parser = pl.Trainer.add_argparse_args(argparse.ArgumentParser())
    parser.set_defaults(max_epochs=12)
    pl.seed_everything(0)
    gan, data = GAN(), TensorDataset(3 + 0.5 * torch.randn(4096, 1))
    pl.Trainer.from_argparse_args(parser.parse_args()).fit(gan, DataLoader(data, 64, shuffle=True))
    print(f"The samples average {gan(1000).mean().item():.2f} and the data 3.00")
