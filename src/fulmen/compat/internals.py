"""Private functions of Lightning's that packages call. `paths.txt` gives each its name and its place there."""

import functools
import importlib
import inspect
import json
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler

from fulmen.compat.migration import migrate_checkpoint
from fulmen.core import loading
from fulmen.core.argparsing import parse_env_variables
from fulmen.core.module import LightningModule
from fulmen.core.optimizer import LRSchedulerConfig, parse_optimizers
from fulmen.data import samplers
from fulmen.runtime.registry import Registry
from fulmen.utilities.exceptions import MisconfigurationException
from fulmen.utilities.overrides import is_overridden
from fulmen.utilities.rank_zero import rank_zero_only

default_pg_timeout: timedelta = importlib.import_module("torch.distributed.constants").default_pg_timeout


def load_from_checkpoint(
    cls: type,
    checkpoint_path: object,
    map_location: object = None,
    hparams_file: object = None,
    strict: bool | None = None,
    weights_only: bool | None = None,
    **kwargs: object,
) -> object:
    return loading.load_from_checkpoint(cls, checkpoint_path, map_location, hparams_file, strict, weights_only, kwargs)


def migrated(checkpoint: dict[str, object], checkpoint_path: object = None) -> dict[str, object]:
    return migrate_checkpoint(checkpoint)[0]


def init_optimizers(model: LightningModule) -> tuple[list[torch.optim.Optimizer], list[LRSchedulerConfig]]:
    return parse_optimizers(model.configure_optimizers(), model)[:2]


def get_rank() -> int:
    return rank_zero_only.rank


def defaults_from_env_vars(constructor: Callable[..., None]) -> Callable[..., None]:
    """Let a constructor take the arguments that it is not given from `PL_CLASS_NAME` variables."""

    @functools.wraps(constructor)
    def construct(self: object, *args: object, **kwargs: object) -> None:
        by_position = list(inspect.signature(constructor).parameters)[1 : len(args) + 1]
        from_variables = vars(parse_env_variables(type(self)))
        constructor(
            self, *args, **{name: it for name, it in from_variables.items() if name not in by_position} | kwargs
        )

    return construct


def without_gradients(method: Callable[..., object]) -> Callable[..., object]:
    """Decorates the `run` of a subclass of an evaluation loop."""

    @functools.wraps(method)
    def run(loop: Any, *args: object, **kwargs: object) -> object:
        with loop._without_gradients():
            return method(loop, *args, **kwargs)

    return run


def is_limit_reached(current: int, maximum: int = -1) -> bool:
    return -1 != maximum <= current


def convert_floats(tensor: Tensor, dst_type: torch.dtype) -> Tensor:
    return tensor.to(dst_type) if tensor.is_floating_point() else tensor


def register_classes(registry: Registry, method: str, module: ModuleType, parent: type) -> None:
    """Have each subclass of `parent` in a module add its names to a registry."""
    for _, cls in inspect.getmembers(module, inspect.isclass):
        if issubclass(cls, parent) and is_overridden(method, cls, parent):
            getattr(cls, method)(registry)


def check_devices_type(device_ids: object) -> None:
    indices = device_ids if isinstance(device_ids, (list, tuple)) else []
    if type(device_ids) not in (int, str, list, tuple) or any(type(it) is not int for it in indices):
        raise TypeError(f"devices={device_ids!r} must be a number, a string, or a list of numbers.")


def check_unique(device_ids: Sequence[int]) -> None:
    if len(set(device_ids)) < len(device_ids):
        raise MisconfigurationException(f"devices={device_ids!r} names a device twice.")


def parse_devices_text(s: object) -> object:
    if not isinstance(s, str):
        return s
    return [int(it) for it in s.split(",") if it.strip()] if "," in s else int(s)


def count_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def set_sampler_epoch(dataloader: object, epoch: int) -> None:
    for sampler in samplers.epoch_samplers(dataloader):
        sampler.set_epoch(epoch)


def with_sampler(dataloader: DataLoader, sampler: object, mode: object = None) -> DataLoader:
    return samplers.with_sampler(dataloader, sampler)


def is_shuffled(dataloader: object) -> bool:
    return samplers.is_map_loader(dataloader) and not isinstance(samplers.index_sampler(dataloader), SequentialSampler)  # type: ignore[arg-type]


def update_bar(bar: Any, value: int) -> None:
    if not bar.disable:
        bar.update(value - bar.n)


def prefix_keys(metrics_dict: dict[str, float], prefix: str, separator: str) -> dict[str, float]:
    return {f"{prefix}{separator}{name}": value for name, value in metrics_dict.items()}


def is_json_serializable(value: object) -> bool:
    try:
        return bool(json.dumps(value))
    except (TypeError, ValueError, OverflowError):
        return False
