"""Minimising (w - target)' H (w - target) for each filter, over the codes that its cells reproduce.

A filter's errors add up in its output, so its healthy weights can cancel them. H, the second moments of the layer's
input, says how. The solver is ADMM: it alternates between the quadratic and the table of nearest codes.
"""

from dataclasses import dataclass, replace

import numpy as np

from faqonnx.chip.cells import Cells, Projection
from faqonnx.conversion.threads import in_threads
from faqonnx.weight import Array, blocks

_RELAXATION = 1.5  # overshooting each step halves the rounds that are needed
_SHORT_FILTER = 256  # inputs; such filters jump between rounds, so the best round is kept and not just the last


@dataclass(frozen=True)
class Curvature:
    """H for each group of filters, on errors measured in `units`, in a form that is quick to invert at any penalty.

    H is `kernel` on each channel's taps, but along a few orthonormal `directions`, which are eigenvectors of that too,
    it has the eigenvalues `strengths` in place of `floors`.
    """

    units: Array  # [groups, 1, inputs]
    kernel: Array  # [taps, taps]
    directions: Array  # [groups, inputs, rank]
    strengths: Array  # [groups, 1, rank]
    floors: Array  # [groups, 1, rank]

    def of_groups(self, groups: slice) -> "Curvature":
        return replace(
            self, **{name: getattr(self, name)[groups] for name in ("units", "directions", "strengths", "floors")}
        )

    def loss(self, errors: Array) -> Array:
        """[groups, filters] for errors [groups, filters, inputs] in units."""
        along = errors @ self.directions
        floor = np.einsum("gnk,gnk->gn", self._on_taps(errors, self.kernel), errors)
        return np.asarray(floor + (along * along * (self.strengths - self.floors)).sum(-1))

    def shrink(self, errors: Array, penalty: float) -> Array:
        """The x that minimises x' H x + penalty * |x - errors|^2."""
        on_taps = penalty * np.linalg.inv(self.kernel + penalty * np.eye(len(self.kernel), dtype=np.float32))
        along = errors @ self.directions
        along *= penalty / (self.strengths + penalty) - penalty / (self.floors + penalty)
        result = along @ self.directions.swapaxes(1, 2)
        result += self._on_taps(errors, on_taps)
        return np.asarray(result)

    @staticmethod
    def _on_taps(errors: Array, matrix: Array) -> Array:
        result = errors * matrix[0, 0] if len(matrix) == 1 else errors.reshape(-1, len(matrix)) @ matrix
        return np.asarray(result).reshape(errors.shape)


def solve(targets: Array, scales: Array, cells: Cells, curvature: Curvature, penalties: Array) -> tuple[Array, Array]:
    """Codes for real `targets` [filters, inputs], and each filter's loss, which is never above plain rounding's.

    `scales` matter only where they vary within a filter. There is one round for each of the rising `penalties`.
    """
    (filters, inputs), (groups, _, rank) = targets.shape, curvature.directions.shape
    per_group = filters // groups
    cells.require_usable()
    codes, losses = np.empty(targets.shape, cells.format.dtype), np.empty(filters, np.float32)
    block = max(1 << 16, min(rank, 64) * inputs // 2)  # enough rows to pay for reading the directions

    def solve_block(part: tuple[slice, slice]) -> None:
        some_groups, some_filters = part
        rows = np.arange(filters).reshape(groups, per_group)[part].ravel()
        shape = -1, some_filters.stop - some_filters.start, inputs
        own = curvature.of_groups(some_groups)
        units = own.units
        if scales.shape[1] > 1:
            steps = np.abs(np.broadcast_to(scales, targets.shape)[rows]).reshape(shape)
            units = units * np.maximum(steps / np.maximum(steps.max(-1, keepdims=True), 1e-30), 1e-3)
        best, loss = _admm(
            targets[rows].astype(np.float32, order="C").reshape(shape), units, cells.projection(rows), own, penalties
        )
        codes[rows], losses[rows] = best.reshape(-1, inputs), loss.ravel()

    parts = [
        (some, rows) for some in blocks(groups, per_group * inputs, block) for rows in blocks(per_group, inputs, block)
    ]
    in_threads(solve_block, parts)
    return codes, losses


def _admm(
    targets: Array, units: Array, project: Projection, curvature: Curvature, penalties: Array
) -> tuple[Array, Array]:
    def round_to_cells(values: Array) -> Array:
        return project(values.reshape(-1, values.shape[-1])).reshape(values.shape)

    best = round_to_cells(targets)
    errors = best - targets
    least = curvature.loss(errors * units)
    if not errors.any():
        return best, least
    dual, relaxed_inverse = np.zeros_like(targets), _RELAXATION / units
    for penalty, following in zip(penalties.tolist(), [*penalties[1:].tolist(), None], strict=True):
        wanted = errors - dual
        wanted *= units
        wanted = curvature.shrink(wanted, penalty)
        wanted *= relaxed_inverse
        errors *= 1 - _RELAXATION
        dual += errors
        dual += wanted
        codes = round_to_cells(np.add(dual, targets, out=wanted))
        np.subtract(codes, targets, out=errors)
        dual -= errors
        dual *= penalty / (following or penalty)
        if following is None or targets.shape[-1] < _SHORT_FILTER:
            loss = curvature.loss(errors * units)
            best[loss < least] = codes[loss < least]
            least = np.minimum(least, loss)
    return best, least
