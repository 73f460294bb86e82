"""What the rest of faqonnx may ask of a faulty memory, whatever kind of cell it is made of.

To add a kind of cell, write a class with the members of `Cells` in a new file of this folder, and choose it in
`Placement.cells`. `stuck_bits.py` is the example to follow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from faqonnx.base.weight import Array, NumberFormat

Projection = Callable[[Array], Array]  # takes real targets [filters, inputs], and returns codes that read back


@dataclass(frozen=True, eq=False)
class FaultPatterns:
    """Which of a layer's cells round alike. Weight k of filter n meets `numbers[filter_index[n], input_index[k]]`.

    A large layer meets the same cells many times, so `numbers` is often much smaller than the layer.
    """

    numbers: Array
    filter_index: Array
    input_index: Array


@dataclass(frozen=True, eq=False)
class RoundingCosts:
    """What it costs to put any code in any of a layer's cells. Reordering chooses the channels' places by it.

    `squared_errors` has a row for each fault pattern, and a column for each code (see `code_columns`). An entry is
    the squared distance from that code to the nearest one that the pattern can hold.
    """

    patterns: FaultPatterns
    squared_errors: Array


@dataclass(frozen=True, eq=False)
class RoundingTable:
    """The nearest code for any real target, as a lookup that compiled code can do.

    A target from `low + i/2` to `low + (i+1)/2` gets `entries[starts[n, k] + i]`. Healthy cells have the start 0.
    """

    entries: Array
    starts: Array  # int32 [filters, inputs]


def code_columns(codes: Array, count: int) -> Array:
    """Return each code's column among `count` columns of costs. `count` is a power of two, and the low bits decide."""
    columns = codes.astype(np.min_scalar_type(count - 1), order="C")
    columns &= count - 1
    return columns


class Cells(Protocol):
    """The memory cells that hold one layer's weights. Arrays of codes have the shape [filters, inputs]."""

    @property
    def format(self) -> NumberFormat:
        """The codes that the hardware can store, and the bits that stand for them."""

    @property
    def faulty(self) -> int:
        """The number of weights that lie in a faulty cell."""

    def read_back(self, codes: Array) -> Array:
        """Return the codes that the chip computes with when these are written."""

    def fixed_bits(self, filters: Array, inputs: Array) -> Array:
        """Return a mask for each weight `[filters[i], inputs[i]]` of the bits that a transient fault cannot flip."""

    def require_usable(self) -> None:
        """Raise UnusableCellError if some weight's cells can hold no code of the format's range."""

    def nearest(self, codes: Array) -> Array:
        """Move each code to the nearest one that reads back unchanged, and to the lower one on a tie."""

    def projection(self, filters: slice | Array) -> Projection:
        """Return a function that does what `nearest` does, for real targets of these filters.

        The solver calls the function many times, so any preparation belongs here. Call `require_usable` first.
        """

    def rounding_table(self, filters: slice | Array, inputs: slice | Array) -> RoundingTable:
        """Return the table for these weights. Check `why_no_costs` and call `require_usable` first."""

    @property
    def why_no_costs(self) -> str | None:
        """The reason why `rounding_costs` and `rounding_table` are not available, as a clause about the layer, or None if it is."""

    def rounding_costs(self) -> RoundingCosts:
        """Return the error that `nearest` would leave, for every code in every cell. Check `why_no_costs` first."""
