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
from faqonnx.conversion.methods.hessian import Hessian, Inverse

_RELAXATION = 1.5  # overshooting each step halves the rounds that are needed
# A filter matters most on inputs that look like it, and rounding tends to shrink it. So each filter's H gets this
# much more along its own weights: a share of the whole, up to so many times H's diagonal.
_TEMPLATE_SHARE, _TEMPLATE_MOST = 1 / 16, 30
# That does harm where a few inputs are far louder than the rest, and it ruins a language model's head. So layers with
# blocks, and layers with a filter for each word of a vocabulary, go without it.
_VOCABULARY = 8192  # filters
_SHORT_FILTER = 256  # inputs; such filters jump between rounds, so the best round is kept and not just the last


class Solver:
    """For one layer. There is one round for each of the rising `penalties`."""

    def __init__(self, cells: Cells, hessian: Hessian, penalties: Array) -> None:
        cells.require_usable()
        self._cells, self._hessian = cells, hessian
        invert: Callable[[float], Inverse] = hessian.inverse
        inverses = {each.penalty: each for each in in_threads(invert, np.unique(penalties).tolist())}
        self._rounds: list[Inverse] = [inverses[penalty] for penalty in penalties.tolist()]

    def solve(self, targets: Array, scales: Array, zero_points: Array) -> tuple[Array, Array]:
        """Codes for real `targets` [filters, inputs], and each filter's loss, which is never above plain rounding's.

        `scales` matter only where they vary within a filter.
        """
        (filters, inputs), groups, rank = targets.shape, len(self._hessian.units), self._hessian.rank
        codes, losses = np.empty(targets.shape, self._cells.format.dtype), np.empty(filters, np.float32)
        numbers = np.arange(filters).reshape(groups, -1)

        def solve_block(part: tuple[slice, slice]) -> None:
            rows, units = numbers[part], self._hessian.units[part[0]]
            if scales.shape[1] > 1:
                steps = np.broadcast_to(scales, targets.shape)[rows]
                sizes = np.abs(steps) / np.maximum(np.abs(steps).max(-1, keepdims=True), 1e-30)
                units = units * np.copysign(np.maximum(sizes, 1e-3), steps)  # a negative scale turns an error around
            project = self._cells.projection(rows.ravel())
            own = targets[rows].astype(np.float32, order="C")
            template = (own - np.broadcast_to(zero_points, targets.shape)[rows]) * units
            template /= np.sqrt(np.vecdot(template, template) + 1e-20)[..., None]
            template *= scales.shape[1] == 1 and filters < _VOCABULARY
            codes[rows], losses[rows] = self._admm(own, template, units, project, part[0])

        block = min(max(1 << 16, rank * inputs // 4), 1 << 20)  # enough rows to pay for reading the factors
        some_groups, some_filters = (
            blocks(groups, targets.size // groups, block),
            blocks(filters // groups, inputs, block),
        )
        in_threads(solve_block, product(some_groups, some_filters))
        return codes, losses

    def _admm(
        self, targets: Array, template: Array, units: Array, project: Projection, groups: slice
    ) -> tuple[Array, Array]:
        def round_to_cells(values: Array) -> Array:
            return project(values.reshape(-1, values.shape[-1])).reshape(values.shape)

        def loss_of(errors: Array) -> Array:
            scaled = errors * units
            return np.asarray(self._hessian.loss(scaled, groups) + on_template * np.vecdot(scaled, template) ** 2)

        on_template = min(targets.shape[-1] * _TEMPLATE_SHARE, _TEMPLATE_MOST)
        best = round_to_cells(targets)
        errors = best - targets
        least = loss_of(errors)
        if not errors.any():
            return best, least
        dual = np.zeros_like(targets)
        for inverse, following in zip(self._rounds, [*self._rounds[1:], None], strict=True):
            wanted = errors - dual
            wanted *= units
            wanted = inverse.times(wanted, groups)
            wanted -= (
                template
                * (np.vecdot(wanted, template) * (on_template / (on_template + 1 + inverse.penalty)))[..., None]
            )
            wanted *= _RELAXATION * inverse.penalty / units
            errors *= 1 - _RELAXATION
            dual += errors
            dual += wanted
            codes = round_to_cells(np.add(dual, targets, out=wanted))
            np.subtract(codes, targets, out=errors)
            dual -= errors
            dual *= inverse.penalty / (following or inverse).penalty
            if following is None or targets.shape[-1] < _SHORT_FILTER:
                loss = loss_of(errors)
                best[loss < least] = codes[loss < least]
                least = np.minimum(least, loss)
        return best, least
