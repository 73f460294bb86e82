"""Where a graph is narrow enough to cut.

Constants and DequantizeLinear are free: they belong to whichever side reads them, which keeps onnxruntime's integer
kernels, and lets codes cross instead of floats.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from onnx import NodeProto

from faqonnx.graph.cut import ancestors
from faqonnx.graph.scope import Scope, operator


def is_free(scope: Scope, node: NodeProto) -> bool:
    """Tell whether the node is a constant or a DequantizeLinear, which may run on either side of a cut."""
    return operator(node) == "DequantizeLinear" or scope.is_constant(node.output[0])


def held_for(scope: Scope, name: str) -> list[str]:
    """Return the tensors that must be at hand for free nodes to make this one."""
    node = scope.producers.get(name)
    if scope.is_constant(name):
        return []
    if node is not None and operator(node) == "DequantizeLinear" and all(use.node for use in scope.users(name)):
        return [held for source in node.input if source for held in held_for(scope, source)]
    return [name]


def downstream(scope: Scope, names: Collection[str]) -> set[str]:
    """Return these tensors, and all that depend on them."""
    reached = set(names)
    for node in scope.ordered:
        if not reached.isdisjoint(scope.needs(node)):
            reached.update(filter(None, node.output))
    return reached


def cut_points(scope: Scope, layers: Collection[int]) -> Iterator[tuple[str, NodeProto]]:
    """Yield each tensor through which alone all earlier layers reach the outputs, with the node that runs next.

    `layers` holds the ids of the layers' nodes.
    """
    nodes = [node for node in scope.ordered if not is_free(scope, node)]
    last_use = {
        held: place for place, node in enumerate(nodes) for name in scope.needs(node) for held in held_for(scope, name)
    }
    for output in scope.graph.output:
        source = scope.producers.get(output.name)
        last_use[source.input[0] if source and operator(source) == "DequantizeLinear" else output.name] = len(nodes)
    after_layers = downstream(scope, [name for node in nodes if id(node) in layers for name in node.output if name])
    live: set[str] = set()
    for place, node in enumerate(nodes):
        live = {name for name in live if last_use.get(name, -1) >= place}
        if len(live) == 1:
            yield next(iter(live)), node
        live |= after_layers.intersection(node.output)


class Head:
    """The nodes before a cut. The cut can be moved on through the graph, at the cost of the nodes that it passes."""

    def __init__(self, scope: Scope) -> None:
        self._scope, outputs = scope, [output.name for output in scope.graph.output]
        needed, self.needed_tensors = ancestors(scope, outputs)
        self._tail = {id(node) for node in needed if not is_free(scope, node)}
        reads = [*outputs, *(name for node in needed if id(node) in self._tail for name in scope.needs(node))]
        self._tail_reads = Counter(source for name in reads for source in self._sources(name))
        self._made, self._crossing = set(scope.inputs), set(scope.inputs)
        self._is_empty = True

    def extend(self, cut: Sequence[str]) -> list[NodeProto]:
        """Take in the nodes that make these tensors, and return those that are new."""
        scope = self._scope
        new, _ = ancestors(scope, cut, self._made)
        for node in new:
            self._made.update(node.output)
            if id(node) in self._tail:
                self._tail.remove(id(node))
                self._tail_reads.subtract(source for name in scope.needs(node) for source in self._sources(name))
                self._crossing.update(node.output)
        self._crossing = {name for name in self._crossing if self._tail_reads[name]}
        self._is_empty &= not new
        return new

    @property
    def crossing(self) -> list[str]:
        """The tensors that the rest of the graph takes from the inputs and from the head."""
        return sorted(self._crossing)

    @property
    def has_two_sides(self) -> bool:
        return not self._is_empty and bool(self._tail)

    def _sources(self, name: str) -> list[str]:
        """Return the tensors from which free nodes make this one, or else itself."""
        if self._scope.is_constant(name):
            return []
        node = self._scope.producers.get(name)
        if node is None or not is_free(self._scope, node):
            return [name]
        return [source for each in self._scope.needs(node) for source in self._sources(each)]


def as_codes(scope: Scope, name: str) -> str:
    """Return the name of the codes that stand for a tensor of a QDQ model, or else the tensor's own."""
    source, readers = scope.producers.get(name), [use.node for use in scope.users(name)]
    if source is not None and operator(source) == "DequantizeLinear":
        return source.input[0]
    if len(readers) == 1 and readers[0] is not None and operator(readers[0]) == "QuantizeLinear":
        return readers[0].output[0]
    return name
