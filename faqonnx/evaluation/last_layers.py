"""Finding a ruined part of a model by what its last layers give.

The outputs can hide that. A task may read only one of them, a detector may find nothing in made-up pictures, and its
boxes are mostly the fixed places of its anchors.
"""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto

from faqonnx.base.weight import Array
from faqonnx.evaluation.variation import as_rows, error_and_variance
from faqonnx.graph.cut import ancestors
from faqonnx.graph.element_types import element_type
from faqonnx.graph.flow import downstream
from faqonnx.graph.operators import traits
from faqonnx.graph.protos import type_name
from faqonnx.graph.scope import Scope, attribute, input_name, operator

_REARRANGING = ("TopK", "NonMaxSuppression", "NonZero")  # after these, the least rounding puts values in other places
_NOT_IN_NUMPY = ("BFLOAT", "FLOAT8", "FLOAT4", "INT4", "UINT4", "INT2", "UINT2")  # so onnxruntime cannot return them
# A result's variation is the variance within its channels, and its spread that of all its values.
_LOST_VARIATION = 0.5  # a constant for each channel would lose all of it
_LEAST_VARIATION = 0.01  # of the spread; below it the inputs are too much alike to tell, and the spread counts instead
_LOST_SPREAD = 0.1


def last_layers(scope: Scope) -> dict[str, int]:
    """Name the result of each layer that no other layer reads, with the axis of its channels."""
    layers = [
        node
        for node in ancestors(scope, [output.name for output in scope.graph.output])[0]
        if traits(node).family in ("convolution", "matmul", "gemm")
        and any(scope.is_constant(input_name(node, each.slot)) for each in traits(node).weights)
    ]
    choices = [name for node in scope.nodes if operator(node) in _REARRANGING for name in node.output]
    _, read = ancestors(scope, [name for node in layers for name in node.input], given=choices)
    found, unfit = {}, read | downstream(scope, choices)
    for node in layers:
        if (name := node.output[0]) in unfit or scope.is_constant(name):
            continue
        while len(uses := scope.users(name)) == 1 and uses[0].scope is scope and _finishes(scope, uses[0].node):
            assert uses[0].node
            name = uses[0].node.output[0]
        if not type_name(element_type(scope, name) or 0).startswith(_NOT_IN_NUMPY):
            found[name] = 1 if traits(node).family == "convolution" and not attribute(node, "channels_last") else -1
    return found


def _finishes(scope: Scope, node: NodeProto | None) -> bool:
    """Whether the node may apply a layer's scale or bias, which a conversion refits. A table of anchors is neither."""
    if node is None or operator(node) not in ("Cast", "Mul", "Add", "QuantizeLinear"):
        return False
    constants = map(scope.constant, filter(None, node.input))
    return all(values is None or values.squeeze().ndim <= 1 for values in constants)


def is_lost(ours: Sequence[Array], theirs: Sequence[Array], axis: int) -> bool:
    """Whether these batches of a result are hardly closer to the original's than a constant for each channel is."""
    found, expected = as_rows(ours, axis), as_rows(theirs, axis)
    if found.shape != expected.shape or not expected.size or not np.isfinite(expected).all():
        return False
    error, variation = (each.mean() for each in error_and_variance(found, expected))
    spread = expected.var(dtype=np.float64)
    most = _LOST_VARIATION * variation if variation > _LEAST_VARIATION * spread else _LOST_SPREAD * spread
    return not error <= most
