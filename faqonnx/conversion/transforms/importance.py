"""How much an error in each weight matters, for choosing the order of channels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from faqonnx.base.weight import Array, blocks
from faqonnx.graph.channels.tracking import Channels
from faqonnx.graph.weights.blocks import Blocks
from faqonnx.graph.weights.layer import Layer

_EVEN_SHARE = 0.5  # of the mean importance, given to every filter: the estimates are rough
_EVEN_SHARE_OF_BLOCKS = 0.1  # in a gated block the channels differ far more
_LEAST_ENERGY = 0.1  # of the filters' mean, so that a nearly silent one does not outweigh the rest
_SILENT = 0.1  # of the mean variance; a channel well below it is seldom active


@dataclass(frozen=True)
class Importance:
    """An error of e codes in weight k of filter n costs filters[n] * inputs[k] * e^2."""

    filters: Array
    inputs: Array


def weigh(layers: Sequence[Layer], channels: Channels, variance: Callable[[Layer], Array]) -> dict[str, Importance]:
    """Estimate how much an error in each weight matters, working from the last layer back.

    A channel matters as much as later layers make of it. Each layer's errors count relative to its own signal.
    Without the first, SmolLM2 loses 0.25 dB, and a small network several on some chips.
    """
    downstream = np.zeros(channels.count)
    importances = {}
    for layer in reversed([layer for layer in layers if layer.name in channels.filters]):
        weight, numbers = layer.weight, channels.filters[layer.name]
        if layer.storage.quant_params.block:
            if numbers.any() or channels.inputs.get(layer.name, numbers).any():
                importances[layer.name] = _weigh_blocks(layer, channels, variance(layer), downstream)
            continue
        power = variance(layer).astype(np.float64).reshape(weight.groups, -1)
        active = power / (power + _SILENT * power.mean())
        filters = downstream[numbers] / (downstream[numbers].mean() or 1) + _EVEN_SHARE
        squared_scales = np.broadcast_to(layer.scales(), (weight.filters, 1))[:, 0].astype(np.float64) ** 2
        per_filter, per_input = _energies(layer, filters * squared_scales)
        if weight.groups > 1:
            if weight.kind == "depthwise" and weight.filters == weight.groups:
                downstream[numbers] = filters * squared_scales * per_filter * active[:, 0]
            filters, inputs = (
                filters * np.repeat(power.mean(1), weight.filters // weight.groups),
                np.ones(weight.inputs),
            )
            signal = (filters * squared_scales) @ per_filter
        else:
            inputs = np.repeat(power[0], weight.taps)
            signal = per_input @ inputs
            if (read := channels.inputs.get(layer.name)) is not None:
                used = (per_input * np.repeat(active[0], weight.taps)).reshape(len(read), -1).sum(1)
                downstream[read] += used / (used.mean() or 1)
        filters = filters * squared_scales * inputs.mean() / (signal or np.inf)
        importances[layer.name] = Importance(filters.astype(np.float32), (inputs / inputs.mean()).astype(np.float32))
    return importances


def _weigh_blocks(layer: Layer, channels: Channels, power: Array, downstream: Array) -> Importance:
    """Here an error counts in real units, since the scales differ within a filter. `downstream` is brought up to date."""
    grid, numbers = Blocks.of(layer), channels.filters[layer.name]
    assert grid
    energies = np.square(grid.real(layer.codes())) * power
    filters = (downstream[numbers] / (downstream[numbers].mean() or 1) + _EVEN_SHARE_OF_BLOCKS) / (
        energies.sum(1) + _LEAST_ENERGY * energies.sum(1).mean() + 1e-30
    )
    if (read := channels.inputs.get(layer.name)) is not None:
        used = filters @ energies
        downstream[read] += used / (used.mean() or 1)
    filters *= power.mean() / (filters @ energies.sum(1) or np.inf)
    return Importance(filters.astype(np.float32), (power / power.mean()).astype(np.float32))


def _energies(layer: Layer, filters: Array) -> tuple[Array, Array]:
    """Sum the codes' squared distances from their zero points for each filter, and for each input weighed by `filters`."""
    codes = layer.codes()
    zero_points = np.broadcast_to(layer.zero_points(), codes.shape)
    per_filter, per_input = np.zeros(len(codes)), np.zeros(codes.shape[1])
    for block in blocks(len(codes), codes.shape[1], 1 << 18):
        squares = np.square(codes[block] - zero_points[block])
        per_filter[block] = squares.sum(1)
        per_input += (filters[block] / (filters.max() or 1)).astype(np.float32) @ squares
    return per_filter, per_input * filters.max()
