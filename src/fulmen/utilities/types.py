"""Type aliases for the signatures of hooks."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor

PathLike: TypeAlias = str | os.PathLike[str]
STEP_OUTPUT: TypeAlias = Tensor | Mapping[str, Any] | None
TRAIN_DATALOADERS: TypeAlias = Any  # an iterable, or any nested collection of them
EVAL_DATALOADERS: TypeAlias = Any
