"""Keeping only the part of a graph that some tensors need."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from faqonnx.base.weight import Array
from faqonnx.graph.model import Model
from faqonnx.graph.raw_model import RawModel
from faqonnx.graph.scope import Scope


def ancestors(scope: Scope, outputs: Iterable[str], given: Collection[str] = ()) -> tuple[list[NodeProto], set[str]]:
    """Return the nodes that make `outputs` from the `given` tensors, in order, and every tensor that takes part.

    For a subgraph, that includes the nodes of the graphs around it.
    """
    names: set[str] = set()
    nodes: dict[int, NodeProto] = {}
    pending = list(outputs)
    while pending:  # this runs for every stage of a campaign, and is a third quicker than `search.reachable`
        name = pending.pop()
        node = None if name in names or name in given else scope.producer(name)
        names.add(name)
        if node is not None and id(node) not in nodes:
            nodes[id(node)] = node
            pending += scope.needs(node)
    return _in_order(scope, list(nodes.values())), names


def _in_order(scope: Scope, nodes: list[NodeProto]) -> list[NodeProto]:
    outer = _in_order(scope.parent, [node for node in nodes if id(node) not in scope.places]) if scope.parent else []
    return outer + sorted((node for node in nodes if id(node) in scope.places), key=lambda node: scope.places[id(node)])


def part(scope: Scope, inputs: Iterable[ValueInfoProto], outputs: Sequence[ValueInfoProto]) -> Model:
    """Return the part of the model that makes `outputs` from `inputs`."""
    given = {value.name: value for value in inputs}
    nodes, names = ancestors(scope, [value.name for value in outputs], given)
    source = scope.model.proto
    proto = ModelProto(
        ir_version=max(source.ir_version, 4), opset_import=source.opset_import, functions=source.functions
    )
    proto.graph.name = source.graph.name
    proto.graph.node.extend(nodes)
    proto.graph.input.extend(given.values())
    proto.graph.output.extend(outputs)
    stored = (scope.tensor(name) for name in sorted(names - given.keys()) if scope.producer(name) is None)
    proto.graph.initializer.extend(tensor for tensor in stored if tensor is not None)
    proto.graph.sparse_initializer.extend(each for each in source.graph.sparse_initializer if each.values.name in names)
    return Model.over(scope.model, proto)


def extract(scope: Scope, examples: Mapping[str, Array], outputs: Sequence[str]) -> Model:
    """Return the model that makes `outputs` from tensors of the examples' types and ranks, and of any size.

    It takes only those of the tensors that it needs. One that stands in for stored weights keeps their shape.
    """
    inputs = (
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(examples[name].dtype),
            examples[name].shape
            if name in scope.tensors and name not in scope.inputs
            else [None] * examples[name].ndim,
        )
        for name in sorted(ancestors(scope, outputs, examples)[1] & examples.keys())
    )
    return part(scope, inputs, [ValueInfoProto(name=name) for name in outputs])


def prune(model: RawModel) -> None:
    """Drop the nodes and initializers that no output depends on."""
    for scope in list(Scope(model).scopes()):
        graph = scope.graph
        nodes, names = ancestors(scope, [output.name for output in graph.output])
        kept = {id(node) for node in nodes}
        unused = scope.tensors.keys() - names
        for place in reversed(range(len(scope.nodes))):
            if id(scope.nodes[place]) not in kept:
                del graph.node[place]
        for entries in (graph.initializer, graph.input):
            for place in reversed(range(len(entries))):
                if entries[place].name in unused:
                    del entries[place]
