"""Finding the feature map that a classifier's last layer sees only the average of."""

from dataclasses import dataclass

from onnx import NodeProto

from faqonnx.graph.scope import Scope, attribute, input_name, operator
from faqonnx.graph.weights.layer import Layer

_AVERAGES = ("GlobalAveragePool", "AveragePool", "ReduceMean")
_QUANTIZED_AVERAGES = ("QLinearGlobalAveragePool", "QLinearAveragePool")
_ON_THE_WAY = ("QuantizeLinear", "DequantizeLinear", "Flatten", "Reshape", "Squeeze", "Identity", "Dropout")


@dataclass(frozen=True)
class Pooling:
    """A node that averages. Only the shapes at run time tell whether it leaves one value of each channel."""

    scope: Scope
    node: NodeProto

    @classmethod
    def before(cls, layer: Layer) -> "Pooling | None":
        """Return the one whose output the layer reads, if there is one."""
        scope, name, _ = layer.scope.behind(layer.activation, lambda node: operator(node) in _ON_THE_WAY)
        node = scope.producer(name)
        is_average = node is not None and (operator(node) in _AVERAGES or node.op_type in _QUANTIZED_AVERAGES)
        return cls(layer.scope, node) if node is not None and is_average else None

    @property
    def source(self) -> tuple[str, str, str]:
        """The names of the map, and of its scale and zero point if the node takes codes."""
        node = self.node
        return (
            (node.input[0], node.input[1], input_name(node, 2))
            if node.op_type in _QUANTIZED_AVERAGES
            else (node.input[0], "", "")
        )

    def channel_axis(self, rank: int) -> int | None:
        """Return the one axis after the batch's that is not averaged over, in a map of this rank."""
        if self.node.op_type != "ReduceMean":
            return rank - 1 if attribute(self.node, "channels_last") else 1
        given = self.scope.argument(self.node, 1, "axes")
        kept = [] if given is None else sorted(set(range(rank)) - {int(axis) % rank for axis in given})
        return kept[1] if len(kept) == 2 and kept[0] == 0 else None
