"""What a model's inputs meet first: the embedding tables that they look up, and the scales that quantize them."""

from collections.abc import Callable, Iterator

import numpy as np
from onnx import NodeProto

from faqonnx.base.weight import Array
from faqonnx.graph.operators import traits
from faqonnx.graph.scope import Scope, Use, attribute, input_name, operator

_MOST_USES = 64


def _through_moves(scope: Scope, name: str) -> list[Use]:
    """The uses of a tensor, and of all that is made of it by moving or picking values."""
    return _uses(scope, name, lambda node: traits(node, any_domain=True).moves_values)


def stored_scales(scope: Scope, name: str, *operators: str) -> Iterator[tuple[Array, Array]]:
    """Yield the scale and the zero point of each node that reads this input, and whose operator starts like one of these."""
    for inner, node, slot in _through_moves(scope, name):
        if node and slot == 0 and operator(node).startswith(operators):
            scale = inner.constant(node.input[1])
            zero_point = inner.constant(node.input[2]) if input_name(node, 2) else np.zeros((), np.uint8)
            if scale is not None and zero_point is not None:
                yield scale, zero_point


def table_rows(scope: Scope, name: str) -> int:
    """How many rows the table has that some of this input's values look up, or 0."""
    return next(filter(None, map(_rows, _through_moves(scope, name))), 0)


def vocabulary_size(scope: Scope, name: str) -> int | None:
    """How many rows the table has that all of this input's values look up, if there is one."""
    uses = _uses(scope, name, lambda node: traits(node).is_reshape or node.op_type in ("Identity", "Transpose"))
    return next(filter(None, map(_rows, uses)), None)


def _uses(scope: Scope, name: str, passes: Callable[[NodeProto], bool]) -> list[Use]:
    uses = list(scope.users(name))
    for use in uses:
        if use.node is None or use.slot or len(uses) >= _MOST_USES:
            continue
        if passes(use.node) or use.node.op_type == "Cast":
            uses += use.scope.users(use.node.output[0])
    return uses


def _rows(use: Use) -> int:
    row = traits(use.node, any_domain=True)
    if use.node is None or row.family != "embedding" or (row.weights[0].slot, use.slot) != (0, 1):
        return 0
    return _length(use.scope, use.node.input[0], attribute(use.node, "axis", attribute(use.node, "gather_axis", 0)))


def _length(scope: Scope, name: str, axis: int) -> int:
    """One axis of a table, which may be stored in another form, as when it is tied to the model's head."""
    if (tensor := scope.tensor(name)) is not None:
        return int(tensor.dims[axis]) if -len(tensor.dims) <= axis < len(tensor.dims) else 0
    if (source := scope.producer(name)) is None:
        return 0
    if source.op_type == "Transpose":
        return _length(scope, source.input[0], order[axis] if (order := attribute(source, "perm")) else -1 - axis)
    if source.op_type == "Reshape":
        shape = scope.constant(source.input[1])
        return 0 if shape is None else max(int(shape[axis]), 0)
    keeps_shape = source.op_type in ("DequantizeLinear", "QuantizeLinear", "Cast", "Identity", "Mul", "Clip")
    return _length(scope, source.input[0], axis) if keeps_shape else 0
