"""How the channels of an attention's values pass through it. Each head mixes positions, but treats its channels alike.

So channels may swap within a head, in the layer that makes the values and in the one that reads the result.
"""

import numpy as np
from onnx import NodeProto

from faqonnx.base.weight import Array
from faqonnx.graph.channels.constraints import Pinned, meets
from faqonnx.graph.channels.state import Tracked, TrackingState
from faqonnx.graph.operators import traits
from faqonnx.graph.scope import Scope, attribute, input_name, operator

_VALUES = 2  # the slot of a fused attention
# The inputs of each fused attention that hold nothing for each channel of the values: queries, keys, masks, lengths
# and positions. Any other, such as a cache, a bias or the scales of a quantized cache, needs the channels in their order.
_APART_FROM_VALUES = {"GroupQueryAttention": (0, 1, 5, 6, 7, 8, 9, 10, 11), "MultiHeadAttention": (0, 1, 4, 5)}
_PLAIN_PATH = ["Reshape", "Transpose", "MatMul", "Transpose", "Reshape"]  # from the values to the result


def through_fused_heads(state: TrackingState, node: NodeProto) -> Tracked:
    """Several heads of queries may share one of values, whose channels then come out several times."""
    queries = attribute(node, "num_heads")
    heads, is_packed = attribute(node, "kv_num_heads") or queries, not input_name(node, _VALUES)
    values = state.tracked.get(node.input[0 if is_packed else _VALUES])
    if values is None or values.axis != -1 or values.flat or not _keeps_values_to_itself(state.scope, node):
        raise Pinned
    size = len(values.numbers) // (queries + 2 * heads if is_packed else heads)
    numbers = values.numbers[-heads * size :]
    for name in filter(state.tracked.__contains__, node.input):
        state.constraints.pin(np.setdiff1d(state.tracked[name].numbers, numbers), meets(node))
    if queries > heads and not _only_layers_read(state.scope, node.output[0]):
        raise Pinned
    by_head = _enclosed(state, node, numbers, size)
    return Tracked(numbers=by_head.repeat(queries // heads, 0).ravel(), axis=-1, rank=3)


def plain_heads(state: TrackingState, node: NodeProto) -> tuple[str, Tracked] | None:
    """If this node cuts values into heads, return the tensor in which the heads are joined again, and its channels."""
    scope, values, path = state.scope, state.tracked.get(node.input[0]), [node]
    if operator(node) != "Reshape" or values is None or values.axis != -1 or values.flat:
        return None
    name = node.output[0]
    while len(path) < len(_PLAIN_PATH):
        uses = [use for use in scope.users(name) if not traits(use.node).reads_only_shape]
        if len(uses) != 1 or (user := uses[0].node) is None or uses[0].scope is not scope:
            return None
        if traits(user).channels == "quantizer" and all(map(state.facts.is_uniform, user.input[1:])):
            pass
        elif operator(user) == _PLAIN_PATH[len(path)] and uses[0].slot == (operator(user) == "MatMul"):
            path.append(user)
        else:
            return None
        name = user.output[0]
    swaps = all(attribute(each, "perm") == [0, 2, 1, 3] for each in path[1::2])
    if not swaps or not (size := _head_size(state, node, len(values.numbers))) or not _only_layers_read(scope, name):
        return None
    return name, Tracked(numbers=_enclosed(state, node, values.numbers, size).ravel(), axis=-1, rank=None)


def _enclosed(state: TrackingState, node: NodeProto, numbers: Array, size: int) -> Array:
    by_head = numbers.reshape(-1, size)
    for head in by_head:
        state.constraints.enclose(head, node)
    return by_head


def _head_size(state: TrackingState, reshape: NodeProto, width: int) -> int | None:
    """The target shape is [samples, positions, heads, size]."""
    sizes = state.facts.entries(reshape.input[1])
    if len(sizes) != 4:
        return None
    size = sizes[3] if sizes[3] > 0 else width // sizes[2] if sizes[2] > 0 else 0
    return size if size and width % size == 0 else None


def _keeps_values_to_itself(scope: Scope, node: NodeProto) -> bool:
    """Whether the values meet no other input, and reach no cache. Another model file may fill or read a cache."""
    slots = {slot for slot, name in enumerate(node.input) if name} - {_VALUES}
    is_read = any(scope.users(name) for name in node.output[1:] if name)
    may_be_packed = operator(node) == "GroupQueryAttention"  # the other packs its inputs head by head
    return (
        slots.issubset(_APART_FROM_VALUES[operator(node)])
        and not is_read
        and (may_be_packed or bool(input_name(node, _VALUES)))
    )


def _only_layers_read(scope: Scope, name: str) -> bool:
    """Whether only layers take the tensor as their input, perhaps after a quantizer."""
    return all(
        _only_layers_read(scope, use.node.output[0])
        if use.node is not None and traits(use.node).channels == "quantizer"
        else traits(use.node).reads_only_shape or (traits(use.node).channels == "layer" and use.slot == 0)
        for use in scope.users(name)
    )
