"""The stored quantized tensors that reach a layer by a route that cannot be rewritten.

Stored values are taken to pass through every node but a product, so an operator that is unknown here leads to a
refusal and never to a skipped weight. Two things are no weights: a vector that is combined with activations (a bias or
a gain), and a matrix that is combined with the activations of an attention (a mask or a table of positions).
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnx import NodeProto, TensorProto

from faqonnx.graph.operators import has_opaque_weights, quantizes, traits
from faqonnx.graph.scope import Scope, attribute, input_name
from faqonnx.graph.weights.stored import is_quantized_type


@dataclass(frozen=True)
class Content:
    """What a tensor's values are made of."""

    stored: str = ""  # a stored tensor of several values that is among them
    long_axes: int = 0  # how many of its axes are longer than one: 1 for a vector, 2 for a matrix
    quantized: bool = False
    activations: bool = False  # values that are computed from the model's inputs, other than single numbers


class Routes:
    """Knows the `Content` of every tensor of a model. All are worked out when the first is asked for."""

    def __init__(self, root: Scope) -> None:
        self._root = root

    def content(self, scope: Scope, name: str) -> Content:
        return self._contents.get((scope.home(name), name), Content())

    def weights_among(self, scope: Scope, node: NodeProto, names: Iterable[str]) -> str:
        """Name a stored quantized tensor that serves as weights in one of these inputs of a product, if there is one."""
        contents = [content for name in names if (content := self.content(scope, name)).quantized]
        found = (each.stored for each in contents if not each.activations or id(node) not in self._attention)
        return next(found, "")

    @cached_property
    def _contents(self) -> dict[tuple[Scope, str], Content]:
        self._contents = contents = dict(_sources(self._root))
        nodes = list(self._root.walk())
        # A subgraph is walked before its node hands it any inputs, and each turn of a loop may pass a value on.
        for _ in range(1 + 2 * sum(len(scope.inputs) for scope in self._root.scopes() if scope.parent)):
            before = dict(contents)
            for scope, node in nodes:
                if children := scope.children.get(id(node)):
                    contents.update(self._through_subgraphs(scope, node, children))
                elif node.op_type != "Constant":
                    contents.update(
                        dict.fromkeys(((scope, name) for name in node.output if name), self._of(scope, node))
                    )
            if contents == before:
                break
        return contents

    def _of(self, scope: Scope, node: NodeProto) -> Content:
        """Return the content of the node's outputs."""
        kind, inputs = node.op_type, [self.content(scope, name) for name in node.input]
        row = traits(node, any_domain=True)
        if not inputs or _ignores_values(node):
            return Content()
        first, whole = inputs[0], _combined(inputs)
        if is_product(node):
            added = inputs[2:3] if row.family == "gemm" and row.output_scale is None else []  # C in A x B + C
            return _combined([Content(activations=not scope.is_constant(node.output[0])), *added])
        if (row.softmax and first.activations) or kind.endswith("Attention"):
            return Content(activations=True)
        if kind.startswith("Reduce") and not input_name(node, 1) and not attribute(node, "axes"):
            return Content()
        if row.lookup:
            return _looked_up(scope, node, first, inputs[1])
        if quantizes(node):
            return replace(first, quantized=bool(first.stored))
        if kind == "Reshape" and first.stored and (shape := scope.tensor(input_name(node, 1))) is not None:
            sizes = scope.model.read(shape).tolist()
            return replace(first, long_axes=max(first.long_axes, sum(size not in (0, 1) for size in sizes)))
        if kind == "Where" and any(each.stored for each in inputs[1:]):
            return _combined([replace(first, activations=False), *inputs[1:]])
        return first if row.copies_values or row.values == "picked" else whole

    def _through_subgraphs(
        self, scope: Scope, node: NodeProto, children: list[Scope]
    ) -> Iterator[tuple[tuple[Scope, str], Content]]:
        """Yield the contents of the subgraphs' inputs and of the node's outputs. Lists are aligned at their ends."""
        outer = [self.content(scope, name) for name in node.input]
        results: list[list[Content]] = [[] for _ in node.output]
        for child in children:
            given = [self.content(child, output.name) for output in child.graph.output][node.op_type == "Loop" :]
            taken = ([Content()] * len(child.inputs) + outer)[len(outer) :]
            first = 2 if node.op_type == "Loop" else 0  # of the values that go round from one turn to the next
            last = len(taken) - attribute(node, "num_scan_inputs", 0) if node.op_type in ("Loop", "Scan") else 0
            for place in range(min(last - first, len(given))):
                given[place] = taken[first + place] = _combined([taken[first + place], given[place]])
            yield from (((child, name), content) for name, content in zip(child.inputs, taken, strict=True))
            for result, content in zip(results, given, strict=False):
                result.append(content)
        for name, result in zip(node.output, results, strict=True):
            if name:
                yield (scope, name), _combined(result)

    @cached_property
    def _attention(self) -> set[int]:
        """The ids of the pairs of products of activations that have a softmax between them."""

        def of_activations(scope: Scope, node: NodeProto) -> bool:
            return sum(self.content(scope, name).activations for name in node.input) > 1

        found: set[int] = set()
        for scope, node in self._root.walk():
            if is_matrix_product(node) and of_activations(scope, node):
                for second in _products_after_softmax(scope, node):
                    if is_matrix_product(second[1]) and of_activations(*second):
                        found |= {id(node), id(second[1])}
        return found


def is_matrix_product(node: NodeProto) -> bool:
    """Tell whether the node may have its weights on either side."""
    return node.op_type == "Einsum" or any(operand.on_left for operand in traits(node).weights)


def is_product(node: NodeProto) -> bool:
    """Tell whether the node multiplies by an operand that may be weights."""
    return not traits(node).lookup and (bool(traits(node).weights) or has_opaque_weights(node))


def _ignores_values(node: NodeProto) -> bool:
    return traits(node, any_domain=True).values in ("shape", "generated")


def _combined(contents: Sequence[Content]) -> Content:
    activations = any(each.activations for each in contents)
    kept = [each for each in contents if not activations or (each.quantized and each.long_axes > 1)]
    strongest = max(kept, key=lambda each: (each.quantized, each.long_axes), default=Content())
    return replace(strongest, activations=activations)


def _looked_up(scope: Scope, node: NodeProto, table: Content, indices: Content) -> Content:
    tensor = scope.tensor(node.input[1])
    if indices.quantized and not indices.activations and indices.long_axes > 1:  # codes into a codebook
        return indices
    if not table.stored or table.long_axes > 2 or (tensor is not None and not tensor.dims):  # one of a stack
        return table
    if table.long_axes == 1:  # such as an activation function's table
        return _combined([table, replace(indices, stored="", quantized=False)])
    if table.activations:
        return table
    return Content(activations=not scope.is_constant(node.output[0]))  # an embedding, which is a layer of its own


def _sources(root: Scope) -> Iterator[tuple[tuple[Scope, str], Content]]:
    """Yield the contents of the model's inputs and stored tensors."""
    for value in root.input_values:
        tensor_type = value.type.tensor_type
        single = tensor_type.HasField("shape") and all(axis.dim_value == 1 for axis in tensor_type.shape.dim)
        yield (root, value.name), Content(activations=not single)
    for scope in root.scopes():
        stored = dict(scope.stored_types)
        for node in scope.nodes:
            for field in node.attribute if node.op_type == "Constant" and node.output[0] not in scope.tensors else ():
                sizes = list(field.sparse_tensor.dims) or [len(field.ints) + len(field.floats)]
                stored[node.output[0]] = field.sparse_tensor.values.data_type or TensorProto.FLOAT, sizes
        for name, (data_type, dims) in stored.items():
            if math.prod(dims) > 1:
                long_axes = sum(size > 1 for size in dims)
                yield (scope, name), Content(stored=name, long_axes=long_axes, quantized=is_quantized_type(data_type))


def _products_after_softmax(scope: Scope, node: NodeProto) -> Iterator[tuple[Scope, NodeProto]]:
    pending, seen = [(scope, node.output[0], False)], set()
    while pending:
        home, name, normalised = pending.pop()
        for use in home.users(name):
            if use.node is None or _ignores_values(use.node) or (id(use.node), normalised) in seen:
                continue
            seen.add((id(use.node), normalised))
            if not is_product(use.node):
                after = normalised or traits(use.node, any_domain=True).softmax or use.node.op_type == "Exp"
                pending += [(use.scope, output, after) for output in use.node.output if output]
            elif normalised:
                yield use.scope, use.node
