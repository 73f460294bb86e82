"""One changed weight alters one channel of its layer's output. A patch works that channel out, and spares the layer's run."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto

from faqonnx.base.weight import Array
from faqonnx.campaign.injectors.sites import Site
from faqonnx.graph.operators import traits
from faqonnx.graph.scope import attribute, input_name, operator
from faqonnx.runtime.layer_runner import activation_tensors

_LARGEST = 1e30  # to add a difference is the same as to compute afresh only for weights of ordinary size
_EXACT_SUMS = 1 << 24  # in float32
Channel = tuple[Any, Array]  # its index within the layer's output, and its new values


@dataclass(frozen=True)
class FloatPatch:
    """Adds what the change in the weight makes of its input."""

    site: Site
    source: str  # the layer's input
    target: str  # and its output

    @classmethod
    def of(cls, site: Site) -> "FloatPatch | None":
        node, scope = site.node, site.scope
        if site.layer or node.input[1:2] != [site.fed] or len(scope.users(site.fed)) > 1:
            return None
        is_plain = operator(node) == "Conv" or (operator(node) in ("Gemm", "MatMul") and site.stored.ndim == 2)
        if not is_plain or not _is_simple(site) or site.stored.dtype != np.float32 or scope.is_constant(node.input[0]):
            return None
        return cls(site, node.input[0], node.output[0])

    def channel(self, inputs: Array, output: Array, number: int, before: Any, after: Any) -> Channel | None:
        """Return the channel once the weight of this number has changed, or None if the layer must run."""
        if not abs(float(after)) < _LARGEST:
            return None
        node, weights, step = self.site.node, self.site.stored, after - before
        place = [int(each) for each in np.unravel_index(number, weights.shape)]
        if node.op_type != "Conv":
            filter, input = place if attribute(node, "transB") else place[::-1]
            index: Any = np.s_[..., filter : filter + 1]
            return index, output[index] + inputs[..., input : input + 1] * (step * attribute(node, "alpha", 1))
        filter, channel, *tap = place
        channel += filter // (len(weights) // attribute(node, "group", 1)) * weights.shape[1]
        values = output[:, filter].copy()
        _add_tap(values, inputs[:, channel] * step, node, tap)
        return np.s_[:, filter], values


@dataclass(frozen=True)
class CodePatch:
    """Sums one filter's integer products, and requantizes them as onnxruntime does."""

    site: Site
    source: str  # the codes of the layer's input
    target: str  # and of its output
    input_zero_point: int
    output_zero_point: int
    weight_zero_points: Array  # one for each filter, like the next two
    biases: Array
    multipliers: Array

    @classmethod
    def of(cls, site: Site) -> "CodePatch | None":
        """It takes 8-bit layers whose input and output are codes with constant scales."""
        layer, scope, node = site.layer, site.scope, site.node
        if not layer or not _is_simple(site) or not (names := activation_tensors(layer)) or layer.operand.on_left:
            return None
        weight, requantizer = layer.weight, scope.producer(site.output)
        if traits(node).family not in ("convolution", "matmul", "gemm") or weight.kind == "transposed":
            return None
        assert requantizer
        if node.output[0] not in (site.output, requantizer.input[0]):  # an activation function lies between
            return None
        slot = 1 if operator(requantizer) == "QuantizeLinear" else traits(requantizer).output_scale
        if slot is None or weight.format.bits != 8 or layer.scales().shape[1] > 1 or layer.zero_points().shape[1] > 1:
            return None
        wanted = [*names[1:], input_name(requantizer, slot), input_name(requantizer, slot + 1)]
        found = [value for name in wanted if name and (value := scope.constant(name)) is not None and value.size == 1]
        if [value.itemsize for value in found] != [4, 1, 4, 1] or (biases := _integer_biases(site)) is None:
            return None
        input_scale, input_zero_point, output_scale, output_zero_point = (value.ravel()[0] for value in found)
        multipliers = np.float32(attribute(node, "alpha", 1)) * input_scale * layer.scales()[:, 0] / output_scale
        each = [layer.zero_points()[:, 0], biases, multipliers]
        zero_points = int(input_zero_point), int(output_zero_point)
        return cls(site, names[0], site.output, *zero_points, *(np.broadcast_to(one, weight.filters) for one in each))

    def channel(self, inputs: Array, output: Array, number: int, before: Any, after: Any) -> Channel | None:
        """Return the channel once the weight of this number has changed.

        It is None unless the same arithmetic gives exactly the fault-free channel, so the layer must then run.
        """
        assert self.site.layer
        weight, step = self.site.layer.weight, int(after) - int(before)
        filter, input = divmod(number, weight.inputs)
        weights = (self.site.codes[filter] - self.weight_zero_points[filter]).reshape(weight.channels, weight.taps)
        exact = np.float32 if np.abs(weights).sum(0).max() * 255 < _EXACT_SUMS else np.float64
        first = filter // (weight.filters // weight.groups) * weight.channels
        own = inputs[:, first : first + weight.channels] if weight.kernel else inputs
        seen = np.subtract(own, self.input_zero_point, dtype=exact)
        index: Any = np.s_[:, filter] if weight.kernel else np.s_[..., filter : filter + 1]
        sums = np.full(output[index].shape, self.biases[filter], np.float64)
        change = np.zeros(sums.shape)
        if weight.kernel:
            by_tap = weights.T.astype(exact) @ seen.reshape(len(seen), weight.channels, -1)
            taps = list(np.ndindex(weight.kernel))
            for tap, plane in zip(taps, by_tap.swapaxes(0, 1), strict=True):
                _add_tap(sums, plane.reshape(seen[:, 0].shape), self.site.node, tap)
            _add_tap(change, seen[:, input // weight.taps] * step, self.site.node, taps[input % weight.taps])
        else:
            sums += seen @ weights.astype(exact)
            change += seen[..., input : input + 1] * step
        old, new = (self._requantized(each, filter, output.dtype) for each in (sums, sums + change))
        return (index, new) if np.array_equal(old, output[index]) else None

    def _requantized(self, sums: Array, filter: int, dtype: np.dtype[Any]) -> Array:
        codes = np.rint(sums.astype(np.float32) * self.multipliers[filter]) + self.output_zero_point
        return np.asarray(codes.clip(np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


Patch = FloatPatch | CodePatch


def _is_simple(site: Site) -> bool:
    node = site.node
    is_turned = attribute(node, "transA") or attribute(node, "channels_last")
    return not (site.scope.parent or is_turned or attribute(node, "auto_pad", b"").startswith(b"SAME"))


def _integer_biases(site: Site) -> Array | None:
    """Return what the node adds to its integer sums, or None if it adds something else."""
    assert site.layer
    scope, name = site.scope, input_name(site.node, site.layer.operand.bias)
    if (source := scope.producer(name)) is not None and operator(source) == "DequantizeLinear":
        name = source.input[0]
    biases = scope.constant(name) if name else np.zeros(1, np.int32)
    fits = biases is not None and biases.dtype == np.int32 and biases.size in (1, site.layer.weight.filters)
    return biases.ravel() if biases is not None and fits else None


def _add_tap(sums: Array, plane: Array, node: NodeProto, tap: Any) -> None:
    """Add to each output position the value of the input `plane` that this tap of the kernel reads there."""
    ones, seen, hit = [1] * len(tap), [], []
    geometry = [attribute(node, name, ones) for name in ("strides", "dilations")]
    geometry.append(attribute(node, "pads", [0] * len(tap)))
    for at, size, length, stride, dilation, pad in zip(tap, plane.shape[1:], sums.shape[1:], *geometry, strict=False):
        offset = at * dilation - pad  # output position p reads input p * stride + offset
        first = max(-(offset // stride), 0)
        end = max(min((size - 1 - offset) // stride + 1, length), first)
        hit.append(slice(first, end))
        seen.append(slice(first * stride + offset, end * stride + offset, stride))
    sums[:, *hit] += plane[:, *seen]
