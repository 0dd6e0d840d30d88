"""Passes over one loader that can be stopped and taken up again exactly.

Nothing is reseeded and no sampler is replaced: we only note the random state as a pass begins. To resume, the pass is
begun again from that state and wound forward.
"""

import copy
import zlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from fulmen._torch import has_running_workers, index_source, stop_workers, without_profiler_range
from fulmen.data.in_memory import indexed_batches
from fulmen.data.randomness import Randomness
from fulmen.data.reshard import describe_sharding, has_same_shares, remaining_batches
from fulmen.data.samplers import is_map_loader, with_attributes
from fulmen.data.workers import WorkerStates, has_persistent_workers, iterate
from fulmen.utilities.apply_func import leaves
from fulmen.utilities.rank_zero import rank_zero_only, rank_zero_warn

Position = dict[str, Any]


def begin_pass(loader: Any) -> Iterator[Any]:
    """An iterator over the loader that keeps no record, for evaluation."""
    iterator = iterate(loader)
    return indexed_batches(loader, iterator) or without_profiler_range(iterator)


def is_stateful(loader: Any) -> bool:
    """Whether the loader can save and restore its own position."""
    return callable(getattr(loader, "state_dict", None)) and callable(getattr(loader, "load_state_dict", None))


def warn_inexact(reasons: list[str]) -> None:
    """One warning for all that keeps a resumed run from matching an uninterrupted one."""
    if reasons:
        rank_zero_warn(f"This run resumes, but not bit for bit: {'; '.join(dict.fromkeys(reasons))}.")


def _fingerprint(batch: Any) -> int:
    """A checksum of a batch's labels and ids. Floats are left out, since a replay may augment them differently."""
    whole = (it for it in leaves(batch) if it.is_cpu and not it.is_floating_point() and it.element_size() > 1)
    return zlib.crc32(repr([tensor.flatten()[:64].tolist() for tensor in whole if not tensor.is_sparse]).encode())


class Stream:
    """An iterator over the current pass of a loader, which knows its position."""

    def __init__(self, loader: Any, replay: bool = True) -> None:
        self.loader, self.replay = loader, replay
        self.consumed = 0
        self.finished = False
        self.plan: list[list[Any]] | None = None  # explicit batches of indices, after the number of ranks changed
        self.inexact: list[str] = []
        self._randomness = Randomness(loader)
        self._iterator: Iterator[Any] = iter(())
        self._at_start: Position | None = None
        self._at_first_fetch: Position | None = None
        self._at_worker_start: Position | None = None
        self._workers: WorkerStates | None = None
        self._last_batch: Any = None
        self._may_be_stale = False

    def start(self) -> "Stream":
        """Begin a pass."""
        self._may_be_stale = self.consumed > 0 and not self.finished
        self.plan = None
        self._begin()
        return self

    def _begin(self) -> Iterator[Any]:
        """Returns the loader's own iterator."""
        loader = self.loader
        if self.plan is not None and loader.batch_sampler is None:
            loader = with_attributes(loader, sampler=[indices[0] for indices in self.plan], persistent_workers=False)
        elif self.plan is not None:
            loader = with_attributes(loader, batch_sampler=self.plan, persistent_workers=False)
        self._at_start, self._at_first_fetch = self._randomness.snapshot(), None
        self.consumed, self.finished, self._last_batch = 0, False, None
        if has_persistent_workers(loader) and not has_running_workers(loader):
            self._workers, self._at_worker_start = WorkerStates(loader.num_workers), self._at_start
        iterator = self._iterate(loader)
        self._iterator = indexed_batches(loader, iterator) or without_profiler_range(iterator)
        return iterator

    def _iterate(self, loader: Any) -> Iterator[Any]:
        workers = self._workers if loader is self.loader else None
        if workers is not None:
            workers.passes += 1
        return iterate(loader, workers)

    def branch(self) -> "Stream":
        """A stream at the same position, whose next pass leaves this one's running."""
        twin = Stream.__new__(Stream)
        vars(twin).update(vars(self))
        return twin

    def release(self) -> None:
        """Let go of an abandoned pass, and so of its workers. The position stays."""
        self._iterator = iter(())

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Any:
        if self._at_first_fetch is None:  # without workers, this is when a sampler shuffles
            self._at_first_fetch = self._randomness.snapshot()
        try:
            batch = self._last_batch = next(self._iterator)
        except StopIteration:
            self.finished = True
            if self.consumed or not self._may_be_stale:
                raise
            # We left the last pass at its length, before a loader that rewinds itself at the end could do so.
            return next(self.start())
        self.consumed += 1
        return batch

    def mark(self) -> Position:
        """The position between two batches, cheaply. `complete` turns it into one that can be stored."""
        position = {
            "consumed": self.consumed,
            "finished": self.finished,
            "may_be_stale": self._may_be_stale,
            "plan": self.plan,
            "at_start": self._at_start,
            "at_first_fetch": self._at_first_fetch,
            "owned": self._randomness.owned(),
            "last_batch": self._last_batch,
        }
        if self._at_start is not None and is_stateful(self.loader):
            position["own"] = copy.deepcopy(self.loader.state_dict())
        return position

    def complete(self, mark: Position) -> Position:
        position = {key: value for key, value in mark.items() if key != "last_batch"}
        position["fingerprint"] = None if mark["last_batch"] is None else _fingerprint(mark["last_batch"])
        position["sharding"] = describe_sharding(self.loader)
        if self._workers is not None and self.plan is None:
            position.update(
                passes=self._workers.passes, at_worker_start=self._at_worker_start, workers=self._workers.read()
            )
        return position

    def seek(self, position: Position, within_pass: bool = True) -> None:
        """Return to a position. Leaves the global generators in no particular state."""
        self._iterator, self.plan = iter(()), position["plan"]
        if "own" in position and is_stateful(self.loader):
            self._randomness.restore(position["at_start"])
            self.loader.load_state_dict(position["own"])
            self._begin()
        elif position["at_start"] is not None and (within_pass or ("workers" in position and self.replay)):
            self._wind_forward(position)
        self._at_start, self._at_first_fetch = position["at_start"], position["at_first_fetch"]
        self.consumed, self.finished = position["consumed"], position["finished"]
        self._may_be_stale = position["may_be_stale"]
        self._randomness.restore_owned(position["owned"])

    def _wind_forward(self, position: Position) -> None:
        loader = self.loader
        if not getattr(loader, "in_order", True) and loader.num_workers > 1:
            self.inexact.append("with in_order=False, the order of the batches depends on timing")
        if has_persistent_workers(loader) and self.plan is None:
            self._restart_workers(position)
        self._randomness.restore(position["at_start"])
        iterator = self._begin()
        if position["at_first_fetch"] is not None:
            self._randomness.restore(position["at_first_fetch"])
        stock = is_map_loader(loader) and type(loader).__iter__ is DataLoader.__iter__
        if stock and not loader.num_workers and (next_indices := index_source(iterator)):
            indices = iter(next_indices, None)
            for _ in range(position["consumed"]):
                next(indices, None)
        elif self.replay:
            self._replay(position)
        elif position["consumed"]:
            self.inexact.append("replay is off, so the loader starts from its first batch")

    def _restart_workers(self, position: Position) -> None:
        stop_workers(self.loader)
        if position.get("passes") == 1:
            return
        if position.get("workers") is None or len(position["workers"]) != self.loader.num_workers:
            self.inexact.append("the random state of the persistent workers is not known")
            return
        self._at_worker_start = position["at_worker_start"]
        self._randomness.restore(position["at_worker_start"])
        self._workers = WorkerStates(self.loader.num_workers)
        self._workers.to_restore = position["workers"]
        self._iterate(self.loader)

    def _replay(self, position: Position) -> None:
        from tqdm import tqdm

        hidden = rank_zero_only.rank != 0
        batch = None
        for _ in tqdm(range(position["consumed"]), "Replaying data", delay=1, mininterval=1, disable=hidden):
            batch = next(self._iterator, None)
        if position["fingerprint"] not in (None, _fingerprint(batch)):
            self.inexact.append("replaying the loader gave other data than before (give it a `state_dict`)")

    def for_this_rank(self, positions: list[Position], rank: int, world: int, within_pass: bool = True) -> Position:
        """This rank's position, given those of all the ranks that saved."""
        if has_same_shares(self.loader, positions, world):
            return positions[rank]
        self.inexact.append(f"the data of {len(positions)} processes is shared out anew among {world}")
        position = {key: value for key, value in positions[rank % len(positions)].items() if key != "workers"}
        plan = remaining_batches(self.loader, positions, rank, world) if within_pass else None
        if plan is not None:
            position.update(plan=plan, consumed=0, fingerprint=None, owned={})
        elif within_pass and position["consumed"]:
            self.inexact.append("this loader cannot be shared out anew, so samples may be skipped or repeated")
        return position

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": iter(()), "_workers": None, "_last_batch": None}


def carried_over(old: list[Stream], new: list[Stream]) -> list[Stream]:
    """After a reload: go on with the streams whose loader is the same, and stop the workers of the others."""
    left = {id(stream.loader): stream for stream in old}
    streams = [left.pop(id(stream.loader), stream) for stream in new]
    for stream in left.values():
        stop_workers(stream.loader)
    return streams
