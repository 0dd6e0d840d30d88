"""The smallest things that train. Bug reports and test suites subclass them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from fulmen.core.datamodule import LightningDataModule
from fulmen.core.module import LightningModule

_FEATURES, _SAMPLES = 32, 64
_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class RandomDataset(Dataset):
    """`length` normal vectors of `size` values, drawn once."""

    def __init__(self, size: int, length: int) -> None:
        self.data, self.len = torch.randn(length, size), length

    def __len__(self) -> int:
        return self.len

    def __getitem__(self, index: int) -> Any:
        return self.data[index]


class RandomDictDataset(RandomDataset):
    """Each sample is a dict: a random vector under "a", and that plus 2 under "b"."""

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"a": self.data[index], "b": self.data[index] + 2}


class RandomIterableDataset(IterableDataset):
    """A stream of `count` fresh normal vectors, which does not tell its length."""

    def __init__(self, size: int, count: int) -> None:
        self.size, self.count = size, count

    def __iter__(self) -> Iterator[Tensor]:
        return (torch.randn(self.size) for _ in range(self.count))


class RandomIterableDatasetWithLen(RandomIterableDataset):
    """The same stream, with a length."""

    def __len__(self) -> int:
        return self.count


class BoringModel(LightningModule):
    """One linear layer that learns to output ones, with every step and loader defined."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(_FEATURES, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)

    def loss(self, preds: Tensor, labels: Tensor | None = None) -> Tensor:
        """The mean squared distance from `labels`, or from ones."""
        return functional.mse_loss(preds, torch.ones_like(preds) if labels is None else labels)

    def step(self, batch: Any) -> Tensor:
        """The loss of one batch."""
        return self.loss(self(batch))

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return {"loss": self.step(batch)}

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        return {"x": self.step(batch)}

    def test_step(self, batch: Any, batch_idx: int) -> Any:
        return {"y": self.step(batch)}

    def configure_optimizers(self) -> Any:
        sgd = torch.optim.SGD(self.parameters(), lr=0.1)
        return [sgd], [torch.optim.lr_scheduler.StepLR(sgd, 1)]

    def train_dataloader(self) -> Any:
        return _random_loader()

    def val_dataloader(self) -> Any:
        return _random_loader()

    def test_dataloader(self) -> Any:
        return _random_loader()

    def predict_dataloader(self) -> Any:
        return _random_loader()


class ManualOptimBoringModel(BoringModel):
    """`BoringModel`, stepping its own optimizer."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        optimizer: Any = self.optimizers()
        loss = self.step(batch)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        return loss


class _RandomSplits(LightningDataModule):
    """Serves the data sets `random_train`, `random_val`, `random_test` and `random_predict`."""

    def setup(self, stage: str) -> None:
        for split in _SPLITS_OF_STAGE.get(stage, ()):
            setattr(self, f"random_{split}", self._make(split))

    def _make(self, split: str) -> Any:
        raise NotImplementedError

    def _loader(self, split: str) -> Any:
        return DataLoader(getattr(self, f"random_{split}"))

    def train_dataloader(self) -> Any:
        return self._loader("train")

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def predict_dataloader(self) -> Any:
        return self._loader("predict")


class BoringDataModule(_RandomSplits):
    """Four splits of 64 random vectors each."""

    def __init__(self) -> None:
        super().__init__()
        self.random_full = RandomDataset(_FEATURES, 4 * _SAMPLES)

    def _make(self, split: str) -> Any:
        start = _SAMPLES * ["train", "val", "test", "predict"].index(split)
        return Subset(self.random_full, range(start, start + _SAMPLES))


class BoringDataModuleNoLen(_RandomSplits):
    """Four streams that do not tell their lengths."""

    def __init__(self) -> None:
        super().__init__()

    def _make(self, split: str) -> Any:
        return RandomIterableDataset(_FEATURES, {"train": 512, "val": 128, "test": 256, "predict": 64}[split])


class IterableBoringDataModule(_RandomSplits):
    """Two loaders for each split: one with a length and one without."""

    def __init__(self) -> None:
        super().__init__()

    def setup(self, stage: str) -> None:
        for split in _SPLITS_OF_STAGE.get(stage, ()):
            count = {"train": 16, "val": 32, "test": 64, "predict": 128}[split]
            setattr(self, f"{split}_datasets", [RandomDataset(4, count), RandomIterableDataset(4, count)])

    def _loader(self, split: str) -> Any:
        return [DataLoader(dataset) for dataset in getattr(self, f"{split}_datasets")]


class DemoModel(LightningModule):
    """A module with two arguments, for trying the CLI.

    Args:
        out_dim: The width of the output.
        learning_rate: Adam's learning rate.
    """

    def __init__(self, out_dim: int = 10, learning_rate: float = 0.02) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.l1 = nn.Linear(_FEATURES, out_dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.l1(x.flatten(1)).relu()

    def training_step(self, batch: Any, batch_nb: int) -> Tensor:
        return self(batch).sum()

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), self.learning_rate)


class Net(nn.Module):
    """The classic small CNN for 28 by 28 digits. It returns log probabilities."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3), nn.Conv2d(32, 64, 3)
        self.dropout1, self.dropout2 = nn.Dropout(0.25), nn.Dropout(0.5)
        self.fc1, self.fc2 = nn.Linear(64 * 12 * 12, 128), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        features = self.dropout1(functional.max_pool2d(self.conv2(self.conv1(x).relu()).relu(), 2))
        return self.fc2(self.dropout2(self.fc1(features.flatten(1)).relu())).log_softmax(1)


def _random_loader() -> DataLoader:
    return DataLoader(RandomDataset(_FEATURES, _SAMPLES))
