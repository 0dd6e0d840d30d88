"""Names for accelerators and strategies."""

import pkgutil
from collections.abc import Callable
from typing import Any

from fulmen.dialect import current_dialect
from fulmen.utilities.exceptions import MisconfigurationException, did_you_mean


class Registry(dict):
    """Maps a name to a class and the arguments that it is built with."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def register(
        self,
        name: str,
        factory: Callable[..., Any] | str | None = None,
        description: str | None = "",
        override: bool = False,
        **init_params: Any,
    ) -> Any:
        """Add a class, or a "module:Class" path to import on first use. Without either, acts as a decorator."""
        if not isinstance(name, str):
            raise TypeError(f"A {self.kind} is registered under a string, not {name!r}.")
        if name in self and not override:
            raise MisconfigurationException(f"The {self.kind} name {name!r} is taken. Pass override=True to reuse it.")
        factory = init_params.pop(self.kind, factory)

        def add(factory: Any) -> Any:
            self[name] = {
                self.kind: factory,
                f"{self.kind}_name": name,
                "description": description or "",
                "init_params": init_params,
            }
            return factory

        return add if factory is None else add(factory)

    def factory(self, name: str) -> Any:
        """The class registered under a name."""
        factory = self[name][self.kind]
        return pkgutil.resolve_name(factory) if isinstance(factory, str) else factory

    def get(self, name: str, default: Any = None) -> Any:
        """A new instance of what is registered under a name."""
        if name in self:
            return self.factory(name)(**self[name]["init_params"])
        if default is None:
            raise KeyError(f"No {self.kind} is registered as {name!r}.{did_you_mean(name, self)}")
        return default

    def remove(self, name: str) -> None:
        """Forget a name."""
        del self[name]

    def available_strategies(self) -> list[str]:
        """The registered names."""
        return list(self)

    def available_accelerators(self) -> Any:
        """The registered names: a set, or in the 1.9 dialect a sorted list."""
        return sorted(self) if current_dialect().old_constructors else set(self)
