"""Lightning's type aliases, and the flags that packages import from its `imports` modules."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypedDict, Union, runtime_checkable

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fulmen.core.optimizer import LRSchedulerConfig
from fulmen.utilities.imports import is_installed
from fulmen.utilities.types import MAP_LOCATION

# These stay `Union`s, which programs may combine with strings in their own annotations.
# ruff: noqa: UP007
_PATH = Union[str, Path]
_DEVICE = Union[torch.device, str, int]
_MAP_LOCATION_TYPE = Union[MAP_LOCATION, None]
_PARAMETERS = Iterator[torch.nn.Parameter]
_NUMBER = Union[int, float]
_METRIC = Union[Tensor, int, float, torch.nn.Module]
_METRIC_COLLECTION = Union[_METRIC, Mapping[str, _METRIC]]
_EVALUATE_OUTPUT = list[Mapping[str, float]]
_PREDICT_OUTPUT = Union[list[Any], list[list[Any]]]
EPOCH_OUTPUT = list[Union[Tensor, dict[str, Any]]]
ReduceOp = torch.distributed.ReduceOp
LRSchedulerTypeTuple = (LRScheduler, ReduceLROnPlateau)
LRSchedulerTypeUnion = LRSchedulerPLType = Union[LRScheduler, ReduceLROnPlateau]
LRSchedulerType = Union[type[LRScheduler], type[ReduceLROnPlateau]]


class LRSchedulerConfigType(TypedDict, total=False):
    scheduler: LRScheduler
    name: str | None
    interval: str
    frequency: int
    reduce_on_plateau: bool
    monitor: str | None
    strict: bool


class OptimizerConfig(TypedDict):
    optimizer: Optimizer


class OptimizerLRSchedulerConfig(OptimizerConfig, total=False):
    lr_scheduler: LRScheduler | LRSchedulerConfigType
    monitor: str


OptimizerLRScheduler = Union[
    Optimizer,
    Sequence[Optimizer],
    tuple[Sequence[Optimizer], Sequence[Union[LRScheduler, LRSchedulerConfig]]],
    OptimizerConfig,
    OptimizerLRSchedulerConfig,
    Sequence[OptimizerConfig],
    None,
]


@runtime_checkable
class _Stateful(Protocol):
    def state_dict(self) -> dict[Any, Any]: ...

    def load_state_dict(self, state_dict: dict[Any, Any]) -> None: ...


@runtime_checkable
class Steppable(Protocol):
    def step(self, closure: Callable[[], float] | None = ...) -> float | None: ...


@runtime_checkable
class Optimizable(Steppable, _Stateful, Protocol):
    param_groups: list[dict[Any, Any]]


FLOAT16_EPSILON, FLOAT32_EPSILON, FLOAT64_EPSILON = (
    torch.finfo(dtype).eps for dtype in (torch.float16, torch.float32, torch.float64)
)
_IS_WINDOWS = sys.platform == "win32"
_IS_INTERACTIVE = hasattr(sys, "ps1") or bool(sys.flags.interactive)
_OMEGACONF_AVAILABLE, _RICH_AVAILABLE, _TORCHVISION_AVAILABLE = map(is_installed, ("omegaconf", "rich", "torchvision"))
_TENSORBOARD_AVAILABLE, _WANDB_AVAILABLE = is_installed("tensorboard"), is_installed("wandb")
_COMET_AVAILABLE, _MLFLOW_AVAILABLE, _ONNX_AVAILABLE = map(is_installed, ("comet_ml", "mlflow", "onnx"))
_TRUE = True  # every `_TORCH_GREATER_EQUAL_*` flag: we need a newer torch than any of them asks about
