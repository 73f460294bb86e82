"""The inner loop of the block solver, which numba compiles when it first runs and then keeps."""

from contextlib import suppress
from typing import NamedTuple

import numba
import numpy as np

from faqonnx.base.weight import Array

TRIALS = 16  # for each block
_ROWS = 16
_LANES = _ROWS * TRIALS


class Rows(NamedTuple):
    """Some rows of a layer as the solver works on them. The last five arrays are the result so far."""

    targets: Array  # [rows, weights], like the next three
    starts: Array  # into `entries`, as in a `RoundingTable`
    entries: Array
    low: float  # the range of the codes
    high: float
    old_scales: Array  # [rows, blocks]
    old_zero_points: Array
    codes: Array
    errors: Array  # the real weights less the targets
    scales: Array
    zero_points: Array
    losses: Array


class Block(NamedTuple):
    """One block of every row, and how its weights make up for one another."""

    number: int
    first: int  # weight
    feedback: Array  # [size, size], or empty
    importance: Array  # [size]
    noise: float  # the loss that unknown faults add under a scale of 1


@numba.njit(nogil=True, fastmath=True, error_model="numpy")
def round_block(rows: Rows, block: Block, centres: Array, aims: Array, gains: Array, shifts: Array) -> None:
    """Round one block of each row under several trial scales and zero points, and keep the best if it beats `losses`.

    The weights are rounded in turn. Weight k aims at `aims[n, k]`, less `feedback[k, j]` times the distance of each
    earlier weight j from `centres[n, j]`. Missing that by e costs `importance[k] * e^2`.

    The trials of several rows run side by side, as lanes of the innermost loops, which become vector instructions.
    """
    number, first, feedback, importance, noise = block
    targets, starts, entries, lowest, highest, old_scales, old_zeros, codes, errors, scales, zeros, losses = rows
    size, low, high = len(importance), np.float32(lowest), np.float32(highest)
    tried, distances = np.zeros((size, _LANES), np.float32), np.zeros((size, _LANES), np.float32)
    wanted, centre, loss = np.zeros(_LANES, np.float32), np.zeros(_LANES, np.float32), np.zeros(_LANES, np.float32)
    scale, zero, exact = np.ones(_LANES, np.float32), np.zeros(_LANES, np.float32), np.zeros(_LANES, np.float32)
    for top in range(0, len(aims), _ROWS):
        count = min(_ROWS, len(aims) - top)
        for row in range(count):
            old_scale, old_zero = old_scales[top + row, number], old_zeros[top + row, number]
            for trial in range(TRIALS):
                lane = row * TRIALS + trial
                scale[lane] = old_scale * gains[trial]
                loss[lane] = noise * scale[lane] * scale[lane]
                zero[lane] = min(max(old_zero + shifts[trial], min(low, old_zero)), max(high, old_zero))
        reciprocal = np.float32(1) / scale
        for k in range(size):
            for row in range(count):
                aim, own = aims[top + row, k], centres[top + row, k]
                for trial in range(TRIALS):
                    wanted[row * TRIALS + trial], centre[row * TRIALS + trial] = aim, own
            if len(feedback):
                _feed_back(wanted, feedback, distances, k)
            for lane in range(_LANES):
                exact[lane] = min(max(wanted[lane] * reciprocal[lane] + zero[lane], low), high)
                tried[k, lane] = np.rint(exact[lane])
            for row in range(count):
                start = starts[top + row, first + k]
                if start:
                    for trial in range(TRIALS):
                        half_steps = np.int32((exact[row * TRIALS + trial] - low) * np.float32(2))
                        tried[k, row * TRIALS + trial] = entries[np.uint32(start + half_steps)]
            weight = importance[k]
            for lane in range(_LANES):
                value = (tried[k, lane] - zero[lane]) * scale[lane]
                distances[k, lane] = value - centre[lane]
                loss[lane] += weight * (value - wanted[lane]) * (value - wanted[lane])
        for row in range(count):
            n, best = top + row, row * TRIALS + np.argmin(loss[row * TRIALS : (row + 1) * TRIALS])
            if losses[n, number] < 0 or loss[best] < losses[n, number]:  # below 0: not rounded yet
                losses[n, number], scales[n, number], zeros[n, number] = loss[best], scale[best], zero[best]
                for k in range(size):
                    codes[n, first + k] = tried[k, best]
                    errors[n, first + k] = (tried[k, best] - zero[best]) * scale[best] - targets[n, first + k]


with suppress(RuntimeError):  # no folder can be written, so each process compiles it anew
    round_block.enable_caching()


@numba.njit(fastmath=True)
def _feed_back(wanted: Array, feedback: Array, distances: Array, k: int) -> None:
    """Take the earlier weights four at a time, so that `wanted` is stored less often."""
    for j in range(0, k - 3, 4):
        a, b, c, d = feedback[k, j], feedback[k, j + 1], feedback[k, j + 2], feedback[k, j + 3]
        for lane in range(_LANES):
            pair = a * distances[j, lane] + b * distances[j + 1, lane]
            wanted[lane] -= pair + c * distances[j + 2, lane] + d * distances[j + 3, lane]
    for j in range(k & ~3, k):
        a = feedback[k, j]
        for lane in range(_LANES):
            wanted[lane] -= a * distances[j, lane]
