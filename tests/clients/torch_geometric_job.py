"""PyTorch Geometric: classify random graphs through its data module, which switches unused loaders off with None."""

import json

import lightning.pytorch as pl
import torch
from torch_geometric.data import Data
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.nn import GCN, global_mean_pool
from torchmetrics import Accuracy


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = GCN(4, 16, 2, out_channels=2, dropout=0.1)
        self.accuracy = Accuracy("multiclass", num_classes=2)

    def forward(self, batch):
        return global_mean_pool(self.net(batch.x, batch.edge_index), batch.batch)

    def training_step(self, batch, batch_idx):
        loss = torch.nn.functional.cross_entropy(self(batch), batch.y)
        self.log("loss", loss, on_epoch=True, batch_size=batch.num_graphs)
        return loss

    def validation_step(self, batch, batch_idx):
        self.accuracy(self(batch), batch.y)
        self.log("accuracy", self.accuracy, batch_size=batch.num_graphs)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


pl.seed_everything(1)
graphs = [Data(torch.randn(6, 4) + n % 2 / 2, torch.randint(6, (2, 12)), y=torch.tensor([n % 2])) for n in range(90)]
results = {}
for name, val in (("without", None), ("with", graphs[60:])):
    trainer = pl.Trainer(accelerator="cpu", max_epochs=3)
    trainer.fit(Classifier(), LightningDataset(graphs[:60], val, batch_size=8))
    results |= {f"{key} {name} validation": float(value) for key, value in trainer.callback_metrics.items()}
print(json.dumps(results))
