"""Making layers int16, so that they can use the whole range of a crossbar's weights."""

import numpy as np

from faqonnx.chip.placed import PlacedModel
from faqonnx.conversion.options import Method
from faqonnx.conversion.original import Original
from faqonnx.graph.weights.widen import Spread, can_widen


def widened_for(original: Original, placed: PlacedModel, method: Method) -> Original:
    """Return the original itself if it needs no widening. `nearest` widens a layer only if a closest value needs that.

    The other methods widen each layer that may meet a fault, and spread its codes out: a stuck cell then weighs less.
    """
    plan = {}
    for layer in original.network.layers:
        if not can_widen(layer) or not (cells := placed.widened_cells(layer.name)):
            continue
        placed.placements[layer.name].require_fit(layer.codes())
        format, low, high = layer.weight.format, cells.format.low, cells.format.high
        values = layer.codes().astype(np.int16) - format.middle
        if method == "nearest":
            closest = cells.nearest(values) + format.middle
            if not format.low <= closest.min() <= closest.max() <= format.high:
                plan[layer.name] = Spread(1, low, high)
        elif cells.faulty or original.options.unknown_rate:
            room = 1 if original.options.keep else max((high + 1) // max(int(np.abs(values).max()), 1), 1)
            plan[layer.name] = Spread(1 << min(room, 8).bit_length() - 1, low, high)
    return original.widened(plan)
