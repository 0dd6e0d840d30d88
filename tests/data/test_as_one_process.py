"""Many processes train on what one would."""

import itertools

import pytest
import torch
from small import Small, fitted, loader, module, quiet
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

from fulmen.callbacks import BasePredictionWriter, ModelCheckpoint
from fulmen.utilities import MisconfigurationException


class Reader(Small):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append((batch["small"] if isinstance(batch, dict) else batch).tolist())
        return self(torch.ones(3)).sum()

    def test_step(self, batch, batch_idx):
        self.training_step(batch, batch_idx)
        self.log("rows", float(len(batch)), reduce_fx="sum")

    def predict_step(self, batch, batch_idx):
        return batch


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def trained_on(data, **flags):
    fitted(model := Reader(), data, **{"max_epochs": 1, **flags})
    return model.seen


def flat(nested):
    return list(itertools.chain(*nested))


def test_ranks_that_drew_different_splits_are_stopped(on_ranks):
    def run(fabric):
        rows = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))
        torch.manual_seed(fabric.global_rank)
        chosen, names = torch.randperm(100)[:80], [f"{index}.png" for index in torch.randperm(100)]
        for data in (
            DataLoader(random_split(range(100), [80, 20])[0]),
            DataLoader(TensorDataset(rows[chosen])),
            DataLoader(names),
            DataLoader(range(100), sampler=SubsetRandomSampler(chosen.tolist())),
        ):
            with pytest.raises(MisconfigurationException, match="different splits"):
                trained_on(data, devices=2)
            with pytest.raises(MisconfigurationException, match="different splits"):
                fabric.setup_dataloaders(data)
        made_up = TensorDataset(torch.randn(40, 3), torch.randint(2, (40, 1)).float())
        assert fitted(Small(), DataLoader(made_up, 10), devices=2).global_step == 4

    on_ranks(run)


def test_samplers_draw_alike_keep_their_order_and_shuffle_each_cycle(on_ranks):
    def run(fabric):
        torch.manual_seed(fabric.global_rank)
        drawn = trained_on(DataLoader(range(40), 4, sampler=SubsetRandomSampler(range(24))), devices=2)
        ordered = trained_on(DataLoader(range(8), 2, sampler=range(7, -1, -1)), devices=2)
        cycled = trained_on({"large": DataLoader(range(32), 4), "small": DataLoader(range(8), 4, True)}, devices=2)
        return flat(drawn), flat(ordered), cycled

    (drawn, ordered, cycled), (others, _, other_cycles) = on_ranks(run)
    assert sorted(drawn + others) == list(range(24)) and ordered == [7, 5, 3, 1]
    assert len(set(map(tuple, cycled))) == 4
    assert all(sorted(mine + theirs) == list(range(8)) for mine, theirs in zip(cycled, other_cycles, strict=True))


def test_a_loader_that_keeps_one_endless_iterator_is_shared_out(on_ranks):
    class Endless:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            return itertools.chain.from_iterable(itertools.repeat(self.sampler))

    class Warm(DataLoader):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            vars(self)["batch_sampler"] = Endless(self.batch_sampler)
            self.batches = super().__iter__()

        def __len__(self):
            return len(self.batch_sampler.sampler)

        def __iter__(self):
            return itertools.islice(self.batches, len(self))

    assert sorted(flat(on_ranks(lambda _: flat(trained_on(Warm(range(8), 2), devices=2))))) == list(range(8))


def test_a_stream_that_ranks_repeat_is_refused_or_shared_out(on_ranks):
    def run(fabric):
        data, collector = DataLoader(Stream(range(14)), 2), Reader()
        with pytest.raises(MisconfigurationException, match=r"Every process reads.*shard_iterables"):
            trained_on(data, devices=2)
        with pytest.raises(MisconfigurationException, match="Every process reads"):
            list(fabric.setup_dataloaders(data))
        collector.on_test_epoch_end = lambda: None
        with pytest.raises(MisconfigurationException, match="Every process reads"):
            quiet(devices=2).test(collector, data)
        assert len(trained_on(data, devices=2, shard_iterables=False)) == 7
        assert len(trained_on(DataLoader(Stream(range(5 + fabric.global_rank))), devices=2)) == 6
        assert len(trained_on(DataLoader(Stream([1] * 30)), devices=2)) == 30
        assert quiet(devices=2).test(Reader(), data, verbose=False) == [{"rows": 14}]
        assert torch.cat(quiet(devices=2).predict(Reader(), data, gather=True)).tolist() == list(range(14))

    on_ranks(run)


def test_a_stream_that_workers_repeat_is_refused_or_read_once():
    data = DataLoader(Stream(range(14)), 2, num_workers=2)
    with pytest.raises(MisconfigurationException, match="Every loader worker reads"):
        trained_on(data)
    assert torch.cat(quiet().predict(Reader(), data)).tolist() == list(range(14))


@pytest.mark.parametrize("kind", [list, Stream])
def test_an_uneven_epoch_resumes_exactly_after_a_rank_has_run_out(on_ranks, kind):
    def run(fabric):
        def fit(ckpt_path=None):
            model, saver = Small(), ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
            model.net[1] = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout())
            trainer = quiet(devices=2, use_distributed_sampler=False, callbacks=[] if ckpt_path else [saver])
            trainer.fit(
                model, DataLoader(kind(list(loader(4 + 6 * fabric.global_rank).dataset)), 2), ckpt_path=ckpt_path
            )
            assert trainer.global_step == 10
            return model.state_dict()

        unbroken = fit()
        for step in (2, 3):
            torch.testing.assert_close(fit(f"saved/step={step}.ckpt"), unbroken, rtol=0, atol=0)

    on_ranks(run)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (lambda: loader(3, 4, drop_last=True), "drop_last"),
        (lambda: DataLoader(Stream([])), "no batch for epoch 0"),
        (lambda: iter(loader()), "read only once"),
        (lambda: {"large": DataLoader(range(4)), "small": iter(DataLoader(range(2)))}, "to be cycled"),
    ],
)
def test_an_empty_loader_does_not_end_a_fit_as_if_it_had_trained(data, words):
    with pytest.raises((MisconfigurationException, RuntimeError), match=words):
        fitted(module(training_step=lambda self, *_: self(torch.ones(3)).sum()), data())


def test_a_writer_gets_the_gathered_predictions(on_ranks):
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.got = torch.cat(predictions).tolist(), batch_indices

    def run(fabric):
        quiet(devices=2, callbacks=[writer := Writer("epoch")]).predict(Reader(), DataLoader(range(5), 2), gather=True)
        return writer.got

    assert on_ranks(run) == [([0, 1, 2, 3, 4], [[[0, 1], [2, 3], [4]]])] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": SubsetRandomSampler(range(40)), "batch_size": 4},
        {"sampler": WeightedRandomSampler([1] * 50, 50, generator=torch.Generator()), "batch_size": 4},
        {"batch_sampler": torch.utils.data.BatchSampler(SubsetRandomSampler(range(40)), 4, False)},
    ],
)
def test_overfitting_repeats_the_batches_of_any_sampler(options):
    seen = trained_on(DataLoader(range(50), **options), overfit_batches=2, max_epochs=3)
    assert seen == seen[:2] * 3


def test_fabric_pads_training_and_not_evaluation(on_ranks):
    def run(fabric):
        model, results = fabric.setup(torch.nn.Linear(1, 1)), []
        for size in (1, 2, 4):
            data = fabric.setup_dataloaders(DataLoader(range(5), size))
            assert len(flat(data)) == 3
            with torch.no_grad():
                results.append(sorted(flat(fabric.gather_objects(flat(it.tolist() for it in data)))))
                assert len([fabric.barrier() for _ in data]) == len(data)
        return results, model.training

    assert on_ranks(run) == [([[0, 1, 2, 3, 4]] * 3, True)] * 2


def test_fabric_stops_ranks_that_drift_but_not_those_that_average_by_themselves(on_ranks):
    def train(fabric, averages):
        model = torch.nn.Sequential(torch.nn.Linear(1, 1))
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(2):
            fabric.backward(model.module[0](torch.tensor([1.0 + fabric.global_rank])).sum())
            fabric.all_reduce([it.grad for it in model.parameters() if averages])
            optimizer.step()

    def run(fabric):
        train(fabric, averages=True)
        with pytest.raises(RuntimeError, match="were not averaged"):
            train(fabric, averages=False)

    on_ranks(run)
