"""The precision plugin that leaves loss scaling and the backward pass to DeepSpeed's engine."""

import re
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fulmen.runtime.precision import DTYPES, NO_CONTEXT, SHORT_NAMES, Precision, cast_floats, default_dtype
from fulmen.utilities.exceptions import MisconfigurationException, check_choice
from fulmen.utilities.overrides import is_default
from fulmen.utilities.rank_zero import rank_zero_warn


def _refuse_lossy_accumulation(engine: Any) -> None:
    """Older releases ignore `managed_gradient_accumulation`, and an offloaded stage 1 or 2 then keeps only one pass."""
    version = sys.modules["deepspeed"].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= (0, 20) or engine.gradient_accumulation_steps() != 1:
        return
    is_offloaded = engine.zero_optimization_stage() in (1, 2) and getattr(engine.optimizer, "cpu_offload", False)
    if is_offloaded and engine.optimizer.micro_step_id >= 0:  # a backward pass has come since the last step
        raise MisconfigurationException(
            f"DeepSpeed {version} loses gradients that are accumulated under stage 1 or 2 with an offloaded optimizer."
            " Install 'deepspeed>=0.20', use stage 3, or turn off the offloading or the accumulation."
        )


class DeepSpeedPrecision(Precision):
    """The engine computes in this format. With 16 bits, mixed or true, its optimizer keeps a float32 copy."""

    engine: Any = None  # the latest that the strategy has built

    def __init__(self, precision: str | int = "32-true") -> None:
        self.precision = SHORT_NAMES.get(str(precision), str(precision))
        check_choice("precision", self.precision, [name for name in DTYPES if name != "64-true"], ValueError)

    def convert_module(self, module: Module) -> Module:
        # The engine would cast too, but not a module in which some layers were built in shards already.
        return module if self.precision == "32-true" else module.to(dtype=DTYPES[self.precision])

    @property
    def _is_true_half(self) -> bool:
        return self.precision.endswith("16-true")

    def tensor_init_context(self) -> AbstractContextManager:
        return default_dtype(DTYPES[self.precision]) if self._is_true_half else NO_CONTEXT

    def convert_input(self, data: Any) -> Any:
        return data if self.precision == "32-true" else cast_floats(data, DTYPES[self.precision])

    def convert_output(self, data: Any) -> Any:
        return cast_floats(data, torch.get_default_dtype())

    def backward(self, tensor: Tensor, model: Any = None, *args: Any, **kwargs: Any) -> None:
        if args and (args[0] is None or isinstance(args[0], Optimizer)):  # the Trainer's optimizer
            args = args[1:]
        if not self.for_fabric and not is_default(model.backward):
            rank_zero_warn("DeepSpeed's engine does the backward pass, so the module's `backward` is not called.")
        engine = model if self.for_fabric and model is not None else self.engine
        _refuse_lossy_accumulation(engine)
        engine.backward(tensor, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "engine": None}
