"""The float weights that a model was quantized from. A conversion that aims at them rounds nothing twice."""

import numpy as np
from onnx import TensorProto

from faqonnx.base.weight import Array
from faqonnx.graph.cut import prune
from faqonnx.graph.model import Model
from faqonnx.graph.operators import traits
from faqonnx.graph.scope import Scope
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import find_network
from faqonnx.graph.weights.rewrite import add_initializer
from faqonnx.graph.weights.steps import apply


class FloatTwin:
    """A model that is a quantized one but for its float weights. A layer's node has the same outputs in both."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._nodes = {tuple(node.output): (scope, node) for scope, node in Scope(model).walk()}

    @classmethod
    def of_qdq(cls, quantized: Model, floats: Model) -> "FloatTwin":
        """Put the weights of the float model's nodes back into the quantized model's nodes of the same names."""
        network, originals = (
            find_network(Model.load(quantized)),
            {node.name: (at, node) for at, node in Scope(floats).walk()},
        )
        for layer in network.layers:
            scope, node = originals.get(layer.node.name, (None, None))
            tensor = scope.tensor(node.input[layer.operand.slot]) if scope and node else None
            if tensor is not None and layer.weight.kind != "embedding":
                like = TensorProto(data_type=tensor.data_type)
                layer.node.input[layer.operand.slot] = add_initializer(
                    layer.scope, like, tensor.name, floats.read(tensor)
                )
        prune(network.model)
        return cls(network.model)

    def weights(self, layer: Layer) -> Array | None:
        scope, node = self._nodes[tuple(layer.node.output)]
        operand = next(each for each in traits(node).weights if each.suffix == layer.operand.suffix)
        values = scope.constant(node.input[operand.slot])
        if values is None or values.dtype.kind != "f":
            return None
        view = next(each for each in operand.views(node, values.shape) if each.suffix == layer.view.suffix)
        return apply(view.steps, values).astype(np.float32, copy=False)
