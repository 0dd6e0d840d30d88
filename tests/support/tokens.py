"""A tiny language model, batches with uneven numbers of tokens, and a plain loop to compare with."""

import copy

import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L

WORDS, IGNORED = 11, -100


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.linear, self.drop = nn.Linear(width, width), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.linear(x).tanh())


class Words(L.LightningModule):
    """Ranks take `batches` in turn."""

    def __init__(self, batches=(), width=8, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.batches, self.embed = batches, nn.Embedding(WORDS, width)
        self.blocks, self.head = nn.Sequential(Block(width, dropout), Block(width, dropout)), nn.Linear(width, WORDS)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())
        return {"loss": loss, "loss_weight": (batch[1] != IGNORED).sum()}

    def train_dataloader(self):
        return DataLoader(self.batches[self.global_rank :: self.trainer.world_size], batch_size=None)

    def configure_optimizers(self):
        # The large eps makes a step depend on the gradient's scale.
        return torch.optim.Adam([it for it in self.parameters() if it.requires_grad], 0.05, eps=0.1)


def batches_of(*rows, uneven=True):
    source, batches = torch.Generator().manual_seed(1), []
    for count in rows:
        tokens = torch.randint(WORDS, (count, 6), generator=source)
        is_padding = torch.arange(6) > torch.randint(6 if uneven else 1, (count, 1), generator=source)
        batches.append((tokens, (tokens * 3 % WORDS).masked_fill(is_padding, IGNORED)))
    return batches


def by_hand(batches, together=1, clip=None, model=None):
    """The weights after one plain step for each `together` batches."""
    model = model or Words()
    optimizer = model.configure_optimizers()
    for start in range(0, len(batches), together):
        optimizer.zero_grad()
        model.training_step([torch.cat(it) for it in zip(*batches[start : start + together], strict=True)], 0)[
            "loss"
        ].backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return copy.deepcopy(model.state_dict())


def train(model, ckpt_path=None, **flags):
    off = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    off |= {"enable_checkpointing": any(isinstance(it, L.callbacks.Checkpoint) for it in flags.get("callbacks", ()))}
    trainer = L.Trainer(**{"accelerator": "cpu", "max_epochs": 1, "use_distributed_sampler": False, **off, **flags})
    trainer.fit(model, ckpt_path=ckpt_path)
    return trainer


def whole(model):
    return {name: getattr(it, "full_tensor", it.detach)().clone() for name, it in model.state_dict().items()}


def trained(model, ckpt_path=None, **flags):
    train(model, ckpt_path, **flags)
    return whole(model)


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


class SaveAfter(L.Callback):
    """Saves "saved.ckpt" after a batch, which may be in the middle of a window."""

    def __init__(self, batch_idx):
        self.batch_idx = batch_idx

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == self.batch_idx:
            trainer.save_checkpoint("saved.ckpt")
