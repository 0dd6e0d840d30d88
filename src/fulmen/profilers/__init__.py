"""Profilers, which show where a run spends its time."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fulmen.profilers.profiler import PassThroughProfiler, Profiler
from fulmen.utilities.exceptions import MisconfigurationException, did_you_mean
from fulmen.utilities.imports import on_first_use

if TYPE_CHECKING:
    from fulmen.profilers.python import AdvancedProfiler, SimpleProfiler
    from fulmen.profilers.pytorch import PyTorchProfiler
    from fulmen.profilers.xla import XLAProfiler

__all__ = ["AdvancedProfiler", "PassThroughProfiler", "Profiler", "PyTorchProfiler", "SimpleProfiler", "XLAProfiler"]

_HOMES = {"SimpleProfiler": "python", "AdvancedProfiler": "python", "PyTorchProfiler": "pytorch", "XLAProfiler": "xla"}
_BY_NAME = {name.removesuffix("Profiler").lower(): name for name in _HOMES}
__getattr__, __dir__ = on_first_use(__name__, _HOMES)


def resolve_profiler(flag: Profiler | str | None) -> Profiler:
    """The profiler that `Trainer(profiler=flag)` asks for."""
    if not flag:
        return PassThroughProfiler()
    if isinstance(flag, Profiler):
        return flag
    if isinstance(flag, str) and flag.lower() in _BY_NAME:
        return __getattr__(_BY_NAME[flag.lower()])()
    raise MisconfigurationException(
        f"`profiler` must be a Profiler or one of {list(_BY_NAME)}, not {flag!r}.{did_you_mean(str(flag), _BY_NAME)}"
    )
