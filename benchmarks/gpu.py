"""A Trainer's steps on one GPU, as a ratio to a hand-written loop's, and how often the host waits for the device.

CUDA events time the steps after a warm-up. A figure is the median over the rounds. Lightning takes part if it is there.
"""

import argparse
import dataclasses
import importlib.util
import logging
import statistics
import warnings
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import fulmen

WARM_UP = 4  # batches


@dataclasses.dataclass
class Workload:
    layers: Callable[[], nn.Module]
    loader: DataLoader
    bf16: bool = False
    clip: float | None = None
    accumulate: int = 1

    def network(self):
        torch.manual_seed(0)
        return self.layers()

    def optimizer(self, network):
        return torch.optim.AdamW(network.parameters(), lr=1e-4)


def _loader(inputs, classes, batch_size, workers=0):
    data = TensorDataset(inputs, torch.randint(classes, (len(inputs),)))
    return DataLoader(data, batch_size, num_workers=workers, pin_memory=True, generator=torch.Generator())


def small_mlp(tiny):
    inputs = torch.randn(32 * (8 if tiny else 2000), 32)
    return Workload(lambda: nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)), _loader(inputs, 10, 32))


def cnn_with_workers(tiny):
    def layers():
        widths = (3, 4, 4) if tiny else (3, 64, 128, 256)
        stages = zip(widths, widths[1:], strict=False)  # noqa: RUF007
        blocks = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in stages]
        pixels = (32 // 2 ** len(blocks)) ** 2
        return nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(widths[-1] * pixels, 10))

    batch_size, batches, workers = (2, 8, 1) if tiny else (128, 300, 4)
    return Workload(layers, _loader(torch.randn(batch_size * batches, 3, 32, 32), 10, batch_size, workers))


class _Transformer(nn.Module):
    def __init__(self, words, width, depth):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0, batch_first=True, norm_first=True)
        self.words, self.head = nn.Embedding(words, width), nn.Linear(width, 10)
        self.encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)

    def forward(self, tokens):
        return self.head(self.encoder(self.words(tokens)).mean(1))


def transformer_120m(tiny):
    (words, width, depth), shape = ((50, 64, 1), (16, 4)) if tiny else ((50_000, 768, 12), (8 * 64, 512))
    loader = _loader(torch.randint(words, shape), 10, 2 if tiny else 8)
    return Workload(lambda: _Transformer(words, width, depth), loader, bf16=True, clip=1.0, accumulate=2)


class Meter:
    """Runs from the first batch after the warm-up to the start of the last one."""

    def __init__(self, work):
        self.last = len(work.loader) - 1
        self.events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def before_batch(self, index):
        if index in (WARM_UP, self.last):
            self.events[index == self.last].record()
            torch.cuda.set_sync_debug_mode("warn" if index == WARM_UP else "default")

    def milliseconds_a_batch(self):
        torch.cuda.synchronize()
        return self.events[0].elapsed_time(self.events[1]) / (self.last - WARM_UP)


def by_hand(work, meter):
    network = work.network().cuda()
    optimizer = work.optimizer(network)
    for index, batch in enumerate(work.loader):
        inputs, targets = (part.cuda(non_blocking=True) for part in batch)
        meter.before_batch(index)
        with torch.autocast("cuda", torch.bfloat16, enabled=work.bf16):
            loss = cross_entropy(network(inputs), targets)
        (loss / work.accumulate if work.accumulate > 1 else loss).backward()
        if (index + 1) % work.accumulate == 0:
            if work.clip:
                nn.utils.clip_grad_norm_(network.parameters(), work.clip)
            optimizer.step()
            optimizer.zero_grad()
    return network


def with_trainer(package):
    def train(work, meter):
        class Classifier(package.LightningModule):
            def __init__(self):
                super().__init__()
                self.network = work.network()

            def training_step(self, batch, batch_idx):
                meter.before_batch(batch_idx)
                return cross_entropy(self.network(batch[0]), batch[1])

            def configure_optimizers(self):
                return work.optimizer(self)

        flags = {"gradient_clip_val": work.clip, "accumulate_grad_batches": work.accumulate, "barebones": True}
        flags["precision"] = "bf16-mixed" if work.bf16 else "32-true"
        package.Trainer(accelerator="cuda", devices=1, max_epochs=1, **flags).fit(model := Classifier(), work.loader)
        return model.network

    return train


def run(contender, work):
    """Milliseconds a batch, the host's waits, and the weights."""
    meter = Meter(work)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        network = contender(work, meter)
    waits = sum("called a synchronizing" in str(warning.message) for warning in caught)
    return meter.milliseconds_a_batch(), waits, nn.utils.parameters_to_vector(network.cpu().parameters()).detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="shrink everything, to check the script itself")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this torch finds no CUDA device")
    contenders = {"by hand": by_hand, "fulmen": with_trainer(fulmen)}
    if importlib.util.find_spec("lightning"):
        contenders["Lightning"] = with_trainer(importlib.import_module("lightning.pytorch"))
    logging.disable(logging.WARNING)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.rounds} rounds")
    print("A GPU's sums vary from run to run, so compare each difference in the weights with the first row's.\n")
    print("| Workload | Contender | ms a batch | Ratio | Host waits | Largest difference in a weight |")
    print("|---|---|---|---|---|---|")
    for build in (small_mlp, cnn_with_workers, transformer_120m):
        torch.manual_seed(1)
        work, results = build(options.tiny), {name: [] for name in contenders}
        expected = run(by_hand, work)[2]
        for _ in range(options.rounds):
            for name, contender in contenders.items():
                milliseconds, waits, weights = run(contender, work)
                results[name].append((milliseconds, waits, float((weights - expected).abs().max())))
        base = statistics.median(row[0] for row in results["by hand"])
        for name, rows in results.items():
            times, waits, errors = zip(*rows, strict=True)
            cells = f"{statistics.median(times):.3f} | {statistics.median(times) / base:.2f} | {max(waits)}"
            print(f"| {build.__name__} | {name} | {cells} | {max(errors):.1e} |", flush=True)


if __name__ == "__main__":
    main()
