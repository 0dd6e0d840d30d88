"""Walking nested batches: mappings, sequences, named tuples and dataclasses."""

import copy
import dataclasses
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

_HOST = torch.device("cpu")
_TEXT = (str, bytes, bytearray, range)


def _is_dataclass(data: Any) -> bool:
    return dataclasses.is_dataclass(data) and not isinstance(data, type)


def _copy_attributes(data: Any, twin: Any, replaced: Mapping[Any, tuple[Any, Any]]) -> Any:
    """Give `twin` the attributes of `data`. One that mirrors an item takes the new item; `replaced` has both."""
    attributes = getattr(data, "__dict__", {})
    if attributes is data:
        object.__setattr__(twin, "__dict__", twin)
        return twin
    new_tensors = {id(old): new for old, new in replaced.values() if isinstance(old, Tensor)}
    for name, value in attributes.items():
        old, new = replaced.get(name, (value, value))
        vars(twin)[name] = new_tensors.get(id(value), new if value is old else value)
    return twin


def _map_dict_subclass(data: Any, function: Callable[[Any], Any]) -> Any:
    """The subclass's constructor is not called, since it may take anything and do anything."""
    replaced = {key: (item, function(item)) for key, item in data.items()}
    kind: Any = type(data)
    twin, base = kind.__new__(kind), OrderedDict if isinstance(data, OrderedDict) else dict
    for key, (_, new) in replaced.items():
        base.__setitem__(twin, key, new)
    if isinstance(data, defaultdict):
        twin.default_factory = data.default_factory
    _copy_attributes(data, twin, replaced)
    for field in dataclasses.fields(data) if _is_dataclass(data) else ():
        if field.name not in replaced and hasattr(data, field.name):
            object.__setattr__(twin, field.name, function(getattr(data, field.name)))
    return twin


def _rebuilt(data: Any, items: dict[Any, Any] | list[Any]) -> Any:
    """A mapping or sequence of the user's own class, with new items.

    Its constructor may take anything, so that is called only if the items are not found among its attributes.
    """
    pairs = (
        zip(data.values(), items.values(), strict=True) if isinstance(items, dict) else zip(data, items, strict=True)
    )
    changed = {id(old): new for old, new in pairs if new is not old}
    found: set[int] = set()

    def replaced(value: Any) -> Any:
        if id(value) in changed:
            found.add(id(value))
            return changed[id(value)]
        return map_children(value, replaced) if type(value) in (dict, OrderedDict, list, tuple) else value

    attributes = {name: replaced(value) for name, value in getattr(data, "__dict__", {}).items()}
    if not attributes or found != changed.keys() or isinstance(data, tuple | deque):
        return type(data)(items)
    twin = object.__new__(type(data))
    vars(twin).update(attributes)
    return twin


def map_children(data: Any, function: Callable[[Any], Any]) -> Any:
    """A container like `data` with `function` applied to each item. Anything else is returned as it is."""
    kind: Any = type(data)
    if kind is list or kind is tuple:
        return kind([function(item) for item in data])
    if kind is not dict and isinstance(data, dict):
        return _map_dict_subclass(data, function)
    if _is_dataclass(data) and not isinstance(data, list):  # also if it is a mapping, whose items are its fields
        twin = copy.copy(data)
        for field in dataclasses.fields(data):
            if hasattr(data, field.name):
                object.__setattr__(twin, field.name, function(getattr(data, field.name)))  # frozen ones too
        return twin
    if isinstance(data, Mapping):
        items = {key: function(item) for key, item in data.items()}
        if isinstance(data, UserDict):
            twin = _copy_attributes(data, kind.__new__(kind), {})
            vars(twin)["data"] = items
            return twin
        return items if kind is dict else _rebuilt(data, items)
    if isinstance(data, list):
        twin, replaced = kind.__new__(kind), {index: (item, function(item)) for index, item in enumerate(data)}
        list.extend(twin, [new for _, new in replaced.values()])
        return _copy_attributes(data, twin, replaced)
    if isinstance(data, tuple) and hasattr(data, "_fields"):
        return kind(*map(function, data))
    if isinstance(data, Sequence) and not isinstance(data, _TEXT):
        return _rebuilt(data, [function(item) for item in data])
    return data


def leaves(data: Any, dtype: type | tuple[type, ...] = Tensor) -> Iterator[Any]:
    """Every item of the given type, depth first."""
    if isinstance(data, dtype):
        yield data
    elif _is_dataclass(data):
        yield from leaves([getattr(data, field.name, None) for field in dataclasses.fields(data)], dtype)
    elif isinstance(data, (Mapping, Sequence)) and not isinstance(data, _TEXT):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from leaves(item, dtype)


def apply_to_collection(
    data: Any,
    dtype: Any,
    function: Callable[..., Any],
    *args: Any,
    wrong_dtype: type | tuple[type, ...] = (),
    **kwargs: Any,
) -> Any:
    """A copy of a nested collection with `function` applied to every item of type `dtype`."""
    return _apply(dtype, wrong_dtype or (), lambda item: function(item, *args, **kwargs), data)


def _apply(dtype: Any, wrong_dtype: Any, function: Callable[[Any], Any], item: Any) -> Any:
    """An inner function that called itself would keep what `function` holds until the next garbage collection."""
    if isinstance(item, dtype) and not isinstance(item, wrong_dtype):
        return function(item)
    return map_children(item, partial(_apply, dtype, wrong_dtype, function))


def move_data_to_device(batch: Any, device: str | int | torch.device) -> Any:
    """Move every tensor, and every object with a `to` method, in a nested batch."""
    if type(device) is not torch.device:
        device = torch.device(device)
    kind = type(batch)
    if device == _HOST and (kind is list or kind is tuple or kind is dict):
        # A step on the CPU can be short enough for the walk below to show. Most of its batches need none.
        for item in batch.values() if kind is dict else batch:
            if type(item) is not Tensor or not item.is_cpu:
                break
        else:
            return kind(batch)
    # A copy to the host or to MPS that does not block could be read before it is complete.
    return _move(device, device.type not in ("cpu", "mps"), batch)


def _move(device: torch.device, non_blocking: bool, item: Any) -> Any:
    if isinstance(item, Tensor):
        return item if item.device == device else item.to(device, non_blocking=non_blocking)
    if callable(getattr(type(item), "to", None)):
        moved = item.to(device)
        return item if moved is None else moved
    return map_children(item, partial(_move, device, non_blocking))


def read_scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the one-element tensors among the values into numbers, with one copy per device and dtype."""
    result = dict(values)
    groups = defaultdict(list)
    for key, value in values.items():
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f"The metric {key!r} has {value.numel()} elements. Reduce it to one, e.g. `.mean()`.")
            if value.device.type == "xla":  # stacking there would be a graph to compile and to execute
                result[key] = value = value.cpu()
            groups[value.device, value.dtype].append(key)
        elif isinstance(value, Mapping):
            result[key] = read_scalars(value)
    for keys in groups.values():
        tensors = [result[key].reshape(()) if result[key].ndim else result[key] for key in keys]
        result.update(zip(keys, torch.stack(tensors).tolist(), strict=True))
    return result


def convert_tensors_to_scalars(data: Any) -> Any:
    """A copy of a nested collection with each one-element tensor replaced by its number."""
    return apply_to_collection(data, Tensor, lambda tensor: read_scalars({"value": tensor})["value"])
