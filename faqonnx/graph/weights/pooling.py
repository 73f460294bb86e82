"""Finding the feature map that a classifier's last layer sees only the average of."""

from faqonnx.graph.scope import input_name, operator
from faqonnx.graph.weights.layer import Layer

_AVERAGES = ("GlobalAveragePool", "AveragePool", "ReduceMean")
_QUANTIZED_AVERAGES = ("QLinearGlobalAveragePool", "QLinearAveragePool")
_ON_THE_WAY = ("QuantizeLinear", "DequantizeLinear", "Flatten", "Reshape", "Squeeze", "Identity", "Dropout")


def before_pooling(layer: Layer) -> tuple[str, str, str] | None:
    """Name the tensor whose average the layer may read, with any scale and zero point. The caller checks the shapes."""
    name = layer.activation
    while (node := layer.scope.producer(name)) is not None and operator(node) in _ON_THE_WAY:
        name = node.input[0]
    if node is not None and node.op_type in _QUANTIZED_AVERAGES:
        return node.input[0], node.input[1], input_name(node, 2)
    return (node.input[0], "", "") if node is not None and operator(node) in _AVERAGES else None
