"""Type aliases for the signatures of hooks."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from torch import Tensor, UntypedStorage, device

from fulmen.names.paths import names_of_lightning

PathLike: TypeAlias = str | os.PathLike[str]
STEP_OUTPUT: TypeAlias = Tensor | Mapping[str, Any] | None
_Device: TypeAlias = device | str | int
MAP_LOCATION: TypeAlias = (
    _Device | Callable[[UntypedStorage, str], UntypedStorage | None] | dict[_Device, _Device] | None
)
TRAIN_DATALOADERS: TypeAlias = Any  # an iterable, or any nested collection of them
EVAL_DATALOADERS: TypeAlias = Any


class Resumable(Protocol):
    """Whatever a checkpoint brings back."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


if TYPE_CHECKING:
    from fulmen.pytorch.utilities.types import *  # noqa: F403
else:
    __getattr__ = names_of_lightning(__name__)
