"""Checking the Trainer's arguments, and working out what they imply for each other."""

import ast
import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch

from fulmen.dialect import current_dialect
from fulmen.runtime.recompute import check_policy
from fulmen.trainer.checks import FLAGS_OF_19
from fulmen.trainer.compiling.flag import check_compile
from fulmen.utilities.exceptions import MisconfigurationException, check_choice, did_you_mean
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn

Constructor = TypeVar("Constructor", bound=Callable[..., None])

LIMITS = ("limit_train_batches", "limit_val_batches", "limit_test_batches", "limit_predict_batches")
_DEFAULTS = {
    "logger": True,
    "enable_checkpointing": True,
    "enable_progress_bar": True,
    "enable_model_summary": True,
    "log_every_n_steps": 50,
    "num_sanity_val_steps": 2,
}
_OFF_IN_BAREBONES = (*_DEFAULTS, "fast_dev_run", "detect_anomaly", "profiler")


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _check_removed(name: str, names: list[str]) -> None:
    """Refuse an unknown argument, unless an older Lightning had it and the dialect is a 1.x."""
    from fulmen.legacy.older.table import FLAGS

    if name not in FLAGS:
        raise TypeError(f"Trainer has no argument {name!r}.{did_you_mean(name, names)}")
    if not current_dialect().old_constructors:
        raise TypeError(f"Lightning 2 has no Trainer argument {name!r}. Start with `fulmen run --dialect 1.4`.")


def with_outside_flags(init: Constructor) -> Constructor:
    """Let the Trainer's constructor also take `PL_TRAINER_*` variables and Lightning 1.9's arguments."""
    names = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def constructor(self: Any, *args: Any, **kwargs: Any) -> None:
        known = (*names, *FLAGS_OF_19)
        for name in kwargs:
            if name not in known:
                _check_removed(name, names)
        variables = {name: os.environ.get(f"PL_TRAINER_{name.upper()}") for name in known}
        if args:
            from fulmen.legacy.flags import DEFAULTS

            variables |= dict.fromkeys(list(DEFAULTS)[: len(args)])  # those given by position
        kwargs = {name: _literal(text) for name, text in variables.items() if text} | kwargs
        old_style = args or isinstance(kwargs.get("accumulate_grad_batches"), Mapping) or set(kwargs) - set(names)
        if old_style or current_dialect().old_constructors:
            from fulmen.legacy.flags import construct

            construct(self, init, args, kwargs)
        else:
            init(self, **kwargs)

    if current_dialect().old_constructors:  # packages pass on whichever of their settings the signature names
        from fulmen.legacy.flags import SIGNATURE

        constructor.__signature__ = SIGNATURE  # type: ignore[attr-defined]
    return cast(Constructor, constructor)


def _check_count(name: str, value: Any, least: int, optional: bool = False) -> None:
    if not (value is None and optional) and (not hasattr(value, "__index__") or value < least):
        hint = ", or -1 for no limit" if least == -1 else ""
        raise MisconfigurationException(f"{name}={value!r} must be a whole number, at least {max(least, 0)}{hint}.")


def check_maximum(name: str, value: Any) -> None:
    """Refuse a `max_epochs` or `max_steps` that is neither a count nor -1."""
    _check_count(
        name, int(value) if isinstance(value, float) and value.is_integer() else value, -1, name == "max_epochs"
    )


def _batch_count(name: str, value: Any) -> int | float:
    """A flag that is a number of batches, or a share of them."""
    if value is None:
        return 1.0
    if isinstance(value, (int, float)) and value >= 0 and (value <= 1 or value % 1 == 0):
        return value if value <= 1 else int(value)
    raise MisconfigurationException(f"{name}={value!r} must be a number of batches (int) or a share from 0.0 to 1.0.")


def _seconds(interval: Any) -> float:
    if isinstance(interval, str):
        if not re.fullmatch(r"\d+(:\d+){3}", interval.strip()):
            raise MisconfigurationException(f"val_check_interval={interval!r} is no time. Write it as 'DD:HH:MM:SS'.")
        interval = dict(zip(("days", "hours", "minutes", "seconds"), map(int, interval.split(":")), strict=True))
    return (timedelta(**interval) if isinstance(interval, Mapping) else interval).total_seconds()


def resolve_flags(given: dict[str, Any]) -> dict[str, Any]:
    """The flags with their defaults, after `barebones`, `fast_dev_run` and `overfit_batches` have had a say."""
    flags = dict(given)
    if flags["barebones"]:
        for name in _OFF_IN_BAREBONES:
            if flags[name]:
                raise ValueError(f"barebones=True turns off what {name}={flags[name]!r} asks for. Drop one of the two.")
        flags.update(dict.fromkeys(_DEFAULTS, False), log_every_n_steps=0, num_sanity_val_steps=0)
    flags.update({name: default for name, default in _DEFAULTS.items() if flags[name] is None})
    _check_numbers(flags)

    interval, flags["validation_seconds"] = flags["val_check_interval"], None
    if isinstance(interval, (str, timedelta, Mapping)):
        flags["validation_seconds"] = _seconds(interval)
    else:
        flags["val_check_interval"] = _batch_count("val_check_interval", interval)
        if interval == 0:
            raise MisconfigurationException(
                "val_check_interval=0 is no interval. For no validation, set limit_val_batches=0."
            )
        if flags["check_val_every_n_epoch"] is None and isinstance(interval, float):
            raise MisconfigurationException(
                f"val_check_interval={interval} is a share of an epoch, but check_val_every_n_epoch=None counts"
                " batches across epochs. Give it as an int."
            )
    flags.update({name: _batch_count(name, flags[name]) for name in (*LIMITS, "overfit_batches")})
    if flags["overfit_batches"]:
        flags.update(dict.fromkeys(LIMITS[:2], flags["overfit_batches"]))
    if flags["num_sanity_val_steps"] == -1:
        flags["num_sanity_val_steps"] = math.inf
    if batches := int(flags["fast_dev_run"]):
        flags.update(dict.fromkeys(LIMITS, batches), max_steps=batches, max_epochs=1, num_sanity_val_steps=0)
        flags.update(val_check_interval=1.0, validation_seconds=None, check_val_every_n_epoch=1)
        flags["fast_dev_run"] = batches == 1 or batches
        rank_zero_info(f"fast_dev_run: each loop takes {batches} batch(es), with no logs and no checkpoints.")
    return flags


def _check_numbers(flags: dict[str, Any]) -> None:
    check_maximum("max_epochs", flags["max_epochs"])
    check_maximum("max_steps", flags["max_steps"])
    for name, least, optional in (
        ("fast_dev_run", 0, False),
        ("check_val_every_n_epoch", 1, True),
        ("reload_dataloaders_every_n_epochs", 0, False),
        ("accumulate_grad_batches", 1, False),
        ("log_every_n_steps", 0, False),
        ("num_sanity_val_steps", -1, False),
    ):
        _check_count(name, flags[name], least, optional)
    if flags["gradient_clip_val"] is not None and not isinstance(flags["gradient_clip_val"], (int, float)):
        raise TypeError(f"gradient_clip_val={flags['gradient_clip_val']!r} must be a number.")
    if flags["gradient_clip_algorithm"] is not None:
        flags["gradient_clip_algorithm"] = str.lower(flags["gradient_clip_algorithm"])
        check_choice("gradient_clip_algorithm", flags["gradient_clip_algorithm"], ("norm", "value"))
    check_choice("deterministic", flags["deterministic"], (None, True, False, "warn"))
    check_compile(flags["compile"])
    _check_count("global_batch_size", flags["global_batch_size"], 1, optional=True)
    if flags["global_batch_size"] is not None and flags["accumulate_grad_batches"] != 1:
        raise MisconfigurationException(
            f"global_batch_size={flags['global_batch_size']} says how many batches make an update. Leave"
            f" accumulate_grad_batches={flags['accumulate_grad_batches']} out."
        )
    for name in ("weighted_loss", "validate_at_end"):
        check_choice(name, flags[name], (True, False))
    check_choice("shard_iterables", flags["shard_iterables"], (None, True, False))
    if (size := flags["micro_batch_size"]) not in (None, "auto") and (type(size) is not int or size < 1):
        raise MisconfigurationException(f"micro_batch_size={size!r} must be a number of rows, at least 1, or 'auto'.")
    check_choice("on_nonfinite", flags["on_nonfinite"], ("end", "warn", "skip", "stop"))
    check_policy("activation_checkpointing", flags["activation_checkpointing"])
    if flags["model_registry"]:
        raise MisconfigurationException(
            "model_registry uploads to Lightning AI's hosted service, which fulmen does not use. Give"
            " ModelCheckpoint a remote `dirpath` such as 's3://...' instead."
        )


def set_torch_switches(deterministic: bool | str | None, benchmark: bool | None) -> None:
    """Apply the two flags that are settings of the whole process."""
    if deterministic:
        if benchmark:
            rank_zero_warn("benchmark=True lets cuDNN pick kernels by timing, so deterministic=True may not hold.")
        benchmark = bool(benchmark)
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if benchmark is not None:
        torch.backends.cudnn.benchmark = benchmark
    if deterministic is not None:
        torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
