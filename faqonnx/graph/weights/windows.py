"""Which inputs each output position of a layer is computed from."""

import math

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.graph.scope import attribute
from faqonnx.graph.weights.layer import Layer


class Windows:
    """The windows that a layer slides over an input of one shape, whose channels come last.

    A matrix product's window is one row.
    """

    def __init__(self, layer: Layer, shape: tuple[int, ...]) -> None:
        node, kernel = layer.node, np.array(layer.weight.kernel, int)
        rank = len(kernel)
        self._transposed = layer.weight.kind == "transposed"
        self._kernel, self._sizes = kernel, np.array(shape[len(shape) - 1 - rank : -1], int)
        self._strides, self._dilations = (
            np.array(attribute(node, name, [1] * rank), int) for name in ("strides", "dilations")
        )
        reach = (kernel - 1) * self._dilations + 1
        self._before, after = np.array(attribute(node, "pads", [0] * 2 * rank), int).reshape(2, rank)
        if (mode := attribute(node, "auto_pad", b"NOTSET")).startswith(b"SAME"):
            covered = (
                self._strides
                if self._transposed
                else self._sizes - (-(-self._sizes // self._strides) - 1) * self._strides
            )
            total = np.maximum(reach - covered, 0)
            self._before = total // 2 if mode == b"SAME_UPPER" else total - total // 2
            after = total - self._before
        if self._transposed:
            outputs = (self._sizes - 1) * self._strides + reach - self._before - after
        else:
            outputs = (self._sizes + self._before + after - reach) // self._strides + 1
        self.output_shape: tuple[int, ...] = (*shape[: len(shape) - 1 - rank], *outputs.tolist())

    def sample(self, count: int, random: np.random.Generator) -> tuple[Array, ...]:
        """Draw the coordinates of up to `count` output positions, one from each of so many equal stretches."""
        total = math.prod(self.output_shape)
        ends = np.linspace(0, total, min(count, total) + 1).round().astype(int)
        return np.unravel_index(random.integers(ends[:-1], ends[1:]), self.output_shape)

    def inputs(self, positions: tuple[Array, ...]) -> tuple[tuple[Array, ...], Array]:
        """Return the input coordinates [positions, taps] for each axis but the channels', and which are no padding."""
        rank = len(self._kernel)
        coordinates = [axis[:, None] for axis in positions[: len(positions) - rank]]
        inside = np.ones((1, 1), bool)
        taps = np.indices(tuple(self._kernel)).reshape(rank, math.prod(self._kernel))
        for axis, (position, tap) in enumerate(zip(positions[len(positions) - rank :], taps, strict=True)):
            offset = tap * self._dilations[axis] - self._before[axis]
            if self._transposed:
                coordinate, rest = np.divmod(position[:, None] - offset, self._strides[axis])
                inside = inside & (rest == 0)
            else:
                coordinate = position[:, None] * self._strides[axis] + offset
            inside = inside & (coordinate >= 0) & (coordinate < self._sizes[axis])
            coordinates.append(coordinate.clip(0, self._sizes[axis] - 1))
        return tuple(coordinates), inside
