"""The nearest code that stuck bits allow: a rule on bits, and the FAQ paper's lookup table built from it."""

from functools import cache

import numpy as np

from faqonnx.base.weight import Array, NumberFormat

NO_CODE = 1 << 20  # farther from any code than every other code
TABLE_BITS = 8  # 3^16 x 2^16 entries would not fit anywhere
_TERNARY = np.array([int(f"{mask:b}", 3) for mask in range(1 << TABLE_BITS)], np.int32)


def nearest(targets: Array, stuck0: Array, stuck1: Array, format: NumberFormat) -> Array:
    """Return the code nearest to each real target that agrees with the stuck bits, and the lower one on a tie.

    Where no code of the format or of its fallback agrees with them, the result is about as far from zero as NO_CODE.
    """
    targets = np.clip(targets, np.float32(format.low), np.float32(format.high))
    stuck0, stuck1 = stuck0.astype(np.int32), stuck1.astype(np.int32)
    below = _neighbour(np.floor(targets).astype(np.int32), stuck0, stuck1, format, upwards=False)
    above = _neighbour(np.ceil(targets).astype(np.int32), stuck0, stuck1, format, upwards=True)
    below, above = np.where(below < format.low, -NO_CODE, below), np.where(above > format.high, NO_CODE, above)
    found = np.where(targets - below <= above - targets, below, above)
    if format.fallback and (lost := np.abs(found) > NO_CODE // 2).any():
        targets, stuck0, stuck1 = (each[lost] for each in np.broadcast_arrays(targets, stuck0, stuck1))
        found[lost] = nearest(targets, stuck0, stuck1, format.fallback)
    return found


class LookupTable:
    """The answers of `nearest` for one format, with a row for each pattern of stuck bits.

    A row is filled when a cell first needs it. With `steps` = 1, a code's own byte is its column. With `steps` = 2,
    column i stands for the real targets between low + i/2 and low + (i+1)/2. That serves every real target, since the
    answer changes only at half steps.
    """

    def __init__(self, format: NumberFormat, steps: int) -> None:
        self.format = format
        columns = np.arange(steps << TABLE_BITS)
        self._targets = columns.astype(format.dtype) if steps == 1 else format.low + (columns + 0.5) / steps
        self._rows = np.zeros((3**format.bits, len(columns)), format.dtype)
        self._filled = np.zeros(len(self._rows), bool)
        self.entries = self._rows.reshape(-1)

    def row_starts(self, stuck0: Array, stuck1: Array) -> Array:
        """Return where each cell's row starts in `entries`, and fill the rows that are still empty."""
        patterns: Array = _TERNARY.take(stuck0) + 2 * _TERNARY.take(stuck1)
        missing = ~self._filled.take(patterns)
        new, first = np.unique(patterns[missing], return_index=True)
        masks = stuck0[missing][first, None], stuck1[missing][first, None]
        self._rows[new] = nearest(self._targets.astype(np.float32), *masks, self.format)
        self._filled[new] = True
        return patterns * len(self._targets)


@cache
def lookup_table(format: NumberFormat, steps: int) -> LookupTable:
    """Return the one table that all layers of this format share."""
    return LookupTable(format, steps)


def _neighbour(codes: Array, stuck0: Array, stuck1: Array, format: NumberFormat, upwards: bool) -> Array:
    """Return the first code that agrees with the stuck bits, going up or down from each code and including it."""
    sign, distance = format.sign_bit, codes - format.middle
    if format.encoding == "sign_magnitude":
        masks = stuck0 & sign - 1, stuck1 & sign - 1
        direction = 1 if upwards else -1
        distance = distance * direction
        can_be_ahead, can_be_behind = ((mask & sign) == 0 for mask in (stuck1, stuck0)[::direction])
        ahead = np.where(can_be_ahead, _at_least(np.maximum(distance, 0), *masks, sign - 1), NO_CODE)
        behind = _at_most(np.maximum(-distance, 0), *masks, sign - 1)
        found = np.where(can_be_behind & (distance <= 0) & (behind >= 0), -behind, ahead)
        return np.asarray(found * direction + format.middle)
    if format.inverts_sign_bit:
        swapped = (stuck0 ^ stuck1) & sign
        stuck0, stuck1 = stuck0 ^ swapped, stuck1 ^ swapped
    return np.asarray(
        (_at_least if upwards else _at_most)(distance + sign, stuck0, stuck1, 2 * sign - 1) - sign + format.middle
    )


def _at_least(number: Array, stuck0: Array, stuck1: Array, ones: int) -> Array:
    """Return the smallest unsigned number from `number` up to `ones` that agrees with the stuck bits."""
    clashes: Array = number & stuck0 | ~number & stuck1
    for shift in (1, 2, 4, 8):
        clashes |= clashes >> shift  # the highest clash, and every bit below it
    stuck = stuck0 | stuck1
    # A bit that must fall to 0 is paid for by a carry into the free bits above it.
    carried = (number | clashes | stuck) + 1 & ~stuck | stuck1
    must_fall = (clashes ^ clashes >> 1) & stuck0
    return np.where(must_fall, np.where(carried > ones, NO_CODE, carried), number & ~clashes | stuck1)


def _at_most(number: Array, stuck0: Array, stuck1: Array, ones: int) -> Array:
    """Return the largest unsigned number from `number` down to 0 that agrees with the stuck bits."""
    return ones - _at_least(ones - number, stuck1, stuck0, ones)
