"""The Trainer's methods and attributes that only Lightning 1.9 has. Each takes the Trainer."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from fulmen import callbacks
from fulmen.core.argparsing import parse_env_variables
from fulmen.legacy.flags import DEFAULTS
from fulmen.legacy.notice import notice
from fulmen.legacy.older.members import MEMBERS
from fulmen.trainer.trainer import Trainer
from fulmen.tuner.tuning import Tuner

if TYPE_CHECKING:
    from fulmen.core.module import LightningModule


def tuner(trainer: Trainer) -> Tuner:
    notice(trainer._context, ["trainer.tuner"])
    return Tuner(trainer)


def tune(trainer: Any, data: tuple[Any, ...], scale_batch_size_kwargs: Any, lr_find_kwargs: Any) -> dict[str, Any]:
    """`data` has the first six arguments of the Tuner's methods."""
    result: dict[str, Any] = {}
    if trainer.auto_scale_batch_size:
        mode: Any = {"mode": trainer.auto_scale_batch_size} if isinstance(trainer.auto_scale_batch_size, str) else {}
        result["scale_batch_size"] = tuner(trainer).scale_batch_size(*data, **mode | (scale_batch_size_kwargs or {}))
    if trainer.auto_lr_find:
        name = trainer.auto_lr_find if isinstance(trainer.auto_lr_find, str) else ""
        options: dict[str, Any] = {"update_attr": True, "attr_name": name} | (lr_find_kwargs or {})
        result["lr_find"] = tuner(trainer).lr_find(*data, **options)
    return result


def _reset_dataloader(stage: str, trainer: Trainer, model: LightningModule | None = None) -> None:
    """Ask for a stage's data again."""
    loops: dict[str, Any] = {"train": trainer.fit_loop, "val": trainer._validation_loop, "test": trainer.test_loop}
    loop = loops.get(stage, trainer.predict_loop)
    if model is not None and trainer.lightning_module is None:
        loop.context.connect(model)
    if loop._data_source.instance is None:
        loop._data_source.attach(None, trainer.lightning_module, trainer.datamodule)
    loop._combined_loader = None
    loop.setup_data()


def member(trainer: Trainer | None, cls: type, name: str) -> Any:
    """The value of `trainer.<name>`, or with no Trainer, of `Trainer.<name>`."""
    if name == "default_attributes":
        return lambda: dict(DEFAULTS)
    if name == "match_env_arguments":
        return functools.partial(parse_env_variables, Trainer)
    assert trainer is not None
    if name.startswith("reset_"):
        return functools.partial(_reset_dataloader, name.split("_")[1], trainer)
    if name in MEMBERS:
        return MEMBERS[name](trainer)
    if name == "amp_backend":
        return "native" if "mixed" in trainer.precision_plugin.precision else None
    if name in DEFAULTS:
        return trainer._context.options.flags_of_19.get(name, DEFAULTS[name])
    schedules = [it for it in trainer.callbacks if isinstance(it, callbacks.GradientAccumulationScheduler)]
    values = {
        "tuner": lambda: tuner(trainer),
        "tuning": lambda: trainer.state.stage == "tune",
        "optimizer_frequencies": lambda: trainer.fit_loop.epoch_loop.train_step.frequencies,
        "data_parallel": lambda: hasattr(trainer.strategy, "set_world_ranks"),
        "prediction_writer_callbacks": lambda: [
            it for it in trainer.callbacks if isinstance(it, callbacks.BasePredictionWriter)
        ],
        "accumulation_scheduler": lambda: (
            schedules or [callbacks.GradientAccumulationScheduler({0: trainer.accumulate_grad_batches})]
        )[0],
    }
    return values[name]()
