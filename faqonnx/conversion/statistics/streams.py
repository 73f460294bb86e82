"""The original and the draft, run side by side a layer at a time, and what a layer's fit needs to see of them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array
from faqonnx.conversion.draft import Draft
from faqonnx.conversion.methods.hessian import WHOLE, TapModes
from faqonnx.conversion.statistics.covariance import Chunk, Positions
from faqonnx.conversion.statistics.positions import Seen, all_positions, positions_before_pooling, some_windows
from faqonnx.graph.cut import ancestors
from faqonnx.graph.scope import Scope
from faqonnx.graph.weights.affine import Affine
from faqonnx.graph.weights.layer import Layer
from faqonnx.graph.weights.pooling import Pooling
from faqonnx.runtime.branches import batches_for
from faqonnx.runtime.layer_runner import Activation, LayerRunner, TensorNames

_ROWS_IN_CHUNK, _VALUES_IN_CHUNK = 1024, 1 << 20  # at least the one or the other

_INPUTS_PER_SAMPLE = 0.5  # above which a layer behind a pooling needs more rows


class Sample(NamedTuple):
    """What some output positions of a layer are computed from, for each batch, in both models."""

    layer: Layer
    converted: list[Seen]
    original: list[Seen]
    orders: Sequence[Array]  # which put the original's channels in the draft's order, if that differs

    @property
    def rows(self) -> int:
        return sum(seen[0].shape[1] for seen in self.converted)

    @property
    def has_skip(self) -> bool:
        return all(len(seen) > 1 for seen in self.converted)

    def chunks(self, modes: TapModes) -> list[Chunk]:
        """Divide the batches into an even number of chunks, if there are enough."""
        size = max(_ROWS_IN_CHUNK, _VALUES_IN_CHUNK // (self.layer.weight.inputs * self.layer.weight.groups))
        count = min(2 * max(self.rows // (2 * size), 1), len(self.converted))
        return [
            partial(self.positions, modes, some.tolist()) for some in np.array_split(range(len(self.converted)), count)
        ]

    def positions(self, modes: TapModes, batches: Sequence[int]) -> Positions:
        drifts = []
        for side in reversed(range(1 + self.has_skip)):
            ours = [self.converted[batch][side] for batch in batches]
            theirs = [self.original[batch][side] for batch in batches]
            theirs = [each.reordered(self.orders[side]) for each in theirs] if self.orders else theirs
            inputs, drift = (self._arranged(each, WHOLE if side else modes) for each in (ours, theirs))
            drifts.append(np.subtract(drift, inputs, out=drift))
        return Positions(inputs, *reversed(drifts))

    def _arranged(self, parts: list[Activation], modes: TapModes) -> Array:
        """Join windows [taps, rows, channels] into real values [groups, modes, rows, width]."""
        (taps, _, channels), groups = parts[0].shape, self.layer.weight.groups
        ends = np.cumsum([part.shape[1] for part in parts]).tolist()
        # A whole filter has each channel's taps together, and codes are quicker to move than floats.
        turned = modes is WHOLE and (taps > 1 or groups > 1)
        real = np.empty((channels, taps, ends[-1]) if turned else (taps, ends[-1], channels), np.float32)
        for part, start, end in zip(parts, [0, *ends], ends, strict=False):
            if turned:
                part.turned().real(out=real[:, :, start:end])
            else:
                part.real(out=real[:, start:end])
        if turned:
            return real.reshape(groups, 1, -1, ends[-1]).mT
        if modes is not WHOLE:
            real = modes.patterns.T @ real.reshape(taps, -1)
        return real.reshape(taps, ends[-1], groups, -1).transpose(2, 0, 1, 3)


class Streams:
    """For the layers of one graph: the main one, or a branch. Ask for them in graph order, each before it is written."""

    def __init__(self, draft: Draft, scope: Scope) -> None:
        teacher = list(Scope(draft.original.teacher).scopes())[list(draft.network.scope.scopes()).index(scope)]
        self._draft, feeds = draft, batches_for(teacher, draft.statistics.batches)
        self._original, self._converted = LayerRunner(teacher, feeds), LayerRunner(scope, feeds)
        self._batches, layers = len(feeds), [layer for layer in draft.network.layers if layer.scope is scope]
        self._places = {layer.node.output[0]: place for place, layer in enumerate(layers)}
        self._ends_in_pooling = any(Pooling.before(layer) for layer in draft.network.layers[-2:]) and (
            len(draft.network.scope.graph.output) == 1 and draft.network.layers[-1].weight.taps == 1
        )

    def repairable_skip(self, affine: Affine) -> TensorNames | None:
        """The layer's skip connection, if it depends only on layers that are converted already."""
        if affine.skip is None:
            return None
        own = self._places[affine.layer.node.output[0]]
        _, names = ancestors(affine.layer.scope, affine.skip[:1], self._converted.held)
        return affine.skip if all(self._places.get(name, -1) < own for name in names) else None

    def sample(self, layer: Layer, skip: TensorNames | None, rows: int | None = None) -> Sample:
        """Take about so many of the layer's output positions, which are the same for every chip, or else all."""
        self._converted.scope = layer.scope  # writing an earlier layer may have added nodes
        statistics, also = self._draft.statistics, skip
        count = -(-(rows or 0) // self._batches)
        if not rows:
            pick = partial(all_positions, layer)
        elif not skip and (pooling := self._useful_pooling(layer)):
            pick, also = partial(positions_before_pooling, layer, pooling, count), pooling.source
        else:  # a raw signal may be all fine detail
            smooths = self._ends_in_pooling and layer.name not in statistics.prior.on_raw_input
            pick = partial(some_windows, layer, count, smooths=smooths)

        def take(runner: LayerRunner) -> list[Seen]:
            return in_threads(lambda job: pick(*job), enumerate(runner.inputs_of(layer, also)))

        theirs = statistics.seen.get((layer.name, also, count)) or take(self._original)
        if rows:
            statistics.seen.offer((layer.name, also, count), theirs)
        order = self._draft.orders.get(layer.name)
        return Sample(layer, take(self._converted), theirs, (order.channels, order.filters) if order else ())

    def _useful_pooling(self, layer: Layer) -> Pooling | None:
        """The pooling before a layer that has too few samples, unless an earlier head on it has used its map up."""
        if layer.weight.inputs <= _INPUTS_PER_SAMPLE * self._draft.statistics.sample_count or not (
            pooling := Pooling.before(layer)
        ):
            return None
        return None if any(each.has_dropped(pooling.source) for each in (self._original, self._converted)) else pooling
