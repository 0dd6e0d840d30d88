"""Everything random that decides what a loader yields."""

import zlib
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from fulmen.data.own_state import generators_in
from fulmen.utilities.seed import generator_state, is_generator, rng_state, set_generator_state, set_rng_state

_PARTS = ("batch_sampler", "sampler", "source", "dataset")


def _parts(owner: Any, path: str = "") -> dict[str, Any]:
    """The loader, its samplers and its data set, each under the path of attributes that leads to it."""
    found = {path: owner}
    for name in _PARTS:
        part = getattr(owner, "__dict__", {}).get(name)
        if hasattr(part, "__dict__") and path.count(".") < 4:
            found.update(_parts(part, f"{path}{name}."))
    return found


def global_checksums() -> dict[str, int]:
    """A number for each global generator, which changes when somebody draws from it."""
    states = rng_state(devices=False)
    return {name: zlib.crc32(it.numpy() if name == "torch" else repr(it).encode()) for name, it in states.items()}


class Randomness:
    """Snapshots of the global generators, of those that a loader's parts own, and of their epoch counters."""

    in_transforms: Mapping[str, Any] = {}  # the generators deeper in a data set that this process reads

    def __init__(self, loader: Any) -> None:
        self.parts = _parts(loader)
        self.generators = [
            (path, name) for path, part in self.parts.items() for name, it in self._vars(part) if is_generator(it)
        ]
        shallow = [getattr(self.parts[path], name) for path, name in self.generators]
        found = {} if getattr(loader, "num_workers", 0) else generators_in(self.parts.get("dataset."))
        self.in_transforms = {path: it for path, it in found.items() if all(it is not other for other in shallow)}
        self.initial_counters = self._counters()

    @staticmethod
    def _vars(part: Any) -> Any:
        return getattr(part, "__dict__", {}).items()

    def _counters(self) -> dict[str, int]:
        # Whatever produces an order may count its passes. What a map-style data set counts cannot affect the order.
        return {
            path + name: value
            for path, part in self.parts.items()
            if not isinstance(part, DataLoader) and (isinstance(part, IterableDataset) or not path.endswith("dataset."))
            for name, value in self._vars(part)
            if type(value) is int
        }

    def owned(self) -> dict[str, Any]:
        """The loader's own generators, and the counters that have moved since we first saw it."""
        state = {path + name: generator_state(getattr(self.parts[path], name)) for path, name in self.generators}
        for path, generator in self.in_transforms.items():
            state[path] = generator_state(generator)
        counters = self._counters().items()
        return state | {
            key: value for key, value in counters if value != self.initial_counters.get(key) or key.endswith("epoch")
        }

    def restore_owned(self, state: dict[str, Any]) -> None:
        for key, value in state.items():
            path, dot, name = key.rpartition(".")
            part = self.parts.get(path + dot)
            if key in self.in_transforms:
                set_generator_state(self.in_transforms[key], value)
            elif part is not None and type(value) is int:
                setattr(part, name, value)
            elif is_generator(generator := getattr(part, name, None)):
                set_generator_state(generator, value)

    @staticmethod
    def of_samples(state: dict[str, Any]) -> dict[str, Any]:
        """The part of an `owned` state that belongs to the data set's generators, and so not to the order."""
        return {key: it for key, it in state.items() if key.startswith(("dataset.", "/")) and type(it) is not int}

    def snapshot(self) -> dict[str, Any]:
        return {"global": rng_state(devices=False), "owned": self.owned()}

    def restore(self, snapshot: dict[str, Any]) -> None:
        set_rng_state(snapshot["global"])
        self.restore_owned(snapshot["owned"])
