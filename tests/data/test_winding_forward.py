"""A pass over a loader is taken up again exactly, without loading what came before, or says why not."""

import itertools
import multiprocessing
import random
import subprocess

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from fulmen.data.stream import Stream
from fulmen.data.worker_signals import workers_shielded
from fulmen.storage import serialization
from fulmen.utilities.seed import rng_state, seed_everything, set_rng_state

LOADS = multiprocessing.Value("i")
CALLS = itertools.count()


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __call__(self):
        return self.rng.random()


class Augmented(Dataset):
    def __init__(self, size=400):
        self.size, self.transforms, self.handle = size, [Jitter()], None

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        with LOADS.get_lock():
            LOADS.value += 1
        self.handle = self.handle or object()  # as a file that each worker opens on first use
        return index, torch.rand(()).item() + np.random.rand() + random.random() + self.transforms[0]() + self.more()

    def more(self):
        return 0


class Counting(Augmented):
    calls = 0

    def more(self):
        self.calls += 1
        return self.calls % 150 == 0  # too rare to show in the last few batches


class Hiding(Augmented):
    def more(self):
        return next(CALLS)


class Unseeded(Augmented):
    def more(self):
        return np.random.default_rng().random()


class Urn(Sampler):
    rng = random

    def __iter__(self):
        left = list(range(400))
        while left:
            yield left.pop(self.rng.randrange(len(left)))


def rest_of(stream):
    return [torch.stack([torch.as_tensor(it) for it in batch]).tolist() for batch in stream]


def stopped_and_resumed(make, batches, passes=1, remake=None, step=lambda: None):
    """The batches after a stop: of the stream that went on, and of a new one. Also that stream, and its loads."""
    seed_everything(0, verbose=False)
    first = Stream(make())
    for _ in range(passes - 1):
        list(first.start())
    for _ in itertools.islice(first.start(), batches):
        step()
    serialization.save(first.complete(first.mark()), "position.ckpt")
    state = rng_state()
    expected = rest_of(first) + rest_of(first.start())
    seed_everything(1, verbose=False)
    second, LOADS.value = Stream((remake or make)()), 0
    second.seek(second.for_this_rank([serialization.load("position.ckpt")], 0, 1))
    loads = LOADS.value
    set_rng_state(state)
    return expected, rest_of(second) + rest_of(second.start()), second, loads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "passes", "batches"),
    [
        ({"num_workers": 0}, 2, 91),
        ({"num_workers": 2}, 1, 91),
        ({"num_workers": 2}, 2, 100),
        ({"num_workers": 3, "prefetch_factor": 1}, 1, 2),
        ({"num_workers": 2, "batch_size": None}, 1, 391),
        ({"num_workers": 2, "persistent_workers": True}, 1, 90),
        ({"num_workers": 3, "persistent_workers": True}, 3, 92),
    ],
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_late_position_is_reached_by_loading_a_few_batches(options, passes, batches):
    expected, resumed, stream, loads = stopped_and_resumed(
        lambda: DataLoader(Augmented(), shuffle=True, **{"batch_size": 4, **options}), batches, passes
    )
    assert (resumed, stream.inexact) == (expected, [])
    assert loads <= 4 * 6 * options["num_workers"]


@pytest.mark.slow
@pytest.mark.parametrize("dataset", [Counting, Hiding])
def test_a_data_set_with_state_of_its_own_is_replayed(dataset):
    expected, resumed, stream, _ = stopped_and_resumed(lambda: DataLoader(dataset(), 4, num_workers=2), 61)
    assert (resumed, stream.inexact) == (expected, [])


@pytest.mark.slow
def test_augmentation_that_does_not_repeat_is_reported():
    *_, stream, _ = stopped_and_resumed(lambda: DataLoader(Unseeded(), 4, num_workers=1), 9)
    assert "other data than before" in stream.inexact[0]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_sampler_that_shares_a_generator_with_the_model_is_reported(workers):
    make = lambda: DataLoader(Augmented(), 4, sampler=Urn(), num_workers=workers)  # noqa: E731
    *_, stream, _ = stopped_and_resumed(make, 9, step=random.random)
    assert "sampler draws" in stream.inexact[0]

    def as_advised():
        loader = make()
        loader.sampler.rng = random.Random(0)
        return loader

    expected, resumed, stream, _ = stopped_and_resumed(as_advised, 9, step=random.random)
    assert (resumed, stream.inexact) == (expected, [])


def test_a_sampler_that_has_the_generator_to_itself_is_exact():
    make = lambda: DataLoader([(index, index) for index in range(400)], 4, sampler=Urn())  # noqa: E731
    expected, resumed, stream, _ = stopped_and_resumed(make, 9)
    assert (resumed, stream.inexact) == (expected, [])


def test_another_batch_size_gives_each_unseen_sample_once():
    expected, resumed, stream, _ = stopped_and_resumed(
        lambda: DataLoader(Augmented(), 4, shuffle=True), 9, remake=lambda: DataLoader(Augmented(), 3, shuffle=True)
    )
    before, after = ([index for batch in it for index in batch[0]][:-400] for it in (expected, resumed))
    assert (after, stream.inexact) == (before, ["the batch size has changed from 4 to 3"])


def test_another_data_set_is_named():
    *_, stream, _ = stopped_and_resumed(
        lambda: DataLoader(Augmented(), 4), 9, remake=lambda: DataLoader(Augmented(99), 4)
    )
    assert "size of the data set has changed from 400 to 99" in stream.inexact[0]


def test_a_loaders_own_state_has_the_last_word():
    class Cursor:
        """Loading its state sets how many batches to pass over, and the next pass counts up to there again."""

        def __init__(self):
            self.served = self.to_skip = 0

        def __iter__(self):
            while self.served < 10:
                self.served += 1
                if self.to_skip:
                    self.to_skip -= 1
                else:
                    yield (self.served,)
            self.served = 0

        def state_dict(self):
            return {"served": self.served}

        def load_state_dict(self, state):
            self.served, self.to_skip = 0, state["served"]

    expected, resumed, *_ = stopped_and_resumed(Cursor, 4)
    assert resumed == expected


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_program_that_a_worker_starts_obeys_signals(context):
    with workers_shielded([]):
        loader = DataLoader([0], num_workers=1, collate_fn=terminate_a_program, multiprocessing_context=context)
        assert list(Stream(loader).start()) == [-15]


def terminate_a_program(_):
    with subprocess.Popen(["sleep", "20"]) as program:
        program.terminate()
    return program.returncode
