"""Which tensors come from stored values alone, and which of those are quantized."""

import math
from typing import NamedTuple

from onnx import NodeProto

from faqonnx.base.weight import NumberFormat
from faqonnx.graph.operators import quantizes, traits
from faqonnx.graph.protos import type_name
from faqonnx.graph.scope import Scope, operator

CODE_FORMATS = {
    f"{'' if signed else 'U'}INT{bits}": NumberFormat.full(bits, signed)
    for bits in (2, 4, 8, 16)
    for signed in (True, False)
}
_RECODERS = ("Cast", "Clip", "QuantizeLinear", "DequantizeLinear")  # they give stored values in another number format


class StoredOrigin(NamedTuple):
    """What a tensor is made from: whether codes are among its stored sources, and their largest size and rank."""

    quantized: bool = False
    size: int = 0
    rank: int = 0  # 0 for a single number


class StoredTensors:
    """Knows the `StoredOrigin` of each stored tensor, and of the outputs of the nodes that it has been shown."""

    def __init__(self, root: Scope) -> None:
        self._origins: dict[tuple[Scope, str], StoredOrigin] = {}
        for scope in root.scopes():
            for name, (data_type, dims) in scope.stored_types.items():
                size = math.prod(dims)
                self._origins[scope, name] = StoredOrigin(
                    is_quantized_type(data_type), size, len(dims) if size > 1 else 0
                )
        for scope, node in root.walk():
            for child in scope.children.get(id(node), []):  # Loop and Scan hand their last inputs to their body
                for outer, inner in zip(node.input[::-1], child.inputs[::-1], strict=False):
                    source = scope.producer(outer)
                    outer = source.input[0] if source is not None and operator(source) == "DequantizeLinear" else outer
                    if self.is_quantized(scope, outer):
                        self._origins[child, inner] = self.origin(scope, outer)

    def holds(self, scope: Scope, name: str) -> bool:
        return (scope.home(name), name) in self._origins

    def origin(self, scope: Scope, name: str) -> StoredOrigin:
        return self._origins.get((scope.home(name), name), StoredOrigin())

    def is_quantized(self, scope: Scope, name: str) -> bool:
        return self.origin(scope, name).quantized

    def add_outputs(self, scope: Scope, node: NodeProto) -> None:
        """Count the node's outputs as stored if they come from stored values alone."""
        passes = passes_on(node, any_domain=True)
        sources = list(node.input[:1] if passes else filter(None, node.input))
        if not sources or not all(self.holds(scope, name) for name in sources):
            return
        if traits(node, any_domain=True).reads_only_shape or not (passes or scope.is_constant(node.output[0])):
            return
        quantized, sizes, ranks = zip(*(self.origin(scope, source) for source in sources), strict=True)
        for name in node.output:
            self._origins[scope, name] = StoredOrigin(quantizes(node) or any(quantized), max(sizes), max(ranks))


def is_quantized_type(data_type: int) -> bool:
    return (kind := type_name(data_type)) in CODE_FORMATS or kind.startswith(("FLOAT8", "FLOAT4"))


def passes_on(node: NodeProto, *, any_domain: bool = False) -> bool:
    """Tell whether the node's output holds the values of its first input, perhaps in another number format."""
    return traits(node, any_domain=any_domain).copies_values or node.op_type in _RECODERS
