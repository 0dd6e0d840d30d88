"""Fabric: devices, precision and many processes for a training loop that you write yourself."""

from typing import Any

from fulmen.fabric.fabric import Fabric
from fulmen.fabric.wrappers import is_wrapped
from fulmen.utilities.seed import seed_everything

__all__ = ["Fabric", "is_wrapped", "seed_everything"]


def __getattr__(name: str) -> Any:
    """Lightning's modules under `fabric`, such as `fabric.strategies`."""
    from fulmen.compat import finder

    finder.install([__name__])
    return finder.attribute(__name__, name)
