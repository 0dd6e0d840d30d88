"""Passes over one loader that can be stopped and taken up again exactly.

Nothing is reseeded and no sampler is replaced: we only note the random state as a pass begins. To resume, the pass is
begun again from that state and wound forward, in the first of these ways that the loader allows: by its own state, by
skipping indices, by skipping indices and giving the workers their random states, or by reading the batches again.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, TensorDataset

from fulmen._torch.private import has_running_workers, index_source, skipping_batches, stop_workers
from fulmen._torch.shortcuts import without_profiler_range
from fulmen.data import signs
from fulmen.data.draws import DrawLog, Notes, redraw
from fulmen.data.in_memory import indexed_batches
from fulmen.data.randomness import Randomness, global_checksums
from fulmen.data.repeats import Watch
from fulmen.data.reshard import (
    BATCH_SIZE,
    DATA_SIZE,
    WORKERS,
    describe_sharding,
    describe_sizes,
    has_same_shares,
    remaining_batches,
)
from fulmen.data.samplers import is_map_loader, with_attributes
from fulmen.data.worker_states import WorkerStates
from fulmen.data.workers import has_persistent_workers, iterate
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_only, rank_zero_warn

Position = dict[str, Any]

_COPYING_PER_BATCH = 250  # microseconds that copies of a loader's own state may take, on average
_MOST_BATCHES_BEHIND = 64  # that such a copy may be


def begin_pass(loader: Any) -> Iterator[Any]:
    """An iterator over the loader that keeps no record, for evaluation."""
    iterator = iterate(loader)
    return indexed_batches(loader, iterator) or without_profiler_range(iterator)


def is_stateful(loader: Any) -> bool:
    """Whether the loader can save and restore its own position."""
    return callable(getattr(loader, "state_dict", None)) and callable(getattr(loader, "load_state_dict", None))


def _takes_indices_in_turn(loader: Any) -> bool:
    """Whether each batch comes from the sampler's next indices, loaded by the next worker if there are any."""
    is_stock = is_map_loader(loader) and type(loader).__iter__ is DataLoader.__iter__ and not is_stateful(loader)
    return is_stock and (loader.in_order or loader.num_workers < 2)


def warn_inexact(reasons: list[str]) -> None:
    """One warning for all that keeps a resumed run from matching an uninterrupted one."""
    if reasons:
        rank_zero_warn(
            f"This run resumes, but not bit for bit: {'; '.join(dict.fromkeys(reasons))}."
            " See fulmen's docs/resume.md#when-a-resume-is-not-exact."
        )


class Stream:
    """An iterator over the current pass of a loader, which knows its position."""

    is_reading = False  # whether a call into the loader is under way, or has failed
    watch: tuple[Watch, str] | None = None  # for the next pass, with the advice to give if its readers repeat it
    program_has_state = False  # whether a data module restores state, with which it may move the loader by itself
    has_moved = False  # whether the latest `seek` found that the program had done so
    _was_cut_off = False
    _first: list[int] | None = None  # the signature of the pass's first batch
    _draws: DrawLog | None = None  # since the point from which a resumed run would read the batches again
    _kept: Position | None = None  # the latest copy of the loader's own state, if that is too large to take each time
    _noting: WorkerStates | None = None  # of the current pass's workers; `_workers` is that of persistent ones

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
        self.plan, self._was_cut_off, self.is_reading = None, False, True
        self._begin()
        if self.watch is not None:
            self._iterator, self.watch = self.watch[0].refusing(self._iterator, self.watch[1]), None
        self.is_reading = False
        return self

    def _begin(self, skipped_rounds: int = 0, states: list[dict[str, Any]] | None = None) -> Iterator[Any]:
        """Returns the loader's own iterator. Workers that this starts may skip batches, and take on random states."""
        loader = self.loader
        if self.plan is not None and loader.batch_sampler is None:
            loader = with_attributes(loader, sampler=[indices[0] for indices in self.plan], persistent_workers=False)
        elif self.plan is not None:
            loader = with_attributes(loader, batch_sampler=self.plan, persistent_workers=False)
        self._at_start, self._at_first_fetch = self._randomness.snapshot(), None
        self.consumed, self.finished, self._last_batch = 0, False, None
        persists, in_turn = has_persistent_workers(loader), _takes_indices_in_turn(loader)
        is_replayed_here = not (in_turn or is_stateful(loader)) and not getattr(loader, "num_workers", 0)
        self._first, self._kept, self._draws = None, None, DrawLog() if is_replayed_here and self.replay else None
        if persists and has_running_workers(loader):
            self._noting = self._workers
        elif persists or (in_turn and loader.num_workers):
            self._noting = WorkerStates(loader, in_turn)
            self._noting.resume_at(1, skipped_rounds, states)
            if persists:
                self._workers, self._at_worker_start = self._noting, self._at_start
        skipped = skipped_rounds * getattr(loader, "num_workers", 0) if skipped_rounds else 0
        with skipping_batches(loader, skipped) if skipped else contextlib.nullcontext():
            iterator = self._iterate(loader)
        self._iterator = indexed_batches(loader, iterator) or without_profiler_range(iterator)
        return iterator

    def _iterate(self, loader: Any) -> Iterator[Any]:
        if self._noting is not None:
            self._noting.passes += 1
        return iterate(loader, self._noting)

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
        self.is_reading = True
        try:
            draws = self._draws
            batch = self._last_batch = next(self._iterator) if draws is None or draws.is_over else self._noted(draws)
        except StopIteration:
            self.finished, self.is_reading = True, False
            if self.consumed or not self._may_be_stale:
                raise
            # We left the last pass at its length, before a loader that rewinds itself at the end could do so.
            return next(self.start())
        self.is_reading = False
        if not self.consumed:
            self._first = signs.signature(batch)
        self.consumed += 1
        return batch

    def _noted(self, draws: DrawLog) -> Any:
        draws.before_fetch()
        batch = next(self._iterator)
        draws.after_fetch(self.consumed)
        return batch

    def undo_start(self) -> None:
        if self._at_start is not None:
            self._randomness.restore(self._at_start)

    def undo_fetch(self, is_complete: bool) -> None:
        """Take back the latest fetch. What it drew from the generators is known only for a pass's first."""
        if is_complete and not self.finished:
            self.consumed, self._last_batch = self.consumed - 1, None
        if self.consumed == 0 and self._at_first_fetch is not None:
            self._randomness.restore(self._at_first_fetch)
            self._at_first_fetch = None
        else:
            self._was_cut_off = not getattr(self.loader, "num_workers", 0)

    def mark(self, may_lag: bool = False) -> Position:
        """The position between two batches, cheaply. `complete` turns it into one that can be stored.

        With `may_lag`, a large state of the loader's own may be some batches old. Those are read again on resuming.
        """
        position = {
            "consumed": self.consumed,
            "finished": self.finished,
            "may_be_stale": self._may_be_stale,
            "plan": self.plan,
            "at_start": self._at_start,
            "at_first_fetch": self._at_first_fetch,
            "owned": self._randomness.owned(),
            "last_batch": self._last_batch,
            "noting": self._noting and (self._noting, self._noting.passes),
        }
        if self._at_start is not None and is_stateful(self.loader):
            position |= self._own_state(may_lag and self.replay)
        draws = self._draws
        return position | {"first": self._first, "draws": draws and (draws.notes, not draws.is_over)}

    def _own_state(self, may_lag: bool) -> Position:
        kept = self._kept
        if may_lag and kept is not None and self.consumed < kept["lag"]["until"]:
            return kept
        state = copy.deepcopy(self.loader.state_dict())
        if not may_lag or (batches := signs.copying_cost(state) // _COPYING_PER_BATCH) < 2:
            return {"own": state}
        until = self.consumed + min(batches, _MOST_BATCHES_BEHIND)
        self._kept = {"own": state, "lag": {"at": self.consumed, "until": until, "owned": self._randomness.owned()}}
        self._draws = None if getattr(self.loader, "num_workers", 0) else DrawLog(gives_up=False)
        return self._kept

    def complete(self, mark: Position) -> Position:
        position = {key: value for key, value in mark.items() if key not in ("last_batch", "noting")}
        position["fingerprint"] = None if mark["last_batch"] is None else signs.fingerprint(mark["last_batch"])
        notes, position["has_all_draws"] = mark["draws"] or ({}, False)
        position["draws"] = {fetch: note for fetch, note in notes.items() if fetch < mark["consumed"]}
        position["last"] = None if mark["last_batch"] is None else signs.signature(mark["last_batch"])
        position.update(sharding=describe_sharding(self.loader), sizes=describe_sizes(self.loader))
        position.update(global_checksums=global_checksums(), was_cut_off=self._was_cut_off)
        if mark["noting"]:
            states, pass_number = mark["noting"]
            position["last_round"] = states.of_round(pass_number, mark["consumed"] // states.count - 1)
        if self._workers is not None and self.plan is None:
            position.update(
                passes=self._workers.passes,
                at_worker_start=self._at_worker_start,
                workers=self._workers.at_pass_start(),
            )
        return position

    def seek(self, position: Position, within_pass: bool = True) -> None:
        """Return to a position. Leaves the global generators in no particular state."""
        self._iterator, self.plan, self.has_moved = iter(()), position["plan"], False
        keeps_own = "own" in position and is_stateful(self.loader)
        if keeps_own:
            self._load_own_state(position, within_pass)
        elif position["at_start"] is not None and (within_pass or "workers" in position):
            self._wind_forward(position, within_pass)
        self._at_start, self._at_first_fetch = position["at_start"], position["at_first_fetch"]
        self.consumed, self.finished = position["consumed"], position["finished"]
        self._may_be_stale, self._first = position["may_be_stale"], position.get("first")
        if self._draws is not None:
            self._draws = DrawLog(position.get("draws") if self.consumed else None)
        if not (keeps_own or self.has_moved):
            self._randomness.restore_owned(position["owned"])
        if position.get("was_cut_off"):
            self._iterator = self._warning_if_random(self._iterator)

    def _warning_if_random(self, batches: Iterator[Any]) -> Iterator[Any]:
        before = global_checksums()
        for batch in itertools.islice(batches, 1):
            if global_checksums() != before:
                warn_inexact(["it was stopped while a batch was being loaded, which draws random numbers"])
            yield batch
        yield from batches

    def _load_own_state(self, position: Position, within_pass: bool) -> None:
        """Ours goes in first, for what the loader's state leaves out. The loader's has the last word."""
        lag = position.get("lag") or {"at": position["consumed"], "owned": position["owned"]}
        self._randomness.restore(position["at_start"])
        self._randomness.restore_owned(self._randomness.of_samples(lag["owned"]) if within_pass else lag["owned"])
        self.loader.load_state_dict(position["own"])
        loaded = self._randomness.owned()
        self._begin()
        behind = range(lag["at"], position["consumed"])
        for _ in _redrawing(self._iterator, position.get("draws", {}), behind):
            loaded |= self._randomness.of_samples(self._randomness.owned())
        if not within_pass:  # that pass only had the loader take in its state, and must not use up random numbers
            self._randomness.restore_owned({key: it for key, it in loaded.items() if type(it) is not int})

    def _wind_forward(self, position: Position, within_pass: bool) -> None:
        loader, consumed = self.loader, position["consumed"]
        if not getattr(loader, "in_order", True) and loader.num_workers > 1:
            self.inexact.append("with in_order=False, the order of the batches depends on timing")
        if _takes_indices_in_turn(loader) and not loader.num_workers:
            iterator, first = self._begin_and_look(position, looks=self._may_have_moved(position))
            if not self.has_moved:
                next_indices: Any = index_source(iterator)
                self._advance(itertools.chain(first, iter(next_indices, None)), consumed, position)
        elif _takes_indices_in_turn(loader) and self._jump(position):
            pass
        elif self.replay or (within_pass and not consumed):
            self._replay(position)
        elif within_pass:
            self._begin_again(position)
            self.inexact.append("replay is off, so the loader starts from its first batch")

    def _may_have_moved(self, position: Position) -> bool:
        """For a map-style loader: whether it has a sampler of the user's, or fewer samples than before."""
        samplers = (it for path, it in self._randomness.parts.items() if path.endswith(("sampler.", "source.")))
        has_shrunk = describe_sizes(self.loader).get(DATA_SIZE, 0) < position.get("sizes", {}).get(DATA_SIZE, 0)
        return has_shrunk or any(not type(it).__module__.startswith(("torch.", "fulmen.")) for it in samplers)

    def _begin_and_look(self, position: Position, looks: bool = True) -> tuple[Iterator[Any], list[Any]]:
        """Begin the pass again, and fetch its first batch if there is one to compare it with.

        Many programs put their data in its place themselves. The pass then begins with another batch, and to skip any
        would lose them. Returns the loader's own iterator, and that batch in a list.
        """
        iterator, before = self._begin_again(position), position.get("first")
        if not (looks and before and position["consumed"]):
            return iterator, []
        first = list(itertools.islice(self._iterator, 1))
        now = [signs.signature(batch) for batch in first]
        if now == [before]:
            return iterator, first
        has_same_ids = any(it[0] == before[0] != signs.WITHOUT_IDS for it in now)
        self.has_moved = self.program_has_state and not has_same_ids
        if not self.has_moved:  # the batch may only be random in a way that we cannot repeat
            iterator = self._begin_again(position)
            first = list(itertools.islice(self._iterator, 1))
            self.has_moved = [signs.signature(batch) for batch in first] == now
        if self.has_moved:
            self._iterator = itertools.chain(first, self._iterator)
            rank_zero_info("The training data no longer begins with the same batch, so none of it is skipped.")
        if self.has_moved and not self.program_has_state:
            self.inexact.append("the loader gave other data than before, which is right only if your program moved it")
        return iterator, first

    def _begin_again(self, position: Position, rounds: int = 0, states: list[Any] | None = None) -> Iterator[Any]:
        if has_persistent_workers(self.loader) and self.plan is None:
            self._restart_workers(position, rounds, states)
        self._randomness.restore(position["at_start"])
        iterator = self._begin(rounds, states)
        if position["at_first_fetch"] is not None and not rounds:  # skipping has taken the sampler past that point
            self._randomness.restore(position["at_first_fetch"])
        return iterator

    def _restart_workers(self, position: Position, rounds: int, states: list[Any] | None) -> None:
        """A later pass of persistent workers draws no seed for them, so a first pass is begun just to start them."""
        if "at_worker_start" not in position:  # the program started them itself, and so has done that again
            self.inexact.append("the random state of the persistent workers is not known")
            return
        stop_workers(self.loader)
        if position["passes"] == 1:
            return
        if states is None and len(position.get("workers") or ()) == self.loader.num_workers:
            states = position["workers"]
        elif states is None and not position.get("last_round"):
            self.inexact.append("the random state of the persistent workers is not known")
        self._at_worker_start = position["at_worker_start"]
        self._randomness.restore(position["at_worker_start"])
        self._workers = self._noting = WorkerStates(self.loader, _takes_indices_in_turn(self.loader))
        self._workers.resume_at(2, rounds, states)
        self._iterate(self.loader)

    def _jump(self, position: Position) -> bool:
        """Go to the last full round of batches, and load that again to prove that the workers are as they were."""
        notes, workers = position.get("last_round"), self.loader.num_workers
        rounds = position["consumed"] // workers - 1
        if not notes or rounds < 0 or any(note["has_own_state"] for note in notes):
            return False
        as_before = len(notes) == workers
        self._begin_again(position, rounds, [note["random"] for note in notes] if as_before else None)
        self._advance(self._iterator, position["consumed"] - rounds * workers, position)
        return not as_before or self._workers_loaded_the_same(position)

    def _workers_loaded_the_same(self, position: Position) -> bool:
        before, states = position.get("last_round"), self._noting
        if not before or states is None or len(before) != states.count:
            return True
        now = states.of_round(states.passes, position["consumed"] // states.count - 1)
        return now is None or [note["digest"] for note in now] == [note["digest"] for note in before]

    def _replay(self, position: Position) -> None:
        from tqdm import tqdm

        first = self._begin_and_look(position)[1]
        if self.has_moved:
            return
        hidden, count, before = rank_zero_only.rank != 0, position["consumed"], global_checksums()
        rest = _redrawing(self._iterator, position.get("draws", {}), range(len(first), count))
        with tqdm(total=count, desc="Replaying data", delay=1, mininterval=1, disable=hidden) as bar:
            batch = self._advance(itertools.chain(first, rest), count, position, bar.update)
        is_same = position["fingerprint"] in (None, signs.fingerprint(batch))
        drew_blindly = not position.get("has_all_draws", True) and global_checksums() != before
        if drew_blindly and position["fingerprint"] == signs.WITHOUT_IDS:
            is_same = position["last"] == signs.signature(batch)
        if not (is_same and self._workers_loaded_the_same(position)):
            self.inexact.append(
                "replaying the loader gave other data than before, so its sampler or data set has state that is not"
                " saved (give the loader a `state_dict`)"
            )

    def _advance(self, items: Iterator[Any], count: int, position: Position, tick: Callable[[], Any] = int) -> Any:
        """Take some batches, or their indices, and return the last. Notice a sampler that draws as it goes."""
        item = next(items, None) if count else None
        after_first = global_checksums()
        for _ in range(count - 1):
            item = next(items, None)
            tick()
        now, saved = global_checksums(), position.get("global_checksums", {})
        # Its draws were mixed with the model's, unless it has brought the generator to where it was saved.
        if _takes_indices_in_turn(self.loader) and any(
            it not in (after_first[key], saved.get(key)) for key, it in now.items()
        ):
            self.inexact.append(
                "the sampler draws from a global generator all through the epoch, so the order of the data may differ"
                " (give the sampler a generator of its own)"
            )
        return item

    def for_this_rank(
        self, positions: list[Position], rank: int, world: int, within_pass: bool = True, refetch: bool = False
    ) -> Position:
        """This rank's position, given those of all the ranks that saved."""
        changed = self._changed_sizes(positions[0])
        same_shares = has_same_shares(self.loader, positions, world)
        before, now = positions[0]["sharding"], describe_sharding(self.loader)
        if within_pass and before and now and before["shuffle"] != now["shuffle"]:
            self.inexact.append("the sampler's order has changed, so samples of this epoch may be skipped or repeated")
        if same_shares and not changed - {WORKERS}:
            return positions[rank]
        if not same_shares:
            self.inexact.append(f"the data of {len(positions)} processes is shared out anew among {world}")
        of_workers = ("workers", "last_round")
        position = {key: value for key, value in positions[rank % len(positions)].items() if key not in of_workers}
        if not same_shares or BATCH_SIZE in changed:
            position.update(first=None, draws={})
        can_plan = within_pass and not changed - {WORKERS, BATCH_SIZE}
        plan = remaining_batches(self.loader, positions, rank, world, refetch) if can_plan else None
        if plan is not None:
            position.update(plan=plan, consumed=0, fingerprint=None, owned={})
        elif within_pass and position["consumed"]:
            position.update(plan=position["plan"] if can_plan else None, fingerprint=None)
            self.inexact.append("samples of this epoch may be skipped or repeated")
        return position

    def _changed_sizes(self, position: Position) -> set[str]:
        before, now = position.get("sizes", {}), describe_sizes(self.loader)
        changed = {name for name in before.keys() & now.keys() if before[name] != now[name]}
        notes = position.get("last_round")
        is_plain = type(getattr(self.loader, "dataset", None)) is TensorDataset
        if is_plain or (notes and not any(note["draws"] or note["has_own_state"] for note in notes)):
            changed.discard(WORKERS)  # any number of them loads the same batches
        self.inexact += [f"the {name} has changed from {before[name]} to {now[name]}" for name in sorted(changed)]
        return changed

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": iter(()), "_workers": None, "_noting": None, "_last_batch": None}


def _redrawing(batches: Iterator[Any], notes: Notes, fetches: range) -> Iterator[Any]:
    """The batches of these fetches, each with the global generators as they were for it."""
    for fetch in fetches:
        redraw(notes, fetch)
        yield from itertools.islice(batches, 1)


def carried_over(old: list[Stream], new: list[Stream]) -> list[Stream]:
    """After a reload: go on with the streams whose loader is the same, and stop the workers of the others."""
    left = {id(stream.loader): stream for stream in old}
    streams = [left.pop(id(stream.loader), stream) for stream in new]
    for stream in left.values():
        stop_workers(stream.loader)
    return streams
