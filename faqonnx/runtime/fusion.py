"""Keeping onnxruntime from fusing nodes into an integer kernel that computes something else.

onnxruntime fuses by the kinds of the nodes and checks few of their scales. Where a kernel would misread them, a node that
changes no value goes between the operator and its QuantizeLinear or DequantizeLinear, and the operator runs in float.
"""

from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from faqonnx.base.weight import Array
from faqonnx.graph.element_types import element_type
from faqonnx.graph.functions import inline, local_functions
from faqonnx.graph.model import Model
from faqonnx.graph.operators import traits
from faqonnx.graph.protos import type_name
from faqonnx.graph.scope import Scope, attribute, input_name, insert_before, operator

_REMOVED = ("Identity", "Dropout", "Cast", "Transpose")  # onnxruntime removes these or moves them away before it fuses
_FUSED_WITH_CONSTANTS = ("Add", "Mul", "Concat", "Where")  # besides the products
_TINY_SCALE = 1e-6  # a Clip is dropped if its limits are within float32's epsilon of the codes' range


class Dequantized(NamedTuple):
    """A DequantizeLinear node, as a later node sees it."""

    scope: Scope
    node: NodeProto
    transposes: list[NodeProto]  # between the two

    @property
    def scale(self) -> Array | None:
        return self.scope.constant(self.node.input[1])

    @property
    def zero_point(self) -> Array | None:
        return self.scope.constant(name) if (name := input_name(self.node, 2)) else np.zeros(())

    @property
    def code_type(self) -> int:
        return element_type(self.scope, self.node.input[0])


def dequantized(scope: Scope, name: str) -> Dequantized | None:
    """Find the DequantizeLinear node that makes a tensor, also behind nodes that onnxruntime removes or moves away."""
    scope, name, passed = scope.behind(name, lambda node: operator(node) in _REMOVED)
    if (node := scope.producer(name)) is None or operator(node) != "DequantizeLinear":
        return None
    return Dequantized(scope, node, transposes=[each for each in passed if each.op_type == "Transpose"])


def without_functions(model: Model) -> Model:
    """Return the graph that onnxruntime optimizes: a copy with local functions inlined, or the model if it has none."""
    if not model.proto.functions:
        return model
    copy = Model.load(model)
    inline(copy, local_functions(copy))
    return copy


def without_wrong_fusions(model: Model) -> Model:
    """Return the model itself if onnxruntime fuses all of it correctly, and otherwise a copy that it does."""
    model = without_functions(model)
    if not _misread_inputs(Scope(model)):
        return model
    copy = Model.load(model)
    for scope, node, slot in _misread_inputs(Scope(copy)):
        barrier = scope.unused_name(f"{node.input[slot]}_unfused")
        insert_before(scope, node, helper.make_node("Max", [node.input[slot]], [barrier]))
        node.input[slot] = barrier
    return copy


def _misread_inputs(root: Scope) -> list[tuple[Scope, NodeProto, int]]:
    return [
        (scope, node, slot)
        for scope in root.scopes()
        for node in scope.nodes
        for slot, name in enumerate(node.input)
        if name and _is_misread(scope, node, slot)
    ]


def _is_misread(scope: Scope, node: NodeProto, slot: int) -> bool:
    """Tell whether a fused kernel would get this input of the node wrong."""
    kind, is_product = operator(node), traits(node).fuses_to_integers
    if kind == "QuantizeLinear" and slot == 0 and not scope.is_constant(node.input[0]):
        scale = scope.constant(node.input[1])
        unusual = scale is not None and (scale.size > 1 or scale.item() < _TINY_SCALE)
        if unusual or _is_sub_byte(element_type(scope, node.output[0])):  # a Relu before four bits is dropped
            return True
    source = dequantized(scope, node.input[slot])
    if source is None or kind in _REMOVED:
        return False
    if source.code_type == TensorProto.INT32:
        return not _is_in_units_of_the_sum(scope, node, slot, source)
    from_outside = any(source.scope.home(name) is not source.scope for name in source.node.input if name)
    if from_outside and is_product and slot == 1 and not dequantized(scope, node.input[0]):
        return True  # the fusion into MatMulNBits does not find the stored tensors of a graph around it
    if attribute(source.node, "block_size", 0) or (scale := source.scale) is None:
        return False
    if is_product and slot == 1:
        if traits(node).family == "convolution" and (source.zero_point is None or np.ptp(source.zero_point)):
            return True  # the kernel takes one zero point for all filters
        return scale.size > 1 and not _runs_over_filters(node, source)
    if scope.is_constant(node.input[slot]) and not is_product and kind not in _FUSED_WITH_CONSTANTS:
        return False
    if kind == "AveragePool" and (attribute(node, "ceil_mode", 0) or attribute(node, "dilations")):
        return True
    # QLinearSoftmax rounds the inverse of its output's scale to a whole number.
    return kind == "Softmax" or scale.size > 1 or scale.item() < 0 or _is_sub_byte(source.code_type)


def _is_sub_byte(code_type: int) -> bool:
    return type_name(code_type).endswith(("INT2", "INT4"))


def _is_in_units_of_the_sum(scope: Scope, node: NodeProto, slot: int, bias: Dequantized) -> bool:
    """A kernel adds a bias's codes to its sums as they are, whatever scale and zero point the file gives them."""
    layer = scope.producer(node.input[1 - slot]) if node.op_type in ("Add", "Sum") and len(node.input) == 2 else node
    if layer is None or not traits(layer).fuses_to_integers:
        return True
    inputs, weights = (each and each.scale for each in (dequantized(scope, name) for name in layer.input[:2]))
    zero_point = bias.zero_point
    if inputs is None or weights is None or (scale := bias.scale) is None or zero_point is None or zero_point.any():
        return False
    if inputs.size > 1 or len({weights.size, scale.size} - {1}) > 1:
        return False
    return bool(np.allclose(scale.ravel(), inputs.ravel() * weights.ravel(), rtol=1e-5, atol=0))


def _runs_over_filters(layer: NodeProto, weights: Dequantized) -> bool:
    """A kernel takes any vector of weight scales to have one for each filter."""
    rank = _rank(weights.scope, weights.node.input[0])
    if not rank:
        return False
    axis = attribute(weights.node, "axis", 1) % rank
    for transpose in weights.transposes:
        axis = list(attribute(transpose, "perm", range(rank)[::-1])).index(axis)
    return bool(axis == (0 if traits(layer).family == "convolution" or attribute(layer, "transB", 0) else rank - 1))


def _rank(scope: Scope, name: str) -> int:
    """Return the rank of stored or fed weights, or 0 if it is not known."""
    scope, name, _ = scope.behind(
        name, lambda node: operator(node) in ("QuantizeLinear", "Clip", "Identity", "Transpose", "Cast")
    )
    fed = (len(value.type.tensor_type.shape.dim) for value in scope.graph.input if value.name == name)
    return next(fed, 0) if (tensor := scope.tensor(name)) is None else len(tensor.dims)
