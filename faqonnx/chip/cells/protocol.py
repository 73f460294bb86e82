"""What the rest of faqonnx may ask of a faulty memory, whatever kind of cell it is made of.

To add a kind of cell, subclass `Cells` in a new file of this folder, and return it from a placement's
`cells`. `stuck_bits.py` is the example to follow.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from faqonnx.base.errors import UnusableCellError
from faqonnx.base.weight import Array, NumberFormat

ALL = slice(None)
Projection = Callable[[Array], Array]  # takes real targets [filters, inputs], and returns codes that read back


@dataclass(frozen=True, eq=False)
class Tile:
    """A layer that is larger than the buffer meets the same cells again and again, so they are kept as a small matrix.

    Weight k of filter n meets the cells at `[filter_index[n], input_index[k]]` of that matrix.
    """

    filter_index: Array
    input_index: Array

    @classmethod
    def whole(cls, filters: int, inputs: int) -> "Tile":
        """Return the tile in which each weight has cells of its own. That is right for any layer."""
        return cls(np.arange(filters), np.arange(inputs))

    def members(self) -> list[Array]:
        """Return one filter for each row of the tile, and one input for each column."""
        return [np.unique(index, return_index=True)[1] for index in (self.filter_index, self.input_index)]

    def expand(self, values: Array, filters: slice | Array = ALL, inputs: slice | Array = ALL) -> Array:
        """Expand an array of the tile's shape to one entry for each of these weights."""
        return values.take(self.filter_index[filters], 0).take(self.input_index[inputs], 1)

    def count(self, mask: Array) -> int:
        """Return the number of the layer's weights that lie where the mask is true."""
        per_row = np.einsum("nk,k->n", mask, np.bincount(self.input_index, None, mask.shape[1]))
        return int(per_row @ np.bincount(self.filter_index, None, len(mask)))


@dataclass(frozen=True, eq=False)
class RoundingCosts:
    """What it costs to put any code in any of a layer's cells. Reordering chooses the channels' places by it.

    `squared_errors` has a row for each fault pattern, and a column for each code (see `code_columns`). An entry is
    the squared distance from that code to the nearest one that the pattern can hold.
    """

    tile: Tile
    numbers: Array  # of the fault pattern at each place of the tile
    squared_errors: Array


@dataclass(frozen=True, eq=False)
class RoundingTable:
    """The nearest code for any real target, as a lookup that compiled code can do.

    A target from `low + i/2` to `low + (i+1)/2` gets `entries[starts[n, k] + i]`. Healthy cells have the start 0.
    """

    entries: Array
    starts: Array  # int32 [filters, inputs]
    format: NumberFormat

    def project(self, targets: Array) -> Array:
        steps = targets - np.float32(self.format.low)
        steps += steps
        index = steps.clip(0, 2 * (self.format.high - self.format.low), out=steps).astype(np.int32)
        index += self.starts
        return self.entries.take(index, mode="wrap")


def code_columns(codes: Array, count: int) -> Array:
    """Return each code's column among `count` columns of costs. `count` is a power of two, and the low bits decide."""
    columns = codes.astype(np.min_scalar_type(count - 1), order="C")
    columns &= count - 1
    return columns


@dataclass(frozen=True, eq=False, kw_only=True)
class Cells(ABC):
    """The memory cells that hold one layer's weights. Arrays of codes have the shape [filters, inputs]."""

    layer: str
    format: NumberFormat  # the codes that the hardware can store, and the bits that stand for them
    tile: Tile
    unknown_rate: float = 0.0  # the chance that a cell is stuck although the fault map does not say so

    @property
    @abstractmethod
    def faulty(self) -> int:
        """The number of weights that lie in a faulty cell."""

    @abstractmethod
    def read_back(self, codes: Array) -> Array:
        """Return the codes that the chip computes with when these are written."""

    def misread(self, codes: Array) -> Array:
        """Return which of these codes the chip does not deliver as they were written."""
        return np.asarray(self.read_back(codes) != codes)

    def with_format(self, format: NumberFormat) -> Self:
        """Return the same cells, to round into a narrower range if they can. Its `fallback` is their present format."""
        return replace(self, format=format)

    def for_rounding(self, codes: Array) -> Self:
        """Return the cells to round these codes by. A memory with ECC decides here which stuck bits it will correct."""
        return self

    def match_check_bits(self, codes: Array) -> Array:
        """Change a layer that was rounded weight by weight until its check bits, if it has any, can be stored too."""
        return codes

    @property
    def noise_variance(self) -> float:
        """The mean squared error that misreading adds to a code. Half of the unknown stuck bits flip their bit."""
        return float(self.unknown_rate / 2 * (4**self.format.bits - 1) / 3)

    @abstractmethod
    def fixed_bits(self, filters: Array, inputs: Array) -> Array:
        """Return a mask for each weight `[filters[i], inputs[i]]` of the bits that a transient fault cannot flip."""

    @abstractmethod
    def require_usable(self) -> None:
        """Raise UnusableCellError if some weight's cells can hold no code of the format's range."""

    @abstractmethod
    def nearest(self, codes: Array) -> Array:
        """Move each code to the nearest one that reads back unchanged, and to the lower one on a tie."""

    def projection(self, filters: slice | Array) -> Projection:
        """Return a function that does what `nearest` does, for real targets of these filters.

        The solver calls the function many times, so any preparation belongs here. Call `require_usable` first.
        """
        return self.rounding_table(filters, ALL).project

    @abstractmethod
    def rounding_table(self, filters: slice | Array, inputs: slice | Array) -> RoundingTable:
        """Return the table for these weights. Check `no_table_reason` and call `require_usable` first."""

    @property
    def no_table_reason(self) -> str | None:
        """If `rounding_costs` and `rounding_table` are not available, a clause about the layer that says why."""
        return None

    @abstractmethod
    def rounding_costs(self) -> RoundingCosts:
        """Return the error that `nearest` would leave, for every code in every cell. Check `no_table_reason` first."""

    def _refuse(self, useless: Array, reason: str) -> None:
        """Raise UnusableCellError for the first weight that lies where the tile's cells are `useless`."""
        if useless.any():
            filter, input = (
                members[at] for members, at in zip(self.tile.members(), np.argwhere(useless)[0], strict=True)
            )
            raise UnusableCellError(
                f"Layer {self.layer}: the memory of weight {input} of filter {filter} can hold {reason}"
            )
