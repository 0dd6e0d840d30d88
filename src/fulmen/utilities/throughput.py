"""Samples, items and floating-point operations per second."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from fulmen.utilities.rank_zero import rank_zero_warn

# Dense peak TFLOPS from NVIDIA's data sheets: float64, float32, TF32, 16 bits. The first match in the name counts.
_PEAK_TERAFLOPS = {
    "h200 nvl": (30, 60, 417.5, 835.5),
    "h200": (34, 67, 494.5, 989.5),
    "h100 nvl": (30, 60, 417.5, 835.5),
    "h100 pcie": (25.6, 51.2, 378, 756),
    "h100": (33.5, 66.9, 494.7, 989.4),
    "a100": (9.7, 19.5, 156, 312),
    "rtx 4090": (None, 82.6, 82.6, 330.3),
    "rtx 3090": (None, 35.6, 35.6, 142),
    "l40s": (None, 91.6, 183, 362),
    "l40": (None, 90.5, 90.5, 181),
    "l4": (None, 30.3, 60, 121),
    "a40": (None, 37.4, 74.8, 149.7),
    "a10": (None, 31.2, 62.5, 125),
    "v100 pcie": (7, 14, 14, 112),
    "v100": (7.8, 15.7, 15.7, 125),
    "t4": (None, 8.1, 8.1, 65),
}


def get_available_flops(device: torch.device, dtype: torch.dtype | str) -> int | None:
    """The device's peak operations per second in this type, or None where it is not known."""
    if device.type != "cuda":
        return None
    name = torch.cuda.get_device_name(device)
    words = f" {name.lower().replace('-', ' ')} "
    peaks = next((peaks for chip, peaks in _PEAK_TERAFLOPS.items() if f" {chip} " in words), ())
    by_type = dict(zip((torch.float64, torch.float32, "tfloat32", torch.float16), peaks, strict=False))
    if dtype == torch.float32 and torch.get_float32_matmul_precision() != "highest":
        dtype = "tfloat32"
    peak = by_type.get(torch.float16 if dtype == torch.bfloat16 else dtype)
    if peak is None:
        rank_zero_warn(f"The peak speed of {name} in {dtype} is not known. Pass `available_flops` to get the MFU.")
        return None
    return int(peak * 1e12)


def meter_options(strategy: Any, given: dict[str, Any]) -> dict[str, Any]:
    """`Throughput`'s arguments for a strategy's hardware and precision, unless given."""
    options = {"world_size": strategy.world_size, **given}
    if "available_flops" not in options:
        bits = str(strategy.precision_plugin.precision).partition("-")[0]
        dtype = {"64": torch.float64, "16": torch.float16, "bf16": torch.bfloat16}.get(bits, torch.float32)
        options["available_flops"] = get_available_flops(strategy.root_device, dtype)
    return options


def measure_flops(model: torch.nn.Module, forward_fn: Callable[[], Any], loss_fn: Callable | None = None) -> int:
    """The operations in `forward_fn()`, and in the backward pass if `loss_fn` is given. Works on the meta device."""
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        output = forward_fn()
        if loss_fn is not None:
            loss_fn(output).backward()
    return counter.get_total_flops()


class Throughput:
    """Rates over the last `window_size` updates. With one device's peak `available_flops`, also the share used."""

    def __init__(
        self, available_flops: float | None = None, world_size: int = 1, window_size: int = 100, separator: str = "/"
    ) -> None:
        if world_size < 1 or window_size < 2:
            raise ValueError(f"Need `world_size` >= 1 and `window_size` >= 2, not {world_size} and {window_size}.")
        self.available_flops = available_flops
        self.world_size = world_size
        self.separator = separator
        self._totals: deque[dict[str, float]] = deque(maxlen=window_size)
        self._flops: deque[int | None] = deque(maxlen=window_size)

    def update(
        self, *, time: float, batches: int, samples: int, lengths: int | None = None, flops: int | None = None
    ) -> None:
        """Record this device's totals so far; only `flops` counts since the last update."""
        totals = {"time": time, "batches": batches, "samples": samples}
        if lengths is not None:
            totals["lengths"] = lengths
        if not batches <= samples <= totals.get("lengths", samples):
            raise ValueError(f"Totals must satisfy batches <= samples <= lengths, unlike {totals}.")
        if self._totals and (last := self._totals[-1]):
            if last.keys() != totals.keys():
                raise RuntimeError("Pass `lengths` in every update or in none.")
            if any(totals[name] <= last[name] for name in totals):
                raise ValueError(f"Totals must grow with each update, but {totals} follows {last}.")
        self._totals.append(totals)
        self._flops.append(flops)

    def compute(self) -> dict[str, float]:
        """The latest totals and, once the window is full, the rates."""
        first, last = self._totals[0], self._totals[-1]
        metrics = dict(last)
        if len(self._totals) != self._totals.maxlen:
            return metrics
        units = {"batches": "batches", "samples": "samples", "lengths": "items"}
        done = {unit: last[name] - first[name] for name, unit in units.items() if name in last}
        if None not in self._flops:
            done["flops"] = sum(filter(None, list(self._flops)[1:]))
        for unit, amount in done.items():
            rate = metrics[f"device{self.separator}{unit}_per_sec"] = amount / (last["time"] - first["time"])
            if self.world_size > 1:
                metrics[f"{unit}_per_sec"] = rate * self.world_size
            if unit == "flops" and self.available_flops:
                metrics[f"device{self.separator}mfu"] = rate / self.available_flops
        return metrics

    def reset(self) -> None:
        """Forget all updates."""
        self._totals.clear()
        self._flops.clear()


class ThroughputMonitor(Throughput):
    """A `Throughput` that knows a Fabric's hardware and logs through it."""

    def __init__(self, fabric: Any, **kwargs: Any) -> None:
        super().__init__(**meter_options(fabric.strategy, kwargs))
        self._fabric = fabric
        self.step = -1

    def compute_and_log(self, step: int | None = None, **kwargs: Any) -> dict[str, float]:
        """Log and return the metrics, at `step` or else at the one after the last."""
        self.step = self.step + 1 if step is None else step
        metrics = self.compute(**kwargs)
        self._fabric.log_dict(metrics=metrics, step=self.step)
        return metrics
