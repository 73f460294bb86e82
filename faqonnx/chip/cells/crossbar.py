"""Resistive cells of several levels, some of which are stuck at one. A weight is a sum of such cells.

So a stuck cell can often be made up for by its neighbours. A byte of the fault map is one cell, and its low bits are
that cell's level.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array, blocks
from faqonnx.chip.cells.protocol import Cells, RoundingCosts, RoundingTable

_NO_VALUE = 1 << 14  # farther from any sum than every other sum


@dataclass(frozen=True)
class Crossbar:
    """How cells add up to a weight. In each of its `rows` it has its positive slices, least first, then any negative ones."""

    cell_bits: int
    slices: int
    differential: bool
    rows: int

    @property
    def columns(self) -> int:
        return self.slices * (1 + self.differential)

    @property
    def significance(self) -> Array:
        """What one level of each of a weight's cells is worth, row after row."""
        positive = 1 << self.cell_bits * np.arange(self.slices)
        return np.tile(np.r_[positive, -positive][: self.columns], self.rows)

    @property
    def values(self) -> range:
        """The weights that healthy cells can hold. Without negative slices, the middle of their sums stands for 0."""
        most = self.rows * ((1 << self.cell_bits * self.slices) - 1)
        return range(-most, most + 1) if self.differential else range(-((most + 1) // 2), most // 2 + 1)

    def read(self, levels: Array, stuck0: Array, stuck1: Array) -> Array:
        """Return the weights that result when cells [..., cells] with these stuck bits are programmed to these levels."""
        held = (levels & ~stuck0 | stuck1) & (1 << self.cell_bits) - 1
        return np.asarray(held @ self.significance + (0 if self.differential else self.values.start))


@dataclass(frozen=True, eq=False, kw_only=True)
class CrossbarCells(Cells):
    """The cells that one layer meets. `patterns` has the number of the fault pattern at each place of the tile.

    A pattern is the stuck bits of all of a weight's cells, and pattern 0 is healthy. A weight's value is its code less the
    format's middle.
    """

    crossbar: Crossbar
    stuck0: Array  # [patterns, cells]
    stuck1: Array
    patterns: Array

    @property
    def faulty(self) -> int:
        return self.tile.count(self.patterns > 0)

    def levels(self, codes: Array, numbers: Array | None = None) -> Array:
        """Return the levels [..., cells] to program, for a layer's codes or for any codes in cells of these patterns.

        Each cell gets the lowest level that leaves the sum within reach, from the most significant down. A code that its
        cells cannot hold is programmed as on a healthy chip.
        """
        numbers = self.tile.expand(self.patterns) if numbers is None else numbers
        reach, places = self._sums[-1], codes.astype(np.int32) - self.format.middle - self.crossbar.values.start
        cases = numbers * reach.shape[1] + places
        cases = np.where(reach.take(cases), cases, places)
        occurs = np.zeros(reach.size, bool)  # many weights share a case, and each case is solved once
        occurs[cases] = True
        solved = self._solve(*np.divmod(np.flatnonzero(occurs), reach.shape[1]))
        return np.asarray(solved.take((occurs.cumsum(dtype=np.int32) - 1).take(cases), 0))

    def _solve(self, numbers: Array, rest: Array) -> Array:
        """Return the levels by which cells of these patterns reach these places among the crossbar's values."""
        sums, crossbar, levels = self._sums, self.crossbar, np.zeros((len(rest), len(self._order)), np.uint8)
        for before, cell in zip(sums[-2::-1], self._order[::-1], strict=True):
            worth = int(crossbar.significance[cell])
            for level in reversed(range(1 << crossbar.cell_bits)):
                left = rest - worth * level
                fits = self._allows(cell, level)[numbers] & (left >= 0) & (left < before.shape[1])
                levels[..., cell][fits & before[numbers, left.clip(0, before.shape[1] - 1)]] = level
            rest -= worth * levels[..., cell].astype(np.int32)
        return levels

    def read_back(self, codes: Array) -> Array:
        """The result may lie outside the format's range."""
        values, read = self.crossbar.values, codes.astype(np.int32)
        healthy = self.levels(np.array(values) + self.format.middle, np.zeros(len(values), int))
        for rows in blocks(len(codes), codes.shape[1], 1 << 18):
            numbers = self.tile.expand(self.patterns, rows)
            places = (read[rows] - self.format.middle - values.start).clip(0, len(values) - 1)
            lost = ~self._sums[-1][numbers, places]
            masks = self.stuck0[numbers[lost]], self.stuck1[numbers[lost]]
            read[rows][lost] = self.crossbar.read(healthy[places[lost]], *masks) + self.format.middle
        return read

    @property
    def noise_variance(self) -> float:
        """A cell gets stuck at its lowest or its highest level, and is taken to have held each level equally often."""
        squared_levels = np.square(np.arange(1 << self.crossbar.cell_bits)).mean()
        return float(self.unknown_rate * squared_levels * np.square(self.crossbar.significance).sum())

    def fixed_bits(self, filters: Array, inputs: Array) -> Array:
        raise InputError(
            "A crossbar holds levels, so its weights have no bits to flip. Inject into feature maps instead."
        )

    def require_usable(self) -> None:
        format = self.format.fallback or self.format
        self._refuse(
            (self._nearest_codes[:, 0] > format.high)[self.patterns],
            f"no value from {format.low} to {format.high}, and only weights behind a DequantizeLinear"
            " can be made wider. Export it as QDQ, or keep it in fault-free memory (--protect).",
        )

    def nearest(self, codes: Array) -> Array:
        self.require_usable()
        result = np.empty(codes.shape, self.format.dtype)
        for rows in blocks(len(codes), codes.shape[1], 1 << 18):
            result[rows] = self.projection(rows)(codes[rows] - np.float32(0.25))  # so that a tie goes down
        return result

    def rounding_table(self, filters: slice | Array, inputs: slice | Array) -> RoundingTable:
        starts = self.tile.expand(self.patterns, filters, inputs) * np.int32(self._nearest_codes.shape[1])
        return RoundingTable(self._entries, starts, self.format)

    def rounding_costs(self) -> RoundingCosts:
        self.require_usable()
        codes = np.arange(self.format.low, self.format.high + 1)
        errors = np.zeros((len(self.stuck0), 1 << (len(codes) - 1).bit_length()), np.float32)
        errors[:, codes % errors.shape[1]] = np.square(self._nearest_codes[:, ::2] - codes, dtype=np.float32)
        return RoundingCosts(self.tile, self.patterns, errors)

    @cached_property
    def _order(self) -> Array:
        """The cells from the least significant up, and of equal ones the positive first."""
        significance = self.crossbar.significance
        return np.lexsort((significance < 0, np.abs(significance)))

    def _allows(self, cell: int, level: int) -> Array:
        return np.asarray((level & self.stuck0[:, cell] | ~np.uint8(level) & self.stuck1[:, cell]) == 0)

    @cached_property
    def _sums(self) -> list[Array]:
        """For no cell, the first in `_order`, the first two and so on: which of the values each pattern can reach with them."""
        values = self.crossbar.values
        sums = [np.zeros((len(self.stuck0), len(values)), bool)]
        sums[0][:, -values.start * self.crossbar.differential] = True
        for cell in self._order:
            reached = np.zeros_like(sums[0])
            for level in range(1 << self.crossbar.cell_bits):  # no partial sum leaves the range, so none rolls round
                reached |= (
                    np.roll(sums[-1], self.crossbar.significance[cell] * level, 1) & self._allows(cell, level)[:, None]
                )
            sums.append(reached)
        return sums

    @cached_property
    def _nearest_codes(self) -> Array:
        """[patterns, half steps] as in a `RoundingTable`. A pattern that can hold no code has entries above them all."""
        format, steps = self.format, np.arange(self.format.high - self.format.low + 1, dtype=np.int16)
        first = format.low - format.middle - self.crossbar.values.start
        held = self._sums[-1][:, first : first + len(steps)]
        below = np.maximum.accumulate(np.where(held, steps, -_NO_VALUE), 1)
        above = np.minimum.accumulate(np.where(held, steps, _NO_VALUE)[:, ::-1], 1)[:, ::-1]
        above = np.c_[above[:, 1:], np.full(len(held), _NO_VALUE, np.int16)]  # strictly above
        halves = [
            np.where((4 * steps + quarters < 2 * (below + above.astype("i4"))) & (below >= 0), below, above)
            for quarters in (1, 3)
        ]
        codes = np.stack(halves, 2).reshape(len(held), -1).astype(np.int32) + format.low
        if format.fallback and (lost := ~held.any(1)).any():
            wider = self.with_format(format.fallback)._nearest_codes[lost]
            codes[lost] = wider[:, 2 * (format.low - format.fallback.low) :][:, : codes.shape[1]]
        return codes

    @cached_property
    def _entries(self) -> Array:
        return self._nearest_codes.astype(self.format.dtype).ravel()
