"""Loading data: sharding it over ranks, combining loaders, and resuming in the middle of a pass."""

from fulmen.data.combined import CombinedLoader

__all__ = ["CombinedLoader"]
