"""Whether a layer's filters and inputs can be renumbered where its weights are stored."""

import math

import numpy as np

from faqonnx.graph.channels.constraints import describe
from faqonnx.graph.channels.facts import TensorFacts
from faqonnx.graph.operators import traits
from faqonnx.graph.scope import attribute, input_name, operator
from faqonnx.graph.weights.blocks import Blocks
from faqonnx.graph.weights.layer import Layer, QuantParams
from faqonnx.graph.weights.steps import apply, shape_after

_PER_WEIGHT = ("Cast", "Clip", "Sub", "Mul")  # besides quantizers, the nodes that may change stored weights in place


class Immovable(Exception):
    """Raised for a layer that cannot be reordered. The message completes both "its ..." and "the layer, whose ..."."""


def per_filter_operands(layer: Layer, facts: TensorFacts) -> list[tuple[int, int]]:
    """Find the scales and zero points that must move with the filters.

    Each is given as an index into the layer's chain and a slot of that node. Raises Immovable if the layer must stay as
    it is.
    """
    _check_layout(layer)
    storage, operand = layer.storage, layer.operand
    if storage.quant_params.block:
        return []
    moves, passed, found = [step for step in layer.steps if step.moves], 0, []
    for index, entry in enumerate(storage.chain):
        node, row = entry.node, traits(entry.node)
        is_quantizer = row.channels == "quantizer"
        if index == len(storage.chain) - 1:
            slots, axis = [operand.scale, operand.zero_point], storage.quant_params.axis
        elif row.moves_values:  # each such node is one of the layer's moving steps
            passed += 1
            continue
        elif is_quantizer or operator(node) in _PER_WEIGHT:
            slots = [slot for slot in range(len(node.input)) if slot != entry.slot]
            axis = attribute(node, "axis", 1) if is_quantizer else None
        else:
            raise Immovable(f"weights pass through {describe(node)}")
        for slot in slots:
            if slot is None or facts.is_uniform(name := input_name(node, slot)):
                continue
            shape, own = shape_after(moves[:passed], storage.tensor.dims), facts.shape(name)
            if own is None or None in own or math.prod(shape) != layer.weight.size or attribute(node, "block_size", 0):
                raise Immovable("scales are not one for each filter")
            entries = np.arange(np.prod(own)).reshape(own)  # type: ignore[arg-type]
            spread = QuantParams(scope=entry.scope, shape=shape, axis=axis).expand(entries)
            matrix = apply(moves[passed:], np.broadcast_to(spread, shape))
            matrix = matrix[:, :1] if matrix.strides[1] == 0 else matrix
            if entries.size > 1:
                if entries.size != len(matrix) or (matrix != np.arange(len(matrix))[:, None]).any():
                    raise Immovable("scales are not one for each filter")
                found.append((index, slot))
    return found


def block_operands(layer: Layer, grid: Blocks | None) -> dict[str, int]:
    """Name the tensors of a block-quantized layer that must move with its filters, each with its axis."""
    storage, params = layer.storage, layer.storage.quant_params
    if grid is None or grid.transposed or layer.weight.kind != "matmul" or params.block_index:
        raise Immovable("weights are quantized in blocks that do not run along its filters")
    if storage.tensor.data_type != storage.code_type:
        raise Immovable("weights are quantized in blocks as it runs")
    names = [name for name in (params.scale, params.zero_point) if name]
    if any(params.scope.tensor(name) is None or len(params.scope.users(name)) > 1 for name in names):
        raise Immovable("blocks' scales or zero points are computed, or shared with another node")
    in_order = np.arange(grid.index.size)
    if np.array_equal(grid.index.ravel(), in_order):
        return dict.fromkeys(names, 0)
    if np.array_equal(grid.index.T.ravel(), in_order):
        return dict.fromkeys(names, -1)
    raise Immovable("blocks' scales are in an unusual order")


def _check_layout(layer: Layer) -> None:
    node, storage, kind = layer.node, layer.storage, operator(layer.node)
    if traits(node).channels != "layer":
        raise Immovable(f"operator, {kind}, has no rule for reordering")
    if storage.is_shared:
        raise Immovable("weights are shared with another node")
    if layer.operand.on_left:
        raise Immovable("weights are on the left of the product")
    for name in ("transA", "channels_last", "axis"):
        if attribute(node, name, 0):
            raise Immovable(f"attribute {name} is set")
    if traits(node).family != "convolution" and len(storage.operand_shape) != 2:
        raise Immovable("weights are not one matrix")
