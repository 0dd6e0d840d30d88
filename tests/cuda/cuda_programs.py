"""A small regression, a quiet Trainer on CUDA, and the same training in plain PyTorch on one CUDA device."""

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import fulmen as L

ROWS = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
BATCH = 8  # of all ranks together


class Regressor(L.LightningModule):
    def __init__(self, *layers):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), *layers, nn.Tanh(), nn.Linear(8, 4))

    def loss(self, rows):
        return nn.functional.mse_loss(self.net(rows).float(), rows.flip(1).float())

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def train_dataloader(self):
        world, rank = self.trainer.world_size, self.global_rank
        return DataLoader(ROWS, BATCH // world, sampler=DistributedSampler(ROWS, world, rank, shuffle=False))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def quiet(**flags):
    off = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    saves = any(isinstance(it, L.callbacks.Checkpoint) for it in flags.get("callbacks", ()))
    return L.Trainer(
        **{"accelerator": "cuda", "devices": 1, "max_epochs": 1, "enable_checkpointing": saves} | off | flags
    )


def fitted(module, *loaders, ckpt_path=None, **flags):
    """The weights after a fit, whole and on the host, under any strategy."""
    trainer = quiet(**flags)
    trainer.fit(module, *loaders, ckpt_path=ckpt_path)
    trainer.save_checkpoint("fitted.ckpt")
    weights = dict(L.Fabric(accelerator="cuda", devices=1).load("fitted.ckpt")["state_dict"])
    trainer.strategy.barrier()  # before another fit writes the file again
    return weights


def by_hand(module, clip=None, dtype=None, init_scale=2.0**16):
    """The weights after one epoch."""
    optimizer = module.cuda().configure_optimizers()
    scaler = torch.amp.GradScaler("cuda", init_scale, enabled=dtype == torch.float16)
    for rows in ROWS.cuda().split(BATCH):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = module.loss(rows)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if clip:
            nn.utils.clip_grad_norm_(module.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
    return dict(module.cpu().state_dict())


def assert_same(weights, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=tolerance, check_device=False)


def stacked(rows):
    return torch.stack(list(rows))
