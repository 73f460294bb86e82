"""Finding every quantized weight of a model. One that cannot be rewritten is refused, never skipped."""

import math
from collections import Counter
from functools import partial
from typing import NamedTuple

from onnx import NodeProto

from faqonnx.base.errors import InputError, blame
from faqonnx.base.weight import Weight
from faqonnx.graph.functions import called, local_functions
from faqonnx.graph.operators import Operand, has_opaque_weights, traits
from faqonnx.graph.protos import type_name
from faqonnx.graph.scope import KNOWN_DOMAINS, Scope, attribute, input_name, label, operator
from faqonnx.graph.weights.flattening import FeatureMaps
from faqonnx.graph.weights.layer import Layer, Storage
from faqonnx.graph.weights.routes import Routes, is_matrix_product, is_product
from faqonnx.graph.weights.steps import shape_after
from faqonnx.graph.weights.storage import Untraceable, trace
from faqonnx.graph.weights.stored import StoredTensors, passes_on


class FoundLayers(NamedTuple):
    """The quantized layers of a graph, the names of its float layers, and the weights that cannot be handled."""

    layers: list[Layer]
    float_layers: list[str]
    refusals: list[InputError]


def find_layers(root: Scope) -> FoundLayers:
    """Go through the graph and its subgraphs in order. Local functions are not looked into."""
    stored, routes, maps = StoredTensors(root), Routes(root), FeatureMaps(root.model)
    found = FoundLayers(layers=[], float_layers=[], refusals=[])
    names: Counter[str] = Counter()
    for scope, node in root.walk():
        operands, refused = _operands(scope, node, stored), len(found.refusals)
        for operand in operands:
            name = input_name(node, operand.slot)
            if stored.is_quantized(scope, name):
                try:
                    found.layers.extend(_layers(trace(scope, node, operand, stored), operand, names, maps))
                except Untraceable as reason:
                    found.refusals.append(_refusal(scope, node, str(reason)))
            elif stored.holds(scope, name) and (not traits(node).lookup or _is_float_table(scope, name)):
                found.float_layers.append(label(node) + operand.suffix)
        if not operands:
            if _is_opaque(scope, node, stored):
                found.refusals.append(_refusal(scope, node, f"are in a layout that only {operator(node)} knows"))
            stored.add_outputs(scope, node)
        if len(found.refusals) == refused and (tensor := _untraced_weights(scope, node, stored, routes)):
            found.refusals.append(_refusal(scope, node, f"come from {tensor}, but are chosen or computed on the way"))
    return found


def _operands(scope: Scope, node: NodeProto, stored: StoredTensors) -> tuple[Operand, ...]:
    """Return the node's inputs that are weights if they are stored."""
    operands = traits(node).weights
    if _is_standard_attention(node):
        return ()
    if traits(node).lookup and not _is_embedding(scope, node, stored):
        return ()
    # On the left of stored weights, only a plain constant is a weight too: the rest are initial states and the like.
    return tuple(
        operand for operand in operands if not operand.on_left or scope.is_constant(input_name(node, operand.slot))
    )


def _is_standard_attention(node: NodeProto) -> bool:
    """ONNX's own Attention has no weights. The row of that name describes onnxruntime's."""
    return node.op_type == "Attention" and node.domain != "com.microsoft"


def _is_float_table(scope: Scope, name: str) -> bool:
    return (tensor := scope.tensor(name)) is not None and "FLOAT" in type_name(tensor.data_type)


def _is_embedding(scope: Scope, node: NodeProto, stored: StoredTensors) -> bool:
    """Tell whether a lookup reads a table of weights, and not a mask, a function's table or a stack of tensors."""
    table = node.input[0]
    if stored.origin(scope, table).rank < 2:
        return False
    if (indices := scope.tensor(node.input[1])) is not None and not indices.dims:
        return False  # it picks one of several stacked tensors
    tensor = scope.tensor(table)
    if tensor is None or not stored.is_quantized(scope, table):
        return True
    # Codes that are never scaled are a mask or a lookup table, not weights.
    pending, seen = [(scope, node.output[0])], 0
    while pending and (seen := seen + 1) < 64:
        home, name = pending.pop()
        for use in home.users(name):
            kind = operator(use.node)
            if use.node is None and use.scope.parent:
                return True  # they leave a subgraph, and may be scaled outside it
            if kind in ("DequantizeLinear", "Mul", "Div") or kind.startswith("QLinear"):
                return True
            if use.node is None or use.node.domain not in KNOWN_DOMAINS:
                continue
            if is_product(use.node):
                return True
            if passes_on(use.node) or kind in ("Sub", "Concat") or (kind == "Where" and use.slot):
                pending.append((use.scope, use.node.output[0]))
    return False


def _layers(storage: Storage, operand: Operand, names: Counter[str], maps: FeatureMaps) -> list[Layer]:
    scope, node, layers = storage.chain[-1].scope, storage.chain[-1].node, []
    problem = f"{scope.model.name}: the weights of {label(node)} do not have a shape that {node.op_type} takes"
    with blame(problem, "Export the model again.", ValueError, IndexError, ZeroDivisionError):
        shape = storage.operand_shape
        for view in operand.views(node, shape) if math.prod(shape) else []:
            filters, inputs = shape_after(view.steps, shape)
            name = label(node) + operand.suffix + view.suffix
            names[name] += 1
            name += f"#{names[name]}" if names[name] > 1 else ""
            activation = input_name(node, traits(node).weights[0].slot if operand.on_left else operand.activation)
            weight = Weight(
                name=name,
                tensor=storage.chain[0].source,
                kind=view.kind,
                format=storage.format,
                filters=filters,
                channels=inputs // math.prod(view.kernel),
                kernel=view.kernel,
                groups=view.groups,
                strides=tuple(attribute(node, "strides", ())),
                find_feature_map=partial(maps.before, activation, inputs) if view.kind == "matmul" else None,
            )
            layers.append(Layer(weight=weight, operand=operand, storage=storage, view=view))
    return layers


def _is_opaque(scope: Scope, node: NodeProto, stored: StoredTensors) -> bool:
    """Tell whether the node takes quantized weights in a layout that its row does not describe."""
    row = traits(node, any_domain=True)
    if row.lookup and not row.weights:
        return stored.is_quantized(scope, node.input[0]) and _is_embedding(scope, node, stored)
    if not _is_foreign(scope, node) and not has_opaque_weights(node):
        return False
    return any(
        stored.is_quantized(scope, name) and (row.flat_weights or stored.origin(scope, name).rank > 1)
        for name in node.input
    )


def _is_foreign(scope: Scope, node: NodeProto) -> bool:
    """Tell whether the node is of an unknown domain and works on activations.

    Local functions do not count: those that take weights were inlined when the model was loaded.
    """
    if node.domain in KNOWN_DOMAINS or called(node) in local_functions(scope.model):
        return False
    return not scope.is_constant(node.output[0] if node.output else "")


def _untraced_weights(scope: Scope, node: NodeProto, stored: StoredTensors, routes: Routes) -> str:
    """Name a stored quantized tensor that the node takes as weights though no layer stands for it, if there is one."""
    operands = traits(node).weights
    if traits(node, any_domain=True).lookup:
        if stored.is_quantized(scope, node.input[0]) or scope.is_constant(node.input[1]):
            return ""
        table = routes.content(scope, node.input[0])
        return table.stored if table.quantized and table.long_axes > 1 and not table.activations else ""
    if _is_standard_attention(node):
        return ""
    if operands:
        names = [input_name(node, operand.slot) for operand in operands]
        if is_matrix_product(node) and stored.is_quantized(scope, names[0]):
            return ""  # what is on the left of weights is an activation
        traced = [input_name(node, operand.slot) for operand in _operands(scope, node, stored)]
        names = [name for name in names if name not in traced or not stored.is_quantized(scope, name)]
    elif has_opaque_weights(node) or _is_foreign(scope, node):
        names = [name for name in node.input if routes.content(scope, name).long_axes > 1]
    else:
        return ""
    if is_matrix_product(node):
        sides = [input_name(node, operand.slot) for operand in operands] or node.input
        mixed_are_activations = any(stored.holds(scope, name) for name in sides)
    else:
        mixed_are_activations = not operands
    if mixed_are_activations:
        names = [name for name in names if not routes.content(scope, name).activations]
    return routes.weights_among(scope, node, names)


def _refusal(scope: Scope, node: NodeProto, reason: str) -> InputError:
    return InputError(
        f"{scope.model.name}: the {node.op_type} node {label(node)} is not supported: its quantized weights {reason}."
        " Export that layer in float, or as integer weights with a DequantizeLinear before a standard operator."
    )
