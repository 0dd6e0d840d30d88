"""TPUs, through torch_xla. Only `backend` calls that library, and a run on other devices imports none of this."""

from fulmen.runtime.registry import Registry

# Each name's module, class and description.
_STRATEGIES = {
    "single_xla": ("base", "SingleDeviceXLAStrategy", "One XLA device"),
    "single_tpu": ("base", "SingleDeviceXLAStrategy", "One XLA device"),
    "xla": ("replicas", "XLAStrategy", "A replica on each XLA device"),
    "xla_debug": ("replicas", "XLAStrategy", "Replicas that explain each compilation"),
    "tpu_spawn": ("replicas", "XLAStrategy", "A replica on each XLA device"),
    "tpu_spawn_debug": ("replicas", "XLAStrategy", "Replicas that explain each compilation"),
    "xla_spmd": ("spmd", "XLASPMDStrategy", "One process that splits batches over its XLA devices"),
    "xla_fsdp": ("spmd", "XLAFSDPStrategy", "One process that splits batches and parameters over its XLA devices"),
}


def register_xla_strategies(registry: Registry, only: type | None = None) -> None:
    """Add the names of one XLA strategy; or of all, to be imported on first use."""
    for name, (module, kind, description) in _STRATEGIES.items():
        if only is None or only.__name__ == kind:
            options = {"debug": True} if name.endswith("_debug") else {}
            registry.register(name, only or f"{__name__}.{module}:{kind}", description, False, **options)
