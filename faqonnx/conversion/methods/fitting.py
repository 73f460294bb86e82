"""Refitting each layer in turn, to repair what the chip did to the layers before it."""

from typing import NamedTuple

import numpy as np

from faqonnx.base.weight import Array, Weight
from faqonnx.conversion.draft import Draft
from faqonnx.conversion.methods.hessian import WHOLE, TapModes
from faqonnx.conversion.methods.plan import ScaleSearch
from faqonnx.conversion.methods.regression import Regression
from faqonnx.conversion.statistics.covariance import Covariance
from faqonnx.conversion.statistics.moments import kernel_modes
from faqonnx.conversion.statistics.streams import Sample, Streams
from faqonnx.graph.scope import attribute
from faqonnx.graph.weights.blocks import Blocks
from faqonnx.graph.weights.layer import Layer
from faqonnx.runtime.layer_runner import TensorNames

_WHOLE_INPUTS = 600  # a longer filter is split into the modes of its taps
_WIDE = 1024  # inputs; a wider H is kept as its samples if those are few
_ROWS_PER_INPUT, _FEWEST_ROWS_PER_INPUT, _MIN_ROWS, _MAX_ROWS = 64, 8, 1024, 16384
_USUAL_VALUES, _MAX_VALUES = 1 << 23, 1 << 25  # in one layer's sampled inputs
_ALL_VALUES = 1 << 27  # in those of all layers, as far as their fewest rows allow
_MAX_OUTPUTS = 1 << 26  # likewise in its outputs, of which a decoder's head has one for each word
_MOST_WHOLE_INPUTS = 1 << 14  # whose whole H takes a gigabyte


class Fit(NamedTuple):
    """The real weights that a layer should have, and how they are to be rounded."""

    regression: Regression
    bias: bool  # whether the bias is refitted with them
    scale_search: ScaleSearch


def takes_whole_hessian(layer: Layer, grid: Blocks | None) -> bool:
    return layer.weight.groups == 1 and layer.weight.inputs <= _MOST_WHOLE_INPUTS and not (grid and grid.transposed)


class Refitter:
    """It runs the original and the draft side by side, so write each layer before asking for the next."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self._made_up = draft, draft.statistics.prior.synthetic
        self._all_streams: dict[int, Streams] = {}  # by the place of their graph among the model's
        self._last_sums: dict[tuple[Streams, str], Covariance] = {}  # by the graph and the name of the input

    def fit(self, layer: Layer, codes: Array, grid: Blocks | None) -> Fit | None:
        """Return None if the plan does not refit such a layer."""
        plan, is_whole = self.draft.plan, takes_whole_hessian(layer, grid)
        on_tokens = plan.refits_on_tokens and layer.weight.kind == "matmul" and is_whole
        if not (on_tokens or plan.refits_on_windows) or (grid and not is_whole):
            return None
        affine = self.draft.affine(layer)
        # Made-up samples have means of their own, so the bias is left alone and the weights keep the mean.
        centre = affine.bias is not None and not self._made_up
        fit = self._fit_on_tokens if on_tokens else self._fit_on_windows
        regression = fit(
            layer, self.draft.real(layer, codes, grid), self._streams(layer).repairable_skip(affine), centre
        )
        return Fit(regression, centre, "quick" if on_tokens else "thorough")

    def _streams(self, layer: Layer) -> Streams:
        place = list(self.draft.network.scope.scopes()).index(layer.scope)
        if place not in self._all_streams:
            self._all_streams[place] = Streams(self.draft, layer.scope)
        return self._all_streams[place]

    def _fit_on_tokens(self, layer: Layer, weights: Array, skip: TensorNames | None, centre: bool) -> Regression:
        """Fit a transformer's layer on every position. Layers that read the same input share their sums."""
        is_plain, source = not attribute(layer.node, "transA"), (self._streams(layer), layer.activation)
        if skip or not is_plain or not (sums := self._last_sums.get(source)):
            self._last_sums = {}
            sums = _summed(self._streams(layer).sample(layer, skip), weights, WHOLE, cap_outliers=True)
            self._last_sums = {source: sums} if sums.of_drift and is_plain else {}
        return Regression.of_transformer(weights, sums, centre, made_up=self._made_up)

    def _fit_on_windows(self, layer: Layer, weights: Array, skip: TensorNames | None, centre: bool) -> Regression:
        """Fit any other layer on a sample of its output positions."""
        weight = layer.weight
        is_split = weight.taps > 1 and weight.inputs > _WHOLE_INPUTS
        modes = TapModes(kernel_modes(weight.kernel)[0].astype(np.float32)) if is_split else WHOLE
        width = weight.channels if is_split else weight.inputs
        sample = self._streams(layer).sample(layer, skip, _rows(weight, width, len(self.draft.network.layers)))
        if width > max(_WIDE, 2 * sample.rows):
            positions = sample.positions(WHOLE, range(len(sample.converted)))
            return Regression.of_few_rows(weights, positions, centre)
        sums = _summed(sample, weights, modes, cap_outliers=False)
        return Regression.of_windows(weights, sums, modes, weight.taps, centre, self.draft.statistics.sample_count)


def _rows(weight: Weight, width: int, layers: int) -> int:
    """How many output positions a layer is fitted on, if each block of its H has this width."""
    values = weight.groups * weight.inputs
    affordable = max(min(_USUAL_VALUES, _ALL_VALUES // layers) // values, _FEWEST_ROWS_PER_INPUT * width)
    wanted = min(max(_ROWS_PER_INPUT * width, _MIN_ROWS), _MAX_ROWS, affordable)
    return min(wanted, max(_MAX_VALUES // values, 1), max(_MAX_OUTPUTS // weight.filters, 2 * _MIN_ROWS))


def _summed(sample: Sample, weights: Array, modes: TapModes, *, cap_outliers: bool) -> Covariance:
    parts = modes.split(weights.reshape(sample.layer.weight.groups, -1, weights.shape[1]))
    return Covariance(parts, sample.chunks(modes), has_skip=sample.has_skip, cap_outliers=cap_outliers)
