"""The base of a loop of one's own, which may stand around or in place of one of the Trainer's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from fulmen.legacy.parts.progress import BaseProgress
from fulmen.trainer.loops import base
from fulmen.trainer.loops.fit import FitLoop

Result = TypeVar("Result")

# What a Trainer assigns on its fit loop. A loop that stands around that one passes them on.
_OF_FIT_LOOP = frozenset(
    {"_combined_loader", "max_epochs", "min_epochs", "preempted", "resuming", "running_loss", "split_idx", "validates"}
)


class Loop(ABC, Generic[Result]):
    """`run` calls `reset`, and then `advance` between its hooks until `done`."""

    restores_itself = True  # a checkpoint's entry goes to `load_state_dict`
    _restarting = False
    _trainer: Any = None

    @property
    @abstractmethod
    def done(self) -> bool:
        """Whether to stop."""

    @abstractmethod
    def reset(self) -> None:
        """Runs first in each `run`."""

    @abstractmethod
    def advance(self, *args: Any, **kwargs: Any) -> None:
        """One turn."""

    @property
    def skip(self) -> bool:
        """Whether `run` returns what `on_skip` does, and does nothing else."""
        return False

    def run(self, *args: Any, **kwargs: Any) -> Result:
        """Run to the end. A `StopIteration` ends it early."""
        if self.skip:
            return self.on_skip()
        self.reset()
        self.on_run_start(*args, **kwargs)
        while not self.done and self._take_turn(args, kwargs):
            self._restarting = False
        self._restarting = False
        return self.on_run_end()

    def _take_turn(self, args: Any, kwargs: Any) -> bool:
        try:
            self.on_advance_start(*args, **kwargs)
            self.advance(*args, **kwargs)
            self.on_advance_end()
        except StopIteration:
            return False
        return True

    def _do_nothing(self, *args: Any, **kwargs: Any) -> Any:
        """A hook for subclasses."""

    on_skip = on_run_start = on_advance_start = on_advance_end = on_run_end = on_load_checkpoint = connect = _do_nothing

    def teardown(self) -> None:
        """Release the data of the Trainer's own loops within this one."""
        for child in self._children().values():
            child.teardown()

    def replace(self, **loops: Any) -> None:
        """`connect` other loops, with the children of those that they replace. A class gets the old arguments."""
        built = {name: base.built_like(getattr(self, name), loop) for name, loop in loops.items()}
        for name, loop in built.items():
            old = getattr(self, name)
            if isinstance(old, Loop) and (children := old._children()):
                loop.connect(**children)
            if self._trainer is not None:
                loop.attach(self._trainer)
        self.connect(**built)

    # What passes down to the loops within

    def _children(self) -> dict[str, Any]:
        return {name: it for name, it in vars(self).items() if isinstance(it, Loop)}

    @property
    def trainer(self) -> Any:
        if self._trainer is None:
            raise RuntimeError(f"This {type(self).__name__} has no Trainer. Assign it to one, or set its `trainer`.")
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        self.attach(trainer)

    def attach(self, trainer: Any) -> None:
        self._trainer = trainer
        for child in self._children().values():
            if vars(child).get("trainer") is not trainer:
                child.attach(trainer)

    @property
    def restarting(self) -> bool:
        """Whether a state has been loaded, and no turn taken since."""
        return self._restarting

    @restarting.setter
    def restarting(self, restarting: bool) -> None:
        self._restarting = restarting
        for child in self._children().values():
            child.restarting = restarting

    def __setattr__(self, name: str, value: Any) -> None:
        inner = [it for it in vars(self).values() if isinstance(it, FitLoop)] if name in _OF_FIT_LOOP else []
        setattr(inner[0], name, value) if inner else super().__setattr__(name, value)

    # State

    def on_save_checkpoint(self) -> dict[str, Any]:
        """What to keep besides the progress objects and the loops among the attributes."""
        return {}

    def state_dict(self, destination: dict[str, Any] | None = None, prefix: str = "") -> dict[str, Any]:
        state = {} if destination is None else destination
        state[f"{prefix}state_dict"] = self.on_save_checkpoint()
        state |= {prefix + name: it.state_dict() for name, it in vars(self).items() if isinstance(it, BaseProgress)}
        for name, child in self._children().items():
            state |= {f"{prefix}{name}.{key}": value for key, value in child.state_dict().items()}
        return state

    def load_state_dict(self, state_dict: dict[str, Any], prefix: str = "", metrics: Any = None) -> None:
        for name, part in vars(self).items():
            if isinstance(part, BaseProgress) and prefix + name in state_dict:
                part.load_state_dict(state_dict[prefix + name])
        for name, child in self._children().items():
            start = f"{prefix}{name}."
            if own := {key.removeprefix(start): it for key, it in state_dict.items() if key.startswith(start)}:
                child.load_state_dict(own)
        if f"{prefix}state_dict" in state_dict:
            self.on_load_checkpoint(state_dict[f"{prefix}state_dict"])
        self.restarting = True


Loop.register(base.Loop)
