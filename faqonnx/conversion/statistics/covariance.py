"""The second moments of a layer's input, summed over samples as they stream past.

Arrays are [groups, modes, rows, width]. A row is a position of the layer's output, or a filter. See `TapModes`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array, blocks

_OUTLIER_NORM = 12  # times the median; a few positions, such as a text's first, are far larger and would drown the rest


class Positions(NamedTuple):
    """A layer's input in the converted model, and how far that falls short of the original's."""

    inputs: Array
    drift: Array
    skip_drift: Array | None = None  # likewise of a skip connection: [groups, 1, rows, filters of a group]

    def shortfall(self, weights: Array) -> Array:
        """What the output lacks under these weights. Each mode answers for its own drift, and for all of the skip's."""
        shortfall = self.drift @ weights.mT
        return np.asarray(shortfall if self.skip_drift is None else np.add(shortfall, self.skip_drift, out=shortfall))


Chunk = Callable[[], Positions]  # makes some positions, whose arrays may then be overwritten


class _Means(NamedTuple):
    """Of one chunk, which counts as so many positions."""

    positions: float
    inputs: Array
    shortfall: Array
    skip_drift: Array


class Covariance:
    """Sums over positions of the converted model's input x, and of how far the layer's output falls short there.

    Each chunk's own mean is taken out of x first. Otherwise float32 would lose an input that varies little about its mean.
    """

    def __init__(self, weights: Array, chunks: Sequence[Chunk], *, has_skip: bool, cap_outliers: bool) -> None:
        """Sum the chunks. With `cap_outliers`, the positions with the largest values count for less."""
        self._weights, self._cap_outliers, self.groups, self.rows = weights, cap_outliers, len(weights), 0
        self._means: list[_Means] = []
        self._sums: list[Array] = []  # of x x', and of the shortfall times x'
        # Without a skip, the shortfall is the weights times the drift. The drift is cheaper to sum if it is shorter,
        # and such sums serve every layer that reads the same input.
        self.of_drift = not has_skip and weights.shape[-2] >= weights.shape[-1]
        at_once = 2 if weights.shape[-1] > 1024 else 8  # each chunk's sums take memory
        for first in range(0, len(chunks), at_once):
            for rows, means, sums in in_threads(lambda chunk: self._sum(chunk()), chunks[first : first + at_once]):
                self._sums = [np.add(old, new, out=old) for old, new in zip(self._sums, sums, strict=False)] or sums
                self._means.append(means)
                self.rows += rows

    def moments(self, weights: Array, centre: bool) -> tuple[Array, Array, Array, Array]:
        """Return E[x x'], E[shortfall x'], E[x], and E[shortfall] of all modes together, as [groups, filters].

        The means are 0, or with `centre` are taken out.
        """
        counts, *means = zip(*self._means, strict=True)
        shares = (np.array([counts]) / sum(counts)).astype(np.float32)
        inputs, shortfalls, skips = (np.concatenate(each, -2) for each in means)
        mean, shortfall, skip = (shares @ each * centre for each in (inputs, shortfalls, skips))
        inputs -= mean
        squares, products = (each.mT @ (inputs * shares.T) for each in (inputs, shortfalls - shortfall))
        squares += self._sums[0] / np.float32(sum(counts))
        products += self._sums[1] / np.float32(sum(counts))
        if self.of_drift:
            of_drift, products, shortfall = products, np.empty(weights.shape, np.float32), shortfall @ weights.mT
            in_threads(
                lambda rows: np.matmul(weights[:, :, rows], of_drift, out=products[:, :, rows]),
                blocks(weights.shape[2], 1, 256),
            )
        shortfall = (shortfall - skip).sum(1, keepdims=True) + skip  # the skip counts once
        return squares, products, mean, shortfall[:, 0, 0]

    def _sum(self, positions: Positions) -> tuple[int, _Means, list[Array]]:
        inputs, shortfall = positions.inputs, positions.drift if self.of_drift else positions.shortfall(self._weights)
        emphasis = (
            _outlier_factors(inputs[0, 0])[None] if self._cap_outliers else np.ones((1, inputs.shape[2]), np.float32)
        )
        count = float(np.square(emphasis).sum())
        shares = np.square(emphasis) / np.float32(count)
        mean = shares @ inputs
        inputs -= mean
        if self._cap_outliers:
            inputs *= emphasis.T
            shortfall *= np.minimum(emphasis, _outlier_factors(shortfall[0, 0])).T
        skip = np.zeros((1, 1), np.float32) if positions.skip_drift is None else shares @ positions.skip_drift
        means = _Means(count, mean, shares / emphasis @ shortfall, skip)
        return inputs.shape[2], means, [inputs.mT @ inputs, shortfall.mT @ inputs]


def _outlier_factors(rows: Array) -> Array:
    """Return a factor for each row that brings the longest down to a few times the median."""
    lengths = np.sqrt(np.vecdot(rows, rows))
    limit = _OUTLIER_NORM * np.median(lengths[lengths > 0]) if lengths.any() else 1
    return np.asarray(limit / np.maximum(lengths, limit), np.float32)
