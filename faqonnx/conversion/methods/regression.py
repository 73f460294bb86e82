"""Fitting one layer's codes, scales and bias to samples of its input."""

from dataclasses import dataclass

import numpy as np

from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array, blocks
from faqonnx.chip.cells.protocol import Cells
from faqonnx.conversion.methods.hessian import DenseHessian, FactoredHessian, Hessian, TapModes
from faqonnx.conversion.methods.solver import Solver
from faqonnx.conversion.statistics.covariance import Covariance, Positions
from faqonnx.conversion.statistics.moments import typical_power

# Damping is added to H's diagonal, which is about 1. Losses in dB are those of benchmarks/ablation.py.
_LEAST_DAMPING = 0.01  # keeps H well conditioned however many the samples
_DAMPING_FOR_FEW_ROWS = 0.25  # times inputs / rows, since H is then partly noise
_DAMPING_FOR_FEW_SAMPLES = 0.06  # times channels / samples, since a channel may be rare in all of them
_DAMPING_ALONG_TAPS = 0.8  # the share that keeps the taps' correlation
_REPAIR_DAMPING, _FACTORED_REPAIR_DAMPING = 6, 4  # times the damping, since a repair overfits sooner than a rounding
_POWER_SHRINKAGE = 0.5  # towards the typical input's power; without it SmolLM2 loses 0.1 dB
# The solver's penalties, as multiples of an input's own variance. Under much damping, H is so even that one will do.
_PENALTIES, _ONE_PENALTY, _LARGE_DAMPING = np.repeat(np.geomspace(0.7, 16, 4), 2), np.full(6, 2.5), 0.1

_TOKEN_LEAST_DAMPING = 0.1  # without it SmolLM2 loses 0.2 dB
_TOKEN_DAMPING_FOR_FEW_ROWS = 0.5  # times inputs / rows; without it SmolLM2 loses 0.3 dB
_TOKEN_DAMPING_IF_MADE_UP = 0.3  # made-up text only resembles the user's
_TOKEN_REPAIR_DAMPING = 1  # times inputs / rows, plus as much if they are made up
_TOKEN_PENALTIES = np.repeat([0.5, 2.0], 3)


@dataclass(frozen=True)
class Regression:
    """The real weights that would repair a layer's output, and how much it costs to stray from them.

    The fewer the samples, the more the fit is drawn to the original weights. That pull is its `damping`.
    """

    targets: Array  # [filters, inputs]
    hessian: Hessian
    mean_input: Array  # [groups, 1, inputs]; these two are zero unless a bias takes up the means
    mean_output: Array  # [filters]
    penalties: Array  # of the solver's rounds

    @classmethod
    def of_windows(
        cls, weights: Array, sums: Covariance, modes: TapModes, taps: int, centre: bool, samples: int
    ) -> "Regression":
        """Fit on windows that come from so many samples."""
        groups = sums.groups
        filters = weights.reshape(groups, -1, weights.shape[1])
        squares, gradient, mean_input, mean_shortfall = sums.moments(modes.split(filters), centre)
        width, within = squares.shape[-1], taps // squares.shape[1]  # the taps within one block
        mean_input, channels = modes.join(mean_input), width // within
        power = np.maximum(squares.diagonal(0, 2, 3), 0).reshape(groups, -1, channels, within).mean((1, 3))
        sizes = _units(power[:, None], mean_input)
        units = sizes.repeat(within, -1)[:, None]
        squares /= units
        squares /= units.mT
        damping = _LEAST_DAMPING + _DAMPING_FOR_FEW_ROWS * width / sums.rows
        damping += _DAMPING_FOR_FEW_SAMPLES * channels / samples
        on_taps = np.einsum("gmcscu->gmcsu", squares.reshape(groups, -1, channels, within, channels, within))
        typical, identity = on_taps.mean((0, 2), keepdims=True), np.eye(within, dtype=np.float32)
        on_taps += damping * (_DAMPING_ALONG_TAPS * typical + (1 - _DAMPING_ALONG_TAPS) * identity)
        hessian = DenseHessian(sizes.repeat(taps, -1), squares, modes)
        extra = _REPAIR_DAMPING * damping
        inverse = hessian.inverse(extra)
        repair = modes.join(gradient / units @ inverse.blocks) / hessian.units
        mean_output = (filters * mean_input).sum(-1) + mean_shortfall
        # About how much of a typical input the others cannot stand in for. An error in its weight costs that much.
        own_variance = max(1 / float(inverse.blocks.diagonal(0, 2, 3).mean()) - extra, extra / 8)
        penalties = own_variance * (_ONE_PENALTY if damping > _LARGE_DAMPING else _PENALTIES)
        return cls(weights + repair.reshape(weights.shape), hessian, mean_input, mean_output.ravel(), penalties)

    @classmethod
    def of_few_rows(cls, weights: Array, positions: Positions, centre: bool) -> "Regression":
        """Fit on far fewer rows than the layer has inputs. The rows themselves are then the factors of H."""
        inputs = positions.inputs[:, 0]
        groups, rows, width = inputs.shape
        filters = weights.reshape(groups, -1, width)
        shortfall = positions.shortfall(filters[:, None])[:, 0]
        mean_input, mean_shortfall = (each.mean(1, keepdims=True) * centre for each in (inputs, shortfall))
        inputs -= mean_input
        units = _units(np.square(inputs).mean(1, keepdims=True), mean_input)
        inputs /= units * np.float32(np.sqrt(rows))
        damping = _DAMPING_FOR_FEW_ROWS * width / rows
        hessian = FactoredHessian(units, np.full((1, 1), damping, np.float32), inputs.mT)
        gradient = (shortfall - mean_shortfall).mT @ inputs / np.float32(np.sqrt(rows))
        repair = hessian.inverse(_FACTORED_REPAIR_DAMPING * damping).times(gradient) / units
        mean_output = (filters * mean_input).sum(-1) + mean_shortfall[:, 0]
        return cls(
            weights + repair.reshape(weights.shape), hessian, mean_input, mean_output.ravel(), damping * _ONE_PENALTY
        )

    @classmethod
    def of_transformer(cls, weights: Array, sums: Covariance, centre: bool, *, made_up: bool) -> "Regression":
        """Fit a matrix product on tokens. Those that are `made_up` are trusted less."""
        moments = sums.moments(weights[None, None], centre)
        squares, gradient, mean_input = (each[0, 0] for each in moments[:3])
        units = _units(np.maximum(squares.diagonal(), 0)[None, None], mean_input)
        scarcity = len(squares) / sums.rows
        damping = _TOKEN_LEAST_DAMPING + _TOKEN_DAMPING_FOR_FEW_ROWS * scarcity + _TOKEN_DAMPING_IF_MADE_UP * made_up
        squares /= units[0]
        squares /= units[0].T
        squares[np.diag_indices(len(squares))] += damping
        hessian, mean_output = DenseHessian(units, squares[None, None]), weights @ mean_input[0] + moments[3][0]
        gradient /= units[0]
        inverse = hessian.inverse(_TOKEN_REPAIR_DAMPING * (scarcity + made_up))

        def repair(filters: slice) -> None:
            gradient[filters] = weights[filters] + inverse.times(gradient[None, filters])[0] / units[0]

        in_threads(repair, blocks(len(weights), 1, 256))
        return cls(gradient, hessian, mean_input[None], mean_output, _TOKEN_PENALTIES)

    def shifts(self, real: Array) -> Array:
        """Return what each filter's bias must gain if the layer gets these real weights."""
        groups, _, width = self.mean_input.shape
        return np.asarray(self.mean_output - (real.reshape(groups, -1, width) * self.mean_input).sum(-1).ravel())

    def solver(self, cells: Cells, scales: Array, zero_points: Array) -> Solver:
        """Return a solver for the targets, in codes of these scales and zero points."""
        codes = np.clip(self.targets / np.where(np.abs(scales) > 1e-30, scales, np.inf), -1e6, 1e6)
        codes += zero_points
        return Solver(cells, self.hessian, self.penalties, codes, scales, zero_points)


def _units(power: Array, mean_input: Array) -> Array:
    """Each input's size, drawn to the typical one, since an input that is silent on these samples may not be on others."""
    typical = typical_power(power) + 1e-4 * power.mean() + 1e-6 * np.mean(mean_input**2) + 1e-20
    return np.asarray(np.sqrt((1 - _POWER_SHRINKAGE) * power + _POWER_SHRINKAGE * typical), np.float32)
