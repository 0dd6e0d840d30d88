"""What a DataLoader's workers note in shared memory, so that a resumed run can put new workers in their place.

The main process reads it only when a checkpoint is saved.
"""

import pickle
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from fulmen._torch.private import before_each_pass
from fulmen.data.own_state import Watch, digest, generators_in
from fulmen.utilities.seed import generator_state, rng_state, set_generator_state, set_rng_state

_GLOBAL_BYTES, _GENERATOR_BYTES = 20 * 1024, 6 * 1024  # of a slot: for the global generators, and for each other one
_ROUNDS_BEHIND = 6  # how far a position can be behind the last batch that the loop has fetched
_REPORT_SECONDS = 10


class WorkerStates:
    """Each worker's random state as its pass began, and before each of its latest batches.

    Workers take batches in turn. A round is one batch from each of them.
    """

    def __init__(self, loader: DataLoader, notes_batches: bool) -> None:
        self.notes_batches, self.count = notes_batches, loader.num_workers
        self.rounds_kept = (loader.prefetch_factor or 0) + _ROUNDS_BEHIND if notes_batches else 0
        size = _GLOBAL_BYTES + _GENERATOR_BYTES * len(generators_in(loader.dataset, loader.collate_fn))
        shape = self.count, 1 + self.rounds_kept  # slot 0 is for the start of the pass
        self.slots = torch.zeros(*shape, size, dtype=torch.uint8).share_memory_()
        self.headers = torch.zeros(*shape, 3, dtype=torch.int64).share_memory_()  # pass, round, bytes used
        self.passes = 0
        self._resume: tuple[int, int, list[dict[str, Any]] | None] = 0, 0, None

    def resume_at(self, pass_number: int, round_number: int, states: list[dict[str, Any]] | None) -> None:
        """Before the workers start: have them begin that pass in that round, and in these random states."""
        self._resume = pass_number, round_number, states

    def at_pass_start(self) -> list[dict[str, Any]] | None:
        """Each worker's state, or None if one has not reported. Persistent workers are seeded only once."""
        deadline = time.monotonic() + _REPORT_SECONDS
        while self.headers[:, 0, 0].min() < self.passes and time.monotonic() < deadline:
            time.sleep(0.005)
        notes = self._read(0, self.passes, 0)
        return notes and [note["random"] for note in notes]

    def of_round(self, pass_number: int, round_number: int) -> list[dict[str, Any]] | None:
        """Each worker's note on its batch of a round that the loop has received, if those are still kept."""
        if not self.notes_batches or round_number < 0:
            return None
        return self._read(1 + round_number % self.rounds_kept, pass_number, round_number)

    def _read(self, slot: int, pass_number: int, round_number: int) -> list[dict[str, Any]] | None:
        headers = self.headers[:, slot].tolist()
        data = [self.slots[worker, slot, : header[2]].numpy().tobytes() for worker, header in enumerate(headers)]
        is_stable = headers == self.headers[:, slot].tolist()
        if not is_stable or not all(it[:2] == [pass_number, round_number] and it[2] for it in headers):
            return None
        return [_with_tensors(pickle.loads(it)) for it in data]

    def begin_noting(self, worker: int, collate_fn: Any) -> None:
        """In a worker, before it loads anything."""
        before_each_pass(_Notes(self, worker, collate_fn).begin_pass)


class _Notes:
    """One worker's side of `WorkerStates`."""

    def __init__(self, states: WorkerStates, worker: int, collate_fn: Any) -> None:
        self.states, self.worker = states, worker
        self.slots, self.headers = states.slots[worker].numpy(), states.headers[worker].numpy()
        self.owners = getattr(get_worker_info(), "dataset", None), collate_fn
        self.generators = generators_in(*self.owners)
        self.passes = self.round = 0
        self.watch: Watch | None = None
        self.random: dict[str, Any] = {}
        self.draws = self.has_own_state = False

    def begin_pass(self, fetch: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
        """Given the function that loads a map-style batch, return the one to use in its place."""
        self.passes += 1
        pass_number, round_number, states = self.states._resume
        self.round = round_number if self.passes == pass_number else 0
        if self.passes == pass_number and states is not None:
            set_rng_state(states[self.worker])
            for path, state in states[self.worker].get("owned", {}).items():
                if path in self.generators:
                    set_generator_state(self.generators[path], state)
        self.random = self._random_state()
        self._write(0, 0, {"random": self.random})
        return (lambda indices: self._load(fetch, indices)) if fetch and self.states.notes_batches else fetch

    def _load(self, fetch: Callable[[Any], Any], indices: Any) -> Any:
        number, self.round = self.round, self.round + 1
        batch = fetch(indices)
        if self.watch is None:  # the first batch may open files and the like, which a new worker does again
            self.watch = Watch(*self.owners)
            self.has_own_state = generators_in(*self.owners).keys() != self.generators.keys()
        self.has_own_state = self.has_own_state or self.watch.has_changed()
        before, self.random = self.random, self._random_state()
        self.draws = self.draws or before != self.random
        note = {"random": before, "digest": digest(batch), "draws": self.draws, "has_own_state": self.has_own_state}
        self._write(1 + number % self.states.rounds_kept, number, note)
        return batch

    def _random_state(self) -> dict[str, Any]:
        """With bytes in place of tensors, which are slow to pickle and to compare."""

        def plain(states: dict[str, Any]) -> dict[str, Any]:
            return {key: bytearray(it.numpy()) if type(it) is torch.Tensor else it for key, it in states.items()}

        owned = {path: generator_state(generator) for path, generator in self.generators.items()}
        return {**plain(rng_state(devices=False)), "owned": plain(owned)}

    def _write(self, slot: int, round_number: int, note: dict[str, Any]) -> None:
        data = pickle.dumps(note)
        size = len(data) if len(data) <= self.slots.shape[1] else 0
        self.headers[slot, 2] = 0
        self.slots[slot].data[:size] = data[:size]
        self.headers[slot] = self.passes, round_number, size


def _with_tensors(value: Any) -> Any:
    if type(value) is dict:
        return {key: _with_tensors(item) for key, item in value.items()}
    return torch.frombuffer(value, dtype=torch.uint8).clone() if type(value) is bytearray else value
