"""Replacing the calls of model-local functions by the functions' bodies."""

from collections.abc import Collection, Iterable, Iterator

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from faqonnx.base.errors import InputError
from faqonnx.graph.operators import traits
from faqonnx.graph.protos import every_node, rename, subgraphs
from faqonnx.graph.raw_model import RawModel
from faqonnx.graph.scope import Scope, label
from faqonnx.graph.search import reachable

FunctionId = tuple[str, str, str]  # domain, name and overload
MAX_NODES = 1_000_000
MAX_DEPTH = 100


def local_functions(model: RawModel) -> dict[FunctionId, FunctionProto]:
    return {(function.domain, function.name, function.overload): function for function in model.proto.functions}


def called(node: NodeProto) -> FunctionId:
    """Return the function that the node calls, if the model has such a function."""
    return node.domain, node.op_type, node.overload


def inline(model: RawModel, chosen: Collection[FunctionId]) -> dict[str, tuple[FunctionId, ...]]:
    """Inline the chosen functions, in place, and drop those of them that nothing calls any more.

    A node `dense` of a function that the node `block` calls is named `block/dense`. The result gives, for each tensor
    that an inlined node makes, the functions that the node lay in.
    """
    inliner = _Inliner(model, chosen)
    inliner.expand(model.proto.graph, ())
    functions = local_functions(model)
    roots = [*(functions.keys() - set(chosen)), *map(called, every_node(model.proto.graph.node))]
    needed = reachable(roots, lambda key: map(called, every_node(functions[key].node)) if key in functions else ())
    for place, function in reversed(list(enumerate(model.proto.functions))):
        if (function.domain, function.name, function.overload) not in needed:
            del model.proto.functions[place]
    return inliner.origins


class _Inliner:
    """Replaces calls by bodies, and records in `origins` which functions each node came from.

    onnx.inliner does not tell that, and the layers' names must not vary with its version.
    """

    def __init__(self, model: RawModel, chosen: Collection[FunctionId]) -> None:
        self.model, self.scope = model, Scope(model)
        self.functions = {key: function for key, function in local_functions(model).items() if key in chosen}
        self.origins: dict[str, tuple[FunctionId, ...]] = {}

    def expand(self, graph: GraphProto, callers: tuple[FunctionId, ...]) -> None:
        if any(called(node) in self.functions for node in every_node(graph.node)) or callers:
            nodes = list(self._expanded(graph.node, callers))
            del graph.node[:]
            graph.node.extend(nodes)

    def _expanded(self, nodes: Iterable[NodeProto], callers: tuple[FunctionId, ...]) -> Iterator[NodeProto]:
        for node in nodes:
            if called(node) not in self.functions or traits(node).weights:  # a runtime's own kernel comes first
                for graph in subgraphs(node):
                    self.expand(graph, callers)
                self.origins.update(dict.fromkeys(node.output if callers else (), callers))
                yield node
            elif len(callers) >= MAX_DEPTH or len(self.origins) > MAX_NODES:
                raise InputError(
                    f"{self.model.name}: the function {node.op_type} calls itself, or unfolds into over {MAX_NODES:,}"
                    " nodes. Export the model without functions."
                )
            else:
                yield from self._expanded(self._body(node), (*callers, called(node)))

    def _body(self, call: NodeProto) -> list[NodeProto]:
        """Return a copy of the function's nodes, with the call's tensors and attributes in them."""
        function, body = self.functions[called(call)], GraphProto()
        body.node.extend(function.node)
        domains = {entry.domain for entry in self.model.proto.opset_import} | {"", "ai.onnx"}
        self.model.proto.opset_import.extend(entry for entry in function.opset_import if entry.domain not in domains)
        names = {"": ""} | dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
        handed_on = []  # outputs that are also inputs, or that are given twice
        for inner, outer in zip(function.output, call.output, strict=False):
            if outer and names.setdefault(inner, outer) != outer:
                handed_on.append(helper.make_node("Identity", [names[inner]], [outer]))

        def prefixed(name: str) -> str:
            return name and self.scope.unused_name(f"{label(call)}/{name}")

        def renamed(name: str) -> str:
            return names[name] if name in names else names.setdefault(name, prefixed(name))

        rename(body, tensors=renamed, nodes=prefixed)
        _bind_attributes(body, {field.name: field for field in (*function.attribute_proto, *call.attribute)})
        return [*body.node, *handed_on]


def _bind_attributes(body: GraphProto, given: dict[str, AttributeProto]) -> None:
    """An attribute that refers to one of the call's takes its value, or is left out if the call gives none."""
    for node in list(every_node(body.node)):
        for place, field in reversed(list(enumerate(node.attribute))):
            name, source = field.name, field.ref_attr_name
            if source in given:
                field.CopyFrom(given[source])
                field.name = name
            elif source:
                del node.attribute[place]
