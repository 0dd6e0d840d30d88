"""What hooks switch in the course of a fit, and a resumed run would not otherwise know."""

from __future__ import annotations

from typing import Any

from fulmen.runtime.state import plain_key
from fulmen.trainer.context import RunContext
from fulmen.trainer.loops.attributes import Attributes


class Switches:
    """The accumulation size, each submodule's mode and each parameter's `requires_grad`.

    Only those that have changed since training began are saved, so the others follow the program that resumes.
    """

    def __init__(self, context: RunContext) -> None:
        self.context, self.attributes = context, Attributes(context)
        self.at_start: dict[str, Any] | None = None

    def note_start(self) -> None:
        self.at_start = self._current([])
        self.attributes.note_start()

    def _current(self, modes: list[tuple[Any, bool]]) -> dict[str, Any]:
        module, training = self.context.hooks.module, {id(submodule): mode for submodule, mode in modes}
        return {
            "accumulate_grad_batches": self.context.settings.accumulate_grad_batches,
            "training": {plain_key(name): training.get(id(it), it.training) for name, it in module.named_modules()},
            "requires_grad": {plain_key(name): it.requires_grad for name, it in module.named_parameters()},
        }

    def state_dict(self, modes: list[tuple[Any, bool]]) -> dict[str, Any]:
        """`modes` are those that the submodules will return to, if a validation is running."""
        now = self._current(modes)
        before, size = self.at_start or now, now["accumulate_grad_batches"]
        changed = {
            kind: {name: it for name, it in now[kind].items() if before[kind].get(name, it) != it}
            for kind in ("training", "requires_grad")
        }
        return {"accumulate_grad_batches": None if size == before["accumulate_grad_batches"] else size, **changed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        module = self.context.hooks.module
        if state["accumulate_grad_batches"] is not None:
            self.context.settings.accumulate_grad_batches = state["accumulate_grad_batches"]
        for kind, parts in (("training", module.named_modules()), ("requires_grad", module.named_parameters())):
            for name, part in parts if state[kind] else ():
                if plain_key(name) in state[kind]:
                    setattr(part, kind, state[kind][plain_key(name)])
