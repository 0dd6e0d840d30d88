"""Telling objects of the real Lightning from ours, which they look like."""

from fulmen.names import finder, paths


def refuse_real_lightning(**arguments: object) -> None:
    """Explain the alias if an argument, or an item of one, is built on a class of the real Lightning."""
    for argument, given in arguments.items():
        for value in given if isinstance(given, (list, tuple)) else [given]:
            roots = (base.__module__.partition(".")[0] for base in type(value).__mro__)
            if root := next((it for it in roots if it in paths.ROOTS and not finder.is_served(it)), None):
                raise TypeError(
                    f"`{argument}` got a {type(value).__name__} that is built on the real `{root}`, whose classes"
                    " do not mix with fulmen's. Turn on the alias, which makes that package resolve to fulmen: start"
                    f" the program with `fulmen run`, or call `fulmen.alias()` before anything imports `{root}`."
                )
