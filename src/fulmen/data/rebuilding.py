"""Loaders and batch samplers that use up their sampler in the constructor, so that replacing it changes nothing."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from fulmen.utilities.seed import isolate_rng

_ORDER_ARGUMENTS = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")


class _Asked(BaseException):
    """Ends a probe before any data is loaded."""


class _Tripwire:
    """Stands in for a sampler, until something asks it for indices."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        raise _Asked


def _asks(begin: Callable[[], Any]) -> bool:
    with isolate_rng(), contextlib.suppress(_Asked):
        begin()
        return False
    return True


def reads_its_sampler(batch_sampler: Any) -> bool:
    """Whether a pass over this batch sampler takes its indices from the `sampler` attribute."""
    probe = copy.copy(batch_sampler)
    probe.sampler = _Tripwire(batch_sampler.sampler)
    return _asks(lambda: next(iter(probe), None))


def reads_its_samplers(loader: DataLoader) -> bool:
    """Whether a pass over this loader takes its indices from the `sampler` or `batch_sampler` attribute."""
    if type(loader).__iter__ is DataLoader.__iter__ or type(loader).__init__ is DataLoader.__init__:
        return True
    probe = copy.copy(loader)
    wires = {name: _Tripwire(it) for name in ("sampler", "batch_sampler") if (it := getattr(loader, name)) is not None}
    vars(probe).update(wires, num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0, _iterator=None)
    return _asks(lambda: next(iter(probe), None))


def built_anew(loader: DataLoader, has_plain_batches: bool) -> DataLoader:
    """Call the constructor of the loader's class again, with the loader's attributes as its arguments."""
    own = inspect.signature(type(loader)).parameters
    names = [name for name, it in own.items() if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    if any(it.kind is it.VAR_KEYWORD for it in own.values()):
        names += inspect.signature(DataLoader).parameters
    order: dict[str, Any] = {"batch_sampler": loader.batch_sampler}
    if has_plain_batches:
        order = {name: getattr(loader, name) for name in ("sampler", "batch_size", "drop_last")}
    kept = [name for name in names if name not in _ORDER_ARGUMENTS]
    if lacking := [name for name in kept if not hasattr(loader, name)] + [it for it in order if it not in names]:
        raise TypeError(
            f"{type(loader).__name__} fixes its batches in its constructor, so it must be built again for each rank's"
            f" share. That needs {lacking}, as arguments and as attributes. Or split the data yourself, and pass"
            " `use_distributed_sampler=False`."
        )
    return type(loader)(**{name: getattr(loader, name) for name in kept}, **order)
