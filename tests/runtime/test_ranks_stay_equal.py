"""Programs in which DDP's ranks would drift apart, or all read the same data, unless the runtime steps in."""

import warnings

import pytest
import torch
import torch.distributed as dist
from small import Small, loader, quiet
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from fulmen.data.samplers import distribute
from fulmen.strategies import DDPStrategy

LENGTHS = [5, 9, 2, 7, 3, 8, 1, 6]


class Compared(Small):
    def on_train_batch_end(self, *_):
        both = [None, None]
        dist.all_gather_object(both, [it.tolist() for it in self.parameters()])
        assert both[0] == both[1]


class Thawing(Compared):
    def setup(self, stage):
        self.net[0].requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.net[0].requires_grad_(self.global_step >= 2)


class Manual(Compared):
    def __init__(self, bare=False):
        super().__init__()
        self.automatic_optimization, self.bare = False, bare

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.loss(batch).backward() if self.bare else self.manual_backward(self.loss(batch))
        self.optimizers().step()


class ManualThawingInStep(Manual):
    def setup(self, stage):
        self.net[0].requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.net[0].requires_grad_(True)
        super().training_step(batch, batch_idx)
        self.net[0].requires_grad_(False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "static_graph", "flags"),
    [
        (Thawing, False, {}),
        (ManualThawingInStep, False, {}),
        (lambda: Manual(bare=True), False, {}),
        (Manual, True, {}),
        (Small, True, {"accumulate_grad_batches": 2}),
    ],
)
def test_the_ranks_keep_equal_weights(make, static_graph, flags):
    model, strategy = make(), DDPStrategy(start_method="fork", static_graph=static_graph)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quiet(devices=2, strategy=strategy, **flags).fit(model, loader(16))
    assert not torch.equal(model.net[0].weight, Small().net[0].weight)


@pytest.mark.slow
def test_fabric_averages_what_is_thawed_after_setup(on_ranks):
    def train(fabric):
        net = Small().net
        net[0].requires_grad_(False)
        model = fabric.setup(net)
        for thawed in (False, True):
            net[0].requires_grad_(thawed)
            fabric.backward(model(torch.full((1, 3), 1.0 + fabric.global_rank)).sum())
        return net[0].weight.grad.tolist()

    first, second = on_ranks(train)
    assert first == second


class Buckets(BatchSampler):
    def __init__(self, sampler, batch_size, lengths):
        super().__init__(sampler, batch_size, False)
        self.batches = list(BatchSampler(sorted(sampler, key=lengths.__getitem__), batch_size, False))

    def __iter__(self):
        return iter(self.batches)


class Cached(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batches = list(super().__iter__())

    def __iter__(self):
        return iter(self.batches)


class EvenOnly(SequentialSampler):
    def __iter__(self):
        return iter(range(0, 8, 2))

    def __len__(self):
        return 4


def read_by_ranks(data, mode):
    seen = []
    for rank in (0, 1):
        share = distribute(data, {"num_replicas": 2, "rank": rank}, mode)
        torch.manual_seed(0)
        seen += [index for batch in share for index in batch.tolist()]
    return sorted(seen)


@pytest.mark.parametrize("mode", ["train", "evaluate"])
def test_the_ranks_together_read_what_one_process_would(mode):
    samples = range(8)
    buckets = Buckets(SequentialSampler(samples), 2, LENGTHS)
    for data in (
        DataLoader(samples, batch_sampler=buckets),
        Cached(samples, 2),
        Cached(samples, batch_sampler=buckets),
    ):
        assert read_by_ranks(data, mode) == list(samples)
    assert read_by_ranks(DataLoader(samples, 2, sampler=EvenOnly(samples)), mode) == [0, 2, 4, 6]
    assert len(set(read_by_ranks(DataLoader(samples, 2, sampler=RandomSampler(samples, num_samples=4)), mode))) == 4


def test_a_loader_that_cannot_be_built_again_is_refused():
    class Forgetful(Cached):
        def __init__(self, path, **options):
            super().__init__(range(8), **options)

    with pytest.raises(TypeError, match=r"Forgetful.*path"):
        read_by_ranks(Forgetful("here"), "train")
