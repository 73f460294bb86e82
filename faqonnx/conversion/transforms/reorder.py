"""Renumbering channels, so that each meets the cells that suit it."""

from collections.abc import Sequence
from functools import partial

from faqonnx.base.threads import one_blas_thread
from faqonnx.conversion.draft import Draft, Order
from faqonnx.conversion.result import NOT_REORDERED
from faqonnx.conversion.transforms.assignment import choose_order
from faqonnx.conversion.transforms.importance import weigh
from faqonnx.conversion.transforms.verify import verified
from faqonnx.graph.channels.renumber import Renumbering
from faqonnx.graph.channels.tracking import Channels, find_channels
from faqonnx.graph.cut import ancestors
from faqonnx.graph.weights.network import Network


def reorder(draft: Draft) -> None:
    """Choose an order, check it by running the model, and apply it. It plans on the original, so it must come first."""
    original = draft.original
    if not original.options.reorder:
        return
    if (reference := original.reference) is None:
        draft.notes.append(
            "No channel is reordered: that is checked by running the model, which failed on made-up inputs."
        )
        return
    feeds, outputs = reference.feeds, None if original.floats else reference.outputs
    renumbering, _ = verified(original.network, _best_order(draft), feeds, expected=outputs)

    for layer in draft.network.layers:
        cells = draft.cells.get(layer.name)
        if cells is None:
            continue
        if reason := renumbering.channels.pinned.get(layer.name) or (cells.faulty and cells.no_table_reason):
            draft.layer_notes[layer.name].append(f"{NOT_REORDERED}, since {reason}")
        weight = layer.weight
        order = Order(renumbering.filters(weight), renumbering.inputs(weight), renumbering.input_channels(weight))
        draft.orders[layer.name] = order
        if renumbering.touches(layer.weight) and all(step.moves for step in layer.steps):
            draft.change_codes(layer, partial(renumbering.arrange, layer.weight))
    renumbering.apply(draft.network, later=draft.pending.keys())
    draft.channels_moved = renumbering.moved


@one_blas_thread()
def _best_order(draft: Draft) -> Renumbering:
    network, prior = draft.original.network, draft.statistics.prior
    channels = find_channels(network)
    importances = weigh(network.layers, channels, lambda layer: prior.moments(layer).variance)
    channels = channels.holding(_kept_constants(network, channels, draft.original.options.keep))
    cells = {layer: draft.cells[layer.name] for layer in network.layers if layer.name in draft.cells}
    has_blocks = any(layer.storage.quant_params.block for layer in cells)  # their small groups settle in one pass
    least_passes = 2 if not prior.synthetic and not has_blocks else 1
    return choose_order(channels, importances, cells, least_passes)


def _kept_constants(network: Network, channels: Channels, keep: Sequence[str]) -> set[str]:
    """What is to be kept may not move either. Any per-channel constant that is not a scale counts as a bias."""
    scope = network.scope
    scales = {
        name
        for layer in network.layers
        for name in (layer.storage.quant_params.scale, layer.storage.quant_params.zero_point)
    }
    scales |= {name for node in scope.nodes if node.op_type.endswith("uantizeLinear") for name in node.input[1:]}
    _, scales = ancestors(scope, filter(scope.is_constant, scales - {""}))  # a scale may be computed
    return {name for name, _, _ in channels.constants if ("scales" if name in scales else "bias") in keep}
