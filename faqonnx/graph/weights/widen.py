"""Storing layers' codes as int16, for a memory whose weights have a wider range than their tensors."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from faqonnx.graph.builder import with_opset
from faqonnx.graph.cut import prune
from faqonnx.graph.element_types import element_type
from faqonnx.graph.model import Model
from faqonnx.graph.scope import input_name, operator, set_input
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import find_network
from faqonnx.graph.weights.rewrite import add_initializer, reroute
from faqonnx.graph.weights.steps import apply

_OPSET = 21  # the first whose DequantizeLinear takes int16


class Spread(NamedTuple):
    """A layer's codes become their distances from the middle times `factor`, within these limits. Its scales shrink to match."""

    factor: int
    low: int
    high: int


def can_widen(layer: Layer) -> bool:
    return operator(layer.storage.reader.node) == "DequantizeLinear" and layer.weight.format.bits < 16


def widened(model: Model, spreads: Mapping[str, Spread]) -> Model:
    """Return a copy in which each of these layers has int16 codes of its own."""
    network, waiting = find_network(with_opset(model, _OPSET)), dict(spreads)
    while waiting:
        names = len(waiting)
        for layer in network.layers:
            if (spread := waiting.pop(layer.name, None)) and can_widen(layer):
                is_shared = layer.storage.is_shared
                _widen(layer, spread)
                if is_shared:  # nodes were copied, so the other layers have to be found again
                    break
        prune(network.model)
        network = find_network(network.model)
        assert len(waiting) < names, "raising the opset renamed a layer"
    return network.model


def _widen(layer: Layer, spread: Spread) -> None:
    storage, middle = layer.storage, layer.weight.format.middle
    scope, params = storage.reader.scope, storage.quant_params
    codes, scale = apply(storage.steps[: storage.code_reader_step], storage.read()), scope.constant(params.scale)
    assert scale is not None
    zero_point = np.broadcast_to(params.stored_zero_points(), scale.shape)
    like = TensorProto(data_type=TensorProto.INT16, data_location=storage.tensor.data_location)
    wide = ((codes.astype(np.int32) - middle) * spread.factor).clip(spread.low, spread.high)
    node = reroute(
        storage.chain[storage.code_reader :], add_initializer(scope, like, f"{layer.weight.tensor}_int16", wide)
    )
    like = TensorProto(data_type=TensorProto.INT16)
    set_input(
        node, 2, add_initializer(scope, like, f"{node.input[0]}_zero_point", (zero_point - middle) * spread.factor)
    )
    if spread.factor > 1:
        like = TensorProto(data_type=element_type(scope, params.scale))
        node.input[1] = add_initializer(scope, like, f"{node.input[0]}_scale", scale / spread.factor)
        _follow_with_bias(layer, spread.factor)


def _follow_with_bias(layer: Layer, factor: int) -> None:
    """Keep an int32 bias in units of the input's scale times the weights', if it is the layer's own and has the room."""
    scope, name = layer.scope, input_name(layer.node, layer.operand.bias)
    node = scope.producer(name)
    if (
        node is None
        or operator(node) != "DequantizeLinear"
        or any(len(scope.users(each)) > 1 for each in (name, *node.input[:2]))
    ):
        return
    bias, scale = (scope.tensor(each) for each in node.input[:2])
    if (
        bias
        and scale
        and bias.data_type == TensorProto.INT32
        and abs(scope.model.read(bias).astype(float)).max() * factor < 1 << 30
    ):
        scope.model.write(bias, scope.model.read(bias) * factor)
        scope.model.write(scale, scope.model.read(scale) / factor)
