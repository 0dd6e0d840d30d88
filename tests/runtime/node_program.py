"""What each node of test_several_nodes.py runs. The weight ends on minus the sum of the samples that it has seen."""

import json
import os
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import fulmen as L

SAMPLES, EPOCHS = 24, 2
SHARED = Path("..")
seen = []  # by this process; a counter in the module would come back with the checkpoint


class Summing(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        # The test asks for a pause at some steps, and lets the job go on by removing the file.
        pause = SHARED / f"pause-{self.trainer.world_size}-{self.global_step}"
        while pause.exists():
            Path("paused").touch()
            time.sleep(0.05)
        seen.extend(batch)
        return self.weight * (2.0**batch).sum() * self.trainer.world_size

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


if __name__ == "__main__":
    L.seed_everything(0)
    nodes = int(os.environ.get("GROUP_WORLD_SIZE") or os.environ["SLURM_NNODES"])
    folder = os.environ["CHECKPOINTS"]
    saver = L.callbacks.ModelCheckpoint(folder, every_n_train_steps=1, save_last=True)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    flags = {"max_epochs": EPOCHS, "callbacks": [saver], "default_root_dir": folder, **quiet}
    trainer = L.Trainer(accelerator="cpu", devices=1, num_nodes=nodes, strategy="ddp", **flags)
    data = DataLoader(range(SAMPLES), 2, shuffle=True, num_workers=int(os.environ.get("WORKERS", 0)))
    trainer.fit(module := Summing(), data, ckpt_path="last")
    result = {"weight": module.weight.item(), "seen": len(seen), "ranks": trainer.world_size}
    Path("result.json").write_text(json.dumps(result))
