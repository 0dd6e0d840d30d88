"""Lightning 1.9 programs on two processes: python random_ddp_programs.py SEEDS PREFIX writes PREFIX.<rank>."""

import json
import pathlib
import random
import sys

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class One(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.2)), nn.Linear(5, 1)
        self.seen = []

    def loss(self, batch):
        return (self.head(self.body(batch[0])) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val", loss := self.loss(batch), sync_dist=True)
        return loss

    def training_epoch_end(self, outputs):
        self.seen += [len(outputs), float(self.trainer.callback_metrics["val"])]

    def validation_epoch_end(self, outputs):
        self.seen.append([float(loss) for loss in outputs])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.03)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Two(One):
    def training_step(self, batch, batch_idx, optimizer_idx):
        return self.loss(batch) * (optimizer_idx + 1)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.03) for part in (self.body, self.head)]


def data(count, **options):
    return DataLoader(TensorDataset(torch.randn(count, 3), torch.randn(count, 1)), 4, **options)


if __name__ == "__main__":
    results = []
    for seed in range(int(sys.argv[1])):
        pick = random.Random(seed).choice
        pl.seed_everything(seed)
        model = (One, Two)[seed % 2]()
        trainer = pl.Trainer(
            False,
            False,
            num_processes=2,
            strategy="ddp",
            max_epochs=2,
            enable_progress_bar=False,
            accumulate_grad_batches=pick([None, 2]),
            gradient_clip_val=pick([None, 0.2]),
            replace_sampler_ddp=pick([True, True, False]),
            val_check_interval=pick([1.0, 2]),
        )
        trainer.fit(model, data(pick([24, 27]), shuffle=True), data(16))
        weights = [tensor.numpy().tobytes().hex() for tensor in model.state_dict().values()]
        results.append([seed, trainer.global_step, model.seen, weights])
    pathlib.Path(f"{sys.argv[2]}.{trainer.global_rank}").write_text(json.dumps(results))
