"""The Trainer's attributes that Lightning removed between 1.0 and 1.8. Each function takes the Trainer."""

import dataclasses
from collections.abc import Callable
from typing import Any

from fulmen.runtime.environments import SLURMEnvironment


def _gpus(trainer: Any) -> list[int] | None:
    return trainer.device_ids if trainer.strategy.root_device.type == "cuda" else None


def _flag(trainer: Any, name: str) -> Any:
    return trainer.fit_loop.context.options.flags_of_19.get(name)


def _as_dict(config: Any) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}


MEMBERS: dict[str, Callable[[Any], Any]] = {
    "batch_idx": lambda trainer: trainer.fit_loop.batch_idx,
    "data_parallel_device_ids": _gpus,
    "get_model": lambda trainer: lambda: trainer.lightning_module,
    "gpus": lambda trainer: _flag(trainer, "gpus") or _gpus(trainer),
    "lr_schedulers": lambda trainer: list(map(_as_dict, trainer.lr_scheduler_configs)),
    "num_gpus": lambda trainer: len(_gpus(trainer) or ()),
    "num_processes": lambda trainer: trainer.num_devices,
    "on_gpu": lambda trainer: bool(_gpus(trainer)),
    "on_tpu": lambda trainer: trainer.strategy.root_device.type == "xla",
    "progress_bar_dict": lambda trainer: (
        trainer.lightning_module.get_progress_bar_dict() | trainer.progress_bar_metrics
    ),
    "root_gpu": lambda trainer: trainer.strategy.root_device.index if _gpus(trainer) else None,
    "running_sanity_check": lambda trainer: trainer.sanity_checking,
    "slurm_job_id": lambda trainer: SLURMEnvironment.job_id(),
    "terminate_on_nan": lambda trainer: bool(_flag(trainer, "terminate_on_nan")),
    "total_batch_idx": lambda trainer: trainer.fit_loop.total_batch_idx,
    "training_type_plugin": lambda trainer: trainer.strategy,
    "use_amp": lambda trainer: trainer.amp_backend is not None,
    "use_ddp": lambda trainer: trainer.strategy.is_distributed,
    "use_dp": lambda trainer: getattr(trainer.strategy, "strategy_name", None) == "dp",
    "weights_save_path": lambda trainer: _flag(trainer, "weights_save_path") or trainer.default_root_dir,
}
