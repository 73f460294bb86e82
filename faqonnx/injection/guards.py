"""Range guards: standard operators that zero whatever a layer should never give, NaN and infinity included.

Zeroing does less harm than clamping, since a value that was hit is seldom really at the edge of its range.
"""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from faqonnx.graph.builder import Builder
from faqonnx.graph.operators import OUTPUT_ZERO_POINTS
from faqonnx.graph.scope import input_name, label, operator
from faqonnx.graph.split import HIGHEST, LOWEST
from faqonnx.weight import Array

_MARGIN = 1.5
_LEAST = 1 / 16  # of the tensor's largest magnitude: no limit is closer to zero, so a channel that was quiet may wake


@dataclass
class Extent:
    """Each channel's lowest and highest value, in two halves of the samples."""

    axis: int | None  # None: the tensor is one channel
    dtype: np.dtype[np.generic]
    rank: int
    ends: Array  # [halves, lowest and highest, channels]

    @classmethod
    def like(cls, values: Array, axis: int | None) -> "Extent":
        ends = np.full((2, 2, 1 if axis is None else values.shape[axis]), [[np.inf], [-np.inf]])
        return cls(axis if axis is None else axis % values.ndim, values.dtype, values.ndim, ends)

    def add(self, values: Array, half: int) -> None:
        others, (low, high) = tuple(axis for axis in range(values.ndim) if axis != self.axis), self.ends[half]
        if values.size:
            np.minimum(low, values.min(others), out=low)
            np.maximum(high, values.max(others), out=high)

    def limits(self, zero: float) -> Array:
        """How far each channel may go below zero and above it.

        Where the halves disagree, the samples say little about a channel (a class's logit, a rare feature). So limits
        widen by that disagreement, up to the limit of the whole tensor.
        """
        reach = (self.ends - zero) * [[-1], [1]]
        reach = np.maximum(reach, _LEAST * (reach.max() or 1))
        farthest, doubt = reach.max(0), (reach.max(0) / reach.min(0)).max(1, keepdims=True)
        limits = _MARGIN * np.minimum(doubt * farthest, farthest.max(1, keepdims=True) * doubt.clip(max=_MARGIN))
        return np.asarray(
            limits.reshape(2, -1, *[1] * (self.rank - 1 - self.axis)) if self.axis is not None else limits[:, 0],
            np.float32,
        )


def insert_guard(builder: Builder, tensor: str, extent: Extent) -> None:
    """ThresholdedRelu(x, -1) is x where x > -1 and 0 elsewhere, so also for NaN. Scaling brings each limit to -1.

    Comparisons and Where would do the same at twice the cost.
    """
    scope, is_float32 = builder.scope, extent.dtype == np.float32
    source, zero = scope.producers[tensor], _zero_point(builder, tensor)
    below, above = extent.limits(zero)
    rectified = is_float32 and all(operator(use.node) == "Relu" for use in scope.users(tensor))
    source.name = label(source)  # a node without a name goes by its output, which is about to change
    builder.prefix = f"{label(source)}/guard/"
    x = source.output[list(source.output).index(tensor)] = scope.unused_name(f"{tensor}_unguarded")
    x = x if is_float32 else builder.add("Cast", x, to=TensorProto.FLOAT)
    x = builder.add("Sub", x, np.float32(zero)) if zero else x
    x = builder.add("ThresholdedRelu", builder.add("Mul", x, -1 / above), alpha=-1.0)
    if not rectified:  # a Relu zeroes what is too low by itself
        x = builder.add("ThresholdedRelu", builder.add("Mul", x, -above / below), alpha=-1.0)
    x = builder.add("Mul", x, -above if rectified else below, output=tensor if is_float32 else "")
    if not is_float32:
        x = builder.add("Add", x, np.float32(zero)) if zero else x
        x = x if extent.dtype.kind == "f" else builder.add("Round", x)
        builder.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(extent.dtype), output=tensor)


def fix_link_range(builder: Builder, low: float, high: float) -> None:
    """The link's quantizer then saturates, where before one huge value took the codes from all the others."""
    builder.prefix = "link/"
    for name, end in ((LOWEST, low), (HIGHEST, high)):
        reduction = builder.scope.producers[name]
        ones = np.array([np.iinfo(np.int64).max, 1, 1, 1])
        shape = builder.add("Min", builder.add("Shape", reduction.input[0]), ones)
        builder.add("Expand", np.float32(end), shape, output=name)
        builder.scope.graph.node.remove(reduction)


def _zero_point(builder: Builder, tensor: str) -> float:
    source = builder.scope.producers[tensor]
    name = input_name(source, OUTPUT_ZERO_POINTS.get(source.op_type))
    zero = builder.scope.constant(name) if name else None
    return 0.0 if zero is None else float(np.rint(zero.mean()))
