"""Training on two processes gives Lightning's weights and metrics, bit for bit."""

import json
from pathlib import Path

import pytest

PROGRAM = """
import json, sys
import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

OLD = pl.__version__.startswith("1")


def loader(size, shuffle):
    data = torch.randn(size, 5, generator=torch.Generator().manual_seed(size))
    return DataLoader(TensorDataset(data[:, :4], data[:, 4:]), 4, shuffle=shuffle)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 1))


class Model(pl.LightningModule):
    def __init__(self, manual):
        super().__init__()
        self.net, self.automatic_optimization = network(), not manual

    def training_step(self, batch, batch_idx):
        loss = (self.net(batch[0]) - batch[1]).square().mean()
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch, batch_idx):
        results.setdefault("validation", []).append(self.net(batch[0]).float().sum().item())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def values(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


results = {}
TRAINERS = {
    "plain": {},
    "accumulating": {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1},
    "validating often": {"val_check_interval": 2},
    "bfloat16": {"precision": "bf16" if OLD else "bf16-mixed"},
    "double": {"precision": 64},
    "manual": {},
}
for name, flags in TRAINERS.items():
    pl.seed_everything(3)
    model = Model(manual=name == "manual")
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False, enable_checkpointing=False, **flags
    )
    trainer.fit(model, loader(38, True), loader(16, False))
    results[name] = values(model)
    trainer.validate(model, loader(16, False), verbose=False)
    results[name + ", validation"] = results.pop("validation")

for precision in (32, "bf16", 64):
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp", precision=precision)
    fabric.launch()
    fabric.seed_everything(4 + fabric.global_rank * (precision == 64))
    net = network()
    model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), lr=0.01))
    batches = fabric.setup_dataloaders(loader(38, True))
    for _ in range(2):
        for index, (x, y) in enumerate(batches):
            with fabric.no_backward_sync(model, enabled=index % 2 == 1):
                fabric.backward((model(x) - y).square().mean())
            if index % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
    results[f"fabric {precision}"] = values(net), fabric.all_gather({"last": x, "index": index})["last"].tolist()

with open(f"{sys.argv[1]}-{fabric.global_rank}.json", "w") as file:
    json.dump(results, file)
fabric.barrier()
"""


@pytest.mark.parametrize("dialect", ["2", "1.9"])
def test_ddp_matches_bit_for_bit(run_on, dialect):
    Path("program.py").write_text(PROGRAM)
    for framework in ("lightning", "fulmen"):
        run_on(framework, dialect, "program.py", framework)
    for rank in range(2):
        theirs, ours = (json.loads(Path(f"{name}-{rank}.json").read_text()) for name in ("lightning", "fulmen"))
        assert len(theirs) == 15
        assert [name for name in theirs if ours[name] != theirs[name]] == []
