"""The batches that a loop consumes: combined, limited, looked ahead of where need be, and resumable."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

from torch.utils.data import DataLoader, default_collate

from fulmen.data.combined import CombinedLoader, CombinedPass
from fulmen.data.samplers import epoch_samplers, planned_samples
from fulmen.data.stream import Stream, begin_pass, is_stateful
from fulmen.data.waits import fetch_of_thread, fetching, note_failed_fetch
from fulmen.utilities.seed import rng_state, set_rng_state

Item = tuple[Any, int, int]  # batch, batch index, loader index


class Feed:
    """An iterator of (batch, batch index, loader index) that knows when it has given its last."""

    def __init__(self, combined: CombinedLoader, looks_ahead: bool | None = None, limit: float = math.inf) -> None:
        self.combined = combined
        self.length = self._full_length = min(combined._length(), limit)
        self.looks_ahead = self.length == math.inf if looks_ahead is None else looks_ahead
        self.copy_ahead: Any = None  # a `SideStreamCopy`, if the next batch is to be copied during a step
        self.streams: list[Stream] = []  # for the loaders whose passes are recorded
        self.fetched = 0
        self.done = False
        self._single = combined.iterables is combined.flattened[0]
        self._source: Any = iter(())
        self._pulled = 0
        self._ahead: Item | None = None

    def set_epoch(self, epoch: int) -> None:
        for loader in self.combined.flattened:
            for sampler in epoch_samplers(loader):
                sampler.set_epoch(epoch)

    def sample_counter(self) -> Callable[[], int | None] | None:
        """What tells the samples in the latest batch, where a collate function of the user's may have hidden that."""
        loader = self.combined.flattened[0]
        is_batched = self._single and isinstance(loader, DataLoader) and loader.batch_sampler is not None
        if is_batched and loader.collate_fn is not default_collate:
            return lambda: planned_samples(loader, self.fetched - 1)
        return None

    def _begin(self, index: int) -> Iterator[Any]:
        loader = self.combined.flattened[index]
        return next((stream.start() for stream in self.streams if stream.loader is loader), None) or begin_pass(loader)

    def start(self) -> None:
        """Begin a pass."""
        self.length, self.fetched, self._pulled = self._full_length, 0, 0
        with fetching():
            self._source = self._begin(0) if self._single else CombinedPass(self.combined, self._begin)
            self._prime()

    def _prime(self) -> None:
        self.done = self.fetched >= self.length
        self._ahead = None
        if self.looks_ahead:
            self._look_ahead()

    def _pull(self) -> Item:
        item = next(self._source)
        self._pulled += 1
        return (item, self._pulled - 1, 0) if self._single else item

    def _look_ahead(self) -> None:
        try:
            item = self._ahead = None if self._pulled >= self.length else self._pull()
        except StopIteration:
            item = self._ahead = None
        self.done = item is None
        if item is not None and self.copy_ahead is not None:
            self._ahead = (self.copy_ahead.begin(item[0]), *item[1:])

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Item:
        if self.done:
            raise StopIteration
        item = self._ahead
        fetch_of_thread[get_ident()] = object()  # as `fetching` does, which would take ten times as long
        try:
            if item is None:
                self.done = True  # stays so if the loader ends before its length
                item = self._pull()
                self.done = self._pulled >= self.length
            else:
                if self.copy_ahead is not None:
                    item = (item[0](), *item[1:])
                self._look_ahead()
        except BaseException as error:
            note_failed_fetch(error)
            raise
        finally:
            fetch_of_thread.pop(get_ident(), None)
        self.fetched += 1
        return item

    def close(self) -> None:
        """Let go of the iterators, and so of their workers."""
        self._source, self._ahead = iter(()), None

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_pull"}  # a profiler's
        return {**state, "_source": iter(()), "_ahead": None, "copy_ahead": None}


class ResumableFeed(Feed):
    """A feed that can say where it is, and go back there in another process.

    Batches that were fetched but whose work is not over (the look-ahead, the batch of an interrupted hook) are
    fetched again on resuming. To make those the same, a mark is taken before each fetch while `keeps_marks` is set.
    """

    _is_starting = False  # whether a `start` is under way, or has failed

    def __init__(self, combined: CombinedLoader, looks_ahead: bool | None = None, replay: bool = True) -> None:
        super().__init__(combined, looks_ahead)
        self.streams = [Stream(loader, replay) for loader in combined.flattened]
        self.keeps_marks = False
        self.inexact: list[str] = []
        self._marks: deque[dict[str, Any]] = deque(maxlen=3)
        self._redraw: deque[dict[str, Any]] = deque()
        self._seeking = False

    def _begin(self, index: int) -> Iterator[Any]:
        return self.streams[index] if self._seeking else self.streams[index].start()

    def start(self) -> None:
        self._marks.clear()
        self._is_starting = True
        super().start()
        self._is_starting = False

    def _pull(self) -> Item:
        if self._redraw:
            set_rng_state(self._redraw.popleft())
        if self.keeps_marks or self.looks_ahead:
            self._marks.append(self._mark(may_lag=True))
        item = next(self._source)
        self._pulled += 1
        return (item, self._pulled - 1, 0) if self._single else item

    def _mark(self, may_lag: bool = False) -> dict[str, Any]:
        return {
            "pulled": self._pulled,
            "streams": [stream.mark(may_lag) for stream in self.streams],
            "exhausted": list(getattr(self._source, "exhausted", ())),
            "rng": rng_state(devices=False),
        }

    def state_dict(self, fetched: int) -> dict[str, Any]:
        """The state in which `fetched` batches of this pass had been handed out."""
        marks = [mark for mark in self._marks if mark["pulled"] >= fetched]
        inexact = []
        if marks and marks[0]["pulled"] == fetched:
            mark = marks[0]
        else:
            mark, marks, behind = self._mark(), [], self._pulled - fetched
            for position in mark["streams"] if behind else ():
                position.update(consumed=max(position["consumed"] - behind, 0), last_batch=None, finished=False)
                if "own" in position:
                    inexact.append("the loader's own state was already past the batch in progress")
        return {
            "fetched": fetched,
            "length": None if self.length == self._full_length else self.length,
            "full_length": self._full_length,
            "streams": [stream.complete(it) for stream, it in zip(self.streams, mark["streams"], strict=True)],
            "exhausted": mark["exhausted"],
            "redraw": [mark["rng"] for mark in marks],
            "inexact": inexact,
        }

    def seek(self, states: list[dict[str, Any]], rank: int, world: int, within_pass: bool, refetch: bool) -> None:
        """Return to a state, given those of all ranks that saved. The caller restores the global generators."""
        with fetching():
            self._seek(states, rank, world, within_pass, refetch)

    def _seek(self, states: list[dict[str, Any]], rank: int, world: int, within_pass: bool, refetch: bool) -> None:
        state = states[rank % len(states)]
        self.inexact = list(state["inexact"])
        if len(state["streams"]) != len(self.streams):
            self.inexact.append("the number of training loaders has changed")
            self.skip_to(state["fetched"] if within_pass else 0)
            return
        for index, stream in enumerate(self.streams):
            positions = [saved["streams"][index] for saved in states]
            stream.seek(stream.for_this_rank(positions, rank, world, within_pass, refetch), within_pass)
            self.inexact += stream.inexact
        self.fetched = self._pulled = state["fetched"]
        self.length = state["length"] or self._full_length
        if all(stream.plan is not None and not stream.consumed for stream in self.streams):
            lengths = [len(stream.plan or ()) for stream in self.streams]
            self.length = self.fetched + (min if self.combined.mode == "min_size" else max)(lengths)
        if any(stream.has_moved for stream in self.streams):  # its length may now be that of the rest alone
            self.length = min(max(state.get("full_length", 0), self.length), self.fetched + self._full_length)
        self._seeking = True
        self._source = self.streams[0] if self._single else CombinedPass(self.combined, self._begin)
        self._seeking = False
        if not self._single:
            self._source.batch_idx = self.fetched
            self._source.exhausted = state["exhausted"] or self._source.exhausted
        self._marks.clear()
        self._redraw = deque(state["redraw"] if within_pass and len(states) == world else ())
        if within_pass:
            self._prime()

    def abandon_fetch(self) -> None:
        """If a fetch has failed or will never return: undo it, as far as can be, for `state_dict`."""
        stalled = next((stream for stream in self.streams if stream.is_reading), None)
        if stalled is None:
            return
        if self._is_starting:
            self.streams[0].undo_start()
        elif self._marks and self._marks[-1]["pulled"] == self._pulled:
            set_rng_state(self._marks[-1]["rng"])
        else:
            for stream in reversed(self.streams[: self.streams.index(stalled) + 1]):
                stream.undo_fetch(is_complete=stream is not stalled)

    def end_seek(self) -> None:
        """From here on, batches are fetched for the first time."""
        self._redraw.clear()

    def skip_to(self, fetched: int, begun: bool = False) -> None:
        """Number a new pass's batches from `fetched`, which is how Lightning's checkpoints resume."""
        if not begun:
            self.start()
        self.fetched += fetched
        self._pulled += fetched
        self.done = self.done or self.fetched >= self.length

    def own_states(self) -> list[Any]:
        """The states of the loaders that keep one, as Lightning stores them."""
        return [it.loader.state_dict() for it in self.streams if is_stateful(it.loader) and it._at_start is not None]

    def load_own_states(self, states: list[Any]) -> None:
        stateful = [loader for loader in self.combined.flattened if is_stateful(loader)]
        if len(stateful) != len(states):
            raise RuntimeError(f"The checkpoint has {len(states)} loader states, for {len(stateful)} stateful loaders.")
        for loader, state in zip(stateful, states, strict=True):
            loader.load_state_dict(state)

    def close(self) -> None:
        super().close()
        for stream in self.streams:
            stream._iterator = iter(())
