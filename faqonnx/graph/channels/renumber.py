"""Moving channels to other places, in every tensor that they run through."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from faqonnx.base.weight import Array, Weight
from faqonnx.graph.channels.tracking import Channels
from faqonnx.graph.weights.network import Network
from faqonnx.graph.weights.steps import apply, restore


@dataclass(frozen=True)
class Renumbering:
    """A new order for a model's channels."""

    channels: Channels
    sources: Array  # for each channel number, the channel that takes its place

    @classmethod
    def identity(cls, channels: Channels) -> "Renumbering":
        return cls(channels, np.arange(channels.count))

    @property
    def moved(self) -> int:
        """The number of channels that change places."""
        return int((self.sources != np.arange(len(self.sources))).sum())

    def filters(self, weight: Weight) -> Array:
        """Return, for each filter's place, the filter that goes there."""
        return self._order(self.channels.filters.get(weight.name), weight.filters)

    def inputs(self, weight: Weight) -> Array:
        """Return, for each place within a filter, the input that goes there."""
        return self._order(self.channels.inputs.get(weight.name), weight.inputs)

    def input_channels(self, weight: Weight) -> Array:
        """Return the order of the channels of the layer's input, over all groups."""
        if weight.channels == 1 and weight.filters == weight.groups:
            return self.filters(weight)
        return self._order(self.channels.inputs.get(weight.name), weight.channels * weight.groups)

    def apply(self, network: Network, later: Collection[str] = ()) -> None:
        """Reorder the model's tensors in place.

        The weights of the `later` layers are left to a caller who is about to write them anyway, and who uses
        `arrange`.
        """
        model = network.model
        for name, axis, numbers in self.channels.constants:
            if not self._moves(numbers):
                continue
            if (tensor := network.scope.tensors.get(name)) is not None:
                model.write(tensor, model.read(tensor).take(self._order(numbers, tensor.dims[axis]), axis))
            else:  # a Constant node with a list of numbers
                field = network.scope.producers[name].attribute[0]
                values: Any = field.floats or field.ints
                values[:] = [values[place] for place in self._order(numbers, len(numbers))]
        for layer in network.layers:
            if self.touches(layer.weight) and layer.name not in later:
                moves, stored = [step for step in layer.steps if step.moves], layer.storage.read()
                model.write(
                    layer.storage.tensor, restore(moves, stored, self.arrange(layer.weight, apply(moves, stored)))
                )

    def touches(self, weight: Weight) -> bool:
        """Tell whether any of the layer's filters or inputs move."""
        return self._moves(self.channels.filters.get(weight.name)) or self._moves(self.channels.inputs.get(weight.name))

    def arrange(self, weight: Weight, matrix: Array) -> Array:
        """Return the layer's matrix [filters, inputs] in the new order."""
        return pick(matrix, self.filters(weight), self.inputs(weight))

    def _moves(self, numbers: Array | None) -> bool:
        return numbers is not None and bool((self.sources[numbers] != numbers).any())

    def _order(self, numbers: Array | None, length: int) -> Array:
        """Each channel stands for a run of `length / len(numbers)` entries: a kernel's taps, or a flattened picture."""
        if numbers is None:
            return np.arange(length)
        order, run = np.arange(len(numbers)), length // len(numbers)
        if len(moved := np.unique(numbers[self.sources[numbers] != numbers])):
            order[positions(numbers, moved)] = positions(numbers, self.sources[moved])
        return np.asarray((order[:, None] * run + np.arange(run)).ravel())


def positions(numbers: Array, wanted: Array) -> Array:
    """Return where each of the wanted channels lies among `numbers`, as [channels, times that each is there]."""
    order, times = np.argsort(numbers, kind="stable"), np.count_nonzero(numbers == wanted[0])
    return np.asarray(order[np.searchsorted(numbers, wanted, sorter=order)[:, None] + np.arange(times)])


def pick(matrix: Array, rows: Array, columns: Array) -> Array:
    """Return matrix[rows][:, columns], without the copy that numpy makes of a transposed matrix."""
    if not matrix.flags.c_contiguous and matrix.flags.f_contiguous:
        return pick(matrix.T, columns, rows).T
    if len(rows) * matrix.shape[1] > len(columns) * len(matrix):
        return matrix.take(columns, 1).take(rows, 0)
    return matrix.take(rows, 0).take(columns, 1)
