"""A PyTorch training framework that runs Lightning code unchanged.

Every name loads on first use, so that `fulmen run` can start a program without importing torch first.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from fulmen.names import finder, paths

if TYPE_CHECKING:
    from fulmen import (  # type: ignore[attr-defined]  # noqa: F401
        accelerators,
        callbacks,
        cli,
        core,
        data,
        demos,
        fabric,
        loggers,
        loops,
        plugins,
        profilers,
        pytorch,
        strategies,
        trainer,
        tuner,
        utilities,
    )
    from fulmen.compat import alias
    from fulmen.core.callback import Callback
    from fulmen.core.datamodule import LightningDataModule
    from fulmen.core.module import LightningModule
    from fulmen.fabric.fabric import Fabric
    from fulmen.trainer.trainer import Trainer
    from fulmen.utilities.seed import seed_everything

__version__ = "0.2.0"
__all__ = [
    "Callback",
    "Fabric",
    "LightningDataModule",
    "LightningModule",
    "Trainer",
    "accelerators",
    "alias",
    "callbacks",
    "loggers",
    "plugins",
    "profilers",
    "seed_everything",
    "strategies",
    "tuner",
    "utilities",
]

_HOMES = {
    "Callback": "core.callback",
    "Fabric": "fabric.fabric",
    "LightningDataModule": "core.datamodule",
    "LightningModule": "core.module",
    "Trainer": "trainer.trainer",
    "alias": "compat",
    "seed_everything": "utilities.seed",
}
_SUBMODULES = {*__all__, "cli", "core", "data", "demos", "fabric", "loops", "overrides", "pytorch", "trainer"} - set(
    _HOMES
)

finder.install(())
# Without this, `torch.cuda.is_available()` starts the driver, and ranks that are forked later cannot use CUDA.
# Notebooks call it all the time, and so does building a `GradScaler`.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
# Ranks that can never meet are found through torch's flight recorder. Newer releases have it on, at this size.
os.environ.setdefault("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"))


def _fetch(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with paths.collector_paused():
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})


if not TYPE_CHECKING:  # a type checker would take every misspelt name for one of ours
    __getattr__ = _fetch
