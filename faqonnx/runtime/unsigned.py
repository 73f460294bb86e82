"""Finding the products that saturate on x86 without VNNI: those of uint8 codes on the left and int8 codes on the right."""

import platform
from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from faqonnx.base.errors import InputError
from faqonnx.graph.element_types import element_type
from faqonnx.graph.model import Model
from faqonnx.graph.operators import Operand, traits
from faqonnx.graph.scope import Scope, input_name, insert_before, label, operator, set_input
from faqonnx.graph.weights.rewrite import add_initializer
from faqonnx.runtime.fusion import Dequantized, dequantized


def has_signed_left(scope: Scope, node: NodeProto, right: Operand) -> bool:
    """Tell whether an integer operator's activations are int8 codes.

    int8 x int8 is exact, whereas a kernel for int8 x uint8 is missing or inexact.
    """
    if right.activation_zero_point is None:  # the operator quantizes a float input itself, to uint8
        return False
    names = input_name(node, right.activation_zero_point), input_name(node, right.activation)
    if code_type := element_type(scope, names[0]) or element_type(scope, names[1]):
        return code_type == TensorProto.INT8
    raise InputError(
        f"{scope.model.name}: the type of {names[1]}, which {label(node)} takes, is not known, and this processor's sums"
        " overflow for some types. Export the model with that tensor's type, or with its zero point."
    )


def shift_computed_operands(model: Model, spared: Collection[str]) -> None:
    """Add 128, at run time, to int8 codes on the right that are not stored weights. Nodes that make `spared` tensors stay."""
    root, shifted = Scope(model), set()
    for scope, node in root.walk():
        if any(name in spared for name in node.output):
            continue
        if traits(node).fuses_to_integers:
            left, right = (dequantized(scope, name) for name in node.input[:2])
            if left and right and id(right.node) not in shifted and _stays_signed(right):
                shifted.add(id(right.node))
                _shift(right.scope, right.node, codes=0, zero_point=2, scale=right.node.input[1])
            continue
        for operand in traits(node).weights:
            is_right = operand.integer and not operand.on_left and operand.activation is not None
            is_signed = is_right and element_type(scope, node.input[operand.slot]) == TensorProto.INT8
            if is_signed and operand.zero_point is not None and not has_signed_left(scope, node, operand):
                _shift(scope, node, codes=operand.slot, zero_point=operand.zero_point)


def unsign_pairs(model: Model) -> None:
    """Do to the main graph what onnxruntime does to a whole model on x86, so that a part of it gets the same kernels.

    Only unsigned codes are fused there, and a pair that is cut in two would stay signed.
    """
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return
    scope = Scope(model)
    pairs = [(_quantizer_before(scope, node), node) for node in scope.nodes if operator(node) == "DequantizeLinear"]
    for quantizer, node in pairs:
        if quantizer is None:
            continue
        zero = np.asarray(scope.constant(node.input[2])).view(np.uint8) ^ 0x80
        name = add_initializer(scope, TensorProto(data_type=TensorProto.UINT8), node.input[2], np.asarray(zero))
        quantizer.input[2] = node.input[2] = name
        for field in quantizer.attribute:
            if field.name == "output_dtype":
                field.i = TensorProto.UINT8
    changed = {node.input[0] for quantizer, node in pairs if quantizer is not None}
    for value in scope.graph.value_info:
        if value.name in changed:
            value.type.tensor_type.elem_type = TensorProto.UINT8


def _stays_signed(source: Dequantized) -> bool:
    return source.code_type == TensorProto.INT8 and _quantizer_before(source.scope, source.node) is None


def _quantizer_before(scope: Scope, dequantizer: NodeProto) -> NodeProto | None:
    """Return the QuantizeLinear with which this node makes a pair that onnxruntime turns from int8 to uint8.

    That is a pair with one stored zero point, and a single user.
    """
    codes, quantizer = dequantizer.input[0], scope.producer(dequantizer.input[0])
    if quantizer is None or operator(quantizer) != "QuantizeLinear" or scope.is_constant(codes):
        return None
    names = [input_name(node, 2) for node in (quantizer, dequantizer)]
    if any((zero := scope.tensor(name)) is None or zero.data_type != TensorProto.INT8 for name in names):
        return None
    ours, theirs = (np.asarray(scope.constant(name)).ravel().tolist() for name in names)
    is_single = len(scope.users(codes)) == len(scope.users(dequantizer.output[0])) == 1
    return quantizer if is_single and len(ours) == 1 and ours == theirs else None


def _shift(scope: Scope, node: NodeProto, *, codes: int, zero_point: int, scale: str = "") -> None:
    """A missing zero point becomes 128, in the shape of `scale` if that is given."""

    def add(kind: str, *inputs: str, **attributes: Any) -> str:
        output = scope.unused_name(f"{label(node)}_{kind}")
        insert_before(scope, node, helper.make_node(kind, inputs, [output], **attributes))
        return output

    offset = add_initializer(scope, TensorProto(data_type=TensorProto.INT32), "offset", np.array(128))
    for slot in (codes, zero_point):
        if name := input_name(node, slot):
            wide = add("Add", add("Cast", name, to=TensorProto.INT32), offset)
        else:
            wide = add("Expand", offset, add("Shape", scale)) if scale else offset
        set_input(node, slot, add("Cast", wide, to=TensorProto.UINT8))
