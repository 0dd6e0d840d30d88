"""How long `fulmen runs` takes on a thousand runs, and `fulmen report` on 200 runs of 100,000 points."""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings

import numpy

import fulmen
from fulmen.demos.boring_classes import BoringModel


class Logging(BoringModel):
    def __init__(self, learning_rate=0.1, width=32):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        loss = self.step(batch)
        self.log_dict({"loss": loss, "accuracy": 1 / (1 + loss), "position": float(batch_idx)})
        return loss


def timed(*arguments):
    """The best of three times of a Python command, and its output."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        output = subprocess.run([sys.executable, *arguments], check=True, capture_output=True).stdout
        times.append(time.perf_counter() - start)
    return min(times), output


def listing(logger_class):
    """One real run, with 128 rows of three values, is copied a thousand times."""
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0}
    logger = logger_class(name := logger_class.__name__)
    fulmen.Trainer(accelerator="cpu", max_epochs=2, log_every_n_steps=1, logger=logger, **quiet).fit(Logging())
    for version in range(1, 1000):
        shutil.copytree(logger.log_dir, os.path.join(logger.root_dir, f"version_{version}"))
    seconds, output = timed("-m", "fulmen", "runs", name, "--json")
    ratio = seconds / timed("-c", "import torch")[0]
    print(f"{len(json.loads(output))} runs of a {name}: {seconds:.1f} s, {ratio:.2f} times the import of torch.")


def report():
    steps, source = numpy.arange(100_000), numpy.random.default_rng(0)
    for run in range(200):
        os.makedirs(f"long/{run}")
        rows = numpy.stack([steps, 1 / (1 + steps / 1000) + source.random(len(steps)) / 10], 1)
        numpy.savetxt(f"long/{run}/metrics.csv", rows, ["%d", "%.8f"], ",", header="step,loss", comments="")
    seconds, _ = timed("-m", "fulmen", "report", "long", "-o", "report.html")
    print(f"A report of 200 long runs: {seconds:.1f} s, {os.path.getsize('report.html') / 2**20:.1f} MB.")


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        listing(fulmen.loggers.CSVLogger)
        listing(fulmen.loggers.TensorBoardLogger)
        report()


if __name__ == "__main__":
    main()
