"""How much an error in each weight matters, for choosing the order of channels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from faqonnx.base.weight import Array, blocks
from faqonnx.graph.channels.tracking import Channels
from faqonnx.graph.weights.blocks import Blocks
from faqonnx.graph.weights.layer import Layer

_EVEN_SHARE = 0.1  # of the mean importance, given to every filter, since the estimates are rough
_LEAST_ENERGY = 0.1  # of the filters' mean, so that a nearly silent one does not outweigh the rest


@dataclass(frozen=True)
class Importance:
    """An error of e codes in weight k of filter n costs filters[n] * inputs[k] * e^2."""

    filters: Array
    inputs: Array


def weigh(layers: Sequence[Layer], channels: Channels, variance: Callable[[Layer], Array]) -> dict[str, Importance]:
    """Estimate how much an error in each weight matters. Each layer's errors count relative to its own signal."""
    downstream, importances = np.zeros(channels.count), {}
    for layer in reversed([layer for layer in layers if layer.name in channels.filters]):
        numbers = channels.filters[layer.name]
        if not layer.storage.quant_params.block:
            importances[layer.name] = _weigh_filters(layer, variance(layer))
        elif numbers.any() or channels.inputs.get(layer.name, numbers).any():
            importances[layer.name] = _weigh_blocks(layer, channels, variance(layer), downstream)
    return importances


def _weigh_filters(layer: Layer, variance: Array) -> Importance:
    weight, power = layer.weight, variance.astype(np.float64).reshape(layer.weight.groups, -1)
    scales = np.broadcast_to(layer.scales(), (weight.filters, 1))[:, 0].astype(np.float64)
    filters = power.mean(1).repeat(weight.filters // weight.groups) * scales**2
    inputs = (power / power.mean(1, keepdims=True)).mean(0).repeat(weight.taps).astype(np.float32)
    codes, zero_points = np.broadcast_arrays(layer.codes(), layer.zero_points())
    parts = blocks(weight.filters, weight.inputs, 1 << 18)
    signal = sum(filters[rows] @ (np.square(codes[rows] - zero_points[rows]) @ inputs) for rows in parts)
    return Importance((filters / (signal or np.inf)).astype(np.float32), inputs)


def _weigh_blocks(layer: Layer, channels: Channels, power: Array, downstream: Array) -> Importance:
    """Here an error counts in real units, since the scales differ within a filter.

    A filter also matters as much as later layers make of it, which `downstream` sums up. Without that, SmolLM2 loses 0.25 dB.
    """
    grid, numbers = Blocks.of(layer), channels.filters[layer.name]
    assert grid
    energies = np.square(grid.real(layer.codes())) * power
    filters = (downstream[numbers] / (downstream[numbers].mean() or 1) + _EVEN_SHARE) / (
        energies.sum(1) + _LEAST_ENERGY * energies.sum(1).mean() + 1e-30
    )
    if (read := channels.inputs.get(layer.name)) is not None:
        used = filters @ energies
        downstream[read] += used / (used.mean() or 1)
    filters *= power.mean() / (filters @ energies.sum(1) or np.inf)
    return Importance(filters.astype(np.float32), (power / power.mean()).astype(np.float32))
