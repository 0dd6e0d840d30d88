"""What the four loops have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from fulmen.trainer.context import RunContext
from fulmen.trainer.progress import Progress, ProgressView
from fulmen.utilities.exceptions import BadTypeError
from fulmen.utilities.overrides import signature_of

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

# Parts that `trainer.pickling` builds anew, and what lasts only as long as a run.
_NOT_PICKLED = frozenset(
    """context data held listener modes_before monitor outputs resuming run_step running_loss store streams switches
    train_step trainer _agreement _asked_with _at_start _batch_loop _data_source _iterator _progress
    _step_method""".split()  # noqa: SIM905
)


def view_of(path: str, doc: str | None = None, writable: bool = False) -> Any:
    """A property that stands for an attribute of a part, such as "data.length"."""
    owner, _, name = path.rpartition(".")

    def assign(self: Any, value: Any) -> None:
        setattr(attrgetter(owner)(self), name, value)

    def read(self: Any) -> Any:  # `torch.compile` can trace this, and not an `attrgetter`
        for step in steps:
            self = getattr(self, step)
        return self

    steps = tuple(path.split("."))
    return property(read, assign if writable else None, doc=doc or f"Stands for `{path}`.")


class Loop:
    """A loop of a Trainer. Its `run` calls the other methods in order, and a subclass may override any of them."""

    trainer: Trainer  # for subclasses, and for the flags that say when to stop, validate and log
    context: RunContext
    restarting = False  # whether a checkpoint was restored inside an epoch that is not over yet
    listener: Any = None  # `fulmen.legacy` collects step outputs through this

    def attach(self, trainer: Trainer) -> None:
        self.trainer, self.context = trainer, trainer._context

    @property
    def progress(self) -> Progress:
        return self.context.progress

    @property
    def batch_progress(self) -> ProgressView:
        """The batch counts, under Lightning's names."""
        return ProgressView(self.progress, "batch", "total_batches")

    def _require_context(self) -> None:
        """A program may build a loop itself, and give it a Trainer by assignment."""
        if "context" not in vars(self):
            if "trainer" not in vars(self):
                raise RuntimeError(
                    f"This {type(self).__name__} has no Trainer. Assign it to one, or set its `trainer`."
                )
            self.attach(self.trainer)

    @property
    def current_batch(self) -> Any:
        """The batch in use, for the note on an error."""
        return self.store.batch  # type: ignore[attr-defined]

    def reset(self) -> None:
        """Runs first in each `run`."""

    def teardown(self) -> None:
        """Release the data when a run ends."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}


def may_take_trainer(constructor: Callable[..., None]) -> Callable[..., None]:
    """Let a loop be built as in Lightning 2, with its Trainer ahead of the arguments that it had in 1.9."""

    @functools.wraps(constructor)
    def construct(loop: Loop, *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> None:
        if args and not isinstance(args[0], (int, float, type(None))):
            trainer, args = args[0], args[1:]
        constructor(loop, *args, **kwargs)
        if trainer is not None:
            loop.attach(trainer)

    return construct


def built_like(old: Any, new: Any) -> Any:
    """For `replace`: `new` if it is a loop, and if it is a class, an instance with the arguments of the old loop."""
    if not isinstance(new, type):
        return new
    names = list(signature_of(type(old)).parameters)
    if list(signature_of(new).parameters) != names:
        raise BadTypeError(
            f"{new.__name__} must take the arguments of {type(old).__name__}, {names}. Or pass an instance."
        )
    return new(**{name: getattr(old, name) for name in names if hasattr(old, name)})


class BatchLoop:
    """1.9's `epoch_loop.batch_loop`, as a view of the training step. Its work cannot be overridden."""

    epoch_loop: Any

    def __init_subclass__(cls) -> None:
        steps = ("run", "advance", "reset", "on_run_start", "on_run_end", "on_advance_start", "on_advance_end")
        if own := [name for name in steps if name in vars(cls)]:
            raise TypeError(f"fulmen would never call {cls.__name__}.{own[0]}. Override `TrainingEpochLoop.advance`.")

    trainer = view_of("epoch_loop.trainer")
    restarting = view_of("epoch_loop.train_step.restarting")
    split_idx = view_of("epoch_loop.trainer.fit_loop.split_idx")
    running_loss = view_of("epoch_loop.trainer.fit_loop.running_loss")
    optimizer_loop = manual_loop = view_of("epoch_loop.train_step")

    @property
    def done(self) -> bool:
        """Whether the latest split of the batch is its last."""
        return not getattr(self.epoch_loop.train_step, "splits_left", 0)
