"""Exported modules compute the same in ONNX Runtime."""

import os
import pathlib

import pytest
import torch

from fulmen.demos import BoringModel


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx(dynamo):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    model, inputs = BoringModel(), torch.randn(3, 32)
    with pytest.raises(ValueError, match="example_input_array"):
        model.to_onnx("model.onnx")
    model.example_input_array = inputs
    model.to_onnx(pathlib.Path("model.onnx"), input_names=["x"], dynamo=dynamo)
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"x": inputs.numpy()})[0]), model(inputs))
    assert model.training
