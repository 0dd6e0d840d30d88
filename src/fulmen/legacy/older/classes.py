"""Classes and decorators that Lightning removed between 1.0 and 1.8."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fulmen.callbacks import DeviceStatsMonitor, StochasticWeightAveraging
from fulmen.loggers.logger import Logger
from fulmen.loggers.tensorboard import TensorBoardLogger
from fulmen.runtime.strategies.ddp import DDPStrategy
from fulmen.utilities.apply_func import move_data_to_device
from fulmen.utilities.rank_zero import rank_zero_warn


class DDPPlugin(DDPStrategy):
    """`DDPStrategy`. The Trainer's `num_nodes` and `sync_batchnorm` overrule these, as they did then."""

    def __init__(
        self,
        parallel_devices: Any = None,
        num_nodes: int | None = None,
        cluster_environment: Any = None,
        sync_batchnorm: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(parallel_devices=parallel_devices, cluster_environment=cluster_environment, **kwargs)


class DDPSpawnPlugin(DDPPlugin):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"start_method": "spawn", **kwargs})


class TestTubeLogger(TensorBoardLogger):
    """Writes the TensorBoard events that Test Tube did, in `save_dir/name/version_N/tf`. It needs no Test Tube."""

    __test__ = False

    def __init__(
        self,
        save_dir: str,
        name: str = "default",
        description: str | None = None,
        debug: bool = False,
        version: int | None = None,
        create_git_tag: bool = False,
        log_graph: bool = False,
        prefix: str = "",
    ) -> None:
        super().__init__(save_dir, name, version, log_graph, default_hp_metric=False, prefix=prefix, sub_dir="tf")
        self.description = description
        if debug or create_git_tag:
            rank_zero_warn("TestTubeLogger writes TensorBoard files here: `debug` and `create_git_tag` have no effect.")


class LoggerCollection(Logger):
    """Several loggers as one."""

    def __init__(self, logger_iterable: Iterable[Logger]) -> None:
        super().__init__()
        self._loggers = list(logger_iterable)

    def __getitem__(self, index: int) -> Logger:
        return self._loggers[index]

    def _each(self, method: str, *args: Any, **kwargs: Any) -> None:
        for logger in self._loggers:
            getattr(logger, method)(*args, **kwargs)

    @property
    def experiment(self) -> list[Any]:
        return [getattr(logger, "experiment", None) for logger in self._loggers]

    @property
    def name(self) -> str:
        return "_".join(dict.fromkeys(str(logger.name) for logger in self._loggers))

    @property
    def version(self) -> str:
        return "_".join(dict.fromkeys(str(logger.version) for logger in self._loggers))

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._each("log_metrics", metrics, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self._each("log_hyperparams", params)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        self._each("log_graph", model, input_array)

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self._each("after_save_checkpoint", checkpoint_callback)

    def save(self) -> None:
        self._each("save")

    def finalize(self, status: str) -> None:
        self._each("finalize", status)


class GPUStatsMonitor(DeviceStatsMonitor):
    """Logs what `DeviceStatsMonitor` does, whichever figures it is asked for."""

    def __init__(self, *figures: bool, **named_figures: bool) -> None:
        super().__init__()
        if figures or named_figures:
            rank_zero_warn("GPUStatsMonitor logs the figures of DeviceStatsMonitor here, whatever its arguments.")


class AveragingAtOwnRates(StochasticWeightAveraging):
    """For `stochastic_weight_avg=True`: averages at the rates that the optimizer has by then."""

    def __init__(self) -> None:
        super().__init__(swa_lrs=1.0)

    def _start_averaging(self, trainer: Any, pl_module: Any) -> None:
        self._swa_lrs = [group["lr"] for group in trainer.optimizers[0].param_groups]
        super()._start_averaging(trainer, pl_module)


def auto_move_data(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Have a module's method move its arguments to the module's device."""

    @functools.wraps(fn)
    def moving(self: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = move_data_to_device((args, kwargs), self.device)
        return fn(self, *args, **kwargs)

    return moving
