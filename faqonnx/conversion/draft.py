"""A model on its way through the stages of one conversion."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from faqonnx.base.weight import Array
from faqonnx.chip.cells.protocol import Cells
from faqonnx.conversion.methods.plan import Plan
from faqonnx.conversion.original import Original
from faqonnx.graph.channels.renumber import pick
from faqonnx.graph.weights.affine import Affine
from faqonnx.graph.weights.blocks import Blocks
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.network import Network

if TYPE_CHECKING:
    from faqonnx.conversion.statistics.sources import Statistics


class Order(NamedTuple):
    """For each of a layer's filters, inputs and input channels, its place in the original."""

    filters: Array
    inputs: Array
    channels: Array


@dataclass
class Draft:
    """The model that is being rewritten, and what the stages tell each other. Layers are known by their names."""

    original: Original
    network: Network  # starts as a copy of the original's
    cells: dict[str, Cells]  # of each layer that lies in the faulty memory
    plan: Plan
    addressed: set[str] = field(default_factory=set)  # the layers whose mapping gives each weight's address

    # Protobuf keeps every version of a tensor in memory, so each is best written just once. `change_codes` therefore
    # leaves a layer's stored codes as they are, and puts here how they are to be changed.
    pending: dict[str, Callable[[Array], Array]] = field(default_factory=dict)
    orders: dict[str, Order] = field(default_factory=dict)  # in which `reorder` has put each layer
    fixed_scales: set[str] = field(default_factory=set)  # layers that must keep their scales
    channels_moved: int = 0

    notes: list[str] = field(default_factory=list)
    layer_notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def statistics(self) -> "Statistics":
        assert self.plan.statistics  # a plan without any runs no stage that asks
        return self.plan.statistics

    def keeps_scales(self, layer: Layer) -> bool:
        return "scales" in self.original.options.keep or layer.name in self.fixed_scales

    def affine(self, layer: Layer) -> Affine:
        """The layer's bias and its filters' scales, as far as they may change."""
        return Affine.of(layer, keep_bias="bias" in self.original.options.keep, keep_scales=self.keeps_scales(layer))

    def codes(self, layer: Layer) -> Array:
        """The layer's codes after the transforms."""
        return self.pending[layer.name](layer.codes()) if layer.name in self.pending else layer.codes()

    def change_codes(self, layer: Layer, change: Callable[[Array], Array]) -> None:
        """Change a layer's codes, after whatever earlier transforms did to them."""
        earlier = self.pending.get(layer.name)
        self.pending[layer.name] = change if earlier is None else lambda codes: change(earlier(codes))

    def floats(self, layer: Layer) -> Array | None:
        """The float weights that the layer was quantized from, in its present order, if they are at hand."""
        source, order = self.original.floats, self.orders.get(layer.name)
        weights = source.weights(layer) if source else None
        return pick(weights, order.filters, order.inputs) if order and weights is not None else weights

    def real(self, layer: Layer, codes: Array, grid: Blocks | None) -> Array:
        """The real weights that the layer should have: the floats, or else what its codes stand for."""
        if (floats := self.floats(layer)) is not None:
            return floats
        return grid.rows(grid.real(codes)) if grid else np.asarray((codes - layer.zero_points()) * layer.scales())
