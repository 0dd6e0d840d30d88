"""Exporting a module to ONNX, TorchScript and TensorRT."""

import copy
import io
from typing import Any

import torch

from fulmen.storage import files
from fulmen.utilities.exceptions import MisconfigurationException, check_choice
from fulmen.utilities.imports import require


def _example(module: Any, given: Any, argument: str) -> Any:
    example = module.example_input_array if given is None else given
    if example is None:
        raise ValueError(f"Exporting needs an example input: pass `{argument}`, or set `example_input_array`.")
    return module._apply_batch_transfer_handler(module._on_before_batch_transfer(example))


def to_onnx(module: Any, file_path: Any, input_sample: Any, options: dict[str, Any]) -> Any:
    require("onnx", extra="onnx")
    example, training = _example(module, input_sample, "input_sample"), module.training
    target = file_path if file_path is None or hasattr(file_path, "write") else str(file_path)
    try:
        with torch.no_grad():
            return torch.onnx.export(module, example, target, **options)
    finally:
        module.train(training)


def to_torchscript(
    module: Any, file_path: Any, method: str | None, example_inputs: Any, options: dict[str, Any]
) -> Any:
    check_choice("method", method, ("script", "trace"), ValueError)
    example = _example(module, example_inputs, "example_inputs") if method == "trace" else None
    training = module.training
    try:
        with torch.no_grad():
            module.eval()
            scripted = (
                torch.jit.script(module, **options)
                if method == "script"
                else torch.jit.trace(module, example, **options)
            )
    finally:
        module.train(training)
    if file_path is not None:
        with files.atomic_write(file_path) as file:
            torch.jit.save(scripted, file)
    return scripted


def to_tensorrt(
    module: Any,
    file_path: Any,
    input_sample: Any,
    ir: str,
    device: Any,
    saving: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    tensorrt = require("torch_tensorrt")
    if module.device.type != "cuda" and (torch.device(device).type != "cuda" or not torch.cuda.is_available()):
        raise MisconfigurationException(f"TensorRT needs a CUDA device, and default_device={device!r} is not one here.")
    twin = copy.deepcopy(module).to(device if module.device.type != "cuda" else module.device).eval()
    example = _example(twin, input_sample, "input_sample")
    inputs = example if isinstance(example, (list, tuple)) else (example,)
    with torch.no_grad():
        compiled = tensorrt.compile(twin, ir=ir, inputs=inputs, **options)
    if file_path is not None:
        tensorrt.save(
            compiled, file_path if isinstance(file_path, io.IOBase) else str(file_path), inputs=inputs, **saving
        )
    return compiled
