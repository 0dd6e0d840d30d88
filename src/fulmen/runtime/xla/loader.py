"""A DataLoader whose batches arrive on the XLA device, and that ends the graph between them."""

import functools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from fulmen.runtime.xla import backend


class _DeviceLoader:
    """Mixed into the loader's own class, so that sharding, resuming and prediction see all that they did before."""

    _loader: Any
    _strategy: Any
    _copies_ahead: bool

    def __iter__(self) -> Iterator[Any]:
        return self._on_device(super().__iter__())  # type: ignore[misc]

    def _on_device(self, batches: Iterator[Any]) -> Iterator[Any]:
        strategy, errors = self._strategy, []

        def until_error() -> Iterator[Any]:
            try:
                yield from batches
            except Exception as error:  # torch_xla's thread would pass it off as the end of the data
                errors.append(error)

        device = strategy.root_device
        for batch in backend.copied_ahead(until_error(), device) if self._copies_ahead else batches:
            yield strategy.batch_to_device(batch)
            strategy.end_of_batch()
        if errors:
            raise errors[0]


@functools.cache
def _loader_class(original: type) -> type:
    return type(f"XLA{original.__name__}", (_DeviceLoader, original, backend.device_loader_class()), {})


def device_loader(loader: Any, strategy: Any, may_copy_ahead: bool) -> Any:
    """A twin of a DataLoader that is also an `MpDeviceLoader`. Any other iterable as it is."""
    if not isinstance(loader, DataLoader) or isinstance(loader, _DeviceLoader):
        return loader
    # Fetching ahead would spoil an exact resume, unless workers draw the random numbers and the position is ours.
    copies_ahead = may_copy_ahead and loader.num_workers > 0 and not hasattr(loader, "state_dict")
    twin: Any = object.__new__(_loader_class(type(loader)))  # type: ignore[arg-type]
    vars(twin).update(vars(loader), _iterator=None, _loader=loader, _strategy=strategy, _copies_ahead=copies_ahead)
    return twin
