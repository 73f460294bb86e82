"""Following an operand back to the tensor that stores it."""

from dataclasses import dataclass, field, replace

import numpy as np
from onnx import NodeProto, TensorProto

from faqonnx.base.weight import Array, NumberFormat
from faqonnx.graph.element_types import element_type
from faqonnx.graph.operators import Operand, traits
from faqonnx.graph.protos import type_name
from faqonnx.graph.scope import Scope, attribute, input_name, label, operator, slice_index
from faqonnx.graph.weights.layer import ChainEntry, QuantParams, Storage
from faqonnx.graph.weights.steps import Step, lossy, reshape, select, shape_after, transpose, unpack
from faqonnx.graph.weights.stored import CODE_FORMATS, StoredTensors

MAX_CHAIN = 64
FLOAT_TYPES = ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE")


class Untraceable(Exception):
    """Raised for weights that cannot be rewritten. The message completes "Its quantized weights ..." in a refusal."""


def trace(scope: Scope, node: NodeProto, operand: Operand, stored: StoredTensors) -> Storage:
    """Follow the node's operand back to a stored tensor, and work out how that holds the codes."""
    chain = [ChainEntry(scope=scope, node=node, slot=operand.slot)]
    while (tensor := chain[0].scope.tensor(chain[0].source)) is None:
        home = chain[0].scope.home(chain[0].source)
        producer = home.producer(chain[0].source)
        if producer is None or not producer.input:
            raise Untraceable("are sparse, or are passed into a subgraph as its input")
        if len(chain) > MAX_CHAIN:
            raise Untraceable(f"pass through more than {MAX_CHAIN} nodes")
        # A scale or a zero point may be on either side, and be quantized too. The codes are then the larger operand.
        operands = producer.input if operator(producer) in ("Mul", "Sub") else producer.input[:1]
        sides = [(origin.quantized, origin.size) for origin in (stored.origin(home, name) for name in operands)]
        chain.insert(0, ChainEntry(scope=home, node=producer, slot=sides.index(max(sides))))
    state = _StorageTracer(shape=tuple(tensor.dims), code_type=tensor.data_type)
    try:
        for index, entry in enumerate(chain[:-1]):
            state.follow(index, entry, chain[index + 1].source)
        state.arrive(len(chain) - 1, chain[-1], operand)
    except (ValueError, IndexError, TypeError, ZeroDivisionError) as error:
        raise Untraceable(f"do not fit the nodes that they pass through ({error})") from error
    assert state.format and state.quant_params
    return Storage(
        chain=tuple(chain),
        steps=tuple(state.steps),
        format=state.format,
        code_type=state.code_type,
        code_reader=state.code_reader,
        code_reader_step=state.code_reader_step,
        quant_params=state.quant_params,
        quant_params_step=state.quant_params_step,
        tensor=tensor,
    )


@dataclass
class _StorageTracer:
    """Walks a chain from the stored tensor to the layer, and collects the fields of its `Storage`.

    The values may start as floats. They then become codes, and at last dequantized values.
    """

    shape: tuple[int, ...]
    code_type: int
    format: NumberFormat | None = None
    are_codes: bool = False
    steps: list[Step] = field(default_factory=list)
    code_reader: int = 0
    code_reader_step: int = 0
    quant_params: QuantParams | None = None
    quant_params_step: int = 0

    def __post_init__(self) -> None:
        if type_name(self.code_type) not in FLOAT_TYPES:
            self._become_codes(self.code_type)

    def follow(self, index: int, entry: ChainEntry, output: str) -> None:
        """Take in one node before the layer's own. `output` is the tensor by which the weights leave it."""
        scope, node, kind = entry.scope, entry.node, operator(entry.node)
        awaits_scale = self.quant_params is not None and self.quant_params.axis is None and not self.quant_params.scale
        if traits(node).moves_values:
            self.steps.append(_move(scope, node, output, self.shape))
            self.shape = shape_after(self.steps[-1:], self.shape)
        elif kind == "QuantizeLinear" and not self.are_codes:
            self._quantize(scope, node)
        elif kind == "Clip" and self.are_codes:
            self._clip(scope, node)
        elif kind == "DequantizeLinear" and self.are_codes:
            self._dequantize(index, _linear_params(scope, node, self.shape))
        elif kind == "Cast" and type_name(attribute(node, "to")) in (*FLOAT_TYPES, "INT32"):
            if self.are_codes:
                self._dequantize(index, QuantParams(scope=scope, shape=self.shape))
        elif kind in ("Sub", "Mul") and self.quant_params and awaits_scale:
            self._take_sub_or_mul(entry, self.quant_params)
        else:
            raise Untraceable(f"pass through the {kind} node {label(node)}")

    def arrive(self, index: int, entry: ChainEntry, operand: Operand) -> None:
        """Take in the layer's own node, which may dequantize the codes itself."""
        scope, node = entry.scope, entry.node
        if not self.are_codes:
            return
        if not operand.integer:  # an embedding table, whose rows are dequantized after the lookup
            after = [use for use in scope.users(node.output[0]) if operator(use.node) == "DequantizeLinear"]
            params = _linear_params(after[0].scope, after[0].node, self.shape) if after and after[0].node else None
            per_tensor = params and (scale := params.scope.constant(params.scale)) is not None and scale.size == 1
            self._dequantize(index, params if params and per_tensor else QuantParams(scope=scope, shape=self.shape))
            return
        scale_name = input_name(node, operand.scale) or _scale_applied_later(scope, node)
        params = QuantParams(
            scope=scope, shape=self.shape, scale=scale_name, zero_point=input_name(node, operand.zero_point)
        )
        before = len(self.steps)
        if operand.packed:
            params = self._unpack(node, params)
        if block_index := input_name(node, operand.block_index):
            params = replace(params, block_index=block_index)
            _check_block_index(scope.constant(block_index), attribute(node, "K"), params.block)
        self._dequantize(index, replace(params, axis=operand.views(node, self.shape)[0].axis))
        self.code_reader_step = before

    def _become_codes(self, code_type: int) -> None:
        if type_name(code_type) not in CODE_FORMATS:
            raise Untraceable(f"are of type {type_name(code_type).lower()}, not integers of 2 to 16 bits")
        self.code_type, self.format, self.are_codes = code_type, CODE_FORMATS[type_name(code_type)], True

    def _dequantize(self, index: int, params: QuantParams) -> None:
        self.code_reader, self.code_reader_step = index, len(self.steps)
        self.are_codes = False
        self.quant_params, self.quant_params_step = params, len(self.steps)

    def _take_sub_or_mul(self, entry: ChainEntry, params: QuantParams) -> None:
        """Take in a Sub of the zero point, or a Mul by the scale."""
        scope, node, other = entry.scope, entry.node, entry.node.input[1 - entry.slot]
        zero = params.scope.constant(params.zero_point) if params.zero_point else None
        moved_since_sub = zero is not None and zero.size > 1 and len(self.steps) > self.quant_params_step
        if moved_since_sub or (node.op_type == "Sub" and (entry.slot or params.zero_point)):
            raise Untraceable(f"pass through the {node.op_type} node {label(node)}")
        params = replace(params, scale=other) if node.op_type == "Mul" else replace(params, zero_point=other)
        self.quant_params, self.quant_params_step = replace(params, scope=scope, shape=self.shape), len(self.steps)

    def _quantize(self, scope: Scope, node: NodeProto) -> None:
        params = _linear_params(scope, node, self.shape)
        if not all(scope.is_constant(name) for name in node.input[1:] if name):
            raise Untraceable(f"are quantized by {label(node)} with a scale that is computed at run time")
        code_type = element_type(scope, params.zero_point) or attribute(node, "output_dtype") or TensorProto.UINT8
        if self.quant_params:  # a second pair of quantize and dequantize, as quantizers put after a Transpose
            pairs = (
                (params.scales(), self.quant_params.scales()),
                (params.zero_points(), self.quant_params.zero_points()),
            )
            if code_type != self.code_type or not all(new.size == 1 and np.array_equal(new, old) for new, old in pairs):
                raise Untraceable(f"are quantized again, on another grid, by {label(node)}")
            self.are_codes = True
            return
        self._become_codes(code_type)
        format = CODE_FORMATS[type_name(code_type)]

        def quantize(real: Array) -> Array:
            codes = np.rint(real.astype(np.float32) / params.scales()) + params.zero_points()
            return np.asarray(codes.clip(format.low, format.high).astype(format.dtype))

        self.steps.append(lossy(quantize, lambda codes: (codes - params.zero_points()) * params.scales()))

    def _clip(self, scope: Scope, node: NodeProto) -> None:
        assert self.format
        low, high = scope.argument(node, 1, "min", self.format.low), scope.argument(node, 2, "max", self.format.high)
        low, high = max(int(np.ravel(low)[0]), self.format.low), min(int(np.ravel(high)[0]), self.format.high)
        self.format = NumberFormat.narrowest(low, high, self.format.signed)
        self.steps.append(lossy(lambda codes: codes.clip(low, high), lambda codes: codes))

    def _unpack(self, node: NodeProto, params: QuantParams) -> QuantParams:
        params = replace(params, block=attribute(node, "block_size", 128))
        if self.code_type != TensorProto.UINT8:
            return params
        bits = attribute(node, "bits", 4)
        if 8 % bits or attribute(node, "weight_prepacked", 0):
            raise Untraceable("are prepacked for one device, or packed across byte boundaries")
        self.format = NumberFormat.full(bits, signed=False)
        self.steps.append(unpack(bits))
        self.shape = (*self.shape[:-1], self.shape[-1] * 8 // bits)
        if node.op_type == "MatMulNBits":
            self.steps.append(reshape(attribute(node, "N"), -1))
            self.shape = shape_after(self.steps[-1:], self.shape)
        return replace(params, shape=self.shape, packed_bits=bits, default_zero_point=self.format.middle)


def _check_block_index(index: Array | None, inputs: int, block: int) -> None:
    if index is None:
        raise Untraceable("take their scales by a g_idx that is computed at run time")
    if index.ndim != 1 or index.size < inputs or index.min() < 0 or index.max() * block >= inputs:
        raise Untraceable("have a g_idx that does not give one of their blocks for each input")


def _linear_params(scope: Scope, node: NodeProto, shape: tuple[int, ...]) -> QuantParams:
    return QuantParams(
        scope=scope,
        shape=shape,
        scale=node.input[1],
        zero_point=input_name(node, 2),
        axis=attribute(node, "axis", 1),
        block=attribute(node, "block_size", 0),
    )


def _scale_applied_later(scope: Scope, node: NodeProto) -> str:
    """Name the weights' scale where dynamic quantization multiplies the sums by Mul(input scale, weight scale)."""
    name = node.output[0]
    for expected in ("Cast", "Mul"):
        uses = scope.users(name)
        if len(uses) != 1 or uses[0].node is None or operator(uses[0].node) != expected:
            return ""
        name = uses[0].node.output[0]
    product = scope.producer(uses[0].node.input[1 - uses[0].slot]) if uses[0].node else None
    stored = [name for name in product.input if scope.tensor(name)] if product and operator(product) == "Mul" else []
    return stored[0] if len(stored) == 1 and len(scope.tensor(stored[0]).dims) <= 1 else ""  # type: ignore[union-attr]


def _move(scope: Scope, node: NodeProto, output: str, shape: tuple[int, ...]) -> Step:
    """Return the step that does what a node does whose row says that it only moves values."""
    if not all(scope.is_constant(name) for name in node.input[1:] if name):
        raise Untraceable(
            f"pass through the {node.op_type} node {label(node)}, whose arguments are computed at run time"
        )
    like, index = np.broadcast_to(np.int8(0), shape), [slice(None)] * len(shape)
    match node.op_type:
        case "Transpose":
            return transpose(*attribute(node, "perm", range(len(shape))[::-1]))
        case "Reshape":
            return reshape(*(size or shape[axis] for axis, size in enumerate(scope.argument(node, 1, "shape"))))
        case "Flatten":
            return reshape(int(np.prod(shape[: attribute(node, "axis", 1)])), -1)
        case "Squeeze":
            axes = scope.argument(node, 1, "axes")
            return reshape(*like.squeeze(None if axes is None else tuple(axes)).shape)
        case "Unsqueeze":
            return reshape(*np.expand_dims(like, scope.argument(node, 1, "axes")).shape)
        case "Slice":
            return select(slice_index(scope, node, shape))
        case "Split":
            axis, place = attribute(node, "axis", 0), list(node.output).index(output)
            sizes = scope.argument(node, 1, "split") or [-(-shape[axis] // len(node.output))] * len(node.output)
            index[axis] = slice(sum(sizes[:place]), sum(sizes[: place + 1]))
        case "Gather":
            index[attribute(node, "axis", 0)] = int(scope.argument(node, 1, "indices"))  # type: ignore[call-overload]
        case "Identity":
            return reshape(*shape)
        case _:
            raise Untraceable(f"pass through the {node.op_type} node {label(node)}")
    return select(tuple(index))
