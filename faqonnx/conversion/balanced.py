"""The method that needs no data: errors are made to cancel under a prior on each layer's input."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from faqonnx.chip.cells import Cells
from faqonnx.conversion.prior import Moments
from faqonnx.conversion.probes import probe_moments
from faqonnx.conversion.reorder import Importance, choose_order, weigh
from faqonnx.conversion.result import Choice
from faqonnx.conversion.solver import solve
from faqonnx.conversion.threads import one_blas_thread
from faqonnx.graph.channels import Channels, find_channels
from faqonnx.graph.layer import Layer
from faqonnx.graph.network import Network
from faqonnx.graph.renumber import Renumbering
from faqonnx.weight import Array

_PENALTIES = np.geomspace(0.2, 4, 8)
_MAX_TAPS = 1024  # the taps' correlation is a dense matrix


@dataclass(frozen=True)
class Prior:
    """All that `balanced` learns from the original model. It holds for every chip."""

    network: Network
    measured: dict[str, Moments]

    @classmethod
    @one_blas_thread()
    def probed(cls, network: Network) -> "Prior":
        return cls(network, probe_moments(network))

    def moments(self, layer: Layer) -> Moments:
        """Unseen inputs of a convolution are taken to be rectified, and so to share a positive mean."""
        weight = layer.weight
        rectified = bool(weight.kernel) and layer.name != self.network.layers[0].name
        return self.measured.get(layer.name) or Moments.flat(weight.channels * weight.groups, 1.0 if rectified else 0.3)

    @one_blas_thread()
    def renumbering(self, cells: dict[str, Cells]) -> Renumbering:
        layers = {layer: cells[layer.name] for layer in self.network.layers if layer.name in cells}
        return choose_order(self._channels, self._importances, layers)

    @one_blas_thread()
    def balance(self, layer: Layer, codes: Array, cells: Cells, renumbering: Renumbering | None) -> Choice:
        if reason := why_not_solvable(layer):
            return Choice(cells.nearest(codes), "nearest", reason)
        weight, moments = layer.weight, self.moments(layer)
        moments = moments.take(renumbering.input_channels(weight)) if renumbering else moments
        note = "" if layer.name in self.measured else "its input could not be probed and a flat prior is used"
        return Choice(solve(codes, layer.scales(), cells, moments.curvature(weight), _PENALTIES)[0], "balanced", note)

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
