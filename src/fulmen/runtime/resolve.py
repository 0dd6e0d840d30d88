"""From the hardware flags of a Trainer or a Fabric to one strategy with all its parts in place."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from fulmen.dialect import current_dialect
from fulmen.runtime.accelerators import Accelerator, AcceleratorRegistry, CUDAAccelerator, MPSAccelerator
from fulmen.runtime.environments import ClusterEnvironment, LightningEnvironment, detect_environment, is_interactive
from fulmen.runtime.layer_sync import LayerSync, TorchSyncBatchNorm
from fulmen.runtime.precision import DTYPES, SHORT_NAMES, Precision, answer_to_short_name, precision_for
from fulmen.runtime.registry import Registry
from fulmen.runtime.strategies.base import SingleDeviceStrategy, Strategy
from fulmen.runtime.strategies.ddp import DDPStrategy
from fulmen.runtime.strategies.parallel import ParallelStrategy
from fulmen.runtime.unsupported import UNSUPPORTED_NAMES, refuse
from fulmen.runtime.xla import register_xla_strategies
from fulmen.storage.checkpoint_io import CheckpointIO
from fulmen.utilities.exceptions import MisconfigurationException, check_choice
from fulmen.utilities.imports import is_installed
from fulmen.utilities.rank_zero import rank_zero_info, rank_zero_warn

StrategyRegistry = Registry("strategy")
"""The names that `strategy=` takes. `register(name, cls)` adds one."""
StrategyRegistry.register("single_device", SingleDeviceStrategy, "One process on one device")
DDPStrategy.register_strategies(StrategyRegistry)
register_xla_strategies(StrategyRegistry)
_HERE = "fulmen.runtime.strategies"
StrategyRegistry.register("dp", f"{_HERE}.dp:DataParallelStrategy", "One process that splits batches over its GPUs")
for _name in ("fsdp", "fsdp_native"):
    StrategyRegistry.register(_name, f"{_HERE}.fsdp:FSDPStrategy", "Parameters sharded over the ranks")
for _name in ("fsdp_cpu_offload", "fsdp_full_shard_offload", "fsdp_native_full_shard_offload"):
    StrategyRegistry.register(_name, f"{_HERE}.fsdp:FSDPStrategy", "Shards kept in host memory", cpu_offload=True)
_OFFLOAD = {"stage": 3, "offload_optimizer": True, "offload_parameters": True}
_TO_NVME = dict.fromkeys(("remote_device", "offload_params_device", "offload_optimizer_device"), "nvme")
_DEEPSPEED: dict[str, dict[str, Any]] = {
    "deepspeed": {},
    **{f"deepspeed_stage_{stage}": {"stage": stage} for stage in (1, 2, 3)},
    "deepspeed_stage_1_offload": {"stage": 1, "offload_optimizer": True},
    "deepspeed_stage_2_offload": {"stage": 2, "offload_optimizer": True},
    "deepspeed_stage_3_offload": _OFFLOAD,
    "deepspeed_stage_3_offload_nvme": _OFFLOAD | _TO_NVME,
}
for _name, _arguments in _DEEPSPEED.items():
    StrategyRegistry.register(_name, "fulmen.runtime.deepspeed.strategy:DeepSpeedStrategy", "ZeRO", **_arguments)

# Fabric raises built-in exceptions where the Trainer raises its own.
Error = Callable[[type[Exception]], type[Exception]]


def resolve(
    accelerator: Any = "auto",
    strategy: Any = "auto",
    devices: Any = "auto",
    num_nodes: int = 1,
    precision: Any = None,
    plugins: Any = None,
    sync_batchnorm: bool = False,
    for_fabric: bool = False,
) -> Strategy:
    """Check the flags and build the strategy that they describe. None means "not given"."""

    def error(for_fabric_users: type[Exception]) -> type[Exception]:
        return for_fabric_users if for_fabric else MisconfigurationException

    if for_fabric or os.environ.get("LT_CLI_USED") == "1":
        accelerator, strategy = _from_command("accelerator", accelerator), _from_command("strategy", strategy)
        devices, precision = _from_command("devices", devices), _from_command("precision", precision)
        num_nodes = int(_from_command("num_nodes", num_nodes, default=1))
    if not isinstance(num_nodes, int) or num_nodes < 1:
        raise ValueError(f"num_nodes={num_nodes!r} must be a whole number of machines, at least 1.")
    if devices in (0, "0", []):
        raise error(ValueError)(f"devices={devices!r} leaves nothing to run on. Ask for at least one, or 'auto'.")
    given = _sort_plugins(plugins, error)
    precision = _precision_name(precision, given, error)
    strategy = _named_strategy(strategy)
    if strategy is not None:
        accelerator = _take_parts(strategy, accelerator, given, precision, error)

    accelerator = _accelerator(accelerator, error)
    parallel_devices = getattr(strategy, "_parallel_devices", None) or _devices(accelerator, devices)
    device_type = getattr(parallel_devices[0], "type", "cpu")  # a user's accelerator may list anything
    environment = given.get(ClusterEnvironment)
    if getattr(strategy, "strategy_name", None) == "dp" and device_type == "cpu":
        rank_zero_warn("strategy='dp' splits batches over GPUs. On the CPU, 'ddp' is used instead.")
        strategy = StrategyRegistry.get("ddp")
    if device_type == "xla" or _runs_on_xla(strategy):
        strategy = _xla_strategy(strategy, accelerator, parallel_devices, num_nodes)
    elif strategy is None and (len(parallel_devices) > 1 or num_nodes > 1):
        environment = environment or detect_environment()
        strategy = StrategyRegistry.get(_default_parallel_strategy(environment, num_nodes, for_fabric))
    elif strategy is None or getattr(strategy, "_takes_device", False):
        strategy = SingleDeviceStrategy(parallel_devices[0])

    strategy.accelerator = accelerator
    strategy.precision_plugin = given.get(Precision) or _precision(precision or "32-true", device_type)
    strategy.precision_plugin.for_fabric = for_fabric
    answer_to_short_name(strategy.precision_plugin)
    if CheckpointIO in given:
        strategy.checkpoint_io = given[CheckpointIO]
    if sync_batchnorm and not isinstance(given.setdefault(LayerSync, TorchSyncBatchNorm()), TorchSyncBatchNorm):
        raise MisconfigurationException("sync_batchnorm=True and a LayerSync plugin do one job. Keep one of the two.")
    if isinstance(strategy, ParallelStrategy):
        if isinstance(accelerator, MPSAccelerator):
            raise ValueError(f"{type(strategy).__name__} cannot run on MPS. Use strategy='auto' or accelerator='cpu'.")
        strategy.parallel_devices, strategy.num_nodes = parallel_devices, num_nodes
        strategy.cluster_environment = environment or strategy.default_environment()
        strategy._layer_sync = given.get(LayerSync)
        strategy.set_world_ranks()
    strategy._configure_launcher()
    if is_interactive() and not getattr(strategy.launcher, "is_interactive_compatible", True):
        raise error(RuntimeError)(
            f"{type(strategy).__name__} starts this script again, and a notebook has none. Use strategy='ddp_notebook'."
        )
    return strategy


def _from_command(name: str, value: Any, default: Any = "auto") -> Any:
    """A flag that `fulmen run` was given, which the code may repeat but not contradict."""
    from_command = os.environ.get(f"LT_{name.upper()}")
    if from_command is None:
        return value
    if value not in (None, default) and str(value) != from_command:
        raise ValueError(
            f"The code has {name}={value!r} and the command line has --{name.replace('_', '-')} {from_command}."
            " Remove one of them."
        )
    return from_command


def _sort_plugins(plugins: Any, error: Error) -> dict[type, Any]:
    kinds = (Precision, CheckpointIO, ClusterEnvironment, LayerSync)
    given: dict[type, Any] = {}
    for plugin in plugins if isinstance(plugins, (list, tuple)) else [] if plugins is None else [plugins]:
        kind = next((kind for kind in kinds if isinstance(plugin, kind)), None)
        if kind is None:
            names = ", ".join(kind.__name__ for kind in kinds)
            raise error(TypeError)(f"plugins holds {plugin!r}, which is an instance of none of {names}.")
        if given.setdefault(kind, plugin) is not plugin:
            raise error(ValueError)(f"plugins holds more than one {kind.__name__}. Keep one.")
    return given


def _precision_name(precision: Any, given: dict[type, Any], error: Error) -> str | None:
    if precision is None:
        return None
    if str(precision).startswith("transformer-engine"):
        refuse("Transformer Engine")
    name = SHORT_NAMES.get(str(precision), str(precision))
    legacy = current_dialect().short_precision_names
    check_choice("precision", name, DTYPES, error(ValueError) if legacy else ValueError)
    if Precision in given and not legacy:
        raise ValueError(f"precision={precision!r} and the {type(given[Precision]).__name__} plugin clash. Keep one.")
    return None if legacy and name == "32-true" else name  # 1.9's default, which a plugin overrules


def _named_strategy(strategy: Any) -> Any:
    if strategy is None or strategy == "auto" or isinstance(strategy, Strategy):
        return None if strategy == "auto" else strategy
    name = strategy.lower() if isinstance(strategy, str) and strategy not in StrategyRegistry else strategy
    _refuse_unsupported(name, StrategyRegistry)
    check_choice("strategy", name, ["auto", *StrategyRegistry], ValueError)
    built = StrategyRegistry.get(name)
    built._takes_device = name in ("single_device", "single_xla", "single_tpu")
    return built


def _refuse_unsupported(name: Any, registry: Registry) -> None:
    for prefix, product in UNSUPPORTED_NAMES.items():
        if isinstance(name, str) and name.startswith(prefix) and name not in registry:
            refuse(product)


def _take_parts(strategy: Any, accelerator: Any, given: dict[type, Any], precision: str | None, error: Error) -> Any:
    """Add the parts that a strategy was built with to the plugins, and return the accelerator to use."""
    owner = type(strategy).__name__
    own = {
        Precision: strategy._precision_plugin,
        CheckpointIO: strategy._checkpoint_io,
        ClusterEnvironment: strategy.cluster_environment,
    }
    # A strategy that has served one Trainer still holds the parts that it was given then, and flags overrule those.
    reused, strategy._resolved = getattr(strategy, "_resolved", False), True
    for kind, part in own.items():
        clash = kind in given or (kind is Precision and precision)
        if part is not None and clash and not reused and given.get(kind) is not part:
            raise error(ValueError)(f"The {owner} has its own {kind.__name__}, and a flag gives another. Keep one.")
        if part is not None and not clash:
            given[kind] = part
    if not reused:
        strategy._built_with_devices = bool(getattr(strategy, "_parallel_devices", None))
    elif isinstance(strategy, ParallelStrategy) and not strategy._built_with_devices:  # type: ignore[attr-defined]
        strategy.parallel_devices = None
    unset = accelerator in (None, "auto")
    if strategy.accelerator is not None and unset:
        return strategy.accelerator
    if strategy.accelerator is not None and not reused:
        raise error(ValueError)(f"The {owner} has its own accelerator, so leave accelerator={accelerator!r} out.")
    if _runs_on_xla(strategy):
        return "tpu" if unset else accelerator
    devices = getattr(strategy, "_parallel_devices", None)
    if isinstance(strategy, SingleDeviceStrategy) and not getattr(strategy, "_takes_device", False):
        devices = [strategy.root_device]
    device_type = getattr(devices[0], "type", None) if devices else None
    if device_type in ("cpu", "cuda", "mps"):
        if unset:
            return device_type
        if accelerator in (("cuda", "mps", "gpu") if device_type == "cpu" else ("cpu", "tpu")):
            raise error(ValueError)(f"The {owner} has {device_type} devices, so accelerator={accelerator!r} is wrong.")
    return accelerator


def _accelerator(flag: Any, error: Error) -> Accelerator:
    if flag is None and current_dialect().default_to_cpu:
        flag = "cpu"
    if flag in (None, "auto", "gpu"):
        kinds: list[Any] = [MPSAccelerator, CUDAAccelerator]
        if flag != "gpu" and is_installed("torch_xla"):
            kinds.insert(0, AcceleratorRegistry.factory("tpu"))
        found = next((kind.name() for kind in kinds if kind.is_available()), "cpu")
        if flag == "gpu" and found == "cpu":
            raise error(RuntimeError)("accelerator='gpu', but this machine shows none. Use 'cpu' or 'auto'.")
        flag = found
    if not isinstance(flag, Accelerator):
        _refuse_unsupported(flag, AcceleratorRegistry)
        check_choice("accelerator", flag, ["auto", "gpu", *AcceleratorRegistry], ValueError)
        flag = AcceleratorRegistry.get(flag)
    flag.check_available(error(RuntimeError))
    return flag


def _xla_strategy(strategy: Any, accelerator: Accelerator, devices: list[torch.device], num_nodes: int) -> Strategy:
    if getattr(devices[0], "type", None) != "xla":
        raise ValueError(f"{type(strategy).__name__} needs accelerator='tpu', not a {type(accelerator).__name__}.")
    if strategy is None and (len(devices) > 1 or num_nodes > 1):
        return StrategyRegistry.get("xla")
    if strategy is None or getattr(strategy, "_takes_device", False):
        return StrategyRegistry.factory("single_xla")(devices[0])
    if not _runs_on_xla(strategy):
        raise ValueError(f"{type(strategy).__name__} cannot run on TPUs. Use strategy='auto', 'xla' or 'xla_spmd'.")
    if not isinstance(strategy, (SingleDeviceStrategy, ParallelStrategy)):  # SPMD
        if num_nodes > 1:
            raise ValueError(f"strategy='xla_spmd' runs on one machine, not num_nodes={num_nodes}. Use 'xla'.")
        strategy.parallel_devices = devices
    return strategy


def _runs_on_xla(strategy: Any) -> bool:
    return getattr(strategy, "runs_on_xla", False)


def _devices(accelerator: Accelerator, flag: Any) -> list[torch.device]:
    if flag is None or flag == "auto":
        flag = accelerator.auto_device_count()
        if flag > 1 and is_interactive() and not current_dialect().default_to_cpu:
            rank_zero_info(f"Using 1 of {flag} devices, as this is a notebook. devices={flag} uses all of them.")
            flag = 1
    return accelerator.get_parallel_devices(accelerator.parse_devices(flag))


def _default_parallel_strategy(environment: ClusterEnvironment, num_nodes: int, for_fabric: bool) -> str:
    if num_nodes > 1 or environment.creates_processes_externally or type(environment) is not LightningEnvironment:
        return "ddp"
    if is_interactive() and sys.platform != "win32":
        return "ddp_fork"
    return "ddp_spawn" if current_dialect().spawn_by_default and not for_fabric else "ddp"


def _precision(name: str, device_type: str) -> Precision:
    if name == "64-true" and device_type == "mps":
        raise ValueError("MPS has no float64. Use another precision, or accelerator='cpu'.")
    if name == "16-mixed" and device_type in ("cpu", "xla"):
        place = "the CPU" if device_type == "cpu" else "TPUs"
        rank_zero_warn(f"precision='16-mixed' is for GPUs. On {place}, 'bf16-mixed' is used instead.")
        name = "bf16-mixed"
    if device_type == "xla":
        from fulmen.runtime.xla.plugins import XLAPrecision

        return XLAPrecision(name)
    return precision_for(name, device_type)
