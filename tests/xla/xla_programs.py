"""A model with tied weights, its data, and the same training in plain PyTorch."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from xla_transport import connect_replicas, one_process_per_replica

import fulmen
from fulmen.strategies import XLASPMDStrategy

BATCH, SAMPLES, CLIP = 8, 32, 0.5


class Tied(fulmen.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(12, 8), nn.Linear(8, 8), nn.Linear(8, 12)
        self.head.weight, self.dropout = self.embed.weight, nn.Dropout(dropout)
        generator = torch.Generator().manual_seed(0)  # replica threads share the global one
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.5)

    def forward(self, tokens):
        return self.head(self.dropout(self.mix(self.embed(tokens)).tanh()))

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), prog_bar=True, sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class TiedWithAdam(Tied):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.03)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def dataset(samples=SAMPLES):
    tokens = torch.randint(12, (samples,), generator=torch.Generator().manual_seed(1))
    return TensorDataset(tokens, (tokens * 5 + 1) % 12)


def loader(replicas=1, samples=SAMPLES, **options):
    return DataLoader(dataset(samples), BATCH // replicas, **options)


def shared_out(replicas, rank, **options):
    """A replica's share of the batches of `loader()`, in their order."""
    sampler = torch.utils.data.DistributedSampler(dataset(), replicas, rank, shuffle=False)
    return loader(replicas, sampler=sampler, **options)


def plain_pytorch(epochs=2, accumulate=1):
    model = Tied()
    (optimizer,), (config,) = model.configure_optimizers()
    for _ in range(epochs):
        for index, batch in enumerate(loader(), start=1):
            (model.loss(batch) / accumulate).backward()
            if index % accumulate == 0:
                nn.utils.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
                config["scheduler"].step()
    return model


def assert_same_weights(actual, expected, tolerance=1e-5):
    states = [it.state_dict() if isinstance(it, nn.Module) else it for it in (actual, expected)]
    torch.testing.assert_close(*states, rtol=0, atol=tolerance)


def hardware(name):
    """The flags for a set-up such as "single", "2 threads", "2 processes", "spmd" or "sharded"; and its replicas."""
    if name == "single":
        return {"accelerator": "tpu", "devices": 1}, 1
    if name in ("spmd", "sharded"):
        strategy = "xla_spmd" if name == "spmd" else XLASPMDStrategy(shard_parameters=True)
        return {"accelerator": "tpu", "devices": 4, "strategy": strategy}, 1
    count, kind = name.split()
    connect_replicas(int(count))
    if kind == "processes":
        one_process_per_replica(int(count))
    return {"accelerator": "tpu", "devices": int(count)}, int(count)


def quiet_trainer(**flags):
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return fulmen.Trainer(**off | {"max_epochs": 2} | flags)
