"""What follows a layer's sums and can be refitted with its weights: its bias, its scales, and a skip connection."""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from faqonnx.base.weight import Array
from faqonnx.graph.operators import traits
from faqonnx.graph.scope import Scope, Use, attribute, input_name, operator
from faqonnx.graph.weights.layer import Layer

_SAFE_BIAS = 1 << 30  # half of int32: the sums are added to it


@dataclass(frozen=True)
class Affine:
    """The tensors of one layer that a conversion may refit.

    A tensor is None unless it has one value for each filter and belongs to this layer alone.
    """

    layer: Layer
    bias: TensorProto | None
    bias_step: Array | None  # what one unit of an int32 bias is worth
    bias_scale: TensorProto | None  # where that is stored, if it is
    scale: TensorProto | None
    skip: tuple[str, str, str] | None  # the codes, scale and zero point of a tensor that is added to the output

    @classmethod
    def of(cls, layer: Layer, *, keep_bias: bool = False, keep_scales: bool = False) -> "Affine":
        scope, node, params, filters = layer.scope, layer.node, layer.storage.quant_params, layer.weight.filters
        plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1 and not layer.storage.is_shared
        name, skip = input_name(node, layer.operand.bias), None
        implied = bool(name) and traits(node).output_scale is not None  # an integer bias without a scale of its own
        for use in _additions(layer) if plain else []:
            assert use.node
            other = _other_addend(use.node, use.slot)
            if not scope.is_constant(other[0]):
                skip = skip or other
            elif not name and not other[1] and _is_per_filter(layer, scope.constant(other[0])):
                name = other[0]
        source, step, bias_scale = scope.producer(name), None, None
        if (
            source is not None
            and _is_private(scope, name)
            and operator(source) in ("Reshape", "Unsqueeze", "DequantizeLinear")
        ):
            name = source.input[0]
            if operator(source) == "DequantizeLinear":
                step, bias_scale = scope.constant(source.input[1]), _private_vector(scope, source.input[1], filters)
        elif implied and (input_scale := scope.constant(input_name(node, layer.operand.activation_scale))) is not None:
            step = input_scale * layer.scales()[:, 0]
        bias = _private_vector(scope, name, filters) if plain and not keep_bias else None
        if bias is not None and bias.data_type not in (
            (TensorProto.FLOAT, TensorProto.FLOAT16) if step is None else (TensorProto.INT32,)
        ):
            bias = None
        # Fused kernels take an integer bias to be in units of input scale x weight scale, so the two move together.
        bias_follows = (step is None and not implied) or (bias is not None and (implied or bias_scale is not None))
        stores_codes = layer.storage.tensor.data_type == layer.storage.code_type
        free = (
            plain
            and not keep_scales
            and bias_follows
            and stores_codes
            and not params.block
            and layer.scales().shape == (filters, 1)
        )
        scale = _private_vector(scope, params.scale, filters) if free else None
        return cls(
            layer=layer,
            bias=bias,
            bias_step=None if step is None else step.astype(np.float64).ravel(),
            bias_scale=bias_scale,
            scale=scale,
            skip=skip,
        )

    def smallest_gains(self) -> Array:
        """Return how far each filter's scale may shrink before its integer bias leaves the safe range."""
        if self.bias is None or self.bias_step is None:
            return np.zeros(self.layer.weight.filters)
        return np.asarray(
            np.minimum(np.abs(self.layer.scope.model.read(self.bias).ravel().astype(float)) / _SAFE_BIAS, 1)
        )

    def write(self, shifts: Array, gains: Array) -> None:
        """Add `shifts` to the real bias and multiply the scales by `gains`, as far as the layer has them."""
        model = self.layer.scope.model
        if self.scale is not None:
            for tensor in (self.scale, self.bias_scale):
                if tensor is not None:
                    model.write(tensor, model.read(tensor) * gains.reshape(tensor.dims))
        if self.bias is not None:
            old = model.read(self.bias).astype(np.float64).ravel()
            if self.bias_step is None:
                new = old + shifts
            else:
                limit = np.maximum(np.abs(old), _SAFE_BIAS)
                new = np.rint((old + shifts / np.where(self.bias_step, self.bias_step, np.inf)) / gains).clip(
                    -limit, limit
                )
            model.write(self.bias, new.reshape(self.bias.dims))


def _additions(layer: Layer) -> list[Use]:
    """Return the Add nodes that the output runs through, in its own units, before anything else happens to it."""
    scope, name, additions = layer.scope, layer.node.output[0], []
    unscaled = layer.operand.integer and layer.operand.scale is None  # the node gives its integer sums as they are
    if unscaled and (
        not layer.storage.quant_params.scale or operator(scope.producer(layer.activation)) != "DynamicQuantizeLinear"
    ):
        return []
    if traits(layer.node).family == "attention" or attribute(layer.node, "activation"):
        return []
    while len(uses := scope.users(name)) == 1 and (node := uses[0].node) is not None and uses[0].scope is scope:
        kind = operator(node)
        if traits(node).adds and uses[0].slot in traits(node).slots_of_values(node):
            additions.append(uses[0])
            is_bias = any(scope.is_constant(node.input[slot]) for slot in traits(node).slots_of_values(node))
            if not is_bias or traits(node).channels != "elementwise":
                break
        elif kind == "Mul" and unscaled:
            unscaled = False
        elif kind not in ("Cast", "QuantizeLinear", "DequantizeLinear") or _rectifies(scope, node):
            break
        name = node.output[0]
    return [] if _rectifies(scope, layer.node) else additions


def _rectifies(scope: Scope, node: NodeProto) -> bool:
    """Tell whether the node may hide a ReLU. Quantizers fold one into an output whose zero point is its lowest code."""
    if (slot := traits(node).output_zero_point) is None:
        return False
    name = input_name(node, slot)
    zero = scope.constant(name) if name else np.zeros((), np.uint8)
    return zero is None or zero.dtype.kind not in "iu" or bool((zero == np.iinfo(zero.dtype).min).any())


def _other_addend(add: NodeProto, own_slot: int) -> tuple[str, str, str]:
    """Return the names of the other operand of an addition, and of its scale and zero point if it has any."""
    row = traits(add)
    slot, quantized = sum(row.slots_of_values(add)) - own_slot, row.output_scale is not None
    return add.input[slot], add.input[slot + 1] if quantized else "", input_name(add, slot + 2) if quantized else ""


def _is_per_filter(layer: Layer, values: Array | None) -> bool:
    axis = -1 - len(layer.weight.kernel)
    return values is not None and values.ndim >= -axis and values.shape[axis] == values.size == layer.weight.filters


def _is_private(scope: Scope, name: str) -> bool:
    return len(scope.users(name)) == 1


def _private_vector(scope: Scope, name: str, size: int) -> TensorProto | None:
    """Return the stored tensor if it has this many values in one row, and no other node reads it."""
    tensor = scope.tensor(name)
    fits = tensor is not None and np.prod(tensor.dims) == size == (tensor.dims[-1] if len(tensor.dims) == 2 else size)
    return tensor if fits and _is_private(scope, name) else None
