"""What is known of a tensor without running the model: its shape, and whether its values are fixed or all equal."""

from functools import cached_property

import numpy as np
from onnx import NodeProto

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.graph.operators import data_inputs, traits
from faqonnx.graph.scope import Scope, operator
from faqonnx.graph.shapes import Shape, infer_shapes, overridable

MAX_DEPTH = 32  # nodes that are followed back from an operand


class TensorFacts:
    """Answers questions about tensors, and remembers the answers.

    Every answer holds for all inputs, also for those that override an initializer.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._uniform: dict[str, bool] = {}
        self._shape: dict[str, Shape | None] = {}
        # For each constant that a caller can change after all, the input that does it.
        self.fed = {name: name for name in overridable(scope.model)}
        for node in scope.ordered if self.fed else []:
            if source := next((self.fed[name] for name in scope.needs(node) if name in self.fed), None):
                self.fed |= {name: source for name in node.output if scope.is_constant(name)}

    def value(self, name: str) -> Array | None:
        """Return the tensor's values, if they are fixed and can be computed."""
        try:
            return None if name in self.fed else self._scope.constant(name)
        except InputError:
            return None

    def entries(self, name: str) -> list[int]:
        """Return the entries of a shape that is a constant or is joined from its entries, with 0 for an unknown one."""
        joined = self._scope.producer(name)
        parts = map(self.value, joined.input if joined is not None and operator(joined) == "Concat" else [name])
        return [size for part in parts for size in ([0] if part is None else np.ravel(part).tolist())]

    def is_uniform(self, name: str, depth: int = 0) -> bool:
        """Tell whether all values of the tensor are known to be equal, so that no order matters."""
        if name not in self._uniform:
            self._uniform[name] = not name or (depth < MAX_DEPTH and self._find_uniform(name, depth + 1))
        return self._uniform[name]

    def shape(self, name: str, depth: int = 0) -> Shape | None:
        """Return the length of each axis, with None for an unknown length. None itself stands for an unknown rank."""
        if name not in self._shape:
            self._shape[name] = self._find_shape(name, depth + 1)
        return self._shape[name]

    def rank(self, name: str) -> int | None:
        return None if (shape := self.shape(name)) is None else len(shape)

    def broadcasts(self, name: str, axis: int) -> bool:
        """Tell whether the tensor has one entry along this axis, counted from the end, or lacks the axis."""
        return (shape := self.shape(name)) is not None and (len(shape) < -axis or shape[axis] == 1)

    @cached_property
    def _inferred(self) -> dict[str, Shape]:
        return infer_shapes(self._scope.model)

    def _find_uniform(self, name: str, depth: int) -> bool:
        node = self._scope.producer(name)
        kind = operator(node)
        if node is None or kind == "Constant":
            if (shape := self.shape(name)) is not None and all(length == 1 for length in shape):
                return True
            return (values := self.value(name)) is not None and bool((values == values.flat[:1]).all())
        if kind == "ConstantOfShape" or _is_dynamic_range(node, name):
            return True
        if traits(node).channels in ("elementwise", "quantizer"):
            return all(self.is_uniform(source, depth) for _, source in data_inputs(node))
        return traits(node).copies_values and self.is_uniform(node.input[0], depth)

    def _find_shape(self, name: str, depth: int) -> Shape | None:
        """Simple cases come before ONNX's inference, which takes time and stops at onnxruntime's own operators."""
        node, shape = self._scope.producer(name), None
        if name not in self.fed and (tensor := self._scope.tensor(name)) is not None:
            return tuple(tensor.dims)
        if node is not None and depth < MAX_DEPTH:
            if _is_dynamic_range(node, name):
                return ()
            if traits(node).channels == "quantizer":
                shape = self.shape(node.input[0], depth)
            elif traits(node).channels == "elementwise":
                shape = _broadcast([self.shape(source, depth) for _, source in data_inputs(node)])
            if shape is not None:
                return shape
        shape = self._inferred.get(name)
        if (shape is None or None in shape) and (values := self.value(name)) is not None:
            return values.shape
        return shape


def _is_dynamic_range(node: NodeProto, name: str) -> bool:
    """Tell whether the tensor is the scale or the zero point that a DynamicQuantizeLinear gives."""
    return operator(node) == "DynamicQuantizeLinear" and name != node.output[0]


def _broadcast(shapes: list[Shape | None]) -> Shape | None:
    """Return the shape of an elementwise result, if the operands' shapes are wholly known."""
    try:
        return None if None in shapes else np.broadcast_shapes(*shapes)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
