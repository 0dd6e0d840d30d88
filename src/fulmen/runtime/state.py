"""State dicts that read the same whether a module is compiled, wrapped or sharded."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from fulmen._torch.private import COMPILED_CHILD, is_dtensor, set_state_metadata, state_metadata
from fulmen.runtime.quantised import for_plain_layers
from fulmen.utilities.exceptions import did_you_mean
from fulmen.utilities.rank_zero import rank_zero_warn


def plain_key(key: str) -> str:
    """A state-dict key without the levels that `torch.compile` adds."""
    return ".".join(part for part in key.split(".") if part != COMPILED_CHILD) if COMPILED_CHILD in key else key


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str], metadata: Any) -> dict[str, Any]:
    result: Any = OrderedDict((rename(key), value) for key, value in state.items())
    if metadata is not None:
        set_state_metadata(result, metadata)
    return result


def _plain_metadata(state: Mapping[str, Any]) -> Any:
    metadata = state_metadata(state)
    return metadata and OrderedDict((plain_key(name), entry) for name, entry in metadata.items())


def plain_state_dict(module: Module) -> dict[str, Any]:
    """The module's state dict, with the keys that it would have if no part were compiled."""
    state = module.state_dict()
    return _renamed(state, plain_key, _plain_metadata(state)) if any(COMPILED_CHILD in key for key in state) else state


def load_plain_state_dict(module: Module, state: Mapping[str, Any], strict: bool = True) -> Any:
    """Load a state dict, whichever parts were compiled when it was saved and whichever are now."""
    names = [name for name, _ in module.named_modules(remove_duplicate=False)]
    if any(COMPILED_CHILD in name for name in (*names, *state)):
        # Parents come first, so that the name kept for a compiled part is that of the module inside the wrapper.
        owners = {plain_key(name): name for name in names}

        def rename(key: str) -> str:
            owner, _, leaf = plain_key(key).rpartition(".")
            return f"{owners.get(owner, owner)}.{leaf}".removeprefix(".")

        saved = _plain_metadata(state)
        state = _renamed(state, rename, saved and {owners.get(name, name): entry for name, entry in saved.items()})
    return module.load_state_dict(for_plain_layers(state, module), strict=strict)


def is_stateful(value: Any) -> bool:
    """Whether an object saves and restores itself."""
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def holds_stateful(value: Any) -> bool:
    """Whether a stateful object sits anywhere in nested dicts, lists and tuples."""
    if is_stateful(value):
        return True
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return any(map(holds_stateful, items))


def collect_state(state: Any, state_of: Callable[[Any], Any]) -> Any:
    """A copy of nested containers with each stateful object replaced by its state."""
    if is_stateful(state):
        return state_of(state)
    if not holds_stateful(state):
        return state
    if isinstance(state, Mapping):
        return {key: collect_state(value, state_of) for key, value in state.items()}
    return [collect_state(value, state_of) for value in state]


def missing_state(state: Any, saved: Any, prefix: str = "") -> list[str]:
    """Descriptions of the places in `state` that `saved` has nothing for."""
    problems = []
    for key in _keys(state):
        if key not in _keys(saved):
            problems.append(f"It has no {prefix}{key!r}.{did_you_mean(key, _keys(saved))}")
        elif _is_group(state[key]):
            problems += missing_state(state[key], saved[key], f"{prefix}{key!r} > ")
    return problems


def restore_state(state: Any, saved: Any, restore: Callable[[Any, Any], Any]) -> Any:
    """Restore stateful objects in place at any depth, and overwrite plain values. Returns what was left unused."""
    unused = {key: saved[key] for key in _keys(saved) if key not in _keys(state)}
    for key in [key for key in _keys(state) if key in _keys(saved)]:
        if is_stateful(state[key]):
            restore(state[key], saved[key])
        elif _is_group(state[key]):
            if rest := restore_state(state[key], saved[key], restore):
                unused[key] = rest
        elif not isinstance(state, tuple):
            state[key] = _overwritten(state[key], saved[key])
        else:
            rank_zero_warn(f"Item {key} of a tuple in the state cannot be overwritten. Use a list to restore it.")
    return unused


def _overwritten(old: Any, new: Any) -> Any:
    """`new`, but in the dicts of `old`, which the program may hold on to."""
    if old is new or not isinstance(old, dict) or not isinstance(new, dict):
        return new
    items = {key: _overwritten(old.get(key), value) for key, value in new.items()}
    old.clear()
    old.update(items)
    return old


def _keys(container: Any) -> Any:
    if isinstance(container, Mapping):
        return container.keys()
    return range(len(container) if isinstance(container, (list, tuple)) else 0)


def _is_group(value: Any) -> bool:
    return not is_stateful(value) and holds_stateful(value)


@contextlib.contextmanager
def following_parameters(module: Module, optimizers: Iterable[Any]) -> Iterator[None]:
    """Keep optimizers on a module's parameters, if the block replaces those with moved or sharded ones."""
    owners = {id(value): (owner, name) for owner in module.modules() for name, value in owner._parameters.items()}
    yield
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                new = getattr(*owners[id(old)], old) if id(old) in owners else old
                if new is not old and isinstance(new, Parameter):
                    group["params"][index] = new
                    if old in optimizer.state:
                        optimizer.state[new] = {key: like(new, item) for key, item in optimizer.state.pop(old).items()}


def like(target: Any, value: Any) -> Any:
    """A whole tensor that has the shape of `target`, moved or sharded as that is. Anything else as it is."""
    if not isinstance(value, Tensor) or is_dtensor(value) or value.shape != target.shape or value.ndim == 0:
        return value
    if not is_dtensor(target):
        return value.to(target.device)
    from torch.distributed.tensor import distribute_tensor

    sharded = distribute_tensor(value.detach(), target.device_mesh, target.placements, src_data_rank=None)
    return sharded.to(target.device)  # which is not the mesh's if the target is offloaded
