"""Errors that users catch by name, and help for wording them."""

import difflib
from collections.abc import Iterable
from typing import Any


class MisconfigurationException(Exception):
    """The settings, the module or the data cannot work together as given."""


# Lightning's versions, or its Trainer and its Fabric, raise different types for one mistake. These are of both.


class BadValueError(MisconfigurationException, ValueError):
    """An argument has a value that cannot work."""


class BadTypeError(MisconfigurationException, TypeError):
    """An argument or a hook is of a kind that cannot work."""


class BadSetupError(MisconfigurationException, RuntimeError, ValueError):
    """The parts of a run contradict each other."""


class MissingAttributeError(MisconfigurationException, AttributeError):
    """The module lacks an attribute that it needs."""


class MissingVariableError(KeyError, ValueError):
    """The environment lacks a variable that the scheduler should have set."""

    __str__ = ValueError.__str__


class SIGTERMException(SystemExit):
    """Ends a pre-empted run, with the status that a shell reports for SIGTERM."""

    def __init__(self, code: int = 143) -> None:
        super().__init__(code)


class TunerExit(Exception):
    """Ends a run that only served a search, before any real step."""


class NonFiniteError(FloatingPointError):
    """Under `Trainer(on_nonfinite="stop")`, a loss or a gradient was NaN or infinite."""


def did_you_mean(word: Any, options: Iterable[Any]) -> str:
    """A sentence naming the nearest option, with a leading space, or "" if none is near."""
    nearest = difflib.get_close_matches(str(word), [str(option) for option in options], n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def check_choice(
    argument: str, value: Any, options: Iterable[Any], error: type[Exception] = MisconfigurationException
) -> None:
    """Refuse a value that is not one of the options."""
    options = list(options)
    if value not in options:
        listed = ", ".join(map(repr, options))
        raise error(f"{argument}={value!r} is not one of {listed}.{did_you_mean(value, options)}")
