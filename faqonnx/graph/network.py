"""Finding every quantized weight of a model. One that cannot be rewritten is refused, never skipped."""

import math
from collections import Counter
from dataclasses import dataclass

from onnx import NodeProto

from faqonnx.errors import InputError, UnsupportedWeightError, blame
from faqonnx.graph.layer import Layer
from faqonnx.graph.model import Model, type_name
from faqonnx.graph.operators import OPAQUE_PREFIXES, OPERATORS, Operand
from faqonnx.graph.scope import KNOWN_DOMAINS, Scope, input_name, label, operator
from faqonnx.graph.steps import shape_after
from faqonnx.graph.storage import CODE_FORMATS, MOVES, Untraceable, trace
from faqonnx.weight import Weight

_QUANTIZERS = ("Quant", "BipolarQuant", "IntQuant", "FloatQuant", "FakeQuantize", "FixNeuron", "DynamicQuantizeLinear")
_PASS_THROUGH = (*MOVES, "Cast", "Expand", "Tile", "Clip", "QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class Network:
    """A model's layers, in graph order. It goes stale when nodes are added to the model."""

    scope: Scope
    layers: list[Layer]
    float_layers: list[str]
    refusals: list[UnsupportedWeightError]

    @property
    def model(self) -> Model:
        return self.scope.model

    @property
    def weights(self) -> list[Weight]:
        return [layer.weight for layer in self.layers]

    def require_weights(self) -> None:
        """Whatever puts the model on a chip must know all of its weights."""
        if self.refusals:
            raise self.refusals[0]
        if self.layers:
            return
        if self.float_layers:
            raise InputError(
                f"{self.model.name} is a float model: none of its {len(self.float_layers)} layers is quantized."
                " Quantize it first, with `faqonnx quantize`."
            )
        raise InputError(
            f"{self.model.name} stores no weights: it has no layer with one, or they are inputs of the graph."
            " Export it with its weights."
        )


def find_network(model: Model) -> Network:
    root = Scope(model)
    stored = _Stored(root)
    network = Network(root, [], [], [])
    names: Counter[str] = Counter()
    for scope, node in root.walk():
        operands = _operands(scope, node, stored)
        for operand in operands:
            name = input_name(node, operand.slot)
            if stored.is_quantized(scope, name):
                try:
                    network.layers.extend(_layers(scope, node, operand, names))
                except Untraceable as reason:
                    network.refusals.append(_refusal(scope, node, str(reason)))
            elif stored.holds(scope, name) and (node.op_type != "Gather" or stored.is_float_table(scope, name)):
                network.float_layers.append(label(node) + operand.suffix)
        if not operands:
            if _is_opaque(scope, node, stored):
                network.refusals.append(_refusal(scope, node, f"are in a layout that only {operator(node)} knows"))
            stored.add_outputs(scope, node)
    return network


class _Stored:
    """The tensors that come from stored values alone, and which of those are quantized."""

    def __init__(self, root: Scope) -> None:
        self._quantized: dict[tuple[Scope, str], bool] = {}
        self._rank: dict[tuple[Scope, str], int] = {}
        for scope in root.scopes():
            sparse = {tensor.values.name: (tensor.values, tensor.dims) for tensor in scope.graph.sparse_initializer}
            dense = {name: (tensor, tensor.dims) for name, tensor in scope.tensors.items()}
            for name, (tensor, dims) in (dense | sparse).items():
                kind = type_name(tensor.data_type)
                self._quantized[scope, name] = kind in CODE_FORMATS or kind.startswith(("FLOAT8", "FLOAT4"))
                self._rank[scope, name] = len(dims) if math.prod(dims) > 1 else 0
        for scope, node in root.walk():
            for child in scope.children.get(id(node), []):  # Loop and Scan hand their last inputs to their body
                for outer, inner in zip(node.input[::-1], child.inputs[::-1], strict=False):
                    source = scope.producer(outer)
                    outer = source.input[0] if source is not None and operator(source) == "DequantizeLinear" else outer
                    if self.is_quantized(scope, outer):
                        self._quantized[child, inner], self._rank[child, inner] = True, self.rank(scope, outer)

    def holds(self, scope: Scope, name: str) -> bool:
        return (scope.home(name), name) in self._quantized

    def is_quantized(self, scope: Scope, name: str) -> bool:
        return self._quantized.get((scope.home(name), name), False)

    def rank(self, scope: Scope, name: str) -> int:
        """Of the stored tensor that it comes from."""
        return self._rank.get((scope.home(name), name), 0)

    def is_float_table(self, scope: Scope, name: str) -> bool:
        tensor = scope.tensor(name)
        return tensor is not None and "FLOAT" in type_name(tensor.data_type)

    def add_outputs(self, scope: Scope, node: NodeProto) -> None:
        sources = list(node.input[:1] if node.op_type in _PASS_THROUGH else filter(None, node.input))
        if not sources or node.op_type in ("Shape", "Size") or not all(self.holds(scope, name) for name in sources):
            return
        if node.op_type not in _PASS_THROUGH and not scope.is_constant(node.output[0]):
            return
        quantizes = node.op_type in _QUANTIZERS or node.op_type.endswith(("QuantizeLinear", "equantizeLinear"))
        for name in node.output:
            self._quantized[scope, name] = quantizes or any(self.is_quantized(scope, source) for source in sources)
            self._rank[scope, name] = max(self.rank(scope, source) for source in sources)


def _operands(scope: Scope, node: NodeProto, stored: _Stored) -> tuple[Operand, ...]:
    """The node's inputs that are weights if they are stored."""
    operands = OPERATORS.get(operator(node), ())
    if node.op_type == "Attention" and node.domain != "com.microsoft":  # the standard one has no weights
        return ()
    if node.op_type == "Gather" and not _is_embedding(scope, node, stored):
        return ()
    # On the left of stored weights, only a plain constant is a weight too: the rest are initial states and the like.
    return tuple(
        operand for operand in operands if not operand.on_left or scope.is_constant(input_name(node, operand.slot))
    )


def _is_embedding(scope: Scope, node: NodeProto, stored: _Stored) -> bool:
    table = node.input[0]
    if stored.rank(scope, table) < 2:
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
            if kind in ("DequantizeLinear", "Mul") or kind.startswith(
                ("QLinear", "QGemm", "MatMulInteger", "QAttention")
            ):
                return True
            if use.node is not None and kind in (*MOVES, "Cast", "Sub", "Concat"):
                pending.append((use.scope, use.node.output[0]))
    return False


def _layers(scope: Scope, node: NodeProto, operand: Operand, names: Counter[str]) -> list[Layer]:
    storage = trace(scope, node, operand)
    layers = []
    problem = f"{scope.model.name}: the weights of {label(node)} do not have a shape that {node.op_type} takes"
    with blame(problem, "Export the model again.", ValueError, IndexError, ZeroDivisionError):
        shape = storage.operand_shape
        for view in operand.views(node, shape) if math.prod(shape) else []:
            filters, inputs = shape_after(view.steps, shape)
            name = label(node) + operand.suffix + view.suffix
            names[name] += 1
            name += f"#{names[name]}" if names[name] > 1 else ""
            channels = inputs // math.prod(view.kernel)
            tensor = storage.chain[0].source
            weight = Weight(name, tensor, view.kind, storage.format, filters, channels, view.kernel, view.groups)
            layers.append(Layer(weight, operand, storage, view))
    return layers


def _is_opaque(scope: Scope, node: NodeProto, stored: _Stored) -> bool:
    if node.op_type in ("GatherND", "GatherElements"):
        return stored.is_quantized(scope, node.input[0]) and _is_embedding(scope, node, stored)
    foreign = node.domain not in KNOWN_DOMAINS and not scope.is_constant(node.output[0] if node.output else "")
    if not foreign and not node.op_type.startswith(OPAQUE_PREFIXES):
        return False
    packed = node.op_type in ("MatMulBnb4", "MatMulFpQ4")  # flat tensors
    return any(stored.is_quantized(scope, name) and (packed or stored.rank(scope, name) > 1) for name in node.input)


def _refusal(scope: Scope, node: NodeProto, reason: str) -> UnsupportedWeightError:
    return UnsupportedWeightError(
        f"{scope.model.name}: the {node.op_type} node {label(node)} is not supported: its quantized weights {reason}."
        " Export that layer in float, or as integer weights with a DequantizeLinear before a standard operator."
    )
