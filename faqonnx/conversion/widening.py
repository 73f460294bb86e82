"""Deciding which layers become int16, so that they can use the whole range of a crossbar's weights."""

from dataclasses import replace

import numpy as np

from faqonnx.base.weight import NumberFormat
from faqonnx.chip.chip import Chip
from faqonnx.chip.mapping.crossbar import CrossbarPlacement
from faqonnx.conversion.options import Method
from faqonnx.conversion.original import Original
from faqonnx.graph.weights.widen import Spread, can_widen


def plan_widening(original: Original, chip: Chip, method: Method) -> dict[str, Spread]:
    """`nearest` widens a layer only if one of its closest values needs that.

    The other methods widen each layer that may meet a fault, and spread its codes out: a stuck cell then weighs less.
    """
    placed, plan = chip.place(original.network.weights), {}
    for layer in original.network.layers:
        placement, format = placed.get(layer.name), layer.weight.format
        if not isinstance(placement, CrossbarPlacement) or not can_widen(layer):
            continue
        low, high = placement.crossbar.values[0], placement.crossbar.values[-1]
        if format.low - format.middle <= low and high <= format.high - format.middle:
            continue
        placement.require_fit(layer.codes())
        cells = replace(placement, format=NumberFormat(16, True, low, high)).cells(chip.faultmap)
        values = layer.codes().astype(np.int16) - format.middle
        if method == "nearest":
            closest = cells.nearest(values) + format.middle
            if not format.low <= closest.min() <= closest.max() <= format.high:
                plan[layer.name] = Spread(1, low, high)
        elif cells.faulty or original.options.unknown_rate:
            room = 1 if original.options.kept else max((high + 1) // max(int(np.abs(values).max()), 1), 1)
            plan[layer.name] = Spread(1 << min(room, 8).bit_length() - 1, low, high)
    return plan
