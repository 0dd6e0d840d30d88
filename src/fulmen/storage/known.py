"""The classes and functions that hyperparameters from an untrusted file may name: the parts of a model."""

import enum
import sys
import types
from typing import Any

import torch

from fulmen._torch import private

_BASES = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, enum.Enum)
_TORCH_PACKAGES = ("torch.nn.", "torch.optim.")  # elsewhere, torch has modules that compile or unpickle their arguments
_VALUE_TYPES = (bool, int, float, str, list, tuple, dict)


def already_imported(module: str, name: str) -> Any:
    """Look a name up in plain dictionaries only: an import, or a module's `__getattr__`, would run code."""
    found = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if isinstance(found, (type, types.ModuleType)) else None
    return found


def is_model_part(value: Any) -> bool:
    """Whether this is a layer, optimizer, scheduler, activation or dtype, or something that the user has allowed."""
    if isinstance(value, torch.dtype) or any(value is it for it in (*_VALUE_TYPES, *private.user_safe_globals())):
        return True
    if isinstance(value, type):
        home = f"{value.__module__}."
        return issubclass(value, _BASES) and (not home.startswith("torch.") or home.startswith(_TORCH_PACKAGES))
    name = (
        getattr(value, "__name__", "_") if isinstance(value, (types.FunctionType, types.BuiltinFunctionType)) else "_"
    )
    if name.startswith("_") or not str(value.__module__).startswith("torch"):
        return False
    spaces = [vars(torch.nn.functional), vars(torch.nn.init)]
    return any(name in space and (value is space[name] or value is vars(torch).get(name)) for space in spaces)


def how_to_allow(path: str) -> str:
    return (
        f"If you trust the file, allow it with `torch.serialization.add_safe_globals([{path}])`, or pass"
        " `weights_only=False`."
    )
