"""The Trainer's arguments in Lightning 1.9, and their translation into today's."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from fulmen import callbacks
from fulmen.core.callback import Callback
from fulmen.dialect import current_dialect
from fulmen.legacy.notice import notice
from fulmen.legacy.older import table
from fulmen.legacy.older.flags import translate_older_flags
from fulmen.legacy.older.hooks import give_bases_removed_hooks
from fulmen.loggers.logger import Logger
from fulmen.profilers import Profiler
from fulmen.runtime.accelerators import Accelerator, find_usable_cuda_devices
from fulmen.runtime.environments import ClusterEnvironment
from fulmen.runtime.layer_sync import LayerSync
from fulmen.runtime.precision import Precision
from fulmen.runtime.strategies.base import Strategy
from fulmen.runtime.unsupported import refuse
from fulmen.storage.checkpoint_io import CheckpointIO
from fulmen.trainer.checks import FLAGS_OF_19
from fulmen.trainer.defaults import as_list, ordered
from fulmen.utilities.exceptions import MisconfigurationException, check_choice
from fulmen.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer.trainer import Trainer

Plugin = Precision | CheckpointIO | ClusterEnvironment | LayerSync | str


def _constructor(
    self: Any,
    logger: Logger | Iterable[Logger] | bool = True,
    enable_checkpointing: bool = True,
    callbacks: list[Callback] | Callback | None = None,
    default_root_dir: str | None = None,
    gradient_clip_val: int | float | None = None,
    gradient_clip_algorithm: str | None = None,
    num_nodes: int = 1,
    num_processes: int | None = None,
    devices: list[int] | str | int | None = None,
    gpus: list[int] | str | int | None = None,
    auto_select_gpus: bool | None = None,
    tpu_cores: list[int] | str | int | None = None,
    ipus: int | None = None,
    enable_progress_bar: bool = True,
    overfit_batches: int | float = 0.0,
    track_grad_norm: int | float | str = -1,
    check_val_every_n_epoch: int | None = 1,
    fast_dev_run: int | bool = False,
    accumulate_grad_batches: int | dict[int, int] | None = None,
    max_epochs: int | None = None,
    min_epochs: int | None = None,
    max_steps: int = -1,
    min_steps: int | None = None,
    max_time: str | timedelta | dict[str, int] | None = None,
    limit_train_batches: int | float | None = None,
    limit_val_batches: int | float | None = None,
    limit_test_batches: int | float | None = None,
    limit_predict_batches: int | float | None = None,
    val_check_interval: int | float | None = None,
    log_every_n_steps: int = 50,
    accelerator: str | Accelerator | None = None,
    strategy: str | Strategy | None = None,
    sync_batchnorm: bool = False,
    precision: int | str = 32,
    enable_model_summary: bool = True,
    num_sanity_val_steps: int = 2,
    resume_from_checkpoint: str | None = None,
    profiler: Profiler | str | None = None,
    benchmark: bool | None = None,
    deterministic: bool | str | None = None,
    reload_dataloaders_every_n_epochs: int = 0,
    auto_lr_find: bool | str = False,
    replace_sampler_ddp: bool = True,
    detect_anomaly: bool = False,
    auto_scale_batch_size: str | bool = False,
    plugins: Plugin | list[Plugin] | None = None,
    amp_backend: str | None = None,
    amp_level: str | None = None,
    move_metrics_to_cpu: bool = False,
    multiple_trainloader_mode: str = "max_size_cycle",
    inference_mode: bool = True,
) -> None:
    """Exists for its signature."""


SIGNATURE = inspect.signature(_constructor, eval_str=True)
_KEYWORD = inspect.Parameter.KEYWORD_ONLY
OLDER = [inspect.Parameter(name, _KEYWORD, default=it[1], annotation=it[0]) for name, it in table.FLAGS.items()]
if current_dialect().older_release:  # `add_argparse_args` and `from_argparse_args` go by the signature
    SIGNATURE = SIGNATURE.replace(parameters=[*SIGNATURE.parameters.values(), *OLDER])
    give_bases_removed_hooks()
DEFAULTS = {name: parameter.default for name, parameter in list(SIGNATURE.parameters.items())[1:]}


def _hardware(old: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """`accelerator` and `devices`, from the flags that named both at once."""
    if old["ipus"]:
        refuse("IPU")
    if old["amp_level"] is not None or str(old["amp_backend"]).lower() == "apex":
        refuse("Apex")
    check_choice("amp_backend", old["amp_backend"], (None, "native"))
    accelerator, devices = flags.get("accelerator"), flags.get("devices")
    for name, kind in (("tpu_cores", "tpu"), ("gpus", "cuda"), ("num_processes", "cpu")):
        if old[name] in (None, 0, "0", "", []):
            continue
        if devices not in (None, "auto"):
            rank_zero_warn(f"{name}={old[name]!r} takes the place of devices={devices!r}. Pass only one of them.")
        accelerator, devices = kind if accelerator in (None, "auto") else accelerator, old[name]
        break
    else:
        if old["gpus"] is not None and accelerator is None:  # gpus=0 asks for the CPU in either dialect
            accelerator = "cpu"
    if old["auto_select_gpus"] and accelerator in ("gpu", "cuda") and isinstance(devices, int):
        devices = find_usable_cuda_devices(devices)
    return {"accelerator": accelerator, "devices": devices}


def _norm_order(value: Any) -> float:
    if value != "inf" and (not isinstance(value, (int, float)) or (value <= 0 and value != -1)):
        raise MisconfigurationException(f"track_grad_norm={value!r} must be a positive number, 'inf', or -1 for none.")
    return math.inf if value == "inf" else float(value)


def translate_flags(kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Today's arguments, and the 1.9 settings that have no counterpart among them."""
    flags = {name: value for name, value in kwargs.items() if name not in FLAGS_OF_19}
    old = {name: kwargs.get(name, DEFAULTS[name]) for name in FLAGS_OF_19}
    flags.update(_hardware(old, flags))
    old["track_grad_norm"] = _norm_order(old["track_grad_norm"])
    check_choice("multiple_trainloader_mode", old["multiple_trainloader_mode"], ("max_size_cycle", "min_size"))
    if "replace_sampler_ddp" in kwargs:
        flags["use_distributed_sampler"] = old["replace_sampler_ddp"]
    if "logger" in flags and flags["logger"] is None and current_dialect().old_constructors:
        flags["logger"] = False
    accumulate = flags.get("accumulate_grad_batches")
    if isinstance(accumulate, Mapping) and not current_dialect().old_constructors:
        schedule = callbacks.GradientAccumulationScheduler(dict(accumulate))
        flags["callbacks"] = [*as_list(flags.get("callbacks")), schedule]
    if accumulate is None or isinstance(accumulate, Mapping):
        flags["accumulate_grad_batches"] = 1
    return flags, old


def construct(trainer: Trainer, init: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Run the Trainer's constructor on arguments in 1.9's form."""
    by_position = dict(list(SIGNATURE.bind_partial(trainer, *args).arguments.items())[1:])
    if twice := by_position.keys() & kwargs.keys():
        raise TypeError(f"Trainer got {sorted(twice)} both by position and by name.")
    kwargs, older = (
        translate_older_flags(by_position | kwargs) if current_dialect().old_hooks else (by_position | kwargs, {})
    )
    flags, old = translate_flags(kwargs)
    _tell_callbacks(as_list(flags.get("callbacks")), "on_init_start", trainer)
    init(trainer, **flags)
    context = trainer._context
    context.options.flags_of_19, context.options.train_loaders_mode = old | older, old["multiple_trainloader_mode"]
    if trainer.dialect.old_constructors:
        _schedule_accumulation(trainer, kwargs.get("accumulate_grad_batches"))
    signs = [name for name in FLAGS_OF_19 if kwargs.get(name, DEFAULTS[name]) != DEFAULTS[name]]
    signs += ["positional arguments"] * bool(args)
    signs += ["a dict for accumulate_grad_batches"] * isinstance(kwargs.get("accumulate_grad_batches"), Mapping)
    notice(context, signs)
    _tell_callbacks(trainer.callbacks, "on_init_end", trainer)


def _tell_callbacks(listeners: list[Any], removed_hook: str, trainer: Trainer) -> None:
    for callback in listeners if current_dialect().old_hooks else ():
        if callable(hook := getattr(callback, removed_hook, None)):
            hook(trainer)


def _schedule_accumulation(trainer: Trainer, flag: Any) -> None:
    """A Trainer of 1.9 always has a `GradientAccumulationScheduler`, which decides the accumulation."""
    given = [it for it in trainer.callbacks if isinstance(it, callbacks.GradientAccumulationScheduler)]
    if given and flag is not None:
        raise MisconfigurationException("accumulate_grad_batches and a GradientAccumulationScheduler clash. Keep one.")
    if not given:
        scheduling = dict(flag) if isinstance(flag, Mapping) else {0: trainer.accumulate_grad_batches}
        given = [callbacks.GradientAccumulationScheduler(scheduling)]
        trainer.callbacks = ordered([*trainer.callbacks, *given])
    given[0].on_train_epoch_start(trainer)
