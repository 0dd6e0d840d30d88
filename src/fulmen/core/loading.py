"""Building a module or a data module from a checkpoint."""

import difflib
import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import torch

from fulmen.core import weights_origin
from fulmen.dialect import current_dialect
from fulmen.runtime import frozen
from fulmen.runtime.deepspeed import files as engine_files
from fulmen.runtime.state import load_plain_state_dict
from fulmen.storage import hparams_files, secrets, serialization, shards
from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.overrides import is_overridden, signature_of
from fulmen.utilities.parsing import AttributeDict
from fulmen.utilities.rank_zero import rank_zero_warn

_OLD_HPARAMS_KEYS = ("hparams", "module_arguments")


class class_only(classmethod):
    """A class method that refuses an instance, whose caller would expect it to be changed in place."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        method = super().__get__(instance, owner)
        if instance is None or current_dialect().loads_on_instances:
            return method

        def refuse(*args: Any, **kwargs: Any) -> None:
            name = f"{type(instance).__name__}.{self.__func__.__name__}"
            raise TypeError(f"`{name}` builds a new object. Call it on the class and use what it returns.")

        return refuse


def _present_devices(storage: Any, location: str) -> Any:
    """Keep a tensor on the device that it was saved from if this machine has it, and else on the CPU."""
    kind, _, index = location.partition(":")
    present = kind == "cuda" and int(index or 0) < torch.cuda.device_count()
    return None if present or (kind == "mps" and torch.backends.mps.is_available()) else storage


def _read(path: Any, map_location: Any, weights_only: bool | None) -> dict[str, Any]:
    is_path = isinstance(path, (str, os.PathLike))
    if is_path and engine_files.is_engines_folder(path):
        return engine_files.read_rest(path, weights_only) | {
            "state_dict": engine_files.whole_weights(path, weights_only)
        }
    folder = shards.find_folder(path) if is_path else None
    if folder is None:
        return serialization.load(path, map_location, weights_only)
    whole = shards.read(shards.open_lazily(folder, weights_only))  # on the CPU: shards have no one device
    return move_data_to_device(whole, map_location) if isinstance(map_location, (str, torch.device)) else whole


def _instantiator(path: str, trusted: bool) -> Callable[..., Any]:
    module, _, name = path.rpartition(".")
    if name == "instantiate_module" and module in ("lightning.pytorch.cli", "pytorch_lightning.cli", "fulmen.cli"):
        from fulmen.core.instantiate import instantiate_module  # it imports the classes that import this file

        return functools.partial(instantiate_module, trusted=trusted)
    if not trusted:
        raise ValueError(f"The checkpoint asks to be built by {path}. If you trust it, pass `weights_only=False`.")
    return getattr(importlib.import_module(module), name)


def _construct(cls: Any, checkpoint: dict[str, Any], overrides: dict[str, Any], trusted: bool) -> Any:
    saved: Any = {}
    for key in _OLD_HPARAMS_KEYS if issubclass(cls, torch.nn.Module) else ():
        old = checkpoint.get(key, {})
        saved.update(getattr(old, "__dict__", None) or old)
    stored, kind = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}), checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_TYPE)
    if type(stored) is kind and secrets.is_config(stored) and not saved:
        saved = stored  # a copy of its items would hold what their resolvers give, and pass that on to new files
    else:
        saved.update(stored)
        saved = kind(saved) if isinstance(kind, type) else AttributeDict(saved) if kind else saved
    saved, masked = secrets.without_masks(saved)
    if masked:
        rank_zero_warn(
            f"The credentials in the hyperparameters {masked} were not saved. Pass any that {cls.__name__} needs to"
            " `load_from_checkpoint`."
        )
    saved = saved if trusted else hparams_files.disarmed(saved, "The checkpoint")  # text may have become a config

    parameters = signature_of(cls.__init__).parameters
    named = [name for name, it in parameters.items() if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)][1:]
    whole = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME)
    arguments = {**({whole: saved} if whole in named else saved), **overrides}
    instantiator = arguments.pop("_instantiator", None)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        if unknown := [name for name in overrides if name not in named]:
            _refuse_misspelt(cls, unknown, [name for name in named if name not in overrides])
            rank_zero_warn(f"{cls.__name__} takes no {', '.join(unknown)}, so `load_from_checkpoint` left that out.")
        arguments = {name: value for name, value in arguments.items() if name in named or name == "_class_path"}
    if instantiator is not None:
        return _instantiator(instantiator, trusted)(cls, arguments)
    arguments.pop("_class_path", None)
    return cls(**arguments)


def _refuse_misspelt(cls: type, unknown: list[str], unset: list[str]) -> None:
    """A script may pass all its options, and then some are like none of the constructor's. A slip is like one."""
    meant = [difflib.get_close_matches(name, [it for it in unset if it[0] == name[:1]], 1, 0.8) for name in unknown]
    if all(meant):
        raise TypeError(f"{cls.__name__} takes no {unknown[0]!r}. Did you mean {meant[0][0]!r}?")


def load_from_checkpoint(
    cls: Any,
    path: Any,
    map_location: Any,
    hparams_file: Any,
    strict: bool | None,
    weights_only: bool | None,
    overrides: dict[str, Any],
) -> Any:
    """An instance of a module or data module class, with its saved arguments and state."""
    onto_cpu = current_dialect().loads_onto_cpu
    checkpoint = _read(path, map_location or ("cpu" if onto_cpu else _present_devices), weights_only)
    key, trusted = cls.CHECKPOINT_HYPER_PARAMS_KEY, serialization.is_trusted(weights_only)
    if hparams_file is not None:
        given = hparams_files.read_hparams_file(hparams_file, trusted, checkpoint.get(key))
        checkpoint[key] = {name: value for name, value in given.items() if name != "on_gpu"}
    checkpoint.setdefault(key, {}).update(overrides)
    instance = _construct(cls, checkpoint, overrides, trusted)

    if not isinstance(instance, torch.nn.Module):
        if type(instance).__qualname__ in checkpoint:
            instance.load_state_dict(checkpoint[type(instance).__qualname__])
        return instance
    module: Any = instance
    if "state_dict" not in checkpoint:
        raise KeyError(f"{path} has no 'state_dict', so no Trainer wrote it. For bare weights use `load_state_dict`.")
    if is_overridden("configure_model", module):
        module.configure_model()
    frozen.fill_in(checkpoint, module, path, module.strict_loading if strict is None else strict)
    module.on_load_checkpoint(checkpoint)
    if strict is not None and module._strict_loading not in (None, strict):
        raise ValueError(f"strict={strict} contradicts the module's `strict_loading`. Set only one of them.")
    keys = load_plain_state_dict(module, checkpoint["state_dict"], module.strict_loading if strict is None else strict)
    if getattr(keys, "missing_keys", None):
        rank_zero_warn(f"The checkpoint has no weights for {keys.missing_keys}; they stay as initialised.")
    if getattr(keys, "unexpected_keys", None):
        rank_zero_warn(f"The module has no place for the checkpoint's {keys.unexpected_keys}.")
    weights_origin.remember(module, weights_origin.WeightsOrigin.of_checkpoint(checkpoint, path))
    first = next((it for it in checkpoint["state_dict"].values() if isinstance(it, torch.Tensor)), None)
    return module if first is None or onto_cpu else module.to(first.device)
