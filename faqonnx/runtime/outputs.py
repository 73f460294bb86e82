"""The real values that a model's outputs stand for, where those outputs are quantized codes.

Each output is followed back, through nodes that only move or pick values, to the node that quantized it. Class numbers,
masks, indices and pixels come from no such node, and stay as they are.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import NodeProto, TensorProto, helper

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.graph.element_types import element_type
from faqonnx.graph.model import Model
from faqonnx.graph.operators import traits
from faqonnx.graph.scope import KNOWN_DOMAINS, Scope, attribute, input_name, label, operator
from faqonnx.graph.shapes import infer_shapes
from faqonnx.graph.weights.layer import QuantParams
from faqonnx.runtime.fusion import without_functions

Dequantize = Callable[[Array, list[Array]], Array]  # from one tensor's codes and all outputs to its real values

LEFT_OUT: Array = np.empty(0, object)  # in place of an output that was not fetched; it holds no numbers to judge
_CODE_TYPES = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)


class _Unknown(Exception):
    """The message says why the scale and zero point of some codes are not known."""


@dataclass(frozen=True)
class _PerTensor:
    """One scale and zero point. A run that computes them gives them as outputs, whose places `computed` holds."""

    scale: float = 1.0
    zero_point: float = 0.0
    computed: tuple[int | None, int | None] = (None, None)

    def __call__(self, codes: Array, outputs: list[Array]) -> Array:
        scale, zero_point = (
            stored if place is None else outputs[place].item()
            for stored, place in zip((self.scale, self.zero_point), self.computed, strict=True)
        )
        return np.asarray((codes.astype(np.float32) - zero_point) * scale, np.float32)


class RealValues:
    """Called on a model's outputs, it gives their real values: (code - zero point) * scale, as float32.

    Codes whose zero point is unknown are an error only then, since a model may be run without being judged.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._found: dict[tuple[Scope, str], Dequantize | None] = {}

    def __call__(self, outputs: list[Array]) -> list[Array]:
        return [
            output if dequantize is None or output.dtype.hasobject else dequantize(output, outputs)
            for output, dequantize in zip(outputs, self._dequantizers, strict=True)
        ]

    @cached_property
    def _dequantizers(self) -> list[Dequantize | None]:
        found = []
        for output in self._root.graph.output:
            try:
                found.append(self._follow(self._root, output.name))
            except _Unknown as reason:
                raise InputError(
                    f"{self._model.name}: the output {output.name} holds quantized codes whose zero point cannot be found:"
                    f" {reason}. Export the model with a DequantizeLinear node before that output."
                ) from reason
        return found

    @cached_property
    def _root(self) -> Scope:
        return Scope(without_functions(self._model))

    @cached_property
    def _shapes(self) -> dict[str, tuple[int | None, ...]]:
        return infer_shapes(self._root.model)

    def _follow(self, scope: Scope, name: str) -> Dequantize | None:
        """Return the function that dequantizes a tensor, or None if it holds no codes."""
        key = scope.home(name), name
        if key not in self._found:
            node = scope.producer(name)
            self._found[key] = None if node is None else self._through(key[0], node, list(node.output).index(name))
        return self._found[key]

    def _through(self, scope: Scope, node: NodeProto, place: int) -> Dequantize | None:
        kind, row = operator(node), traits(node)
        if kind == "DynamicQuantizeLinear":
            return None if place else self._quantized(scope, node, *node.output[1:])
        if row.output_scale is not None:
            scale, zero_point = input_name(node, row.output_scale), input_name(node, row.output_zero_point)
            return self._quantized(scope, node, scale, zero_point) if scale else None  # QGemm may give floats
        if row.codes == "joined":
            return self._joined(scope, node)
        if kind == "If":
            branches = {self._follow(body, body.graph.output[place].name) for body in scope.children[id(node)]}
            if len(branches) > 1:
                raise _Unknown(f"the branches of {label(node)} quantize it in different ways")
            return branches.pop()
        if kind in ("Loop", "Scan"):
            body = scope.children[id(node)][0]
            return _per_tensor(self._follow(body, body.graph.output[place + (kind == "Loop")].name), node)
        if row.codes in ("same_channels", "same_scale"):
            if place and kind != "Split":  # the indices of TopK or MaxPool
                return None
            before = self._follow(scope, node.input[0])
            return before and self._moved(scope, node, before)
        if element_type(scope, node.output[place]) in _CODE_TYPES and (
            node.domain not in KNOWN_DOMAINS
            or kind.startswith("Q")
            or any(self._follow(scope, name) for name in node.input if name)
        ):
            raise _Unknown(f"they come from the {node.op_type} node {label(node)}")
        return None

    def _quantized(self, scope: Scope, node: NodeProto, scale: str, zero_point: str) -> Dequantize:
        values = [
            scope.constant(name) if name else np.array(empty) for name, empty in ((scale, 1.0), (zero_point, 0.0))
        ]
        if any(value is not None and value.size > 1 for value in values):
            if any(value is None for value in values):
                raise _Unknown(f"{label(node)} computes it for each channel at run time")
            axis, block = attribute(node, "axis", 1), attribute(node, "block_size", 0)

            def per_axis(codes: Array, _: list[Array]) -> Array:
                params = QuantParams(
                    scope=scope, shape=codes.shape, scale=scale, zero_point=zero_point, axis=axis, block=block
                )
                return np.asarray((codes - params.zero_points()) * params.scales(), np.float32)

            return per_axis
        places = {output.name: place for place, output in enumerate(self._root.graph.output)}
        if any(value is None and name not in places for name, value in zip((scale, zero_point), values, strict=True)):
            raise _Unknown(f"{label(node)} gets its scale or zero point at run time, and no output gives that")
        stored = [0.0 if value is None else float(value.item()) for value in values]
        return _PerTensor(scale=stored[0], zero_point=stored[1], computed=(places.get(scale), places.get(zero_point)))

    def _moved(self, scope: Scope, node: NodeProto, before: Dequantize) -> Dequantize:
        """Codes with a scale for each channel are moved back to where they were quantized, and their values forward."""
        if node.op_type == "Cast":
            types = element_type(scope, node.input[0]), attribute(node, "to")
            source, target = (helper.tensor_dtype_to_np_dtype(kind or TensorProto.INT32) for kind in types)
            if target.kind == "b" or (
                types[1] in _CODE_TYPES and types[0] in _CODE_TYPES and not np.can_cast(source, target)
            ):
                raise _Unknown(f"the Cast node {label(node)} wraps them around")
        if isinstance(before, _PerTensor) or traits(node).codes == "same_channels":
            return before
        if node.op_type == "Transpose":
            order = attribute(node, "perm")
            back = None if order is None else np.argsort(order)
            return lambda codes, outputs: before(codes.transpose(back), outputs).transpose(order)
        shape = self._shapes.get(node.input[0])
        if traits(node).is_reshape and shape is not None and shape.count(None) <= 1:
            sizes = [size or -1 for size in shape]
            return lambda codes, outputs: before(codes.reshape(sizes), outputs).reshape(codes.shape)
        raise _mixed(node)

    def _joined(self, scope: Scope, node: NodeProto) -> Dequantize | None:
        names = [node.input[slot] for slot in traits(node).slots_of_values(node)]
        parts = [self._follow(scope, name) for name in names]
        # A stored filler among codes is a code too.
        distinct = {part for name, part in zip(names, parts, strict=True) if part or not scope.is_constant(name)}
        if not any(distinct):
            return None
        if len(distinct) == 1 and isinstance(only := distinct.pop(), _PerTensor):
            return only
        axis = attribute(node, "axis", 0)
        sizes = [shape[axis] or 0 if (shape := self._shapes.get(name)) else 0 for name in names[:-1]]
        if node.op_type != "Concat" or not all(sizes):
            raise _mixed(node)

        def piecewise(codes: Array, outputs: list[Array]) -> Array:
            pieces = zip(parts, np.split(codes, np.cumsum(sizes, dtype=int), axis), strict=True)
            return np.concatenate(
                [part(each, outputs) if part else each for part, each in pieces], axis, dtype=np.float32
            )

        return piecewise


def _per_tensor(dequantize: Dequantize | None, node: NodeProto) -> Dequantize | None:
    if dequantize is not None and not isinstance(dequantize, _PerTensor):
        raise _mixed(node)
    return dequantize


def _mixed(node: NodeProto) -> _Unknown:
    return _Unknown(f"the {node.op_type} node {label(node)} mixes codes of different scales")
