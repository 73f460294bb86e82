"""Cells of one bit each, some of which always read 0 or always read 1. This is the FAQ paper's fault model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from faqonnx.base.weight import Array, blocks
from faqonnx.chip.cells.nearest import NO_CODE, TABLE_BITS, lookup_table, nearest
from faqonnx.chip.cells.protocol import Cells, Projection, RoundingCosts, RoundingTable


@dataclass(frozen=True, eq=False, kw_only=True)
class StuckBits(Cells):
    """The stuck bits that one layer's weights meet. `Cells` in protocol.py describes the public members.

    The masks have the shape of the tile. Bit b of a mask stands for bit b of the stored weight.
    """

    stuck0: Array
    stuck1: Array

    @cached_property
    def faulty(self) -> int:
        return self.tile.count((self.stuck0 | self.stuck1) > 0)

    def read_back(self, codes: Array) -> Array:
        """Store the codes as bits, force the stuck ones, and decode the result."""

        def read(codes: Array, stuck0: Array, stuck1: Array) -> Array:
            stored = self.format.encode(codes)
            return self.format.decode(stored ^ (stored & stuck0 | ~stored & stuck1))

        return self._each_block(read, codes, self.stuck0, self.stuck1)

    def fixed_bits(self, filters: Array, inputs: Array) -> Array:
        cell = self.tile.filter_index[filters], self.tile.input_index[inputs]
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
        """Weights that are too wide for the lookup table are rounded by the rule on bits."""
        if self.format.bits <= TABLE_BITS:
            return super().projection(filters)
        stuck0, stuck1 = (self.tile.expand(mask, filters) for mask in (self.stuck0, self.stuck1))
        return lambda targets: nearest(targets, stuck0, stuck1, self.format).astype(self.format.dtype)

    def rounding_table(self, filters: slice | Array, inputs: slice | Array) -> RoundingTable:
        starts = self.tile.expand(self._half_step_rows, filters, inputs)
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
        return RoundingCosts(self.tile, patterns.astype(np.uint16), errors**2)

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

    @cached_property
    def _half_step_rows(self) -> Array:
        return lookup_table(self.format, 2).row_starts(self.stuck0, self.stuck1)

    def _each_block(self, function: Callable[..., Array], codes: Array, *tiles: Array) -> Array:
        """Apply `function(codes, *tiles)` a block at a time, in the order in which the codes lie in memory."""
        result = np.empty_like(codes, np.promote_types(codes.dtype, self.format.dtype))
        source, target, rows, columns = codes, result, self.tile.filter_index, self.tile.input_index
        if not result.flags.c_contiguous:
            source, target, rows, columns, tiles = codes.T, result.T, columns, rows, tuple(tile.T for tile in tiles)
        # Widening a tile is the slow gather: do it once, for a strip that stays small.
        for strip in blocks(len(columns), len(tiles[0]), 1 << 22):
            wide = [tile.take(columns[strip], 1) for tile in tiles]
            for block in blocks(len(rows), strip.stop - strip.start, 1 << 18):
                target[block, strip] = function(source[block, strip], *(tile.take(rows[block], 0) for tile in wide))
        return result
