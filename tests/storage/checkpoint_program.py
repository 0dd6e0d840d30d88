"""The program that wrote `checkpoints/`: `python checkpoint_program.py FILE` on each version of Lightning, and
`fulmen run checkpoint_program.py FILE` for each of our format versions. Never write one of those files again.
"""

import os
import shutil
import sys
import tempfile

import torch
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, BATCHES = 4, 4
INPUTS = torch.arange(48.0).reshape(16, 3).sin()
DATA = TensorDataset(INPUTS, INPUTS.sum(1, keepdim=True))


def first_layer():
    layer = torch.nn.Linear(3, 1)
    layer.load_state_dict({"weight": torch.tensor([[0.1, -0.2, 0.3]]), "bias": torch.zeros(1)})
    return layer


def define_model(pl):
    class Model(pl.LightningModule):
        def __init__(self, lr=0.5, noisy=False):
            super().__init__()
            self.save_hyperparameters()
            self.layer = first_layer()

        def training_step(self, batch, batch_idx):
            inputs = batch[0] + torch.rand(3) if self.hparams.noisy else batch[0]
            return torch.nn.functional.mse_loss(self.layer(inputs), batch[1])

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1]))

        def train_dataloader(self):
            return DataLoader(DATA, len(DATA) // BATCHES, shuffle=self.hparams.noisy)

        def val_dataloader(self):
            return DataLoader(DATA, len(DATA))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    return Model


def make_trainer(pl, mid_epoch, epochs=EPOCHS):
    when = {"every_n_train_steps": 6} if mid_epoch else {"monitor": "val_loss"}
    saver = pl.callbacks.ModelCheckpoint("saved", "{epoch}", save_top_k=-1, **when)
    return pl.Trainer(max_epochs=epochs, logger=False, callbacks=[saver, pl.callbacks.EarlyStopping("val_loss")])


if __name__ == "__main__":
    import pytorch_lightning as pl

    # Ours are written inside an epoch of shuffled, noisy data, which only an exact resume can continue.
    is_ours, target = "fulmen" in sys.modules, os.path.abspath(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        torch.manual_seed(0)
        make_trainer(pl, mid_epoch=is_ours, epochs=2).fit(define_model(pl)(lr=0.1, noisy=is_ours))
        shutil.copy("saved/epoch=1.ckpt", target)
