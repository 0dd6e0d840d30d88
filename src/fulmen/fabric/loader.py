"""What `Fabric.setup_dataloaders` hands back: a loader that moves batches, counts epochs and resumes exactly."""

from collections.abc import Iterator
from typing import Any

import torch

from fulmen.data.repeats import Watch
from fulmen.data.samplers import epoch_samplers
from fulmen.data.stream import Position, Stream, warn_inexact
from fulmen.fabric.shares import ExactShare
from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.seed import rng_state, set_rng_state

_KEEP_REPEATS = "To keep the repeats, call `setup_dataloaders` with `use_distributed_sampler=False`."


class _EpochListener:
    """Stands in for a sampler's `set_epoch`, to learn when the program chooses the epoch itself."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.own_method = sampler, vars(sampler).get("set_epoch")
        self.seen: Any = 0
        self.chosen: Any = None

    @classmethod
    def of(cls, sampler: Any) -> "_EpochListener":
        if not isinstance(sampler.set_epoch, cls):
            sampler.set_epoch = cls(sampler)
        return sampler.set_epoch

    def __call__(self, epoch: Any, *args: Any, **kwargs: Any) -> Any:
        self.chosen = epoch
        method = self.own_method or type(self.sampler).set_epoch.__get__(self.sampler)
        return method(epoch, *args, **kwargs)

    def choice(self) -> Any:
        """The epoch that the program has set since the last pass began, by a call or by assignment."""
        epoch = getattr(self.sampler, "epoch", None)
        return epoch if self.chosen is None and isinstance(epoch, int) and epoch != self.seen else self.chosen


class _FabricDataLoader:
    """A loader with the original's attributes and length. In the state of `Fabric.save`, it keeps its position."""

    _exact: ExactShare | None = None
    _watch: Watch | None = None  # for the first pass over a stream

    def __init__(self, dataloader: Any, device: torch.device | None = None) -> None:
        self._dataloader, self._device = dataloader, device
        self._stream = Stream(dataloader)
        self._rank_and_world = 0, 1
        self._epoch, self._next_epoch = 0, 0
        self._resuming: Position | None = None
        self._saved_rng: list[dict[str, Any]] = []  # shared by loaders that are restored together
        self._gradient_orders: list[list[int]] = []  # of the modules that were saved with it, for `Fabric.load`
        samplers = epoch_samplers(dataloader)
        samplers += [sampler.source for sampler in samplers if hasattr(getattr(sampler, "source", None), "set_epoch")]
        self._listeners = [_EpochListener.of(sampler) for sampler in samplers]

    @property
    def device(self) -> torch.device | None:
        """Where batches are moved to, if anywhere."""
        return self._device

    def __len__(self) -> int:
        return len(self._dataloader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_dataloader"), name)

    def __iter__(self) -> Iterator[Any]:
        if self._exact is not None:
            self._exact.begin_pass()
        stream, device = self._begin_pass(), self._device
        try:
            for batch in stream if self._exact is None else self._exact.in_step(stream):
                yield batch if device is None else move_data_to_device(batch, device)
        finally:
            stream.release()

    def _begin_pass(self) -> Stream:
        resuming, self._resuming = self._resuming, None
        if resuming is None:
            choices = (choice for listener in self._listeners if (choice := listener.choice()) is not None)
            self._epoch = next(choices, self._next_epoch)
        self._next_epoch = self._epoch + 1
        for listener in self._listeners:
            listener(self._epoch)
        self._forget_choices()
        self._stream = self._stream.branch()  # an earlier pass may still be in use, as in nested loops
        watch, self._watch = self._watch, None
        if watch is not None and resuming is None:
            watch.share = watch.share if torch.is_grad_enabled() else None  # each rank may evaluate all on purpose
            self._stream.watch = watch, _KEEP_REPEATS
        if resuming is None:
            return self._stream.start()
        self._seek(resuming, self._saved_rng.pop() if self._saved_rng else rng_state())
        return self._stream

    def _forget_choices(self) -> None:
        for listener in self._listeners:
            listener.seen, listener.chosen = getattr(listener.sampler, "epoch", None), None

    def _seek(self, position: Position, rng: dict[str, Any]) -> None:
        self._stream.seek(position, within_pass=_is_within_pass(position))
        set_rng_state(rng)
        warn_inexact(self._stream.inexact)

    def state_dict(self) -> dict[str, Any]:
        """This rank's position. `Fabric.save` joins those of all ranks."""
        position = self._resuming or {**self._stream.complete(self._stream.mark()), "rng": rng_state()}
        return {"epoch": self._epoch, "next_epoch": self._next_epoch, "ranks": [position]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Return to a position, and to the random state of that moment. An unfinished pass goes on at `iter()`."""
        self._epoch, self._next_epoch, self._stream.inexact = state["epoch"], state["next_epoch"], []
        self._gradient_orders = state.get("gradient_orders", [])
        within_pass = _is_within_pass(state["ranks"][0])
        position = self._stream.for_this_rank(state["ranks"], *self._rank_and_world, within_pass)
        if _is_within_pass(position):
            self._resuming, self._saved_rng = position, [position["rng"]]
            set_rng_state(position["rng"])
        else:
            self._resuming, self._saved_rng = None, []
            self._seek(position, position["rng"])
            self._forget_choices()


def _is_within_pass(position: Position) -> bool:
    return position["at_start"] is not None and not position["finished"]


def resume_together(loaders: list[_FabricDataLoader]) -> None:
    """Of loaders restored from one moment, only the first to go on with its pass may rewind the random state."""
    interrupted = [loader for loader in loaders if loader._saved_rng]
    for loader in interrupted:
        loader._saved_rng = interrupted[0]._saved_rng
