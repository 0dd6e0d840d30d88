"""State that is in no `state_dict`, and data that a program puts in its place by itself."""

import random
import warnings

import numpy as np
import pytest
import torch
import torchmetrics
from jobs import QUIET, Model, loader, weights
from torch.utils.data import DataLoader, IterableDataset, Sampler, Subset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics.wrappers import MinMaxMetric

import fulmen as L
from fulmen.callbacks import ModelCheckpoint


def train(model, data, path=None, validation=None, every=3, **flags):
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=every)
    trainer = L.Trainer(**{"max_epochs": 2, "logger": False, "callbacks": [saver], **QUIET, **flags})
    trainer.fit(model, data, validation, ckpt_path=path)
    return model


def both(model, data, steps=(3,), **flags):
    """The module of an unbroken run, and one for each checkpoint that is resumed, twice over for the later ones."""
    L.seed_everything(0)
    whole = train(model(), data(), **flags)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not bit for bit")
        return whole, [train(model(), data(), f"saved/step={step}.ckpt", **flags) for step in steps]


class Seeing(Model):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen += batch[:, 0].tolist()
        return super().training_step(batch.float(), batch_idx)


def test_weights_in_float64_are_not_rounded():
    whole, (resumed,) = both(Model, loader, precision="64-true")
    assert weights(resumed) == weights(whole)


class Counting(Model):
    def __init__(self, warmth=1.0):
        super().__init__()
        self.steps, self.warmth, self.best, self.mean = 0, warmth, None, torch.zeros(())
        self.noise, self.numpy_noise = torch.Generator(), np.random.default_rng(0)

    def training_step(self, batch, batch_idx):
        self.steps, self.warmth, self.net[1].p = self.steps + 1, self.warmth * 0.9, self.net[1].p * 0.9
        self.hparams.lr *= 0.9
        noise = torch.rand((), generator=self.noise) + self.numpy_noise.random() + self.mean + self.hparams.lr
        loss = super().training_step(batch + noise, batch_idx) * self.warmth * self.steps + (self.best or 0)
        self.best, self.mean = min(self.best or 9, loss.item()), (self.mean + loss.detach()) / 2
        return loss

    def validation_step(self, batch, batch_idx):
        self.steps += 1


def test_numbers_and_generators_that_the_fit_changed_come_back():
    whole, resumed = both(Counting, loader, (3, 6), validation=DataLoader(torch.ones(3)))
    assert [(weights(it), it.steps) for it in resumed] == [(weights(whole), whole.steps)] * 2


def test_a_number_that_the_user_has_changed_stays_theirs():
    train(Counting(), loader())
    assert train(Counting(warmth=5.0), loader(), "saved/step=6.ckpt").warmth == pytest.approx(5 * 0.9**2)


def test_the_size_of_a_cache_does_not_come_back_without_the_cache():
    class Table(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.table = 0, None

        def forward(self, batch):
            if len(batch) > self.rows:
                self.rows, self.table = len(batch), torch.arange(len(batch))[:, None] / 9
            return batch + self.table

    def model():
        built = Model()
        built.net.insert(0, Table())
        return built

    whole, (resumed,) = both(model, loader)
    assert weights(resumed) == weights(whole)


def test_wrappers_of_metric_objects_go_on():
    class Measuring(Model):
        def __init__(self):
            super().__init__()
            self.mean, self.running = torchmetrics.MeanMetric(), torchmetrics.RunningMean(3)
            self.rest, self.span = 1 - self.mean, MinMaxMetric(torchmetrics.MeanMetric())

        def training_step(self, batch, batch_idx):
            for metric in (self.mean, self.running, self.span):
                metric.update(batch.mean())
            self.values = [self.rest.metric_b.compute(), self.running.compute(), *self.span.compute().values()]
            return super().training_step(batch, batch_idx)

    whole, (resumed,) = both(Measuring, loader, (7,), every=7)
    assert resumed.values == whole.values


class Shuffled(IterableDataset):
    """Floats through a buffer, by a global generator from which the model draws too."""

    def __init__(self, pick):
        self.pick = pick

    def __iter__(self):
        buffer = []
        for row in torch.arange(40.0):
            buffer.append(row.repeat(3))
            if len(buffer) == 10:
                yield buffer.pop(self.pick(10))
        yield from buffer


@pytest.mark.parametrize("pick", [lambda n: int(torch.randint(n, ())), random.randrange], ids=["torch", "python"])
def test_a_stream_that_shares_a_generator_with_the_model(pick):
    class Drawing(Seeing):
        def on_train_batch_start(self, batch, batch_idx):
            random.random()

    whole, resumed = both(Drawing, lambda: DataLoader(Shuffled(pick), 4), (3, 6, 12))
    assert [weights(it) for it in resumed] == [weights(whole)] * 3


def test_a_stream_that_outruns_the_notes_of_its_draws_is_named(monkeypatch):
    monkeypatch.setattr("fulmen.data.draws._MOST_NOTES", 2)
    with pytest.raises(UserWarning, match="gave other data"):
        both(Seeing, lambda: DataLoader(Shuffled(lambda n: int(torch.randint(n, ()))), 4), (6,))


def test_a_large_state_of_a_stream_is_taken_now_and_then_and_still_resumes_exactly():
    class Pool(IterableDataset):
        asked = 0

        def __init__(self):
            self.pool = [torch.full((3,), row / 50) for row in range(50)]

        def __iter__(self):
            while True:
                self.pool.append(self.pool.pop(torch.randint(50, ())) * 0.9)
                yield self.pool[-1]

        def state_dict(self):
            Pool.asked += 1
            return {"pool": self.pool}

        def load_state_dict(self, state):
            self.pool = state["pool"]

    data = lambda: StatefulDataLoader(Pool(), 2)  # noqa: E731
    whole, resumed = both(Model, data, (11, 22), every=11, max_steps=30)
    assert [weights(it) for it in resumed] == [weights(whole)] * 2
    assert Pool.asked < 30  # for 57 steps


ROWS = torch.arange(10.0)[:, None].repeat(1, 3)


class From(IterableDataset):
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        yield from ROWS[self.start :]


class Indices(Sampler):
    def __init__(self, start):
        self.start = start

    def __len__(self):
        return 10 - self.start

    def __iter__(self):
        return iter(range(self.start, 10))


PLACED = {
    "stream": lambda start: DataLoader(From(start)),
    "sampler": lambda start: DataLoader(ROWS, sampler=Indices(start)),
    "subset": lambda start: DataLoader(Subset(ROWS, range(start, 10))),
}


@pytest.mark.filterwarnings("ignore:.*not bit for bit")
@pytest.mark.parametrize("placed", PLACED.values(), ids=PLACED)
@pytest.mark.parametrize("by", ["its state", "the step"])
def test_data_that_a_program_puts_in_its_place_is_not_skipped_again(placed, by):
    class ByState(L.LightningDataModule):
        start = 0

        def state_dict(self):
            return {"start": len(self.trainer.lightning_module.seen) + self.start}

        def load_state_dict(self, state):
            self.start = state["start"]

        def train_dataloader(self):
            return placed(self.start)

    class ByStep(L.LightningDataModule):
        def train_dataloader(self):
            return placed(self.trainer.global_step)

    data = ByState if by == "its state" else ByStep
    train(Seeing(), data(), max_epochs=1, max_steps=3)
    assert train(Seeing(), data(), "saved/step=3.ckpt", max_epochs=1, max_steps=6).seen == [3, 4, 5]
    assert train(Seeing(), data(), "saved/step=6.ckpt", max_epochs=1).seen == [6, 7, 8, 9]


def test_noise_that_cannot_be_repeated_is_not_taken_for_a_move():
    class Noisy(IterableDataset):
        def __iter__(self):
            yield from ROWS + torch.tensor(np.random.default_rng().random((10, 3)) / 9, dtype=torch.float32)

    _, (resumed,) = both(Seeing, lambda: DataLoader(Noisy()), max_epochs=1)
    assert list(map(int, resumed.seen)) == list(range(3, 10))
