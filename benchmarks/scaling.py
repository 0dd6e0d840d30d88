"""Whether cost grows faster than the work: each case at one size and at ten times that.

Each run has a forked process of its own, on the CPU. Time is the best of the rounds, for each unit of work. Memory is
how far the process's peak rises during the run. Fixed costs make the small run's time per unit the higher one.
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import warnings

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import fulmen
from fulmen.callbacks import ModelCheckpoint
from fulmen.loggers import CSVLogger


class SameBatch(Dataset):
    """As long as you like, in no memory."""

    def __init__(self, length):
        self.length, self.batch = length, (torch.randn(32, 32), torch.randint(10, (32,)))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.batch


class Classifier(fulmen.LightningModule):
    def __init__(self, keys=1):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
        self.names = [f"value{index}" for index in range(keys)]

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        for name in self.names:
            self.log(name, loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self.network(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self.network(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.network.parameters(), lr=0.01)


class Counting(fulmen.Callback):
    batches = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches += 1


def batches(count):
    return DataLoader(SameBatch(count), batch_size=None)


def trainer(**flags):
    return fulmen.Trainer(accelerator="cpu", logger=CSVLogger("."), **{"max_epochs": 1} | flags)


# Each case takes a size and returns the call to measure.


def steps(count):
    return lambda: trainer().fit(Classifier(), batches(count))


def epochs(count):
    return lambda: trainer(max_epochs=count, enable_checkpointing=False).fit(Classifier(), batches(10))


def short_epochs(count):
    saver = ModelCheckpoint(monitor="val_loss", save_top_k=3, save_last=True)
    return lambda: trainer(max_epochs=count, callbacks=[saver]).fit(Classifier(), batches(2), batches(2))


def logged_keys(count):
    return lambda: trainer().fit(Classifier(keys=count), batches(500))


def callbacks(count):
    return lambda: trainer(callbacks=[Counting() for _ in range(count)]).fit(Classifier(), batches(1000))


def checkpoint_size(megabytes):
    model, fitted = Classifier(), trainer(enable_checkpointing=False)
    model.ballast = nn.ParameterList(torch.randn(2**18) for _ in range(megabytes))
    fitted.fit(model, batches(1))
    return lambda: fitted.save_checkpoint("large.ckpt")


def predictions(count):
    data = DataLoader(SameBatch(count), batch_size=1)
    return lambda: trainer().predict(Classifier(), data, return_predictions=False)


CASES = [
    ("Steps", steps, 3000),
    ("Epochs of 10 steps", epochs, 100),
    ("Epochs of 2 steps, validated and saved", short_epochs, 50),
    ("Logged keys, over 500 steps", logged_keys, 20),
    ("Callbacks, over 1000 steps", callbacks, 50),
    ("Megabytes in a checkpoint", checkpoint_size, 50),
    ("Predicted batches, not kept", predictions, 4000),
]


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def run(case, size):
    """The seconds for each unit, and the megabytes by which the peak rose."""
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        os.chdir(folder)
        case(1)()  # loads what is imported on first use
        call = case(size)
        peak, start = peak_megabytes(), time.perf_counter()
        call()
        return (time.perf_counter() - start) / size, peak_megabytes() - peak


def measure(case, size, rounds):
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        seconds, megabytes = zip(*(pool.apply(run, (case, size)) for _ in range(rounds)), strict=True)
    return min(seconds), max(megabytes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # imports much of torch, once for all the forks

    print("| Unit | Sizes | Time for each, small | large | Ratio | Memory, small | large |\n" + "|---" * 7 + "|")
    for label, case, size in CASES:
        size = max(1, round(size * options.scale))
        (small, low), (large, high) = (measure(case, count, options.rounds) for count in (size, 10 * size))
        times = f"{1000 * small:.3f} ms | {1000 * large:.3f} ms | {large / small:.2f}"
        print(f"| {label} | {size}, {10 * size} | {times} | {low:.1f} MB | {high:.1f} MB |", flush=True)


if __name__ == "__main__":
    main()
