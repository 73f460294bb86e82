"""Fitting one layer's codes, scales and bias to samples of its input."""

from dataclasses import dataclass

import numpy as np

from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array, blocks
from faqonnx.chip.cells.protocol import Cells
from faqonnx.conversion.methods.gains import plain_gains
from faqonnx.conversion.methods.hessian import DenseHessian, FactoredHessian, Hessian
from faqonnx.conversion.methods.solver import Solver
from faqonnx.conversion.statistics.covariance import Covariance
from faqonnx.conversion.statistics.moments import principal_factors, typical_power

_EXACT_INPUTS, _RANK = 600, 512  # longer filters keep only so many directions of their input
_PENALTIES = np.geomspace(0.02, 2, 12)
_FEW_PENALTIES = np.repeat(np.geomspace(0.5, 2.0, 2), 3)  # for a whole H, each of whose inverses is costly
_GAINS = (1.3, 1.75, 0.8, 1.15, 1.5, 2.1, 0.65)  # other scales to try, the most useful first
_COARSE_BITS = 4
_WEIGHTS_TRIED = 1 << 21  # over all gains: long filters average their faults out, and gain little from another scale


@dataclass(frozen=True)
class Regression:
    """The real weights that would repair a layer's output, and how much it costs to stray from them."""

    targets: Array  # [filters, inputs]
    hessian: Hessian
    mean_input: Array  # [groups, 1, inputs]; these two are zero unless a bias takes up the means
    mean_output: Array  # [filters]

    @classmethod
    def fit(cls, weights: Array, inputs: Array, shortfall: Array, taps: int, centre: bool) -> "Regression":
        """`shortfall` [groups, rows, filters of a group] is what `weights` on `inputs` [groups, rows, inputs] lack.

        `inputs` is overwritten. The fewer the rows, the more the fit is drawn to the original weights.
        """
        groups, rows, width = inputs.shape
        averaging = np.full((1, rows), centre / rows, np.float32)
        mean_input, mean_shortfall = averaging @ inputs, averaging @ shortfall
        inputs -= mean_input
        power = np.einsum("grk,grk->gk", inputs, inputs).reshape(groups, 1, -1, taps).mean(-1).repeat(taps, -1) / rows
        units = _units(power, mean_input)
        inputs /= units * np.float32(np.sqrt(rows))
        factors = principal_factors(inputs, width if width <= _EXACT_INPUTS else _RANK)
        # What the factors leave out, and the pull to the original weights, both keep the correlation between taps.
        by_tap = inputs.reshape(-1, taps), factors.swapaxes(1, 2).reshape(-1, taps)
        whole, explained = ((part.T @ part).astype(np.float64) * taps / (groups * width) for part in by_tap)
        doubt = 0.01 + 0.25 * width / rows
        kernel = whole - explained + doubt * (0.8 * whole + 0.2 * np.eye(taps))
        hessian = FactoredHessian(units, kernel.astype(np.float32), factors)
        gradient = (shortfall - mean_shortfall).swapaxes(1, 2) @ inputs / np.float32(np.sqrt(rows))
        repair = hessian.inverse(4 * doubt).times(gradient) / units  # a repair overfits sooner than a rounding does
        mean_output = (weights.reshape(groups, -1, width) * mean_input).sum(-1) + mean_shortfall[:, 0]
        return cls(weights + repair.reshape(weights.shape), hessian, mean_input, mean_output.ravel())

    @classmethod
    def fit_whole(cls, weights: Array, sums: Covariance, centre: bool, *, made_up: bool) -> "Regression":
        """Do as `fit` does for a matrix product, with its whole H. Samples that are `made_up` are trusted less."""
        squares, gradient, mean_input, mean_shortfall = sums.moments(weights, centre)
        units = _units(np.maximum(squares.diagonal(), 0)[None, None], mean_input)
        scarcity = len(squares) / sums.rows
        doubt = 0.1 + 0.5 * scarcity + 0.3 * made_up
        squares /= units[0]
        squares /= units[0].T
        squares[np.diag_indices(len(squares))] += doubt
        hessian, mean_output = DenseHessian(units, squares), weights @ mean_input + mean_shortfall
        gradient /= units[0]
        inverse = hessian.inverse(scarcity + made_up)  # a repair overfits sooner than a rounding does

        def repair(filters: slice) -> None:
            gradient[filters] = weights[filters] + inverse.times(gradient[filters]) / units[0]

        in_threads(repair, blocks(len(weights), 1, 256))
        return cls(gradient, hessian, mean_input[None, None], mean_output)

    def shifts(self, real: Array) -> Array:
        """Return what each filter's bias must gain if the layer gets these real weights."""
        groups, _, width = self.mean_input.shape
        return np.asarray(self.mean_output - (real.reshape(groups, -1, width) * self.mean_input).sum(-1).ravel())

    def round(
        self, scales: Array, zero_points: Array, cells: Cells, smallest_gains: Array | None, noise: float | None
    ) -> tuple[Array, Array, Array]:
        """Codes; each filter's shift of its bias; and its gain in scale, which is 1 unless `smallest_gains` is given.

        With a `noise`, as for `plain_gains`, smaller scales are tried whatever the layer.
        """
        wanted = np.clip(self.targets / np.where(np.abs(scales) > 1e-30, scales, np.inf), -1e6, 1e6)
        is_whole = isinstance(self.hessian, DenseHessian)
        solver = Solver(cells, self.hessian, _FEW_PENALTIES if is_whole else _PENALTIES)
        first = np.ones(len(wanted), np.float32)
        if smallest_gains is not None and (cells.format.bits <= _COARSE_BITS or is_whole or noise is not None):
            first = plain_gains(wanted, zero_points, cells, self.hessian.units, smallest_gains, noise or 0)
        codes, least = solver.solve(wanted / first[:, None] + zero_points, scales, zero_points)
        gains, least = first.copy(), least * first**2
        for step in (
            _GAINS[: _WEIGHTS_TRIED // wanted.size] if smallest_gains is not None and not is_whole and not noise else ()
        ):
            gain = first * np.float32(step if cells.format.bits > _COARSE_BITS else step**0.3)
            tried, losses = solver.solve(wanted / gain[:, None] + zero_points, scales, zero_points)
            better = (losses * gain**2 < least) & (np.asarray(smallest_gains) <= gain)
            codes[better], gains[better], least[better] = tried[better], gain[better], (losses * gain**2)[better]
        return codes, self.shifts((codes - zero_points) * scales * gains[:, None]), gains


def _units(power: Array, mean_input: Array) -> Array:
    """Each input's size, drawn to the typical one, since an input that is silent on these samples may not be on others."""
    typical = typical_power(power) + 1e-4 * power.mean() + 1e-6 * np.mean(mean_input**2) + 1e-20
    return np.asarray(np.sqrt((power + typical) / 2), np.float32)
