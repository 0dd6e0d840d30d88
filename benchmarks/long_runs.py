"""What `global_batch_size` and `Rollback` cost on two processes, over DDP with the same accumulation.

Each round trains a transformer once with each contender, in one pair of processes. A fit's time is the sum of each
update's median over the rounds, so that noise drops out and the one update with a snapshot does not. The range comes
from taking each third of the rounds alone. Memory is what the feature's own tensors take.
"""

import argparse
import logging
import random
import statistics
import time
import warnings

import torch
from compiling import Block
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen
from fulmen.utilities.apply_func import leaves

ROWS, BATCHES_A_RANK, LENGTH, WIDTH = 2, 2, 128, 192
CONTENDERS = {
    "DDP": lambda: {"accumulate_grad_batches": BATCHES_A_RANK},
    "`global_batch_size`": lambda: {"global_batch_size": 2 * BATCHES_A_RANK * ROWS},
    "the same with `deterministic=True`": lambda: CONTENDERS["`global_batch_size`"]() | {"deterministic": True},
    "DDP with `Rollback`": lambda: CONTENDERS["DDP"]() | {"callbacks": [fulmen.callbacks.Rollback()]},
}


class Task(fulmen.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Embedding(64, WIDTH), *(Block(WIDTH) for _ in range(3)), nn.Linear(WIDTH, 64))
        self.ends, self.extra_bytes = [], 0

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]).flatten(0, 1), batch[1].flatten())

    def on_before_optimizer_step(self, optimizer):
        self.ends.append(time.perf_counter())

    def on_train_end(self):
        sums = getattr(self.trainer.fit_loop.epoch_loop.train_step.run_pass, "sums", [])
        snapshots = [getattr(it, "_snapshots", {}) for it in self.trainer.callbacks]
        own = [[it.total, it._sent, it._received] for it in sums]
        self.extra_bytes = sum(it.nbytes for it in leaves([own, snapshots]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def measure(fabric, updates, rounds):
    tokens = torch.randint(64, (2, 2 * BATCHES_A_RANK * ROWS * updates, LENGTH), generator=torch.Generator())
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    seconds, memory = {name: [] for name in CONTENDERS}, {}
    contenders = list(CONTENDERS.items())
    for turn in range(rounds):
        random.Random(turn).shuffle(contenders)  # a fit inherits the heap of the one before it
        for name, flags in contenders:
            trainer = fulmen.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet, **flags())
            trainer.fit(task := Task(), DataLoader(TensorDataset(*tokens), ROWS))
            torch.use_deterministic_algorithms(False)
            seconds[name].append([later - earlier for earlier, later in zip(task.ends, task.ends[1:], strict=False)])
            memory[name] = task.extra_bytes / sum(it.nbytes for it in task.parameters())
    return seconds, memory


def fit_time(rounds):
    return sum(map(statistics.median, zip(*rounds, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--updates", type=int, default=101, help="by default, enough for one snapshot")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    fabric = fulmen.Fabric(accelerator="cpu", devices=2, strategy="ddp_fork")
    seconds, memory = fabric.launch(measure, options.updates, options.rounds)
    plain = seconds.pop("DDP")
    print(f"An update of DDP takes {1000 * statistics.median(map(statistics.median, plain)):.0f} ms.\n")
    print("| | Time over DDP's | Extra memory on a rank, over the weights' |\n|---|---|---|")
    for name, own in seconds.items():
        thirds = [fit_time(own[first::3]) / fit_time(plain[first::3]) for first in range(min(3, len(own)))]
        ratio = fit_time(own) / fit_time(plain)
        print(f"| {name} | {ratio:.3f} ({min(thirds):.3f} to {max(thirds):.3f}) | {memory[name]:.1f} |")


if __name__ == "__main__":
    main()
