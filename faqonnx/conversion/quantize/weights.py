"""Quantizing the weights that onnxruntime's quantizer leaves in float or gets wrong, and those of four bits."""

import numpy as np
from onnx import NodeProto, TensorProto, helper

from faqonnx.base.weight import Array
from faqonnx.graph.cut import prune
from faqonnx.graph.model import Model
from faqonnx.graph.operators import TABLE, Operand, traits
from faqonnx.graph.scope import Scope, attribute, input_name, label
from faqonnx.graph.weights.rewrite import add_initializer
from faqonnx.runtime.fusion import dequantized

# The operators that onnxruntime's quantizer is asked to quantize. Recurrent layers are quantized here alone.
LAYERS = tuple(name for name, row in TABLE.items() if row.quantizable and row.family != "recurrent")
CODE_TYPES = {8: TensorProto.INT8, 4: TensorProto.INT4}
_STEPS = {8: (127, -127, 127), 4: (7.5, -8, 7)}  # the largest weight in steps, and the codes' range
_MAX_BIAS_CODE = 1 << 29  # leaves room in int32 for the sum that the bias is added to
_LEAST_SCALE = np.float32(1e-20)


def embedding_table(scope: Scope, node: NodeProto) -> TensorProto | None:
    table = scope.tensor(node.input[0]) if node.op_type == "Gather" and attribute(node, "axis", 0) in (0, -2) else None
    return table if table is not None and len(table.dims) == 2 and table.data_type == TensorProto.FLOAT else None


def scale_axis(node: NodeProto, operand: Operand, shape: tuple[int, ...], per_channel: bool) -> int | None:
    """The axis of the weights that runs over the filters, or None if they get a single scale."""
    if not per_channel or len(shape) < 2:
        return None
    view = operand.views(node, shape)[0]
    return 1 if operand.is_recurrent else None if view.kind == "transposed" and view.groups > 1 else view.axis


def rounding_error(node: NodeProto, weights: Array, bits: int, per_channel: bool) -> Array:
    """A layer's weights less the values that their codes will stand for."""
    axis = scale_axis(node, TABLE[node.op_type].weights[0], weights.shape, per_channel)
    codes, scale = _rounded(weights, bits, axis)
    shape = [-1 if other == axis else 1 for other in range(weights.ndim)]
    return np.asarray(weights - codes * scale.reshape(shape), np.float32)


def finish_weights(model: Model, source: Model, bits: int, per_channel: bool) -> None:
    """Give every layer of `model`, in subgraphs too, signed codes of so many bits. `source` is the float model."""
    floats = Scope(source)
    originals = {node.name: node for node in floats.nodes}
    writer = _Writer(bits, per_channel)
    for scope, node in list(Scope(model).walk()):
        if (table := embedding_table(scope, node)) is not None:
            writer.table(scope, node, table)
        for operand in traits(node).weights if traits(node).quantizable else ():
            original = None if scope.parent else originals.get(node.name)
            if (tensor := scope.tensor(node.input[operand.slot])) is not None:
                if tensor.data_type == TensorProto.FLOAT:
                    writer.layer(scope, node, operand, tensor.name, model.read(tensor))
            elif original is not None and (tensor := floats.tensor(original.input[operand.slot])) is not None:
                bias = floats.tensor(input_name(original, operand.bias))
                writer.mend(
                    scope, node, operand, tensor.name, source.read(tensor), None if bias is None else source.read(bias)
                )
    prune(model)


class _Writer:
    """It stores each tensor's codes once, however many layers share them."""

    def __init__(self, bits: int, per_channel: bool) -> None:
        self._bits, self._per_channel = bits, per_channel
        self._tables: dict[tuple[Scope, str], list[str]] = {}
        self._layers: dict[tuple[Scope, str, int | None, bytes], str] = {}

    def table(self, scope: Scope, node: NodeProto, table: TensorProto) -> None:
        """The quantizer would give an embedding unsigned codes and one scale. Most are then tiny, and a stuck bit swamps them."""
        home, rows = scope.home(table.name), node.output[0]
        if (key := (home, table.name)) not in self._tables:
            codes, scale = _rounded(scope.model.read(table), 8, 1 if self._per_channel else None)
            self._tables[key] = _store(home, table.name, codes, scale, TensorProto.INT8)
        node.input[0], *grid = self._tables[key]
        node.output[0] = scope.unused_name(f"{rows}_quantized")
        name = scope.unused_name(f"{label(node)}/DequantizeLinear")
        place = next(place for place, other in enumerate(scope.graph.node) if other is node)
        scope.graph.node.insert(
            place + 1, helper.make_node("DequantizeLinear", [node.output[0], *grid], [rows], name, axis=-1)
        )

    def layer(
        self, scope: Scope, node: NodeProto, operand: Operand, name: str, weights: Array, least: Array | float = 0
    ) -> Array:
        """Point the node at the codes of these weights, and return their scales, none of which is below `least`."""
        # The node goes beside the codes: onnxruntime cannot load a subgraph that dequantizes a MatMul's from outside.
        home, axis = scope.home(name), scale_axis(node, operand, weights.shape, self._per_channel)
        codes, scale = _rounded(weights, self._bits, axis, least)
        if (key := (home, name, axis, scale.tobytes())) not in self._layers:
            self._layers[key] = _dequantize(home, _store(home, name, codes, scale, CODE_TYPES[self._bits]), axis)
        node.input[operand.slot] = self._layers[key]
        return scale

    def mend(
        self, scope: Scope, node: NodeProto, operand: Operand, name: str, weights: Array, bias: Array | None
    ) -> None:
        """Quantize a layer again if its codes are of another type, or if its bias does not survive.

        A bias is stored in steps of the input's scale times the filter's. Those are so fine for a nearly dead filter
        that int32 overflows, and the quantizer makes them coarse for a filter of zeros.
        """
        given, inputs, stored_bias = (
            dequantized(scope, input_name(node, slot)) for slot in (operand.slot, 0, operand.bias)
        )
        axis = scale_axis(node, operand, weights.shape, self._per_channel)
        step = inputs.scale if inputs and stored_bias and stored_bias.code_type == TensorProto.INT32 else None
        scale = _rounded(weights, self._bits, axis)[1]
        least = np.zeros(()) if step is None or bias is None else np.abs(bias).ravel() / (step * _MAX_BIAS_CODE)
        least = least if least.size == scale.size and axis is not None else least.max()
        if given and given.code_type == CODE_TYPES[self._bits] and (scale >= least).all():
            return
        scale = self.layer(scope, node, operand, name, weights, least)
        if step is not None and bias is not None and operand.bias is not None:
            codes = np.rint(bias.astype(np.float64) / (step * scale))
            stored = _store(scope, f"{label(node)}.bias", codes, step * scale, TensorProto.INT32)
            node.input[operand.bias] = _dequantize(scope, stored, None if axis is None else codes.ndim - 1)


def _rounded(weights: Array, bits: int, axis: int | None, least: Array | float = 0) -> tuple[Array, Array]:
    """The codes and their scales, none of which is below `least`."""
    steps, low, high = _STEPS[bits]
    others = tuple(other for other in range(weights.ndim) if other != axis)
    scale = np.maximum(np.maximum(np.abs(weights).max(others) / steps, least), _LEAST_SCALE).astype(np.float32)
    return np.rint(weights / np.expand_dims(scale, others)).clip(low, high), np.asarray(scale)


def _store(scope: Scope, stem: str, codes: Array, scale: Array, code_type: int) -> list[str]:
    """Store the three inputs of a DequantizeLinear node, and give their names."""
    whole = np.int32 if code_type == TensorProto.INT32 else np.int8
    parts = (
        ("quantized", code_type, codes.astype(whole)),
        ("scale", TensorProto.FLOAT, np.asarray(scale)),
        ("zero_point", code_type, np.zeros(np.shape(scale), whole)),
    )
    return [
        add_initializer(scope, TensorProto(data_type=kind), f"{stem}_{part}", values) for part, kind, values in parts
    ]


def _dequantize(scope: Scope, stored: list[str], axis: int | None) -> str:
    name = scope.unused_name(f"{stored[0]}_DequantizeLinear")
    output = scope.unused_name(f"{name}_output")
    scope.graph.node.insert(0, helper.make_node("DequantizeLinear", stored, [output], name, axis=axis))
    return output
