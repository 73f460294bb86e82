"""Minimising (w - target)' H (w - target) for each filter, over the codes that its cells reproduce.

A filter's errors add up in its output, so its healthy weights can cancel them. H, the second moments of the layer's
input, says how. The solver is ADMM: it alternates between the quadratic and the table of nearest codes.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array, blocks
from faqonnx.chip.cells.protocol import Cells, Projection
from faqonnx.conversion.methods.hessian import Hessian

_RELAXATION = 1.5  # overshooting each step halves the rounds that are needed
# A filter matters most on inputs that look like it, and rounding tends to shrink it. So each filter's H gets this
# much more along its own weights: a share of the whole, up to so many times H's diagonal. It is worth 2.6 dB on ResNet-20.
_TEMPLATE_SHARE, _TEMPLATE_MOST = 1 / 16, 30
# That does harm where a few inputs are far louder than the rest, and it ruins a language model's head. So layers with
# blocks, and layers with a filter for each word of a vocabulary, go without it.
_VOCABULARY = 8192  # filters
_SHORT_FILTER = 256  # inputs; such filters jump between rounds, so the best round is kept and not just the last


class Solver:
    """For one layer's real `targets` [filters, inputs], in codes. There is one round for each of the rising `penalties`.

    `scales` matter only where they vary within a filter.
    """

    def __init__(
        self, cells: Cells, hessian: Hessian, penalties: Array, targets: Array, scales: Array, zero_points: Array
    ) -> None:
        cells.require_usable()
        self.cells, self.hessian, self.targets, self._scales = cells, hessian, targets, scales
        self.zero_points = np.broadcast_to(zero_points, (len(targets), zero_points.shape[1]))
        self._penalties: list[float] = penalties.tolist()
        self._inverses = dict(in_threads(lambda each: (each, hessian.inverse(each)), set(self._penalties)))

    def solve(self, filters: Array | None = None, gains: Array | None = None) -> tuple[Array, Array]:
        """Return each filter's codes, and its loss, which is never above plain rounding's.

        `filters` may choose some, equally many from each group, and `gains` may multiply the scale of each of those.
        """
        chosen = np.arange(len(self.targets)) if filters is None else filters
        codes = np.empty((len(chosen), self.targets.shape[1]), self.cells.format.dtype)
        losses = np.empty(len(chosen), np.float32)

        def solve_block(places: Array, groups: slice) -> None:
            rows, units = chosen[places], self.hessian.units[groups]
            if self._scales.shape[1] > 1:
                steps = np.broadcast_to(self._scales, self.targets.shape)[rows]
                sizes = np.abs(steps) / np.maximum(np.abs(steps).max(-1, keepdims=True), 1e-30)
                units = units * np.copysign(np.maximum(sizes, 1e-3), steps)  # a negative scale turns an error around
            wanted = self._wanted(rows, None if gains is None else gains[places])
            template = wanted * units
            template /= np.sqrt(np.vecdot(template, template) + 1e-20)[..., None]
            template *= self._scales.shape[1] == 1 and len(self.targets) < _VOCABULARY
            wanted += self.zero_points[rows]
            project = self.cells.projection(rows.ravel())
            codes[places], losses[places] = self._admm(wanted, template, units, project, groups)

        self._each_block(solve_block, len(chosen))
        return codes, losses

    def responses(self, codes: Array, gains: Array) -> Array:
        """Return the slope of each filter's output under these codes and gains, against its output under the targets."""
        slopes = np.empty(len(codes), np.float32)

        def measure(rows: Array, groups: slice) -> None:
            wanted, units = self._wanted(rows, gains[rows]), self.hessian.units[groups]
            errors = (codes[rows] - self.zero_points[rows] - wanted) * units
            wanted *= units
            pulled = self.hessian.times(wanted, groups)
            slopes[rows] = 1 + np.vecdot(pulled, errors) / (np.vecdot(pulled, wanted) + 1e-20)

        self._each_block(measure, len(codes))
        return slopes

    def _wanted(self, rows: Array, gains: Array | None) -> Array:
        """These filters' targets less their zero points, in steps of the scales times the gains."""
        wanted = np.subtract(self.targets[rows], self.zero_points[rows], dtype=np.float32, order="C")
        return np.asarray(wanted if gains is None else np.divide(wanted, gains[..., None], out=wanted))

    def _each_block(self, work: Callable[[Array, slice], None], count: int) -> None:
        """Share `count` rows out among the cores. `work` is given some as [groups, rows of each], and their groups."""
        inputs, places = self.targets.shape[1], np.arange(count).reshape(len(self.hessian.units), -1)
        size = min(max(1 << 16, self.hessian.rank * inputs // 4), 1 << 20)  # enough rows to pay for reading H
        size = min(size, max(count * inputs // 2, 1 << 15))
        parts = product(blocks(len(places), places.shape[1] * inputs, size), blocks(places.shape[1], inputs, size))
        in_threads(lambda part: work(places[part], part[0]), parts)

    def _admm(
        self, targets: Array, template: Array, units: Array, project: Projection, groups: slice
    ) -> tuple[Array, Array]:
        def round_to_cells(values: Array) -> Array:
            return project(values.reshape(-1, values.shape[-1])).reshape(values.shape)

        def loss_of(errors: Array) -> Array:
            scaled = errors * units
            return np.asarray(
                np.vecdot(self.hessian.times(scaled, groups), scaled) + on_template * np.vecdot(scaled, template) ** 2
            )

        on_template = min(targets.shape[-1] * _TEMPLATE_SHARE, _TEMPLATE_MOST)
        best = round_to_cells(targets)
        errors = best - targets
        least = loss_of(errors)
        if not errors.any():
            return best, least
        dual = np.zeros_like(targets)
        for penalty, following in zip(self._penalties, [*self._penalties[1:], None], strict=True):
            wanted = errors - dual
            wanted *= units
            wanted = self._inverses[penalty].times(wanted, groups)
            wanted -= template * (np.vecdot(wanted, template) * (on_template / (on_template + 1 + penalty)))[..., None]
            wanted *= _RELAXATION * penalty / units
            errors *= 1 - _RELAXATION
            dual += errors
            dual += wanted
            codes = round_to_cells(np.add(dual, targets, out=wanted))
            np.subtract(codes, targets, out=errors)
            dual -= errors
            dual *= penalty / (following or penalty)
            if following is None or targets.shape[-1] < _SHORT_FILTER:
                loss = loss_of(errors)
                best[loss < least] = codes[loss < least]
                least = np.minimum(least, loss)
        return best, least
