"""Small helpers for ONNX's protobuf messages."""

from collections.abc import Callable, Iterable, Iterator

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

SUB_BYTE_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}  # by the name of the type


def type_name(data_type: int) -> str:
    """Return ONNX's name for an element type, such as INT8."""
    return TensorProto.DataType.Name(data_type) if data_type in TensorProto.DataType.values() else "UNDEFINED"


def subgraphs(node: NodeProto) -> list[GraphProto]:
    """Return the branches or the body of an If, Loop or Scan node."""
    return [graph for field in node.attribute for graph in ([field.g] if field.HasField("g") else field.graphs)]


def every_node(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield these nodes and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from every_node(graph.node)


def rename(graph: GraphProto, *, tensors: Callable[[str], str], nodes: Callable[[str], str]) -> None:
    """Give each tensor and each node, also of subgraphs, the name that these functions make of its old one."""
    sparse = [tensor.values for tensor in graph.sparse_initializer]
    for values in (graph.input, graph.initializer, sparse, graph.output, graph.value_info):
        for value in values:
            value.name = tensors(value.name)
    for node in graph.node:
        node.name = nodes(node.name)
        node.input[:] = [tensors(name) for name in node.input]
        node.output[:] = [tensors(name) for name in node.output]
        for child in subgraphs(node):
            rename(child, tensors=tensors, nodes=nodes)


def stored_tensors(proto: ModelProto) -> Iterator[TensorProto]:
    """Yield every tensor that the model stores, also in attributes, subgraphs and local functions."""
    nodes = [node for function in proto.functions for node in function.node]
    defaults = [field.t for function in proto.functions for field in function.attribute_proto]
    return _tensors([*proto.graph.initializer, *defaults], [*proto.graph.node, *nodes])


def _tensors(initializers: list[TensorProto], nodes: list[NodeProto]) -> Iterator[TensorProto]:
    yield from initializers
    for node in nodes:
        yield from (field.t for field in node.attribute if field.HasField("t"))
        for graph in subgraphs(node):
            yield from _tensors(list(graph.initializer), list(graph.node))
