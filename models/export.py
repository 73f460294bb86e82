"""A PyTorch network as ONNX."""

import io
import warnings

import onnx
import torch
from torch import nn


def as_onnx(network: nn.Module, *sample: int) -> onnx.ModelProto:
    """With batch normalisation folded in, and any batch size."""
    exported, batch = io.BytesIO(), {"input": {0: "batch"}, "logits": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["input"], "output_names": ["logits"]}
        torch.onnx.export(
            network, (torch.zeros(1, *sample),), exported, dynamic_axes=batch, opset_version=17, dynamo=False, **names
        )
    return onnx.load_from_string(exported.getvalue())
