"""A compiled Trainer against the eager loop, a loop that is compiled by hand, and Lightning with a compiled module.

All train with AdamW, clipping and a scheduler for each step, and keep one logged mean. The Trainers also have a bar, a
CSV log and a checkpoint each epoch. Contenders take epochs in turn, so that they meet the same noise. A figure is an
epoch's time over the eager loop's: the median, then the quartiles. The first two epochs are the warm-up.
"""

import argparse
import contextlib
import importlib.util
import io
import logging
import os
import statistics
import tempfile
import threading
import time
import warnings

import torch
from torch import nn
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention
from torch.utils.data import DataLoader

import fulmen

WARM_UP = 2


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.merge, self.norm = nn.Linear(width, width, bias=False), nn.LayerNorm(width)
        self.widen, self.narrow = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        heads = self.attend(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.narrow(gelu(self.widen(self.norm(x))))


def transformer(width, depth, rows, length, batches):
    def network():
        blocks = [Block(width) for _ in range(depth)]
        return nn.Sequential(nn.Embedding(64, width), *blocks, nn.Linear(width, 64), nn.Flatten(0, 1))

    return network, [(torch.randint(64, (rows, length)), torch.randint(64, (rows * length,))) for _ in range(batches)]


def mlp():
    def network():
        return nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 10))

    return network, [(torch.randn(32, 32), torch.randint(10, (32,))) for _ in range(400)]


def cnn():
    def network():
        stages = [(nn.Conv2d(a, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for a in (1, 32)]
        return nn.Sequential(*sum(stages, ()), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10))

    return network, [(torch.randn(32, 1, 8, 8), torch.randint(10, (32,))) for _ in range(40)]


WORKLOADS = {
    "MLP": mlp,
    "small transformer": lambda: transformer(64, 2, 4, 32, 60),
    "CNN": cnn,
    "larger transformer": lambda: transformer(192, 4, 4, 128, 20),
}


def optimization(network, **options):
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3, **options)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def by_hand(compiles):
    def train(network, loader, device, epochs, take_turn):
        network.to(device)
        forward = torch.compile(network) if compiles else network
        optimizer, scheduler = optimization(network, fused=compiles or None)
        for _ in range(epochs):
            total = 0
            for inputs, targets in loader:
                loss = cross_entropy(forward(inputs.to(device)), targets.to(device))
                total += loss.detach()
                loss.backward()
                nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            take_turn()

    return train


def with_trainer(package, wrap=lambda module: module, **flags):
    def train(network, loader, device, epochs, take_turn):
        class Task(package.LightningModule):
            def __init__(self):
                super().__init__()
                self.network = network

            if package is not fulmen:  # torch's compiler fails inside Lightning's `log`
                log = torch.compiler.disable(package.LightningModule.log)

            def training_step(self, batch, batch_idx):
                loss = cross_entropy(self.network(batch[0]), batch[1])
                self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True)
                return loss

            def on_train_epoch_start(self):
                if self.current_epoch:
                    take_turn()

            on_train_end = on_train_epoch_start

            def configure_optimizers(self):
                optimizer, scheduler = optimization(self)
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        with tempfile.TemporaryDirectory() as folder:
            shown = {"logger": package.loggers.CSVLogger(folder), "callbacks": [package.callbacks.TQDMProgressBar()]}
            trainer = package.Trainer(
                accelerator=device, devices=1, max_epochs=epochs, gradient_clip_val=1.0, **shown, **flags
            )
            trainer.fit(wrap(Task()), loader)

    return train


def epoch_times(contenders, build, device, epochs):
    """Each contender trains in a thread, and only one of those runs at a time."""
    torch.manual_seed(1)
    make_network, batches = build()
    times, networks = {name: [] for name in contenders}, {}
    turns = {name: threading.Semaphore(0) for name in contenders}
    ended, failures = threading.Semaphore(0), []

    def take_turn(name):
        ended.release()
        turns[name].acquire()

    def run(name):
        turns[name].acquire()
        try:
            loader = DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
            contenders[name](networks[name], loader, device, epochs, lambda: take_turn(name))
        except BaseException as error:
            failures.append(error)
        ended.release()

    for name in contenders:
        torch.manual_seed(0)
        networks[name] = make_network()
        threading.Thread(target=run, args=(name,), daemon=True).start()
    for _ in range(epochs + 1):  # the last turn is for tearing down
        for name in contenders:
            started = time.perf_counter()
            turns[name].release()
            ended.acquire()
            if failures:
                raise failures[0]
            if device == "cuda":
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - started)
    expected, *others = (nn.utils.parameters_to_vector(it.cpu().parameters()) for it in networks.values())
    if not all((it - expected).square().mean().sqrt() < 1e-2 for it in others):
        raise SystemExit("A contender ended far from the eager loop's weights.")
    return {name: it[:-1] for name, it in times.items()}, len(batches)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    contenders = {
        "eager loop": by_hand(compiles=False),
        'fulmen, `compile="step"`': with_trainer(fulmen, compile="step"),
        "fulmen, `compile=True`": with_trainer(fulmen, compile=True),
        "loop with `torch.compile(model)` and a fused optimizer": by_hand(compiles=True),
    }
    if importlib.util.find_spec("lightning"):
        contenders["Lightning, compiled module"] = with_trainer(
            importlib.import_module("lightning.pytorch"), torch.compile
        )
    rows = {name: [] for name in [*contenders, 'warm-up of `compile="step"`']}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # so that the warm-up is that of a first run
        for workload in options.workloads:
            torch.compiler.reset()
            with contextlib.redirect_stdout(io.StringIO()):
                times, steps = epoch_times(contenders, WORKLOADS[workload], options.device, WARM_UP + options.rounds)
            eager = times.pop("eager loop")[WARM_UP:]
            rows["eager loop"].append(f"{1000 * statistics.median(eager) / steps:.2f} ms a step")
            rows['warm-up of `compile="step"`'].append(f"{sum(next(iter(times.values()))[:WARM_UP]):.0f} s")
            for name, own in times.items():
                low, middle, high = statistics.quantiles(a / b for a, b in zip(own[WARM_UP:], eager, strict=True))
                rows[name].append(f"{middle:.2f} ({low:.2f} to {high:.2f})")
    print("| |", " | ".join(options.workloads), "|\n" + "|---" * (len(options.workloads) + 1) + "|")
    for name, cells in rows.items():
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
