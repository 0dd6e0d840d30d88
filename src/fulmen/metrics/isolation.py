"""Keeping one stage's or loader's batches out of another's value, where they share a torchmetrics object.

A step may only read such an object, as when it takes a threshold from training. So what the object holds is set aside
no earlier than the step's first update of it.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fulmen.metrics.objects import is_metric, merge_metric_state, metric_objects, metric_state

TRAINING = "train"
_left_by = (
    WeakIdKeyDictionary()
)  # for each metric object: the stage that updated it last, and its count of updates then
Saved = dict[str, Any]


def note_stage(metrics: Iterable[Any], stage: str | None) -> None:
    """What these objects have taken in since the last note came from this stage; None is the program's own code."""
    for metric in metrics:
        if _left_by.get(metric, (None, 0))[1] != metric._update_count:
            _left_by[metric] = (stage, metric._update_count)


def stage_of(metric: Any) -> str | None:
    """The stage whose updates the object holds, if that is known."""
    stage, count = _left_by.get(metric, (None, 0))
    return stage if count == metric._update_count > 0 else None


def _spans_stages(metric: Any) -> bool:
    """Whether it is meant to: its state is saved with the weights, or it compares real samples with generated ones."""
    return any(metric._persistent.values()) or "real" in metric._update_signature.parameters


def _save(metric: Any, copies: dict[int, Any], clone: bool = False) -> Saved:
    """Its state, and what else it has noted. Through `copies`, objects that share a tensor or a list go on doing so."""

    def copied(value: Any) -> Any:
        if isinstance(value, list) or (clone and isinstance(value, Tensor)):
            return copies.setdefault(id(value), list(value) if isinstance(value, list) else value.detach().clone())
        return value

    plain = {name: it for name, it in vars(metric).items() if isinstance(it, Tensor | list | int | float | None)}
    plain.pop("training", None)
    return {name: copied(it) for name, it in (plain | metric_state(metric)["values"]).items()} | {"_computed": None}


def _restore(metric: Any, saved: Saved) -> None:
    for name, value in saved.items():
        setattr(metric, name, value)


@contextlib.contextmanager
def leaving_no_trace(module: Any, callbacks: list[Any]) -> Iterator[None]:
    """Take back what the block adds to the metric objects of a module and of callbacks."""
    owners = [module, *(it for callback in callbacks for it in vars(callback).values() if is_metric(it))]
    copies: dict[int, Any] = {}
    before = [(it, _save(it, copies, clone=True)) for owner in owners for it in metric_objects(owner).values()]
    notes = [_left_by.get(metric, (None, 0)) for metric, _ in before]
    yield
    for (metric, saved), note in zip(before, notes, strict=True):
        _restore(metric, saved)
        _left_by[metric] = note


class Isolation:
    """For one run of an evaluation loop."""

    def __init__(self, module: Any, stage: str) -> None:
        self.metrics, self.stage = metric_objects(module), stage
        self.of_other_stages: dict[str, Saved] = {}  # what has been set aside, by the object's name
        self._of_loaders: list[tuple[Any, dict[str, Any]]] = []  # the states of earlier loaders, which have own values
        self.emptied: list[Any] = []  # the objects that the running loader has begun afresh

    @contextlib.contextmanager
    def around_loader(self, reported: list[Any]) -> Iterator[None]:
        """Around a loader's steps. `reported` are the objects that were logged under an earlier loader's name."""
        filled = {name: it for name, it in self.metrics.items() if it._update_count and not _spans_stages(it)}
        foreign = {name: it for name, it in filled.items() if stage_of(it) not in (None, self.stage)}
        inside = {id(part) for metric in reported for part in metric.modules()}
        inside |= {id(it) for it in filled.values() if any(_share_state(it, other) for other in reported)}
        watched = foreign | {name: it for name, it in filled.items() if id(it) in inside}
        copies: dict[int, Any] = {}
        before = {name: _save(it, copies) for name, it in watched.items()}
        self.emptied = []
        with contextlib.ExitStack() as patches:
            for metric in watched.values():
                patches.enter_context(_before_first_update(metric, self._empty))
            yield
        emptied = [before[name] for name, it in watched.items() if any(it is other for other in self.emptied)]
        for name, metric in watched.items():  # a collection updates only one of the objects that share a state
            saved = before[name]
            if not any(saved[key] is it.get(key) for it in emptied for key in metric._defaults):
                continue
            if name in foreign:
                self.of_other_stages[name] = saved
            elif any(saved is it for it in emptied):
                values = {key: saved[key] for key in metric._defaults}
                self._of_loaders.append((metric, {"updates": saved["_update_count"], "values": values}))
        note_stage(self.metrics.values(), self.stage)

    def _empty(self, metric: Any) -> None:
        metric.reset()
        self.emptied.append(metric)

    def join_loaders(self) -> None:
        """Once each loader has its value, the hooks of the epoch's end get the objects with all loaders' batches."""
        for metric, state in self._of_loaders:
            merge_metric_state(metric, state)
        self._of_loaders = []

    def end(self, gives_back: bool) -> None:
        """Within a fit, training gets back what it had gathered."""
        note_stage(self.metrics.values(), self.stage)
        for name, saved in self.of_other_stages.items() if gives_back else ():
            _restore(self.metrics[name], saved)
            _left_by[self.metrics[name]] = (TRAINING, saved["_update_count"])
        self.of_other_stages = {}

    def states_set_aside(self) -> dict[str, Any]:
        """In the form of `metric_states`, for a checkpoint."""
        return {
            name: {"updates": it["_update_count"], "values": {key: it[key] for key in self.metrics[name]._defaults}}
            for name, it in self.of_other_stages.items()
        }


def _share_state(first: Any, second: Any) -> bool:
    return any(getattr(first, key) is getattr(second, key, None) for key in first._defaults)


@contextlib.contextmanager
def _before_first_update(metric: Any, action: Any) -> Iterator[None]:
    own = {name: vars(metric)[name] for name in ("update", "forward") if name in vars(metric)}

    def unpatch() -> None:
        vars(metric).pop("forward", None)
        vars(metric).update(own)

    def first_call(name: str, /, *args: Any, **kwargs: Any) -> Any:
        unpatch()
        action(metric)
        return getattr(metric, name)(*args, **kwargs)

    vars(metric).update({name: functools.partial(first_call, name) for name in ("update", "forward")})
    try:
        yield
    finally:
        unpatch()
