"""How channels pass through a quantized layer: it reads those of its input, and each of its filters makes a new one."""

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.graph.channels.constraints import INTERFACE, Pinned, meets
from faqonnx.graph.channels.movable import block_operands, per_filter_operands
from faqonnx.graph.channels.state import Tracked, TrackingState
from faqonnx.graph.operators import data_inputs, traits
from faqonnx.graph.weights.blocks import Blocks
from faqonnx.graph.weights.layer import Layer


def through_layer(state: TrackingState, layer: Layer) -> Tracked:
    """Return the channels of the layer's output, and make its bias, scales and zero points move with them."""
    node, weight, operand, chain = layer.node, layer.weight, layer.operand, layer.storage.chain
    facts, operands, row = state.facts, state.operands, traits(layer.node)
    per_filter = per_filter_operands(layer, facts)
    operands.require_fixed(chain[0].source)
    for entry in chain[:-1]:
        arguments = [name for slot, name in data_inputs(entry.node) if slot != entry.slot]
        operands.require_fixed(*(name for name in arguments if facts.shape(name) != ()))
    axis = -1 - len(weight.kernel)
    filters = state.filters[layer] = _number_filters(state, layer, axis)
    if layer.storage.quant_params.block:
        _keep_blocks(state, layer, filters)
    for index, slot in per_filter:
        shape = facts.shape(chain[index].node.input[slot]) or ()
        operands.carry(chain[index].node, slot, shape.index(weight.filters) - len(shape), filters)
    for slot, name in data_inputs(node):
        if slot == operand.bias:
            operands.carry(node, slot, -1, filters)
        if slot != operand.activation and name in state.tracked:
            state.constraints.pin(state.tracked[name].numbers, meets(node))
        is_known = slot in (operand.slot, operand.activation, operand.bias, operand.scale, operand.zero_point)
        if not is_known and not row.lookup and not facts.is_uniform(name):
            raise Pinned
    if row.family in ("convolution", "gemm"):
        return Tracked(numbers=filters, axis=axis, rank=len(weight.kernel) + 2)
    source = state.tracked.get(layer.activation)
    rank = (source and source.rank) or facts.rank(layer.activation or node.output[0])
    return Tracked(numbers=filters, axis=axis, rank=rank)


def _keep_blocks(state: TrackingState, layer: Layer, filters: Array) -> None:
    """A filter takes its blocks' scales along. An input stays within its block, so that it keeps its scales."""
    grid = Blocks.of(layer)
    for name, axis in block_operands(layer, grid).items():
        state.operands.require_fixed(name)
        state.operands.constants[name] = axis, filters
    if grid and (inputs := state.inputs.get(layer)) is not None:
        if len(inputs) != layer.weight.inputs:
            raise Pinned
        for block in np.split(inputs, np.flatnonzero(np.diff(grid.block_of)) + 1):
            state.constraints.enclose(np.unique(block), layer.node)


def _number_filters(state: TrackingState, layer: Layer, axis: int) -> Array:
    """Number the filters. Also record which channels the layer reads, or pin them if it needs them in their order."""
    weight, source, constraints = layer.weight, state.tracked.get(layer.activation), state.constraints
    is_depthwise = weight.groups > 1 and weight.channels == 1 and weight.filters == weight.groups
    if source and source.axis == axis and (source.flat or weight.channels * weight.groups == len(source.numbers)):
        if is_depthwise:
            return source.numbers
        if weight.groups == 1:
            state.inputs[layer] = source.numbers
        else:
            constraints.pin(source.numbers, f"{meets(layer.node)}, which reads them in groups")
    elif source:
        constraints.pin(source.numbers, f"{meets(layer.node)}, which sums along another axis")
    filters = constraints.fresh(weight.filters)
    if is_depthwise:
        other_axis = "it is depthwise, and its input's channels come from another axis"
        constraints.pin(filters, other_axis if source else state.operands.origins.get(layer.activation, INTERFACE))
    elif weight.groups > 1:
        for part in np.split(filters, weight.groups):
            constraints.enclose(part, layer.node)
    return filters
