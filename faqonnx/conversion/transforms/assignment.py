"""Choosing which cells each channel meets: a linear assignment on the error that rounding would leave."""

from itertools import groupby

import numpy as np
from scipy.optimize import linear_sum_assignment

from faqonnx.base.threads import in_threads
from faqonnx.chip.cells.protocol import Cells
from faqonnx.conversion.transforms.costs import Costs
from faqonnx.conversion.transforms.importance import Importance
from faqonnx.graph.channels.renumber import Renumbering
from faqonnx.graph.channels.tracking import Channels
from faqonnx.graph.weights.layer import Layer

_BLOCK = 256  # channels that are assigned together, which keeps the time linear in the weights
_WEIGHTS_PER_PASS = 1 << 24  # small models can afford to settle over several passes
_MAX_PASSES = 3


def choose_order(
    channels: Channels, importances: dict[str, Importance], cells: dict[Layer, Cells], least_passes: int
) -> Renumbering:
    """Return the order of channels that leaves the least rounding error, weighed by `importances`.

    A layer whose cells give no costs (see `Cells.no_table_reason`) moves with
    its channels, but has no say in their order.
    """
    renumbering, random = Renumbering.identity(channels), np.random.default_rng(0)
    group_of = np.full(channels.count, len(channels.groups))
    for place, group in enumerate(channels.groups):
        group_of[group] = place
    sites: list[list[tuple[Costs, bool]]] = [[] for _ in range(len(channels.groups) + 1)]
    for layer, own in cells.items():
        if layer.name in importances and own.faulty and own.no_table_reason is None:
            costs = Costs(layer=layer, cells=own, importance=importances[layer.name])
            for on_inputs, numbers in ((False, channels.filters[layer.name]), (True, channels.inputs.get(layer.name))):
                for place in np.unique(group_of[numbers]) if numbers is not None else []:
                    sites[place].append((costs, on_inputs))
    size = sum(layer.weight.size for layer in cells)
    for _ in range(min(max(_WEIGHTS_PER_PASS // max(size, 1), least_passes), _MAX_PASSES)):
        # Groups that run through the same layers, such as the blocks of a hidden layer, are worked on together.
        for met, alike in groupby(range(len(channels.groups)), sites.__getitem__):
            groups = [random.permutation(channels.groups[place]) for place in alike]
            parts = [np.sort(part) for group in groups for part in np.array_split(group, -(-len(group) // _BLOCK))]
            totals = [np.zeros((len(part), len(part)), np.float32) for part in parts]
            for costs, on_inputs in met:
                costs.add_to(totals, parts, renumbering, on_inputs)
            for part, total, (sources, places) in zip(
                parts, totals, in_threads(linear_sum_assignment, totals), strict=True
            ):
                if total[sources, places].sum() < total.trace():
                    renumbering.sources[part[places]] = renumbering.sources[part[sources]]
    return renumbering
