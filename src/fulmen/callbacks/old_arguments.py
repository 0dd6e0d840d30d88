"""Constructors that also take the arguments of Lightning 1.x."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fulmen.dialect import current_dialect

Init = TypeVar("Init", bound=Callable[..., None])


def translated_by(translator: str) -> Callable[[Init], Init]:
    """In a 1.x dialect, pass the arguments through this function of `fulmen.legacy.older.table` first."""

    def decorate(init: Init) -> Init:
        @functools.wraps(init)
        def constructor(self: Any, *args: Any, **kwargs: Any) -> None:
            if current_dialect().old_constructors:
                from fulmen.legacy.older import table

                args, kwargs = getattr(table, translator)(args, kwargs)
            init(self, *args, **kwargs)

        # Parsers read the types from here, and cannot use them as text.
        constructor.__signature__ = inspect.signature(init, eval_str=True)  # type: ignore[attr-defined]
        return cast(Init, constructor)

    return decorate
