"""The method with data: each layer in turn is fitted to repair what the chip did to it and to the layers before it."""

from collections.abc import Iterator

import numpy as np

from faqonnx.base.threads import one_blas_thread
from faqonnx.base.weight import Array
from faqonnx.chip.cells.protocol import Cells
from faqonnx.conversion.draft import Draft
from faqonnx.conversion.methods.balanced import Balanced
from faqonnx.conversion.methods.method import Choice
from faqonnx.conversion.methods.regression import Regression
from faqonnx.conversion.statistics.covariance import Covariance, Positions
from faqonnx.graph.cut import ancestors
from faqonnx.graph.scope import Scope, attribute
from faqonnx.graph.weights.affine import Affine
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.windows import Windows
from faqonnx.runtime.layer_runner import Activation, LayerRunner, TensorNames

_ROWS_PER_INPUT, _MIN_ROWS, _MAX_ROWS = 128, 2048, 16384  # output positions that a layer is fitted on
_ROWS_AT_ONCE = 3072
_MAX_VALUES = 1 << 25  # in one layer's sampled inputs
_MAX_OUTPUTS = 1 << 26  # likewise in its outputs, of which a decoder's head has one for each word


class Calibrated(Balanced):
    """It runs the original and the draft side by side, a layer at a time. A layer that it cannot fit is balanced.

    Without data, a transformer's matrix products are fitted in the same way, on samples that are made up.
    """

    in_order = True

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        original, network = draft.original, draft.network
        feeds, self._made_up = original.samples(draft.method), draft.method != "calibrated"
        self._original = LayerRunner(Scope(original.teacher), feeds)
        self._converted = LayerRunner(network.scope, feeds)
        self._batches, self._keep = len(feeds), original.options.kept
        self._last_sums: dict[str, Covariance] = {}  # by the name of the input
        self._random = np.random.default_rng(0)
        self._order = {layer.node.output[0]: place for place, layer in enumerate(network.layers)}

    def choose(self, layer: Layer, codes: Array, cells: Cells) -> Choice:
        if self.why_not_solvable(layer) or layer.name not in self.prior.measured:
            return super().choose(layer, codes, cells)
        if layer.operand.is_recurrent:
            return super().choose(layer, codes, cells)._replace(note="calibration does not fit recurrent layers")
        grid, original = self.blocks(layer, cells), self.draft.original
        is_whole = original.is_transformer and layer.weight.kind == "matmul" and self.takes_whole_hessian(layer, grid)
        if (self._made_up and not is_whole) or (grid and not self.takes_whole_hessian(layer, grid)):
            return super().choose(layer, codes, cells)
        self._converted.scope = self.draft.network.scope  # writing an earlier layer may have added nodes
        affine = Affine.of(layer, keep_bias="bias" in self._keep, keep_scales="scales" in self._keep)
        weights, centre = (
            self.draft.real(layer, codes, grid),
            affine.bias is not None and not self._made_up,
        )
        # Made-up samples have means of their own, so the bias is left alone and the weights keep the mean.
        skip = affine.skip if self._is_settled(affine) else None
        if is_whole:
            with one_blas_thread():
                regression = Regression.fit_whole(
                    weights, self._covariance(layer, weights, skip), centre, made_up=self._made_up
                )
        else:
            regression = Regression.fit(weights, *self._samples(layer, weights, skip), layer.weight.taps, centre)
        del weights
        if grid:
            codes, grid = self.solve_blocks(layer, cells, grid, regression.targets, regression.hessian.whole())
            if centre:
                affine.write(regression.shifts(grid.real(codes)), np.ones(1))
            return Choice(codes, self.draft.method, blocks=grid)
        smallest_gains = None if affine.scale is None else affine.smallest_gains()
        codes, shifts, gains = regression.round(
            layer.scales(), layer.zero_points(), cells, smallest_gains, original.noise(layer, cells)
        )
        affine.write(shifts, gains)
        return Choice(codes, self.draft.method)

    def _is_settled(self, affine: Affine) -> bool:
        """Whether the skip connection depends only on layers that are converted already."""
        if affine.skip is None:
            return False
        own = self._order[affine.layer.node.output[0]]
        _, names = ancestors(self._converted.scope, affine.skip[:1], self._converted.held)
        return all(self._order.get(name, -1) < own for name in names)

    def _streams(self, layer: Layer, skip: TensorNames | None) -> Iterator[tuple[list[Activation], list[Activation]]]:
        """For each batch, the layer's input and any skip connection: in the original, in the new order, and converted."""
        order = self.draft.orders.get(layer.name)
        streams = (runner.inputs_of(layer, skip) for runner in (self._original, self._converted))
        for original, converted in zip(*streams, strict=True):
            if order:
                pairs = zip(original, (order.channels, order.filters), strict=False)
                original = [each.reordered(places) for each, places in pairs]
            yield original, converted

    def _covariance(self, layer: Layer, weights: Array, skip: TensorNames | None) -> Covariance:
        """Sum over every position, a few thousand at a time."""
        if not skip and not attribute(layer.node, "transA") and (shared := self._last_sums.get(layer.activation)):
            return shared
        self._last_sums = {}
        sums, waiting = Covariance(weights), list[Positions]()
        for done, (original, converted) in enumerate(self._streams(layer, skip), 1):
            fits = skip and converted[1].shape == (*converted[0].shape[:-1], layer.weight.filters)
            tensors = [converted[0], original[0], *([converted[1], original[1]] if fits else [])]
            waiting.append(Positions(*(each.rows() for each in tensors)))
            is_full = len(waiting) % 2 == 0 and sum(len(each.ours) for each in waiting) >= _ROWS_AT_ONCE
            if is_full or done == self._batches:
                sums.add(waiting)
                waiting = []
        self._last_sums = {layer.activation: sums} if sums.of_drift and not attribute(layer.node, "transA") else {}
        return sums

    def _samples(self, layer: Layer, weights: Array, skip: TensorNames | None) -> tuple[Array, Array]:
        """The converted model's windows, and how far the original weights on them fall short of the original output."""
        weight = layer.weight
        filters = weights.reshape(weight.groups, -1, weight.inputs).swapaxes(1, 2)
        rows = min(
            max(_ROWS_PER_INPUT * weight.inputs, _MIN_ROWS), _MAX_ROWS, _MAX_VALUES // (weight.groups * weight.inputs)
        )
        rows = min(rows, max(_MAX_OUTPUTS // weight.filters, _MIN_ROWS))
        inputs, shortfalls = [], []
        for (original, *original_skip), (converted, *converted_skip) in self._streams(layer, skip):
            windows = Windows(layer, converted.shape)
            positions = windows.sample(-(-rows // self._batches), self._random)
            index, inside = windows.inputs(positions)
            ours, theirs = (side.take(index) * inside[..., None] for side in (converted, original))
            shortfall = _by_group(theirs - ours, weight.groups) @ filters
            if skip and converted_skip[0].shape == (*windows.output_shape, weight.filters):
                drift = original_skip[0].take(positions) - converted_skip[0].take(positions)
                shortfall += _by_group(drift[:, None], weight.groups)
            inputs.append(_by_group(ours, weight.groups))
            shortfalls.append(shortfall)
        return np.concatenate(inputs, 1), np.concatenate(shortfalls, 1)


def _by_group(windows: Array, groups: int) -> Array:
    """[rows, taps, channels] as [groups, rows, inputs]."""
    rows, taps, _ = windows.shape
    return np.ascontiguousarray(windows.reshape(rows, taps, groups, -1).transpose(2, 0, 3, 1)).reshape(groups, rows, -1)
