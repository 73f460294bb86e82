"""Choosing each filter's scale before its codes."""

import numpy as np

from faqonnx.base.threads import in_threads
from faqonnx.base.weight import Array, blocks
from faqonnx.chip.cells.protocol import Cells

_GAINS = np.array([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.42, 0.35, 1.15], np.float32)


def plain_gains(
    wanted: Array, zero_points: Array, cells: Cells, units: Array, smallest_gains: Array, noise: float
) -> Array:
    """Return the gain of each filter's scale under which plain rounding errs least.

    A smaller scale clips the largest weights, but a fault then weighs less. `wanted` is in steps of the present scale, and
    `units` [groups, 1, inputs] is the size of each input. `noise` is what unknown faults add to each code's squared error.
    """
    zero_points, group = np.broadcast_to(zero_points, wanted.shape), np.arange(len(wanted)) * len(units) // len(wanted)

    def best(rows: slice) -> Array:
        project, power, losses = cells.projection(rows), np.square(units[group[rows], 0]), []
        for gain in _GAINS:
            targets = (wanted[rows] / gain + zero_points[rows]).astype(np.float32)
            loss = np.vecdot(np.square(project(targets) - targets) + noise, power) * gain**2
            losses.append(np.where(smallest_gains[rows] <= gain, loss, np.inf))
        return np.asarray(_GAINS[np.argmin(losses, 0)])

    return np.concatenate(in_threads(best, blocks(len(wanted), wanted.shape[1])))
