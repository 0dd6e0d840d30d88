"""Constructors that also take the arguments of Lightning 1.x."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fulmen.dialect import current_dialect

Init = TypeVar("Init", bound=Callable[..., None])


def translated_by(translator: str) -> Callable[[Init], Init]:
    """In a 1.x dialect, pass the arguments through the function of this name first."""

    def decorate(init: Init) -> Init:
        @functools.wraps(init)
        def constructor(self: Any, *args: Any, **kwargs: Any) -> None:
            if current_dialect().old_constructors:
                args, kwargs = _TRANSLATORS[translator](args, kwargs)
            init(self, *args, **kwargs)

        # Parsers read the types from here, and cannot use them as text.
        constructor.__signature__ = inspect.signature(init, eval_str=True)  # type: ignore[attr-defined]
        return cast(Init, constructor)

    return decorate


def _direction(arguments: dict[str, Any]) -> None:
    """Until 1.2, `mode="auto"` was the default, and guessed from the monitored name."""
    if arguments.get("mode", "auto" if current_dialect().default_monitor else None) == "auto":
        monitor = arguments.get("monitor") or ""
        arguments["mode"] = "max" if "acc" in monitor or monitor.startswith("fmeasure") else "min"


def early_stopping_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Today's arguments of `EarlyStopping`, from those of any 1.x."""
    given = dict(zip(("monitor", "min_delta", "patience", "verbose", "mode"), args, strict=False))
    if len(args) > len(given):
        return args, kwargs
    given |= kwargs
    if current_dialect().older_release:
        given.setdefault("monitor", "early_stop_on")
    _direction(given)
    return (), given


def checkpoint_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Today's arguments of `ModelCheckpoint`, from those of any 1.x."""
    if len(args) > 6:  # 1.9 had no `save_on_exception`, so its arguments from the seventh on come one earlier
        return (*args[:6], False, *args[6:]), kwargs
    given = dict(zip(("dirpath", "filename", "monitor", "verbose", "save_last", "save_top_k"), args, strict=False))
    given |= kwargs
    for name in ("period", "every_n_val_epochs"):
        if (epochs := given.pop(name, None)) is not None:
            given["every_n_epochs"] = epochs
    if (path := given.pop("filepath", None)) is not None:
        given["dirpath"], given["filename"] = (path, None) if os.path.isdir(path) else os.path.split(path)
    if prefix := given.pop("prefix", None):
        given["filename"] = f"{prefix}-{given.get('filename') or current_dialect().checkpoint_name}"
    if given.get("save_top_k", 1) is None:
        given["save_top_k"] = 1
    if not given.get("monitor") and given.get("save_top_k", 1) > 1:
        given["monitor"] = current_dialect().default_monitor
    _direction(given)
    return (), given


_TRANSLATORS = {it.__name__: it for it in (early_stopping_arguments, checkpoint_arguments)}
