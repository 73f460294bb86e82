"""The whole second moments of a matrix product's input, summed over samples as they stream past."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array, blocks

_LOUDEST = 12  # times the median; a few positions, such as a text's first, are far louder and would drown the rest


class Positions(NamedTuple):
    """A layer's input [positions, inputs] in the converted model and in the original, and likewise a skip connection."""

    ours: Array
    theirs: Array
    our_skip: Array | None = None
    their_skip: Array | None = None


class Covariance:
    """Sums over positions of the converted model's input x, and of how far the layer's output falls short there."""

    def __init__(self, weights: Array) -> None:
        self._weights, self.rows = weights, 0
        self._sums: list[Array] = []  # of 1, x, the shortfall, x x', and the shortfall times x'
        # The shortfall is the weights times the input's drift, plus the skip's. The drift is cheaper to sum if it is shorter,
        # and such sums serve every layer that reads the same input.
        self.of_drift = weights.shape[0] >= weights.shape[1]

    def add(self, batches: Sequence[Positions]) -> None:
        self.of_drift &= batches[0].our_skip is None
        self.rows += sum(len(batch.ours) for batch in batches)
        for sums in in_threads(self._sum, filter(None, (batches[::2], batches[1::2]))):
            self._sums = [np.add(old, new, out=old) for old, new in zip(self._sums, sums, strict=False)] or sums

    def moments(self, weights: Array, centre: bool) -> tuple[Array, Array, Array, Array]:
        """Return E[x x'], E[shortfall x'], E[x] and E[shortfall]. The means are 0, or with `centre` are taken out."""
        count, *sums = self._sums
        mean, shortfall, squares, products = (each / count for each in sums)
        if centre:
            squares -= np.outer(mean, mean)
            products -= np.outer(shortfall, mean)
        if self.of_drift:
            of_drift, products, shortfall = products, np.empty(weights.shape, np.float32), weights @ shortfall
            in_threads(
                lambda rows: np.matmul(weights[rows], of_drift, out=products[rows]), blocks(len(weights), 1, 256)
            )
        return squares, products, mean * centre, shortfall * centre

    def _sum(self, batches: Sequence[Positions]) -> list[Array]:
        inputs, shortfall = (np.concatenate([batch[side] for batch in batches]) for side in (0, 1))
        shortfall -= inputs
        if not self.of_drift:
            shortfall = shortfall @ self._weights.T
        if batches[0].our_skip is not None:
            shortfall += np.concatenate([np.subtract(batch.their_skip, batch.our_skip) for batch in batches])  # type: ignore[arg-type]
        emphasis = _quieting(inputs)
        inputs *= emphasis[:, None]
        shortfall *= np.minimum(emphasis, _quieting(shortfall))[:, None]
        return [
            emphasis[None] @ emphasis,
            emphasis @ inputs,
            emphasis @ shortfall,
            inputs.T @ inputs,
            shortfall.T @ inputs,
        ]


def _quieting(rows: Array) -> Array:
    """Return a factor for each row that brings the loudest down to a few times the median."""
    lengths = np.sqrt(np.vecdot(rows, rows))
    limit = _LOUDEST * np.median(lengths[lengths > 0]) if lengths.any() else 1
    return np.asarray(limit / np.maximum(lengths, limit), np.float32)
