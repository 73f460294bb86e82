"""Tensor shapes, as far as ONNX can infer them."""

import math

from onnx import ModelProto, TensorProto, helper, shape_inference
from onnx.checker import ValidationError

from faqonnx.graph.model import Model

_SMALL = 64  # values; larger tensors cannot be shapes or axes, so their values are left out


def infer_shapes(model: Model) -> dict[str, tuple[int | None, ...]]:
    """Many models that run have operators that inference does not know, so tensors may be missing from the result."""
    source = model.proto
    light = ModelProto(ir_version=max(source.ir_version, 4), opset_import=source.opset_import)
    light.graph.node.extend(source.graph.node)
    light.graph.input.extend(source.graph.input)
    declared = {value.name for value in source.graph.input}
    for tensor in source.graph.initializer:
        if math.prod(tensor.dims) <= _SMALL and tensor.data_location != TensorProto.EXTERNAL:
            light.graph.initializer.append(tensor)
        elif tensor.name not in declared:
            light.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    try:
        graph = shape_inference.infer_shapes(light, data_prop=True).graph
    except (shape_inference.InferenceError, ValidationError, ValueError):
        graph = light.graph
    return {
        value.name: tuple(dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.value_info)
        if value.type.tensor_type.HasField("shape")
    }
