"""Layers that are one stored tensor, such as a language model's embedding and head, or the same layer in two branches."""

import numpy as np

from faqonnx.conversion.draft import Draft
from faqonnx.graph.weights.blocks import Blocks, stored_source
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.rewrite import has_other_users


def may_stay_tied(draft: Draft, layers: list[Layer]) -> bool:
    """Whether these layers of one tensor seem to meet the same cells, and would lose little by the same codes.

    Layers that each add their weights up are better off with codes of their own. But a mapping that gives the
    addresses of one tensor has no room for a second.
    """
    cells = [draft.cells.get(layer.name) for layer in layers]
    if (
        len(layers) < 2
        or len({(each and each.faulty, layer.weight.size) for each, layer in zip(cells, layers, strict=True)}) > 1
    ):
        return False
    if all(are_twins(draft, layers[0], other) for other in layers[1:]):
        return False  # they stay one tensor anyway, and can be chosen in their turn
    has_lookup = any(layer.weight.kind == "embedding" for layer in layers)
    is_placed_once = all(layer.name in draft.addressed for layer in layers)
    return (
        None not in cells and (has_lookup or is_placed_once) and not has_other_users([each.storage for each in layers])
    )


def are_twins(draft: Draft, layer: Layer, other: Layer) -> bool:
    """Whether they are one layer in two branches, as in a merged decoder, and seem to meet the same cells."""
    cells = [draft.cells.get(each.name) for each in (layer, other)]
    return (
        draft.plan.method != "nearest"
        and layer.storage.tensor is other.storage.tensor
        and layer.scope is not other.scope
        and layer.scope.parent is other.scope.parent
        and len({each and each.faulty for each in cells}) == 1
        and np.array_equal(layer.codes(), other.codes())
        and np.array_equal(layer.real(), other.real())
    )


def share_scales(layers: list[Layer]) -> bool:
    """Whether the layers' scales and zero points are the same stored tensors too."""
    sources = set()
    for layer in layers:
        params = layer.storage.quant_params
        tensors = [stored_source(params.scope, name)[0] for name in (params.scale, params.zero_point) if name]
        if None in tensors:
            return False
        sources.add(tuple(map(id, tensors)))
    return len(sources) == 1


def retied(chosen: Blocks, layer: Layer) -> Blocks | None:
    """Return the scales and zero points that were chosen for one layer, as another that shares them sees them."""
    own = Blocks.of(layer)
    if own is None or own.index.size != chosen.index.size:
        return None
    places = np.argsort(chosen.index, axis=None)[own.index]
    return own.with_values(chosen.scales.ravel()[places], chosen.zero_points.ravel()[places])
