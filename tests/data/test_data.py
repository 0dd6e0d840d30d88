"""Loaders, their collections and their batches."""

import collections
import dataclasses
import multiprocessing

import pytest
import torch
from small import Small, fitted, loader, module, points, quiet
from torch.utils.data import DataLoader, Subset, TensorDataset

from fulmen._torch.shortcuts import IS_TESTED
from fulmen.data import CombinedLoader


def batches_of(data, **flags):
    seen = []
    fitted(module(training_step=lambda self, batch, index: seen.append(batch)), data, **flags)
    return seen


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("min_size", [(1, 7), (2, 8)]),
        ("max_size_cycle", [(1, 7), (2, 8), (3, 7)]),
        ("max_size", [(1, 7), (2, 8), (3, None)]),
    ],
)
def test_combined_loaders(mode, expected):
    seen = batches_of(CombinedLoader({"a": [1, 2, 3], "b": [7, 8]}, mode), max_epochs=1)
    assert [(batch["a"], batch["b"]) for batch in seen] == expected


def test_sequential_loaders_are_for_evaluation():
    model = module(predict_step=lambda self, batch, batch_idx, dataloader_idx: (batch, batch_idx, dataloader_idx))
    combined = CombinedLoader([[1, 2], [7]], "sequential")
    assert quiet().predict(model, combined) == [[(1, 0, 0), (2, 1, 0)], [(7, 0, 1)]]
    with pytest.raises(ValueError, match="sequential"):
        fitted(Small(), combined)


def test_nested_batches_keep_their_shape_and_are_cast():
    @dataclasses.dataclass(frozen=True)
    class Box:
        value: torch.Tensor

    class Movable:
        def to(self, device):
            return str(device)

    pair = collections.namedtuple("Pair", "box ids")(Box(torch.ones(1)), torch.ones(1).long())
    (batch,) = batches_of(iter([{"pair": pair, "text": "abc", "own": Movable()}]), precision=64, max_epochs=1)
    assert (batch["pair"].box.value.dtype, batch["pair"].ids.dtype) == (torch.float64, torch.int64)
    assert (batch["text"], batch["own"]) == ("abc", "cpu")


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * tensor[index] for tensor in self.tensors)


@pytest.mark.parametrize(
    "dataset",
    [
        points(),
        Subset(Subset(points(), [9, 3, 5, 1, 0]), range(1, 5)),
        Subset(points(), [-1, 2]),
        Doubled(*points().tensors),
    ],
    ids=["stock", "subsets", "negative", "subclass"],
)
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, {"shuffle": True, "drop_last": True, "batch_size": 2}], ids=str
)
def test_in_memory_batches_and_random_draws_are_those_of_the_loader(dataset, options):
    data = DataLoader(dataset, **{"batch_size": 3} | options)
    seen, after = batches_of(data), torch.rand(())
    Small()  # seeds as the Trainer's module did
    torch.testing.assert_close(seen, [batch for _ in range(2) for batch in data], rtol=0, atol=0)
    assert torch.rand(()) == after


@pytest.mark.skipif(not IS_TESTED, reason="on a version that we have not tested, torch fetches the batches")
def test_a_stock_tensor_dataset_is_indexed_once_for_each_batch():
    with torch.profiler.profile() as profile:
        batches_of(loader(40, 20), max_epochs=1, barebones=True, on_nonfinite="warn")  # the NaN watch stacks losses
    counts = collections.Counter(event.name for event in profile.events() if event.cpu_parent is None)
    assert (counts["aten::index_select"], counts["aten::stack"]) == (4, 0)


@pytest.mark.slow
def test_persistent_workers_end_with_the_run():
    data = [loader(num_workers=1, persistent_workers=True) for _ in range(2)]
    fitted(module(validation_step=lambda *_: None), *data)
    assert not multiprocessing.active_children()


def test_loaders_are_reloaded_when_due():
    epochs = []
    model = module(train_dataloader=lambda self: epochs.append(self.current_epoch) or loader())
    quiet(max_epochs=5, reload_dataloaders_every_n_epochs=2).fit(model)
    assert epochs == [0, 2, 4]
