"""The Trainer's arguments before 1.9, as those of 1.9."""

from typing import Any

from fulmen import callbacks
from fulmen.dialect import current_dialect
from fulmen.legacy.older.classes import AveragingAtOwnRates
from fulmen.legacy.older.table import FLAGS
from fulmen.runtime.resolve import StrategyRegistry
from fulmen.runtime.strategies.base import Strategy
from fulmen.trainer.defaults import as_list
from fulmen.utilities.exceptions import check_choice


def translate_older_flags(kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """1.9's arguments, and the removed ones that were given, which `RemovedHooks` acts on during a run."""
    flags = {name: value for name, value in kwargs.items() if name not in FLAGS}
    given = {name: value for name, value in kwargs.items() if name in FLAGS}
    older = {name: default for name, (_, default) in FLAGS.items()} | given
    _choose_strategy(flags, older["distributed_backend"])
    if added := _callbacks(flags, older):
        flags["callbacks"] = [*as_list(flags.get("callbacks")), *added]
    if older["reload_dataloaders_every_epoch"]:
        flags["reload_dataloaders_every_n_epochs"] = 1
    if isinstance(flags.get("profiler"), bool):
        flags["profiler"] = "simple" if flags["profiler"] else None
    if (given or current_dialect().older_release) and flags.get("amp_backend") in (None, "native"):
        flags.pop("amp_level", None)  # "O2" was the default, and counted only with Apex
    if flags.get("max_steps", None if "1.0" <= current_dialect().name <= "1.4" else -1) is None:
        flags["max_steps"], given["none_for_no_steps"] = -1, True
    return flags, given


def _choose_strategy(flags: dict[str, Any], backend: str | None) -> None:
    """A strategy used to be named by `distributed_backend` or `accelerator`, and configured in `plugins`."""
    accelerator = flags.get("accelerator")
    if isinstance(accelerator, str) and (accelerator in StrategyRegistry or accelerator.startswith(("ddp", "horovod"))):
        backend = flags.pop("accelerator") if accelerator != "xla" else backend
    if backend == "ddp_cpu":
        backend, flags["accelerator"] = "ddp_spawn", "cpu"
    plugins = as_list(flags.get("plugins"))
    strategies = [it for it in plugins if isinstance(it, Strategy) or (isinstance(it, str) and it in StrategyRegistry)]
    if strategies:
        flags["plugins"] = [it for it in plugins if it is not strategies[0]]
    if (strategies or backend) and flags.get("strategy") is None:
        flags["strategy"] = strategies[0] if strategies else backend


def _callbacks(flags: dict[str, Any], older: dict[str, Any]) -> list[Any]:
    def lacks(kind: type) -> bool:
        return not any(isinstance(it, kind) for it in as_list(flags.get("callbacks")))

    added: list[Any] = []
    saver, rate, summary = older["checkpoint_callback"], older["progress_bar_refresh_rate"], older["weights_summary"]
    if isinstance(saver, callbacks.Callback):
        added.append(saver)
    elif saver is False:
        flags["enable_checkpointing"] = False
    if lacks(callbacks.ProgressBar) and flags.get("enable_progress_bar", True):
        if rate == 0:
            flags["enable_progress_bar"] = False
        elif rate or older["process_position"]:
            added.append(callbacks.TQDMProgressBar(rate or 1, older["process_position"]))
    check_choice("weights_summary", summary, (None, "top", "full"))
    if summary is None:
        flags["enable_model_summary"] = False
    elif summary == "full" and lacks(callbacks.ModelSummary):
        added.append(callbacks.ModelSummary(max_depth=-1))
    if older["log_gpu_memory"] and lacks(callbacks.DeviceStatsMonitor) and flags.get("logger", True):
        added.append(callbacks.DeviceStatsMonitor(cpu_stats=False))
    if older["stochastic_weight_avg"] and lacks(callbacks.StochasticWeightAveraging):
        added.append(AveragingAtOwnRates())
    return added
