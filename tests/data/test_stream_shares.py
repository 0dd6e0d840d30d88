"""`shard_iterables=True` deals a plain stream out to ranks and workers."""

import random

import pytest
import torch
from small import assert_same_weights, module, quiet
from tokens import SaveAfter
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Shuffled(IterableDataset):
    """Shuffles with a global generator, which differs between workers, and also splits itself among them."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        info = get_worker_info()
        return iter(
            random.sample(range(self.count), self.count)[slice(info and info.id, None, info and info.num_workers)]
        )


class Sized(Shuffled):
    def __len__(self):
        return self.count


def recording(seen):
    def training_step(self, batch, batch_idx):
        seen.setdefault(self.current_epoch, []).extend(batch.tolist())
        return self(batch.float()[:, None].expand(-1, 3) / 30).square().mean()

    return module(training_step=training_step)


@pytest.mark.parametrize(("kind", "workers"), [(Shuffled, 0), (Sized, 2)])
def test_each_epoch_has_each_sample_once_in_an_order_of_its_own(on_ranks, kind, workers):
    def run(fabric):
        random.seed(fabric.global_rank)
        loader, seen = DataLoader(kind(20), 4, num_workers=workers, persistent_workers=bool(workers)), {}
        quiet(devices=2, shard_iterables=True).fit(recording(seen), loader)
        return seen

    first, second = on_ranks(run)
    assert [sorted(first[epoch] + second[epoch]) for epoch in (0, 1)] == [list(range(20))] * 2
    assert first[0] != first[1]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_shared_stream_resumes_exactly(workers):
    def fit(ckpt_path=None, **flags):
        model = recording({})
        loader = DataLoader(Shuffled(20), 3, num_workers=workers)
        quiet(shard_iterables=True, **flags).fit(model, loader, ckpt_path=ckpt_path)
        return model

    unbroken = fit(callbacks=[SaveAfter(2)])
    torch.manual_seed(5)
    assert_same_weights(fit("saved.ckpt"), unbroken)
