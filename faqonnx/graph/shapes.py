"""Tensor shapes, as far as ONNX can infer them."""

import math

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper, shape_inference
from onnx.checker import ValidationError

from faqonnx.graph.raw_model import RawModel
from faqonnx.graph.scope import Scope, input_name, operator, slices

Shape = tuple[int | None, ...]

_SMALL = 64  # values; larger tensors cannot be shapes or axes, so their values are left out


def overridable(model: RawModel) -> set[str]:
    """Return the initializers that a caller may replace, since they are inputs too.

    Before IR version 4 every initializer had to be listed as an input, and onnxruntime lets none be fed.
    """
    graph = model.proto.graph
    listed = {value.name for value in graph.input} & {tensor.name for tensor in graph.initializer}
    return listed if model.proto.ir_version >= 4 else set()


def infer_shapes(model: RawModel) -> dict[str, Shape]:
    """Return the tensors' shapes by name. Those behind an operator that inference does not know are missing."""
    source = model.proto
    light = ModelProto(ir_version=max(source.ir_version, 4), opset_import=source.opset_import)
    scope, fed = Scope(model), overridable(model)
    light.graph.node.extend(scope.ordered)
    light.graph.input.extend(source.graph.input)
    declared = {value.name for value in source.graph.input}
    for tensor in source.graph.initializer:
        is_small = math.prod(tensor.dims) <= _SMALL and tensor.data_location != TensorProto.EXTERNAL
        if is_small and tensor.name not in fed:
            light.graph.initializer.append(tensor)
        elif tensor.name not in declared:
            light.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    _fix_backward_slices(scope, light.graph, fed)
    try:
        graph = shape_inference.infer_shapes(light, data_prop=True).graph
    except (shape_inference.InferenceError, ValidationError, ValueError):
        graph = light.graph
    return {
        value.name: tuple(dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.value_info)
        if value.type.tensor_type.HasField("shape")
    }


def same_axis(before: Shape, axis: int, after: Shape) -> int | None:
    """Return the axis that a reshape makes of this one, if it leaves it whole. Both are counted from the end.

    Entries keep their order along an axis if as many values follow each of them as before.
    """
    if len(before) < -axis or None in before[axis:]:
        return None
    for other in range(-1, -len(after) - 1, -1):
        if after[other] == before[axis] and span(after, other) == span(before, axis):
            return other
    return None


def span(shape: Shape, axis: int) -> int | None:
    """Return how many values this axis and those after it hold, if that is known."""
    return math.prod(length or 0 for length in shape[axis:]) or None


def _fix_backward_slices(scope: Scope, graph: GraphProto, fed: set[str]) -> None:
    """Inference takes a backward Slice that ends at INT_MAX to be empty, where onnxruntime goes on to the start."""
    for node in graph.node:
        if operator(node) != "Slice" or not input_name(node, 4):
            continue
        if all(name in scope.tensors and name not in fed for name in node.input[1:] if name):
            backwards = [part.stop is None and part.step < 0 for part in slices(scope, node).values()]
            if any(backwards):
                ends = np.array(scope.constant(node.input[2]))
                ends[backwards] = np.iinfo(ends.dtype).min
                node.input[2] = scope.unused_name("ends")
                graph.initializer.append(numpy_helper.from_array(ends, node.input[2]))
