"""Fabric: devices, precision and many processes for a training loop that you write yourself."""

import functools
from typing import TYPE_CHECKING

from fulmen.fabric.fabric import Fabric
from fulmen.fabric.wrappers import is_wrapped
from fulmen.names import finder
from fulmen.utilities.seed import seed_everything

__all__ = ["Fabric", "is_wrapped", "seed_everything"]

# Lightning's modules under `fabric`, such as `fabric.strategies`.
if TYPE_CHECKING:
    from fulmen.fabric import accelerators, loggers, plugins, strategies, utilities  # type: ignore[attr-defined]  # noqa: F401
else:
    __getattr__ = functools.partial(finder.attribute, __name__)
