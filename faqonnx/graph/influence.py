"""Which tensors have a say in which others, as far as the graph alone shows it.

A way through the graph is sure unless a choice at run time can close it. Such a choice is made by a node with subgraphs,
such as If, or by a selector: a tensor like the condition of a Where, the indices of a Gather or the mask in a Mul.
"""

from collections.abc import Collection, Iterable, Iterator

from onnx import NodeProto, TensorProto

from faqonnx.graph.operators import traits
from faqonnx.graph.scope import Scope, attribute, input_name
from faqonnx.graph.search import reachable

Tensor = tuple[Scope, str]  # the scope that defines it, and its name

_TESTS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Hardmax", "Sign", "Floor")
# A product with the output of one of these may hide its other factor.
_MAY_GIVE_ZERO = ("Relu", "Clip", "HardSigmoid", "ThresholdedRelu")
_INDEX_TYPES = (TensorProto.BOOL, TensorProto.INT64)
_KEEP_ALL_INPUTS = ("Add", "Sub", "Sum", "Concat")  # no value of one input hides another
_TAKE_A_PART = ("Split", "Slice", "Gather")


class Influence:
    """Follows tensors back to those that they are computed from.

    The inputs in `samples` carry the data itself, and those in `fixed` only follow from its shape, as a mask of ones
    does. Any other input may be a selector.
    """

    def __init__(self, root: Scope, *, samples: Collection[str], fixed: Collection[str]) -> None:
        self._root = root
        self._varying = {(root, name) for name in root.inputs if name not in fixed}
        self._varying |= {(scope, name) for scope in root.scopes() if scope.parent for name in scope.inputs}
        self._selectors = {(root, name) for name in root.inputs if name not in fixed and name not in samples}
        for scope, node in root.walk():
            self._classify_outputs(scope, node)

    def outputs(self, names: Iterable[str]) -> list[Tensor]:
        return [(self._root, name) for name in names]

    def sources(self, tensors: Iterable[Tensor], *, sure: bool = False, given: Collection[Tensor] = ()) -> set[Tensor]:
        """Return these tensors and all that may have a say in them, or with `sure` only those that always have.

        The search goes no further back than the `given` ones.
        """

        def inputs(tensor: Tensor) -> Iterable[Tensor]:
            scope, name = tensor
            if tensor in given or (node := scope.producers.get(name)) is None:
                return ()
            return self._sure_inputs(scope, node) if sure else _inputs(scope, node, name)

        return reachable(tensors, inputs)

    def partly_read(self, outputs: Collection[str], others: Collection[str], layers: Collection[Tensor]) -> set[Tensor]:
        """Return the results of `layers` that go into a tensor of which the `outputs` get only a part, and `others` more.

        A sum spreads each of its terms over all parts, as a residual stream does, so the search ends there.
        """
        reaching = self.sources(self.outputs(outputs))
        feeding = self.sources(self.outputs(others), given={*layers, *reaching})
        cut = [
            tensor
            for tensor in (feeding & reaching).difference(self.outputs(outputs))
            if _only_parts_reach(tensor, reaching)
        ]
        sums = {
            (scope, node.output[0])
            for scope, node in self._root.walk()
            if node.op_type == "Add" and self._varying.issuperset(_inputs(scope, node, node.output[0]))
        }
        return self.sources(cut, given={*layers, *sums}).intersection(layers)

    def _classify_outputs(self, scope: Scope, node: NodeProto) -> None:
        row = traits(node)
        has_weights = any(scope.is_constant(input_name(node, operand.slot)) for operand in row.weights)
        starts_a_layer = has_weights or row.batch_range  # what a layer makes of a selector is ordinary data
        makes_indices = node.op_type == "Cast" and attribute(node, "to") in _INDEX_TYPES
        decides = row.chooses or node.op_type in (*_TESTS, *_MAY_GIVE_ZERO) or makes_indices
        for name in filter(None, node.output):
            inputs = list(_inputs(scope, node, name))
            if not self._varying.isdisjoint(inputs):
                self._varying.add((scope, name))
                if decides or (not starts_a_layer and not self._selectors.isdisjoint(inputs)):
                    self._selectors.add((scope, name))

    def _sure_inputs(self, scope: Scope, node: NodeProto) -> list[Tensor]:
        if id(node) in scope.children:
            return []
        inputs = list(_inputs(scope, node, node.output[0]))
        selectors = self._selectors.intersection(inputs)
        return [each for each in inputs if node.op_type in _KEEP_ALL_INPUTS or selectors <= {each}]


def _only_parts_reach(tensor: Tensor, reaching: set[Tensor]) -> bool:
    scope, name = tensor
    users = [
        use.node
        for use in scope.users(name)
        if use.node
        and not traits(use.node).reads_only_shape
        and any((use.scope, output) in reaching for output in use.node.output)
    ]
    return bool(users) and all(
        user.op_type in _TAKE_A_PART
        and user.input[0] == name
        and not (user.output[1:] and all((scope, each) in reaching for each in user.output))
        for user in users
    )


def _inputs(scope: Scope, node: NodeProto, output: str) -> Iterator[Tensor]:
    """Yield the tensors whose values one of the node's outputs is computed from."""
    if not traits(node).reads_only_shape:
        yield from ((scope.home(name), name) for name in node.input if name)
    for body in scope.children.get(id(node), []):
        results = [body.graph.output[list(node.output).index(output)]] if node.op_type == "If" else body.graph.output
        yield from ((body.home(result.name), result.name) for result in results)
