"""Which of the model's settings come from the checkpoint that `--ckpt_path` names, and which from the user."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

Key = tuple[str, ...]

_NESTING = ("init_args", "dict_kwargs")  # words of a config that are no part of a setting's name


def _key(name: str) -> Key:
    return tuple(word for word in name.rstrip("+").replace("-", "_").split(".") if word not in _NESTING)


def _keys_in(settings: Any, above: Key = ()) -> Iterator[Key]:
    if not isinstance(settings, Mapping):
        yield above
        return
    for name, value in settings.items():
        yield from _keys_in(value, above + _key(str(name)))


def _of_model(keys: Iterator[Key]) -> set[Key]:
    """Without the subcommand, or "model" itself, which names a class."""
    return {key[key.index("model") + 1 :] for key in keys if "model" in key[:2]} - {(), ("class_path",)}


def typed_keys(args: Any) -> set[Key]:
    """The model's settings among a command's words, or in a config that a program passed in their place."""
    if not isinstance(args, (list, tuple)):
        return _of_model(_keys_in(args.as_dict() if hasattr(args, "as_dict") else args))
    words = [part for word in map(str, args) for part in (word.split("=", 1) if word.startswith("--") else [word])]
    keys = [_key(word[2:]) for word in words if word.startswith("--")]
    for option, value in itertools.pairwise(words):
        keys += _keys_in(_parsed(value), ("model",)) if option == "--model" else ()
    return _of_model(iter(keys))


def _parsed(value: str) -> Any:
    """What `--model` was given: settings, in a file or not, or the name of a class."""
    import yaml

    with contextlib.suppress(OSError, ValueError, yaml.YAMLError):  # the parser will report those
        return yaml.safe_load(Path(value).read_bytes() if os.path.isfile(value) else value)
    return None


def keys_in_files(paths: Any) -> set[Key]:
    """The model's settings in the files given to `--config`."""
    import yaml

    from fulmen.cli.config_files import careful_reading

    with careful_reading():
        texts = [it.read_text() if hasattr(it, "read_text") else it.get_content() for it in paths or () if it]
    return _of_model(key for text in texts for key in _keys_in(yaml.safe_load(text)))


def dicts_in(settings: Any) -> dict[Key, dict[str, object]]:
    """The model's parsed settings whose values are dicts."""
    return {_key(name): value for name, value in (settings or {}).items() if type(value) is dict}


def without(
    saved: dict[str, Any], keys: set[Key], dicts: dict[Key, dict[str, object]], above: Key = ()
) -> dict[str, Any]:
    """The saved hyperparameters that are left when these are taken out.

    The parser replaces a dict as a whole, so one that is left gets the user's entries from `dicts`.
    """
    own = {name: it for name, it in dicts.get(above, {}).items() if _has_any(above + _key(str(name)), keys)}
    left = {}
    for name, value in saved.items():
        key = above + _key(str(name))
        if key == above or key not in keys:
            left[name] = without(value, keys, dicts, key) if type(value) is dict else value
    return left | own


def _has_any(start: Key, keys: set[Key]) -> bool:
    return any(key[: len(start)] == start for key in keys)
