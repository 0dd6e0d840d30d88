"""Fully sharded data parallelism, on PyTorch's `fully_shard`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from fulmen._torch.private import is_dtensor
from fulmen.runtime.accelerators import Accelerator
from fulmen.runtime.environments import ClusterEnvironment
from fulmen.runtime.precision import Precision
from fulmen.runtime.recompute import has_forward, recompute, select_modules
from fulmen.runtime.strategies.parallel import DEFAULT_TIMEOUT
from fulmen.runtime.strategies.sharded import ShardedStrategy, fsdp_units, materialise, own_tensors
from fulmen.storage.checkpoint_io import CheckpointIO
from fulmen.utilities.exceptions import check_choice

_SHARDINGS = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")
# Arguments of the first FSDP. Its successor always keeps parameters' names, limits and prefetches its gathers, and
# uses the rank's device; and we always start the ranks from the same weights.
_BUILT_IN = ("use_orig_params", "limit_all_gathers", "backward_prefetch", "forward_prefetch", "sync_module_states")
_OPTIONS = ("reshard_after_forward", "shard_placement_fn", "mp_policy", "offload_policy", "ignored_params")


def _outermost_callables(module: Module) -> Iterator[Module]:
    for child in module.children():
        yield from [child] if has_forward(child) else _outermost_callables(child)


def _uses(module: Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _average(gradient: Tensor) -> Tensor:
    gradient = (gradient / dist.get_world_size()).contiguous()
    dist.all_reduce(gradient)
    return gradient


class FSDPStrategy(ShardedStrategy):
    """Shards parameters, gradients and optimizer state over the ranks.

    Each module that `auto_wrap_policy` picks is gathered only while it runs. A policy is a set of classes or one of
    torch's wrap policies. `state_dict_type` is "full" (the Trainer's default) or "sharded" (Fabric's).
    """

    strategy_name = "fsdp"
    wraps_in_place = True

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
        cpu_offload: Any = None,
        mixed_precision: Any = None,
        auto_wrap_policy: Any = None,
        activation_checkpointing: Any = None,
        activation_checkpointing_policy: Any = None,
        sharding_strategy: Any = "FULL_SHARD",
        state_dict_type: str | None = None,
        device_mesh: tuple[int, int] | DeviceMesh | None = None,
        precision: Precision | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(accelerator, parallel_devices, cluster_environment, checkpoint_io, precision_plugin, precision)
        from torch.distributed.fsdp import CPUOffload, ShardingStrategy  # slow to import

        sharding = getattr(sharding_strategy, "name", sharding_strategy).upper()
        check_choice("sharding_strategy", sharding, _SHARDINGS, ValueError)
        self.sharding_strategy = ShardingStrategy[sharding]
        cpu_offload = CPUOffload(bool(cpu_offload)) if isinstance(cpu_offload, bool | None) else cpu_offload
        check_choice("state_dict_type", state_dict_type, ("full", "sharded", None), ValueError)
        for name in kwargs:
            check_choice("An argument of FSDPStrategy", name, (*_OPTIONS, *_BUILT_IN), TypeError)
        if activation_checkpointing is not None and activation_checkpointing_policy is not None:
            raise ValueError("activation_checkpointing is the old name of activation_checkpointing_policy. Give one.")
        self._process_group_backend, self._timeout = process_group_backend, timeout
        self._state_dict_type = state_dict_type
        self.cpu_offload, self.mixed_precision, self._device_mesh = cpu_offload, mixed_precision, cast(Any, device_mesh)
        self._wrap_policy = auto_wrap_policy
        self._recompute_policy = activation_checkpointing_policy or activation_checkpointing
        self.kwargs = {name: value for name, value in kwargs.items() if name in _OPTIONS}

    @classmethod
    def get_registered_strategies(cls) -> list[str]:
        """The names that select this strategy."""
        return ["fsdp", "fsdp_cpu_offload"]

    @property
    def mixed_precision_config(self) -> Any:
        """The dtypes that parameters are gathered and gradients are reduced in, if they are not the parameters' own."""
        return self.mixed_precision

    @property
    def _saves_shards(self) -> bool:  # type: ignore[override]
        return self._state_dict_type == "sharded" if self._state_dict_type else self.precision_plugin.for_fabric

    def setup_environment(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        super().setup_environment()
        shape = self._device_mesh
        if shape is None and "HYBRID" in self.sharding_strategy.name:
            shape = (self.num_nodes, self.world_size // self.num_nodes)
        elif shape is None:
            shape = (self.world_size, 1) if self.sharding_strategy.name == "NO_SHARD" else (self.world_size,)
        if isinstance(shape, (tuple, list)):
            names = ("replicate", "shard")[-len(shape) :]
            self._device_mesh = init_device_mesh(self.root_device.type, tuple(shape), mesh_dim_names=names)

    def setup_module(self, module: Module) -> Module:
        for part in select_modules(module, self._recompute_policy):
            recompute(part)
        # Under manual optimization the backward passes happen inside the step, which therefore cannot be a forward.
        by_parts = not self.precision_plugin.for_fabric and not getattr(module, "automatic_optimization", True)
        outermost = [part for part in _outermost_callables(module) if _uses(part)] if by_parts else [module]
        # A parameter that is tied to one outside a unit has to be gathered along with that one.
        everywhere = _uses(module)
        units = dict.fromkeys([*select_modules(module, self._wrap_policy), *outermost])
        for unit in [unit for unit in units if _uses(unit).items() <= everywhere.items()]:
            self._shard(unit)
        self._prepare(module)
        for parameter in module.parameters():
            if not is_dtensor(parameter) and parameter.requires_grad:
                parameter.register_hook(_average)
        self._move_plain_tensors(module)
        return module

    def _prepare(self, module: Module) -> None:
        """Give the tensors that no unit has taken yet the first rank's values."""
        inside = {part for unit in fsdp_units(module) for part in unit.modules()}
        free = [part for part in module.modules() if part not in inside]
        materialise(free, self.root_device)
        self._copy_from_first_rank(tensor for part in free for _, tensor in own_tensors(part))

    def _copy_from_first_rank(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if not is_dtensor(tensor):
                on_device = tensor.detach().to(self.root_device).contiguous()
                dist.broadcast(on_device, 0)
                tensor.detach().copy_(on_device)

    def sync_buffers(self) -> None:
        self._copy_from_first_rank(self.lightning_module.buffers())  # the ones that a checkpoint holds

    @property
    def _offloads(self) -> bool:
        return bool(getattr(self.cpu_offload, "offload_params", self.cpu_offload))

    def _shard(self, unit: Module, **_: Any) -> Module:
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

        if unit in fsdp_units(unit):
            return unit
        self._prepare(unit)
        options = {
            "reshard_after_forward": self.sharding_strategy.name in ("FULL_SHARD", "HYBRID_SHARD"),
            **self.kwargs,
        }
        if self._offloads:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self.root_device.type == "cuda")
        if isinstance(mixed := self.mixed_precision, MixedPrecisionPolicy):
            options["mp_policy"] = mixed
        elif mixed is not None:  # the first FSDP's record
            options["mp_policy"] = MixedPrecisionPolicy(mixed.param_dtype, mixed.reduce_dtype)
        scalars = {parameter for parameter in unit.parameters() if parameter.ndim == 0}  # nothing to split
        options["ignored_params"] = scalars | set(options.get("ignored_params") or ())
        fully_shard(unit, mesh=self._device_mesh, **options)
        return unit

    def model_sharded_context(self) -> AbstractContextManager:
        """Within it, torch's `wrap(module)` shards a module as soon as it is built."""
        from torch.distributed.fsdp.wrap import enable_wrap

        return enable_wrap(wrapper_cls=self._shard)
