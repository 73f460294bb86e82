"""Range guards: standard operators that put a channel's mean in place of whatever a layer should never give.

That does less harm than clamping, since a value that was hit is seldom really at the edge of its range.
"""

import math

import numpy as np
from onnx import TensorProto, helper

from faqonnx.base.weight import Array
from faqonnx.graph.builder import Builder, name_nodes
from faqonnx.graph.halves import HIGHEST, LOWEST
from faqonnx.graph.scope import operator

_MARGIN = 1.1
_LEAST = 1 / 32  # of the tensor's farthest reach: no limit is nearer to the mean, so a channel that was quiet may wake
_DECISIVE_SHARE = 1e-3  # a value with this share of a sample's variance could decide the answer
_FEW_SAMPLES = 8  # with only so many, the limits double
_LEAST_DISAGREEMENT = 1.15  # the ratio by which the halves are taken to differ on a decisive channel, at least
_WIDEST = 2.25  # times the tensor's farthest reach


class ChannelRanges:
    """Each channel's mean, and its lowest and highest value in two halves of the samples."""

    def __init__(self, values: Array, axis: int | None) -> None:
        """Without an axis the tensor is one channel."""
        self.dtype, self.axis = values.dtype, axis if axis is None else axis % values.ndim
        self.shape = () if self.axis is None else (values.shape[self.axis], *[1] * (values.ndim - 1 - self.axis))
        # Its axes are [halves, low and high, channels].
        self.extremes = np.full((2, 2, math.prod(self.shape)), [[np.inf], [-np.inf]])
        self._sums, self._squares, self._count, self._samples = np.zeros(self.extremes.shape[2]), 0.0, 0, 0

    @property
    def mean(self) -> Array:
        return self._sums / self._count

    def add(self, values: Array, samples: int, half: int) -> None:
        if not values.size:
            return
        others, (low, high) = tuple(axis for axis in range(values.ndim) if axis != self.axis), self.extremes[half]
        real = values.astype(np.float32, copy=False)
        with np.errstate(all="ignore"):
            np.minimum(low, values.min(others), out=low)
            np.maximum(high, values.max(others), out=high)
            self._sums += real.sum(others)
            self._squares += float(np.vdot(real, real))
        self._count, self._samples = self._count + values.size // len(low), self._samples + samples

    def limits(self) -> Array:
        """Return how far each channel may go below its mean, and above it.

        To replace one value of a large picture in error costs nothing, but to replace a class's score does. So limits
        widen as far as the halves disagree on such decisive channels, up to a multiple of the whole tensor's reach.
        """
        reach = (self.extremes - self.mean) * [[-1], [1]]
        reach = np.maximum(reach, max(_LEAST * reach.max(), 1e-4 * np.abs(self.extremes).max()) or 1)
        farthest, variance = reach.max(0), (self._squares - self._count * self.mean @ self.mean) / self._samples
        is_decisive = farthest**2 > _DECISIVE_SHARE * variance
        disagreement = np.where(is_decisive, np.maximum(farthest / reach.min(0), _LEAST_DISAGREEMENT), 1)
        limits = _MARGIN * disagreement.max(1, keepdims=True) ** 2 * farthest
        limits = np.minimum(limits, _WIDEST * farthest.max(1, keepdims=True))
        limits *= 1 + _FEW_SAMPLES / self._samples
        return np.asarray(limits.reshape(2, *self.shape), np.float32)


def insert_guard(builder: Builder, tensor: str, measured: ChannelRanges) -> None:
    """Add the nodes that replace each value of the tensor that is out of range by its channel's mean.

    ThresholdedRelu(x, -1) is x where x > -1 and 0 elsewhere, so also for NaN. Scaling brings each limit to -1.
    Comparisons and Where would do the same at twice the cost.
    """
    scope, is_float32 = builder.scope, measured.dtype == np.float32
    source, (below, above) = scope.producers[tensor], measured.limits()
    mean = measured.mean.reshape(measured.shape).astype(np.float32)
    name_nodes(scope, [source])  # before its output changes
    builder.prefix = f"{source.name}/guard/"
    x = source.output[list(source.output).index(tensor)] = scope.unused_name(f"{tensor}_unguarded")
    x = x if is_float32 else builder.add("Cast", x, to=TensorProto.FLOAT)
    x = builder.add("Mul", builder.add("Add", x, -mean), -1 / above)
    x, unit = builder.add("ThresholdedRelu", x, alpha=-1.0), -above
    is_rectified = is_float32 and all(operator(use.node) == "Relu" for use in scope.users(tensor))
    if not is_rectified or (mean > below).any():  # otherwise the Relu makes of a low value a zero, which is in range
        x, unit = builder.add("ThresholdedRelu", builder.add("Mul", x, -above / below), alpha=-1.0), below
    output = tensor if is_float32 else ""
    if measured.axis == 1:  # scales and shifts in one pass
        zeros = np.zeros(mean.size, np.float32)
        x = builder.add(
            "BatchNormalization", x, unit.ravel(), mean.ravel(), zeros, zeros + 1, output=output, epsilon=0.0
        )
    else:
        x = builder.add("Add", builder.add("Mul", x, unit), mean, output=output)
    if not is_float32:
        x = x if measured.dtype.kind == "f" else builder.add("Round", x)
        builder.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(measured.dtype), output=tensor)


def fix_link_range(builder: Builder, low: float, high: float) -> None:
    """Give the link's quantizer a fixed range, so that one huge value saturates and leaves the others their codes."""
    builder.prefix = "link/"
    for name, end in ((LOWEST, low), (HIGHEST, high)):
        reduction = builder.scope.producers[name]
        ones = np.array([np.iinfo(np.int64).max, 1, 1, 1])
        shape = builder.add("Min", builder.add("Shape", reduction.input[0]), ones)
        builder.add("Expand", np.float32(end), shape, output=name)
        builder.scope.graph.node.remove(reduction)
