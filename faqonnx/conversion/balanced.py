"""The method that needs no data: errors are made to cancel under a prior on each layer's input."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from faqonnx.chip.cells import Cells
from faqonnx.conversion.prior import Moments
from faqonnx.conversion.probes import probes
from faqonnx.conversion.reorder import Importance, choose_order, weigh
from faqonnx.conversion.result import Choice
from faqonnx.conversion.solver import Solver
from faqonnx.conversion.threads import one_blas_thread
from faqonnx.errors import InputError
from faqonnx.graph.channels import Channels, find_channels
from faqonnx.graph.layer import Layer
from faqonnx.graph.network import Network
from faqonnx.graph.renumber import Renumbering
from faqonnx.runtime.walk import Walk, activation_tensors
from faqonnx.weight import Array

_PENALTIES = np.geomspace(0.2, 4, 8)
_MAX_ROWS = 2048  # positions that one layer's moments are measured on
_MAX_TAPS = 1024  # the taps' correlation is a dense matrix


@dataclass(frozen=True)
class Prior:
    """All that `balanced` learns from the original model. It holds for every chip."""

    network: Network
    measured: dict[str, Moments]

    @classmethod
    def probed(cls, network: Network) -> "Prior":
        try:
            return cls.measure(network, probes(network))
        except InputError:  # the model does not run here, or not on made-up inputs
            return cls(network, {})

    @classmethod
    @one_blas_thread()
    def measure(cls, network: Network, batches: Sequence[dict[str, Array]]) -> "Prior":
        walk, random = Walk(network.scope, batches), np.random.default_rng(0)
        moments = {}
        for layer in filter(activation_tensors, network.layers if batches else []):
            rows = []
            for (values,) in walk.inputs_of(layer):
                total = math.prod(values.shape[:-1])
                chosen = random.choice(total, min(-(-_MAX_ROWS // len(batches)), total), replace=False)
                rows.append(values.take(np.unravel_index(np.sort(chosen), values.shape[:-1])))
            moments[layer.name] = Moments.measure(np.concatenate(rows))
        return cls(network, moments)

    def moments(self, layer: Layer) -> Moments:
        """Unseen inputs of a convolution are taken to be rectified, and so to share a positive mean."""
        weight = layer.weight
        rectified = bool(weight.kernel) and layer.name != self.network.layers[0].name
        return self.measured.get(layer.name) or Moments.flat(weight.channels * weight.groups, 1.0 if rectified else 0.3)

    def can_fit(self, layer: Layer) -> bool:
        return layer.name in self.measured and not why_not_solvable(layer)

    @one_blas_thread()
    def renumbering(self, cells: dict[str, Cells], keep: Collection[str], effort: int) -> Renumbering:
        """What is to be kept may not move either. Any per-channel constant that is not a scale counts as a bias."""
        scope, grids = self.network.scope, [layer.storage.grid for layer in self.network.layers]
        scales = {name for grid in grids for name in (grid.scale, grid.zero_point)}
        scales |= {name for node in scope.nodes if node.op_type.endswith("uantizeLinear") for name in node.input[1:]}
        channels = self._channels.holding(
            {name for name in scope.tensors if ("scales" if name in scales else "bias") in keep}
        )
        layers = {layer: cells[layer.name] for layer in self.network.layers if layer.name in cells}
        return choose_order(channels, self._importances, layers, effort)

    @one_blas_thread()
    def balance(self, layer: Layer, codes: Array, cells: Cells, renumbering: Renumbering | None) -> Choice:
        if reason := why_not_solvable(layer):
            return Choice(cells.nearest(codes), "nearest", reason)
        if layer.activation == self.network.layers[0].activation and len(layer.weight.kernel) < 2:
            return Choice(cells.nearest(codes), "balanced")  # only of pictures is it known how raw inputs correlate
        weight, moments = layer.weight, self.moments(layer)
        moments = moments.take(renumbering.input_channels(weight)) if renumbering else moments
        note = "" if layer.name in self.measured else "its input cannot be seen, and a flat prior is used"
        return Choice(
            Solver(cells, moments.curvature(weight), _PENALTIES).solve(codes, layer.scales(), layer.zero_points())[0],
            "balanced",
            note,
        )

    @cached_property
    def _channels(self) -> Channels:
        return find_channels(self.network)

    @cached_property
    def _importances(self) -> dict[str, Importance]:
        return weigh(self.network.layers, self._channels, lambda layer: self.moments(layer).variance)


def why_not_solvable(layer: Layer) -> str:
    if layer.weight.kind == "embedding":
        return "a lookup adds no weights up, so their errors cannot cancel"
    return f"its kernel has over {_MAX_TAPS} taps" if layer.weight.taps > _MAX_TAPS else ""
