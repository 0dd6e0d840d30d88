"""Profilers, which show where a run spends its time."""

from __future__ import annotations

from collections.abc import Callable

from fulmen.profilers.profiler import PassThroughProfiler, Profiler
from fulmen.profilers.python import AdvancedProfiler, SimpleProfiler
from fulmen.profilers.pytorch import PyTorchProfiler
from fulmen.utilities.exceptions import MisconfigurationException, did_you_mean

__all__ = ["AdvancedProfiler", "PassThroughProfiler", "Profiler", "PyTorchProfiler", "SimpleProfiler"]

_BY_NAME: dict[str, Callable[[], Profiler]] = {
    "simple": SimpleProfiler,
    "advanced": AdvancedProfiler,
    "pytorch": PyTorchProfiler,
}


def resolve_profiler(flag: Profiler | str | None) -> Profiler:
    """The profiler that `Trainer(profiler=flag)` asks for."""
    if not flag:
        return PassThroughProfiler()
    if isinstance(flag, Profiler):
        return flag
    if isinstance(flag, str) and flag.lower() in _BY_NAME:
        return _BY_NAME[flag.lower()]()
    raise MisconfigurationException(
        f"`profiler` must be a Profiler or one of {list(_BY_NAME)}, not {flag!r}.{did_you_mean(str(flag), _BY_NAME)}"
    )
