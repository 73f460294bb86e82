"""The `fields` of a learned mapping: runs of a weight's bits, whose addresses are given by loops or by a table."""

import math
from dataclasses import dataclass

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array
from faqonnx.chip.faultmap import MAX_BYTES

Loops = tuple[tuple[int, int], ...]  # each loop's count and its stride in bits, outermost first
_MOST_LOOPS = 8


@dataclass(frozen=True)
class FieldKeys:
    """One entry of `fields`. docs/mappings.md explains the keys."""

    width: int
    start: int
    low: int = 0
    inverted: int = 0
    filters: Loops = ()
    inputs: Loops = ()
    table: str | None = None

    def __post_init__(self) -> None:
        loops, limit = (*self.filters, *self.inputs), 8 * MAX_BYTES
        if not (self.low >= 0 and 0 < self.width <= 16 - self.low and 0 <= self.inverted < 1 << 16):
            raise InputError("a field's low, width or inverted lies outside a weight's 16 bits. Learn it again.")
        if not 0 <= self.start < limit or not all(0 < count < limit > abs(stride) for count, stride in loops):
            raise InputError("a field's start or loops lie outside any memory. Learn it again.")
        if self.table is not None and loops:
            raise InputError("a field has both loops and a table. Learn it again.")


def run_loops(loops: Loops, length: int) -> Array:
    """Return the offsets of the first `length` steps of a nest of loops. Its outermost loop may be cut short."""
    if math.prod(count for count, _ in loops) < length:
        raise InputError(f"A field's loops have fewer than the layer's {length} steps. Learn the mapping again.")
    step, offsets = np.arange(length), np.zeros(length, np.int64)
    for count, stride in reversed(loops):
        step, place = np.divmod(step, count)
        offsets += place * stride
    return offsets


def fit_loops(offsets: Array) -> Loops | None:
    """Return the nest of loops that runs through these offsets from 0, or None if no short one does."""
    loops: Loops = ()
    rest = offsets
    while len(rest) > 1 and len(loops) < _MOST_LOOPS:
        breaks = np.flatnonzero(np.diff(rest) != rest[1])
        count = int(breaks[0]) + 1 if len(breaks) else len(rest)
        loops, rest = ((count, int(rest[1])), *loops), rest[::count]
    return loops if len(rest) == 1 and np.array_equal(run_loops(loops, len(offsets)), offsets) else None
