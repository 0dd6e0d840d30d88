"""OmegaConf's `${...}`, in a file that is not trusted and in what we log.

Reading `${name:...}` calls the function that is registered as `name`, which may run code or read a secret.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from fulmen.storage import secrets
from fulmen.storage.limits import Allowance, TooLargeError
from fulmen.utilities.rank_zero import rank_zero_warn

_LOOKUP_BYTES = 2048  # what one lookup is counted as; parsing it takes about as long as filling that much memory
_LONGEST_CHAIN = 50
_OPENING = re.compile(r"(\\*)\$\{")
# The one form that calls no resolver: a path within the config.
_PATH = re.compile(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")


class ResolverWarning(UserWarning):
    """A value in a file asks for an OmegaConf resolver, and is left as text."""


def disarm(nodes: list[Any], allowance: Allowance, name: str) -> None:
    """Escape, in place, the interpolations of these OmegaConf nodes that call resolvers, and pay for the others.

    Only the nodes' own dictionaries are read: their methods would resolve what they hold.
    """
    escaped = []
    for fields in (node.__dict__ for node in nodes):
        for field in ("_val", "_content"):
            text = fields.get(field)
            if isinstance(text, str) and "${" in _PATH.sub("_", text):
                fields[field] = _OPENING.sub(lambda it: it[0] if len(it[1]) % 2 else f"{it[1] * 2}\\${{", text)
                escaped += [text] if fields[field] != text else []
    costs: dict[int, int] = {}
    for node in nodes:
        if isinstance(_held(node), str) and "${" in _held(node):
            allowance.spend(_cost(node, costs, allowance, 0))
    if escaped:
        rank_zero_warn(
            f"{name} has {len(escaped)} value(s) such as {escaped[0][:60]!r}. Resolving them could run code or"
            " read your environment, so they stay text. If you trust the file, pass `weights_only=False`.",
            category=ResolverWarning,
        )


def logged_form(settings: Any) -> Any:
    """Settings as logs get them: credentials are masked, and what would call a resolver stays as it was written."""
    return secrets.mask_settings(settings, lambda it: _plain(it) if _is_private(it, set()) else it)


def _plain(config: Any) -> Any:
    def value_of(key: Any, node: Any) -> Any:
        if isinstance(_held(node), (dict, list)) and secrets.is_config(node):
            return _plain(node)
        if isinstance(_held(node), str) and "${" in _held(node) and not _is_private(node, set()):
            with contextlib.suppress(Exception):  # a path that leads nowhere is the program's to report
                return config[key]
        return _held(node)

    if isinstance(held := _held(config), dict):
        return {key: value_of(key, node) for key, node in held.items()}
    return [value_of(*it) for it in enumerate(held)] if isinstance(held, list) else held


def _is_private(node: Any, seen: set[int]) -> bool:
    """Whether reading all of a node would call a resolver, or copy a secret from under its name."""
    if node is None or id(node) in seen:
        return False
    seen.add(id(node))
    if not isinstance(text := _held(node), str):
        return any(_is_private(child, seen) for child in _children(node).values())
    for dots, path in _PATH.findall(text):
        target = _target(node, dots, path, Allowance(0))
        held = _held(target)
        is_secret = secrets.is_secret(path, held) or (isinstance(held, str) and secrets.mask_tokens(held) != held)
        if is_secret or _is_private(target, seen):
            return True
    return "${" in _PATH.sub("_", text)


def nodes_of(config: Any) -> Iterator[Any]:
    """A config that OmegaConf built from plain values, and all the nodes below it."""
    yield config
    for child in _children(config).values():
        yield from nodes_of(child)


def _held(node: Any) -> Any:
    fields = getattr(node, "__dict__", {})
    return fields.get("_val", fields.get("_content"))


def _children(node: Any) -> dict[str, Any]:
    held = _held(node)
    pairs = held.items() if type(held) is dict else enumerate(held) if type(held) in (list, tuple) else ()
    return {str(key): child for key, child in pairs}


def _cost(node: Any, costs: dict[int, int], allowance: Allowance, level: int) -> int:
    """What resolving all of a node takes. Thirty values that each name the one before twice would take for ever."""
    if level > _LONGEST_CHAIN:
        raise TooLargeError(f"has interpolations that lead through more than the limit of {_LONGEST_CHAIN} values")
    if id(node) not in costs:
        costs[id(node)] = 0  # OmegaConf itself reports a circle
        held = _held(node)
        paths = _PATH.findall(held) if isinstance(held, str) else []
        needed = [*_children(node).values(), *(_target(node, dots, path, allowance) for dots, path in paths)]
        own = 64 + _LOOKUP_BYTES * len(paths) + (len(held) if isinstance(held, str) else 0)
        costs[id(node)] = own + sum(_cost(it, costs, allowance, level + 1) for it in needed if it is not None)
    return costs[id(node)]


def _target(node: Any, dots: str, path: str, allowance: Allowance) -> Any:
    """The node that a path names, or the first interpolation on the way there."""
    for _ in range(len(dots) or _LONGEST_CHAIN):
        parent = getattr(node, "__dict__", {}).get("_parent")
        node = node if parent is None else parent
    for key in re.findall(r"[\w-]+", path):
        if isinstance(_held(node), str):
            break
        children = _children(node)
        allowance.spend(len(children))
        node = children.get(
            key, children.get(str(len(children) + int(key))) if re.fullmatch(r"-\d{1,9}", key) else None
        )
    return node
