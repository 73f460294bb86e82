"""Choosing each filter's scale together with its codes. A gain is the factor by which a scale changes.

Under a smaller scale the largest weights are clipped, but a fault weighs less. Under a larger one the healthy weights
have more room to cancel errors.
"""

from dataclasses import dataclass

import numpy as np

from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array, blocks
from faqonnx.conversion.methods.solver import Solver

_PLAIN_GAINS = np.array([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.42, 0.35, 1.15], np.float32)
_LARGE_WEIGHTS = 0.15  # how much more an error counts, for each multiple of the mean square that its weight has
# From the gain that suits plain rounding. Without these steps ResNet-20 loses 1.1 dB, or 0.4 dB with data.
_STEPS = np.array([1, 1.15, 1.3, 1.5, 1.75, 2.1], np.float32)
_COARSE_BITS, _COARSE_POWER = 4, 0.3  # so few codes call for smaller steps
_WEIGHTS_TRIED = 1 << 16  # in one layer, over all steps
_FEWEST_TRIED = 6  # filters
_RESPONSE_RANGE = 0.7, 1.4  # that a gain is corrected for, since a slope from the prior is only an estimate


@dataclass(frozen=True)
class GainSearch:
    """For one layer with a scale for each filter. `noise` is what unknown faults add to each code's squared error."""

    solver: Solver
    smallest_gains: Array
    noise: float = 0

    def quick(self) -> tuple[Array, Array]:
        """Return the codes and the gains, for the gains under which plain rounding errs least."""
        gains = self._for_plain_rounding(0)
        return self.solver.solve(gains=gains)[0], gains

    def thorough(self) -> tuple[Array, Array]:
        """Also solve some filters under larger gains. Each keeps its best, and the others take the best on average."""
        if self.noise:  # the solver's loss leaves it out
            return self.quick()
        solver, gains = self.solver, self._for_plain_rounding(_LARGE_WEIGHTS)
        steps = _STEPS if solver.cells.format.bits > _COARSE_BITS else _STEPS**_COARSE_POWER
        by_group = np.arange(len(gains)).reshape(len(solver.hessian.units), -1)
        count = max(
            _WEIGHTS_TRIED // (len(steps) * len(by_group) * solver.targets.shape[1]), -(-_FEWEST_TRIED // len(by_group))
        )
        tried, others = by_group[:, :count].ravel(), by_group[:, count:].ravel()

        trial_gains = gains[tried, None] * steps
        found, losses = solver.solve(tried.repeat(len(steps)), trial_gains.ravel())
        losses = losses.reshape(trial_gains.shape) * trial_gains**2
        best = np.arange(len(tried)) * len(steps) + losses.argmin(1)
        codes = np.empty(solver.targets.shape, found.dtype)
        codes[tried], gains[tried] = found[best], trial_gains.ravel()[best]
        if len(others):
            gains[others] *= steps[np.log(np.maximum(losses, 1e-20)).sum(0).argmin()]
            codes[others] = solver.solve(others, gains[others])[0]
        return codes, gains

    def keeping_responses(self, codes: Array, gains: Array) -> Array:
        """Correct the gains, so that each filter responds as strongly as before. That stands in for a bias's refit."""
        return np.asarray(
            np.maximum(gains / self.solver.responses(codes, gains).clip(*_RESPONSE_RANGE), self.smallest_gains)
        )

    def _for_plain_rounding(self, emphasis: float) -> Array:
        """A filter's large weights meet large inputs just when it responds, so with an `emphasis` they count for more."""
        solver = self.solver
        (filters, inputs), units = solver.targets.shape, solver.hessian.units

        def best(rows: slice) -> Array:
            project, zero_points = solver.cells.projection(rows), solver.zero_points[rows]
            wanted = np.subtract(solver.targets[rows], zero_points, dtype=np.float32)
            squares = np.square(wanted)
            power = np.square(units[np.arange(filters)[rows] * len(units) // filters, 0])
            power *= 1 + squares * (emphasis / (squares.mean(1, keepdims=True) + 1e-9))
            losses = []
            for gain in _PLAIN_GAINS:
                errors = wanted / gain
                errors += zero_points
                errors -= project(errors)
                loss = (np.vecdot(np.square(errors, out=errors), power) + self.noise * power.sum(1)) * gain**2
                losses.append(np.where(self.smallest_gains[rows] <= gain, loss, np.inf))
            return np.asarray(_PLAIN_GAINS[np.argmin(losses, 0)])

        return np.concatenate(in_threads(best, blocks(filters, inputs, 1 << 16)))
