"""What a stream draws from the global generators. The model draws from them too, between the fetches."""

from typing import Any

import torch

from fulmen.utilities.seed import rng_state, set_rng_state

_MOST_NOTES = 1000  # each takes up to 5 kB of a checkpoint

Notes = dict[int, dict[str, Any]]  # by the number of a fetch: the generators' states to set before it


def _states() -> dict[str, Any]:
    states = rng_state(devices=False)
    return states | {"torch": states["torch"].numpy().tobytes()}


def redraw(notes: Notes, fetch: int) -> None:
    """Put the generators as they were before this fetch."""
    if states := dict(notes.get(fetch, {})):
        if "torch" in states:
            states["torch"] = torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8)
        set_rng_state(rng_state(devices=False) | states)


class DrawLog:
    """Notes a generator's state before each fetch that draws from it, unless nothing else has drawn since the last.

    So a model that draws on a GPU, or not at all, leaves one note. `is_over` once no further note will be taken.
    """

    def __init__(self, notes: Notes | None = None, gives_up: bool = True) -> None:
        self.notes, self.is_over = dict(notes or {}), False
        self._gives_up = gives_up and not notes  # if the first fetch draws nothing, as that of most streams does
        self._before: dict[str, Any] = {}
        self._left: dict[str, Any] = {}  # each generator as the stream last left it

    def before_fetch(self) -> None:
        self._before = _states()

    def after_fetch(self, fetch: int) -> None:
        drawn = {name: state for name, state in _states().items() if state != self._before[name]}
        if moved := {name: self._before[name] for name in drawn if self._before[name] != self._left.get(name)}:
            self.notes[fetch] = moved
        self._left |= drawn
        self.is_over = len(self.notes) >= _MOST_NOTES or (self._gives_up and not self.notes)
