"""Linear layers in 4 or 8 bits, on bitsandbytes."""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from fulmen.runtime.precision import Precision, cast_floats, default_dtype
from fulmen.utilities.exceptions import check_choice
from fulmen.utilities.imports import require
from fulmen.utilities.rank_zero import rank_zero_warn

_MODES = ("nf4", "nf4-dq", "fp4", "fp4-dq", "int8", "int8-training")
_OUTLIER_THRESHOLD = 6.0  # the value of the LLM.int8() paper
_MARK_OF_4_BITS, _SCALES_OF_8_BITS = ".weight.quant_state.", "SCB"


def _bitsandbytes() -> Any:
    return require("bitsandbytes", extra="bitsandbytes")


def _is_quantised(layer: Module) -> bool:
    return type(layer).__module__.startswith("bitsandbytes")


class BitsandbytesPrecision(Precision):
    """Replaces the module's `nn.Linear` layers by quantised ones, which are frozen unless `mode` is "int8-training".

    `mode` is "nf4" or "fp4", either with "-dq" for double quantisation, "int8" or "int8-training". The rest of the
    module computes in `dtype`. `ignore_modules` names submodules to leave alone.
    """

    changes_layers = True

    def __init__(
        self, mode: str = "nf4", dtype: torch.dtype | None = None, ignore_modules: set[str] | None = None
    ) -> None:
        check_choice("mode", mode, _MODES, ValueError)
        _bitsandbytes()
        self.mode, self.ignore_modules = mode, ignore_modules or set()
        self.dtype = dtype or (torch.float16 if mode.startswith("int8") else torch.get_default_dtype())

    def convert_module(self, module: Module) -> Module:
        names = [name for name, _ in module.named_modules()]
        if unknown := sorted(set(self.ignore_modules) - set(names)):
            raise ValueError(f"ignore_modules has {unknown}, which {type(module).__name__} lacks. Give full names.")
        chosen = self._chosen(module)
        if not chosen and not any(map(_is_quantised, module.modules())):
            raise TypeError(f"BitsandbytesPrecision finds no `nn.Linear` to quantise in {type(module).__name__}.")
        trained = [name for name, layer in chosen.items() if layer.weight.requires_grad]
        if 0 < len(trained) < len(chosen) and self.mode != "int8-training":
            rank_zero_warn(f"Quantising freezes {trained[:4]}. To train such layers, name them in `ignore_modules`.")
        for name, layer in chosen.items():
            parent, _, child = name.rpartition(".")
            setattr(module.get_submodule(parent), child, self._quantised(layer))
        for part in module.modules():
            for tensor in (*part.parameters(recurse=False), *part.buffers(recurse=False)):
                if tensor.is_floating_point() and not (_is_quantised(part) and tensor is part.weight):
                    tensor.data = tensor.data.to(self.dtype)
            if "_dtype" in vars(part):  # what a LightningModule's `dtype` says
                vars(part)["_dtype"] = self.dtype
        return module

    def _chosen(self, module: Module) -> dict[str, Linear]:
        """Subclasses are left alone, as their owners may use the weight directly, and so are tied weights."""
        uses = [id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False)]
        return {
            name: layer
            for name, layer in module.named_modules()
            if name
            and type(layer) is Linear
            and uses.count(id(layer.weight)) == 1
            and not any(f"{name}.".startswith(f"{ignored}.") for ignored in self.ignore_modules)
        }

    def _quantised(self, layer: Linear) -> Module:
        """The weight is quantised when the layer is moved to its device."""
        layers, weight = _bitsandbytes().nn, layer.weight.detach().cpu()
        shape = (layer.in_features, layer.out_features, layer.bias is not None)
        if self.mode.startswith("int8"):
            trains = self.mode == "int8-training"
            new = layers.Linear8bitLt(*shape, trains, _OUTLIER_THRESHOLD, device="meta")
            new.weight = layers.Int8Params(weight.to(self.dtype), trains and layer.weight.requires_grad, trains)
        else:
            options = {"quant_type": self.mode[:3], "compress_statistics": self.mode.endswith("-dq")}
            new = layers.Linear4bit(*shape, compute_dtype=self.dtype, device="meta", **options)
            new.weight = layers.Params4bit(weight.to(self.dtype), module=new, **options)
            new.support_avx512bf16_for_cpu = False  # or a validation repacks the weight in a form with no backward pass
        new.bias = layer.bias
        if self.mode == "int8-training":
            vars(new)["forward"] = functools.partial(_forward_on_rows, new)
        else:
            new.register_load_state_dict_pre_hook(_load_weight)
        return new.train(layer.training)

    def convert_input(self, data: Any) -> Any:
        return cast_floats(data, self.dtype)

    def convert_output(self, data: Any) -> Any:
        return cast_floats(data, torch.get_default_dtype())

    def tensor_init_context(self) -> AbstractContextManager:
        return default_dtype(self.dtype)

    def forward_context(self) -> AbstractContextManager:
        return self.tensor_init_context()


def _forward_on_rows(layer: Any, inputs: Tensor) -> Tensor:
    """bitsandbytes can work out the gradient of a weight in 8 bits only from inputs with two dimensions."""
    layer.state.CB = None  # it keeps its quantised copy while a gradient exists, which here is until after this pass
    return type(layer).forward(layer, inputs.reshape(-1, inputs.shape[-1])).reshape(*inputs.shape[:-1], -1)


def _take_statistics(state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    """Remove and return the entries that go with a weight in 4 bits."""
    start = f"{prefix}weight."
    return {key.removeprefix(start): state.pop(key) for key in list(state) if key.startswith(start)}


def _load_weight(layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let a quantised layer load its own state, which bitsandbytes cannot, and also a weight in floating point."""
    if (saved := state.get(f"{prefix}weight")) is None:
        return
    functional, weight = _bitsandbytes().functional, layer.weight
    saved = saved.detach().as_subclass(Tensor).to(weight.device)
    if hasattr(layer, "quant_state"):
        if statistics := _take_statistics(state, prefix):
            quant_state = functional.QuantState.from_dict(statistics, weight.device)
        else:
            options = {"quant_type": weight.quant_type, "compress_statistics": weight.compress_statistics}
            saved, quant_state = functional.quantize_4bit(
                saved.to(layer.compute_dtype), blocksize=weight.blocksize, **options
            )
        if quant_state.shape != (layer.out_features, layer.in_features):
            raise RuntimeError(
                f"The saved {prefix}weight has the shape {tuple(quant_state.shape)}, which does not fit."
            )
        weight.quant_state = layer.quant_state = quant_state
    else:
        scales = state.pop(f"{prefix}{_SCALES_OF_8_BITS}", None)
        if scales is None:
            saved, scales, _ = functional.int8_vectorwise_quant(saved.to(torch.float16))
        weight.CB, weight.SCB = weight.data, scales.to(weight.device, copy=True)  # the next forward pass takes them up
    state[f"{prefix}weight"] = saved


def for_plain_layers(state: Mapping[str, Any], module: Module) -> Mapping[str, Any]:
    """A state dict with floating-point weights wherever it has quantised ones and the module has a plain layer."""
    four = [key.partition(_MARK_OF_4_BITS)[0] for key in state if _MARK_OF_4_BITS in key]
    eight = [key.rpartition(".")[0] for key in state if key.endswith(f".{_SCALES_OF_8_BITS}")]
    layers = dict(module.named_modules()) if four or eight else {}
    if not (plain := [name for name in (*four, *eight) if type(layers.get(name)) is Linear]):
        return state
    functional, result = _bitsandbytes().functional, dict(state)
    for name in plain:
        weight = result[f"{name}.weight"]
        if name in four:
            quant_state = functional.QuantState.from_dict(_take_statistics(result, f"{name}."), weight.device)
            result[f"{name}.weight"] = functional.dequantize_4bit(weight, quant_state)
        else:
            scales = result.pop(f"{name}.{_SCALES_OF_8_BITS}")
            result.pop(f"{name}.weight_format", None)
            is_whole = weight.dtype is torch.int8  # otherwise `save_trainable_only` has put the module's own there
            result[f"{name}.weight"] = functional.int8_vectorwise_dequant(weight, scales) if is_whole else weight
    return result
