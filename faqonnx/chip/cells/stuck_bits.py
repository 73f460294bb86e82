"""Cells of one bit each, some of which always read 0 or always read 1. This is the FAQ paper's fault model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from faqonnx.base.weight import Array, blocks
from faqonnx.chip.cells.nearest import NO_CODE, TABLE_BITS, lookup_table, nearest
from faqonnx.chip.cells.protocol import (
    Cells,
    FaultPatterns,
    Projection,
    RoundingCosts,
    RoundingTable,
    count_weights,
    refuse_cells,
)
from faqonnx.chip.faultmap import FaultMap

if TYPE_CHECKING:
    from faqonnx.chip.mapping.placement import Placement


@dataclass(frozen=True, eq=False, kw_only=True)
class StuckBits(Cells):
    """The stuck bits that one layer's weights meet. `Cells` in protocol.py describes the public members.

    A large layer meets the same cells again and again, so the masks are kept as a small tile: weight k of filter n
    meets `stuck0[filter_index[n], input_index[k]]`. Bit b of a mask stands for bit b of the stored weight.
    """

    stuck0: Array
    stuck1: Array
    filter_index: Array
    input_index: Array

    @classmethod
    def gather(cls, placement: "Placement", faultmap: FaultMap) -> "StuckBits":
        """Collect the stuck bits that each weight meets, in all of its copies."""
        tile, format = placement.tile(), placement.format
        stuck0, stuck1 = np.zeros((2, len(tile.filters), len(tile.inputs)), f"u{format.dtype.itemsize}")
        for block in blocks(len(tile.filters), len(tile.inputs)):
            for fragment in placement.fragments(tile.filters[block], tile.inputs):
                for found, bits in zip((stuck0, stuck1), fragment.stuck_bits(faultmap), strict=True):
                    found[block] |= bits.astype(found.dtype)
        return cls(
            layer=placement.weight.name,
            format=format,
            stuck0=stuck0,
            stuck1=stuck1,
            filter_index=tile.filter_index,
            input_index=tile.input_index,
        )

    @property
    def faulty(self) -> int:
        return self._faulty

    @cached_property
    def _faulty(self) -> int:
        """The number of weights that meet a stuck bit."""
        return count_weights((self.stuck0 | self.stuck1) > 0, self.filter_index, self.input_index)

    def select(self, filters: slice | Array) -> "StuckBits":
        """Return the cells of these filters alone."""
        return replace(self, filter_index=self.filter_index[filters])

    def per_weight(self, tile: Array) -> Array:
        """Expand an array of the tile's shape to one entry for each weight."""
        return tile.take(self.filter_index, 0).take(self.input_index, 1)

    def read_back(self, codes: Array) -> Array:
        """Store the codes as bits, force the stuck ones, and decode the result."""

        def read(codes: Array, stuck0: Array, stuck1: Array) -> Array:
            stored = self.format.encode(codes)
            return self.format.decode(stored ^ (stored & stuck0 | ~stored & stuck1))

        return self._each_block(read, codes, self.stuck0, self.stuck1)

    def fixed_bits(self, filters: Array, inputs: Array) -> Array:
        cell = self.filter_index[filters], self.input_index[inputs]
        return np.asarray(self.stuck0[cell] | self.stuck1[cell], np.int64)

    def nearest(self, codes: Array) -> Array:
        """Apply the FAQ paper's method: by its lookup table up to 8 bits, and by the rule on bits above that."""
        self.require_usable()
        if self.format.bits > TABLE_BITS:
            return self._each_block(partial(nearest, format=self.format), codes, self.stuck0, self.stuck1)
        lookup = lookup_table(self.format, 1)
        return self._each_block(
            lambda codes, starts: lookup.entries.take(starts + codes.astype(np.uint8), mode="wrap"),
            codes,
            lookup.row_starts(self.stuck0, self.stuck1),
        )

    def projection(self, filters: slice | Array) -> Projection:
        """Find these filters' rows of the lookup table once, so that each call is a single lookup."""
        format, cells = self.format, self.select(filters)
        if format.bits > TABLE_BITS:
            stuck0, stuck1 = cells.per_weight(self.stuck0), cells.per_weight(self.stuck1)
            return lambda targets: nearest(targets, stuck0, stuck1, format).astype(format.dtype)
        return self.rounding_table(filters, slice(None)).project

    def rounding_table(self, filters: slice | Array, inputs: slice | Array) -> RoundingTable:
        starts = self._half_step_rows.take(self.filter_index[filters], 0).take(self.input_index[inputs], 1)
        return RoundingTable(lookup_table(self.format, 2).entries, starts, self.format)

    @property
    def no_table_reason(self) -> str | None:
        if self.format.bits <= TABLE_BITS:
            return None
        return f"its weights have {self.format.bits} bits, and reordering weighs the faults of up to {TABLE_BITS}"

    def rounding_costs(self) -> RoundingCosts:
        assert self.no_table_reason is None
        self.require_usable()
        lookup = lookup_table(self.format, 1)
        starts, patterns = np.unique(lookup.row_starts(self.stuck0, self.stuck1), return_inverse=True)
        byte = np.arange(1 << TABLE_BITS)
        errors = lookup.entries[starts[:, None] + byte].astype(np.float32) - byte.astype(self.format.dtype)
        numbers = patterns.astype(np.uint16)
        return RoundingCosts(
            patterns=FaultPatterns(numbers=numbers, filter_index=self.filter_index, input_index=self.input_index),
            squared_errors=errors**2,
        )

    def require_usable(self) -> None:
        """Refuse a weight whose copies are stuck against each other, or whose stuck bits leave the allowed range."""
        format = self.format.fallback or self.format
        self._refuse(
            (self.stuck0 & self.stuck1) > 0,
            "no value, since a bit is stuck at 0 in one of its copies and at 1 in another. Keep this layer in fault-free"
            " memory (--protect), or store it once.",
        )
        if excluded := (1 << format.bits) - (format.high - format.low + 1):
            # Cells with more codes than the range leaves out have one within it.
            useless = np.bitwise_count(self.stuck0 | self.stuck1) > format.bits - excluded.bit_length()
            best = nearest(np.zeros(1, np.float32), self.stuck0[useless], self.stuck1[useless], format)
            useless[useless.copy()] = np.abs(best) > NO_CODE // 2
            self._refuse(
                useless,
                f"no value from {format.low} to {format.high}. Keep this layer in fault-free memory (--protect), or"
                " allow the format's whole range.",
            )

    def _refuse(self, useless: Array, reason: str) -> None:
        refuse_cells(self.layer, useless, self.filter_index, self.input_index, f"can hold {reason}")

    @cached_property
    def _half_step_rows(self) -> Array:
        return lookup_table(self.format, 2).row_starts(self.stuck0, self.stuck1)

    def _each_block(self, function: Callable[..., Array], codes: Array, *tiles: Array) -> Array:
        """Apply `function(codes, *tiles)` a block at a time, in the order in which the codes lie in memory."""
        result = np.empty_like(codes, np.promote_types(codes.dtype, self.format.dtype))
        source, target, rows, columns = codes, result, self.filter_index, self.input_index
        if not result.flags.c_contiguous:
            source, target, rows, columns, tiles = codes.T, result.T, columns, rows, tuple(tile.T for tile in tiles)
        # Widening a tile is the slow gather: do it once, for a strip that stays small.
        for strip in blocks(len(columns), len(tiles[0]), 1 << 22):
            wide = [tile.take(columns[strip], 1) for tile in tiles]
            for block in blocks(len(rows), strip.stop - strip.start, 1 << 18):
                target[block, strip] = function(source[block, strip], *(tile.take(rows[block], 0) for tile in wide))
        return result
