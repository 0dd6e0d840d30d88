"""What `compare.py` trains: from a step so small that the framework is all there is, to one where it hardly matters."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@dataclasses.dataclass
class Workload:
    layers: Callable[[], nn.Module]
    update: Callable[..., torch.optim.Optimizer]
    loader: DataLoader
    epochs: int

    def network(self):
        """The same weights, and after them the same dropout, on every call."""
        torch.manual_seed(0)
        return self.layers()

    def optimizer(self, network):
        return self.update(network.parameters())


def _as_it_is(batch):
    return batch


def _ready_made(inputs, targets, batch_size):
    """Batches that cost nothing to fetch. The generator keeps `iter(loader)` away from dropout's random numbers."""
    batches = list(zip(inputs.split(batch_size), targets.split(batch_size), strict=True))
    return DataLoader(batches, batch_size=None, collate_fn=_as_it_is, generator=torch.Generator())


def small_mlp(scale):
    samples = 32 * max(2, int(1000 * scale))
    return Workload(
        lambda: nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)),
        lambda parameters: torch.optim.SGD(parameters, lr=0.01),
        _ready_made(torch.randn(samples, 32), torch.randint(10, (samples,)), 32),
        epochs=2,
    )


def digits_cnn(scale):
    """The network of examples/digits.py, on a stock TensorDataset, whose batches fulmen fetches in one indexing."""
    from sklearn.datasets import load_digits

    def layers():
        return nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(32 * 4 * 4, 10)),
        )

    digits = load_digits()
    samples = max(64, int(len(digits.target) * min(scale, 1)))
    images = torch.tensor(digits.images[:samples], dtype=torch.float32).unsqueeze(1) / 16
    loader = DataLoader(TensorDataset(images, torch.tensor(digits.target[:samples])), 32, generator=torch.Generator())
    return Workload(layers, lambda it: torch.optim.AdamW(it, lr=3e-3), loader, epochs=round(4 * max(scale, 0.5)))


class _Transformer(nn.Module):
    def __init__(self, words=1000, length=64, width=128):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, nhead=4, dim_feedforward=4 * width, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, num_layers=2), nn.Linear(width, 10)

    def forward(self, tokens):
        return self.head(self.encoder(self.words(tokens) + self.places).mean(1))


def small_transformer(scale):
    samples = 8 * max(2, int(25 * scale))
    loader = _ready_made(torch.randint(1000, (samples, 64)), torch.randint(10, (samples,)), 8)
    return Workload(_Transformer, lambda parameters: torch.optim.AdamW(parameters, lr=1e-3), loader, epochs=2)


WORKLOADS = {"small MLP": small_mlp, "digits CNN": digits_cnn, "small transformer": small_transformer}
