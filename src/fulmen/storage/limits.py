"""How far a file may expand as it is read. A few hundred bytes of pickle or YAML can otherwise fill any memory."""

import collections
import contextlib
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

FREE_BYTES = 64 * 2**20  # what any checkpoint may expand to
GROWTH = 32  # and beyond that, times its own size
PICKLE_DEPTH = 200

TEXT_BYTES = 2**20  # of a config or hyperparameter file
TEXT_DEPTH = 50
TEXT_VALUES = 100_000  # with aliases expanded

_SLOT, _CONTAINER, _TENSOR = 8, 64, 512  # about the bytes that Python spends on each
_SCALARS = frozenset((bool, float, type(None)))
_TEXTS = frozenset((str, bytes, bytearray))
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_CODE = (type, types.FunctionType, types.ModuleType)


class TooLargeError(ValueError):
    """A file is past one of the limits. Where the message has no subject, whoever knows the file's name adds it."""


class Allowance:
    """The bytes that one file may still expand to."""

    def __init__(self, file_size: int) -> None:
        self.limit = self.left = FREE_BYTES + GROWTH * file_size

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise TooLargeError(f"expands to more than {self.limit // 2**20:,} MiB, the limit for a file of its size")

    def spend_on(self, value: Any, iterated: bool = False) -> None:
        """Pay for a value as if each reference in it were a copy, which is what hashing or printing it costs.

        With `iterated`, the value is about to be looped over, so ranges and tensors count with all their items.
        """
        self.spend(_measure(value, iterated, {}, 0)[0])


def _measure(value: Any, iterated: bool, measured: dict[int, tuple[int, int]], level: int) -> tuple[int, int]:
    """The expanded size and the depth of a value, in time that grows only with its distinct parts."""
    kind = type(value)
    if kind in _SCALARS:
        return _SLOT, 0
    if kind is int:
        return _SLOT + value.bit_length() // 8, 0
    if kind in _TEXTS:
        return _SLOT + len(value), 0
    if id(value) not in measured:
        measured[id(value)] = _SLOT, 0  # for a value that holds itself
        size, depth = _own_size(value, iterated), 0
        for part in _parts(value) if level <= PICKLE_DEPTH else ():
            part_size, part_depth = _measure(part, iterated, measured, level + 1)
            size, depth = size + part_size, max(depth, part_depth)
        measured[id(value)] = size, depth + 1
    if level + measured[id(value)][1] > PICKLE_DEPTH:
        raise TooLargeError(f"nests deeper than the limit of {PICKLE_DEPTH} levels")
    return measured[id(value)]


def _own_size(value: Any, iterated: bool) -> int:
    if isinstance(value, torch.Tensor):
        if iterated:
            return _TENSOR * (1 + max(value.shape, default=0))
        is_dense = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
        # With a stride of 0, one stored number stands for any amount of them.
        return _SLOT + (max(value.nbytes - value.untyped_storage().nbytes(), 0) if is_dense else 0)
    if iterated and type(value) is range:
        return _CONTAINER * (1 + abs((value.stop - value.start) // value.step))
    if iterated and _is_array(value):
        return _CONTAINER * (1 + max(value.size, *value.shape, 0))
    return _CONTAINER


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, _CODE):
        return ()
    if type(value) is slice:
        return value.start, value.stop, value.step
    if _is_array(value):
        return value.flat if value.dtype.hasobject else ()
    # A file can set attributes that hide an object's methods, so they are taken from the class.
    parts = list(attributes.values()) if type(attributes := _attributes(value)) is dict else []
    if isinstance(value, dict):
        return [*parts, *dict.keys(value), *dict.values(value)]
    return [*parts, *value] if isinstance(value, _SEQUENCES) else parts


def _attributes(value: Any) -> Any:
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(value, "__dict__")


def _is_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def check_text_size(name: str, data: bytes) -> None:
    if len(data) > TEXT_BYTES:
        raise TooLargeError(f"{name} is larger than {TEXT_BYTES // 2**20} MiB, the limit for a config file.")


def check_yaml(name: str, text: str | bytes, most_values: int = TEXT_VALUES) -> None:
    """Walk the YAML events, which takes no recursion, and stop at the first one past a limit."""
    import yaml

    values = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # name: its values, its depth
    opened: list[list[Any]] = [[None, 0, 0]]  # anchor, values before it, depth of its deepest child
    # The pure Python parser is the one that reads the file next, and it accepts some text that the C one does not.
    with contextlib.suppress(yaml.YAMLError):  # the reader reports syntax, and the file may not be meant as YAML
        for event in yaml.parse(text, yaml.SafeLoader):
            size, depth = 0, 0
            if isinstance(event, yaml.ScalarEvent):
                size = 1 + len(event.value) // 1000
                anchors[event.anchor] = size, 0
            elif isinstance(event, yaml.CollectionStartEvent):
                opened.append([event.anchor, values, 0])
                anchors[event.anchor] = 1, TEXT_DEPTH  # an alias inside its own anchor nests without end
                size = 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before, below = opened.pop()
                anchors[anchor] = values - before, (depth := below + 1)
            elif isinstance(event, yaml.AliasEvent):
                size, depth = anchors.get(event.anchor, (1, 0))
            values += size
            opened[-1][2] = max(opened[-1][2], depth)
            if len(opened) - 1 + depth > TEXT_DEPTH:
                raise TooLargeError(f"{name} nests deeper than {TEXT_DEPTH} levels, the limit for a config file.")
            if values > most_values:
                raise TooLargeError(f"{name} holds more than {most_values:,} values, the limit for a config file.")
