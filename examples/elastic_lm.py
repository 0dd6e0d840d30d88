"""A small language model whose weights depend neither on the number of machines, nor on whether one of them dies.

On one machine:

    python examples/elastic_lm.py FOLDER

On up to two, with FOLDER on a disk that both see, run this on each. The first machine, NODE0, has to stay alive.

    torchrun --nnodes 1:2 --nproc-per-node 1 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint NODE0:29400 \\
        examples/elastic_lm.py FOLDER

The text is Python's own language reference, which `help()` shows, so nothing is downloaded.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import ModelCheckpoint, Rollback

CONTEXT = 64


class ByteModel(L.LightningModule):
    def __init__(self, width=64, layers=2, learning_rate=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.bytes, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        block = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.1, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, layers, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, 256)

    def forward(self, text):
        length = text.shape[1]
        future = nn.Transformer.generate_square_subsequent_mask(length, device=text.device)
        return self.head(self.blocks(self.bytes(text) + self.places.weight[:length], mask=future, is_causal=True))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.learning_rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="for the logs, the checkpoints and weights.pt")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()

    L.seed_everything(0)
    text = torch.tensor(list("".join(topics.values()).encode()))
    rows = text.unfold(0, CONTEXT + 1, CONTEXT)
    model = ByteModel()
    trainer = L.Trainer(
        default_root_dir=options.folder,
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
        max_steps=options.steps,
        global_batch_size=32,
        deterministic=True,
        gradient_clip_val=1.0,
        callbacks=[ModelCheckpoint(every_n_train_steps=10), Rollback()],
    )
    trainer.fit(model, DataLoader(rows, batch_size=8, shuffle=True))
    if trainer.is_global_zero:
        torch.save(model.state_dict(), os.path.join(options.folder, "weights.pt"))


if __name__ == "__main__":
    main()
