"""Choosing the positions of one batch that a layer is fitted on. The same batch and layer always get the same ones."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.pooling import Pooling
from faqonnx.graph.weights.windows import Windows
from faqonnx.runtime.layer_runner import Activation

Seen = list[Activation]  # in one batch: a layer's input as [taps, rows, channels], and any skip connection likewise

_WITHIN_PICTURE = 0.6  # how much of a position's distance from its picture's average is kept
_SMALL_MAP = 256  # positions; such maps lie close to the final pooling. Unblurred, ResNet-20 loses 0.6 dB


def all_positions(layer: Layer, batch: int, tensors: list[Activation]) -> Seen:
    """Take every row of a matrix product."""
    return [each.flattened() for each in _matching(layer, tensors)]


def some_windows(layer: Layer, count: int, batch: int, tensors: list[Activation], *, smooths: bool = False) -> Seen:
    """Take the windows of `count` output positions.

    A final pooling averages away the errors that change from one position to the next. So if it `smooths`, a
    convolution on a small map of two dimensions is fitted on a blurred one.
    """
    inputs, *skips = _matching(layer, tensors)
    is_spatial = len(layer.weight.kernel) == 2 and layer.weight.taps > 1 == layer.weight.groups
    if smooths and is_spatial and np.prod(inputs.shape[1:-1]) <= _SMALL_MAP:
        inputs, *skips = (_blurred(each) for each in (inputs, *skips))
    windows = Windows(layer, inputs.shape)
    positions = windows.sample(count, np.random.default_rng([batch, layer.weight.size]))
    index, inside = windows.inputs(positions)
    return [
        inputs.at(tuple(axis.T for axis in index), inside.T),
        *(skip.at(tuple(axis[None] for axis in positions)) for skip in skips),
    ]


def positions_before_pooling(layer: Layer, pooling: Pooling, count: int, batch: int, tensors: list[Activation]) -> Seen:
    """Take a layer's input and the map that it is the average of. Pooling is linear, so each position is a sample too."""
    averages, maps = (each.real() for each in tensors)
    averages = averages.reshape(-1, 1, averages.shape[-1])
    maps = np.moveaxis(maps, -1, 1) if layer.has_channels_first else maps  # as the model has it
    axis = pooling.channel_axis(maps.ndim)
    if layer.weight.taps > 1 or axis is None or (len(maps), maps.shape[axis]) != (len(averages), averages.shape[-1]):
        return some_windows(layer, count, batch, tensors[:1])
    maps = np.moveaxis(maps, axis, -1)
    maps = maps.reshape(len(maps), -1, maps.shape[-1])
    maps = maps[:, :: max(maps.shape[0] * maps.shape[1] // count, 1)]
    rows = averages + _WITHIN_PICTURE * (maps - maps.mean(1, keepdims=True))
    return [Activation(rows, scale=1, zero_point=0).flattened()]


@dataclass
class SeenBefore:
    """What the original showed while one chip was fitted, for the next chips. It takes up to `room` bytes."""

    room: int = 0
    _kept: dict[Hashable, list[Seen]] = field(default_factory=dict)

    def get(self, key: Hashable) -> list[Seen] | None:
        return self._kept.get(key)

    def offer(self, key: Hashable, batches: list[Seen]) -> None:
        size = sum(each.codes.nbytes for seen in batches for each in seen)
        if key not in self._kept and size <= self.room:
            self._kept[key], self.room = batches, self.room - size


def _matching(layer: Layer, tensors: list[Activation]) -> list[Activation]:
    """Leave a skip connection out unless it has a value for each of the layer's outputs."""
    inputs, *skips = tensors
    shape = (*Windows(layer, inputs.shape).output_shape, layer.weight.filters)
    return [inputs, *(skip for skip in skips if skip.shape == shape)]


def _blurred(maps: Activation) -> Activation:
    """Move each code halfway to the mean of those around it."""
    if maps.codes.dtype.kind not in "iu":
        maps = Activation(maps.real(), scale=1, zero_point=0)
    near = reduce(np.kron, (np.abs(np.arange(size) - np.arange(size)[:, None]) <= 1 for size in maps.shape[1:-1]))
    mixing = (np.eye(len(near)) + near / near.sum(1, keepdims=True)).astype(np.float32) / 2
    mixed = mixing @ maps.codes.reshape(maps.shape[0], len(near), -1).astype(np.float32)
    codes = mixed if maps.codes.dtype.kind == "f" else np.rint(mixed).astype(maps.codes.dtype)
    return replace(maps, codes=codes.reshape(maps.shape))
