"""A placement that is computed from a layout's nest of loops."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array, Weight
from faqonnx.chip.cells.protocol import ALL, Tile
from faqonnx.chip.mapping.layout import Layout
from faqonnx.chip.mapping.placement import Extent, Fragment, Placement


@dataclass(frozen=True, eq=False, kw_only=True)
class LoopPlacement(Placement):
    """A layer whose weights lie in the order of the layout's loops, from `start` bytes into the layout's banks."""

    layout: Layout
    extent: Extent

    @classmethod
    def of(cls, weight: Weight, layout: Layout, memory: tuple[int, int], *, free_from: int) -> "LoopPlacement":
        """Place a layer. `free_from` is the offset at which the layer before it in the same banks ended."""
        buffer = layout.usable(memory)
        length = -(-layout.slots(weight, buffer)[2] * layout.slot_bits(weight) // 8)
        capacity = layout.capacity(buffer)
        if layout.placement == "end":
            start = (-length - layout.base - max(layout.copies)) % capacity // layout.align * layout.align
        else:
            start = free_from if layout.placement == "follow" else layout.base
            start += -start % layout.align
        needed = start + length + max(layout.copies)
        if needed > capacity and not layout.wrap:
            raise InputError(
                f"The model does not fit: layer {weight.name} ends at byte {needed} of {capacity}. Check the fault"
                " map's size, or set wrap = true in the mapping if the buffer is refilled as the model runs."
            )
        format, extent = layout.number_format(weight), Extent(layout.banks, start, start + length)
        return cls(weight=weight, format=format, memory=memory, start=start, extent=extent, layout=layout)

    @property
    def buffer(self) -> tuple[int, int]:
        """The rows and columns that the loops run through."""
        return self.layout.usable(self.memory)

    def fragments(self, filters: slice | Array = ALL, inputs: slice | Array = ALL) -> Iterator[Fragment]:
        layout, bits = self.layout, self.format.bits
        offsets = self.bit_offsets(filters, inputs)
        shift = (offsets & 7).astype(np.int32)
        if layout.pack == "high_first":
            shift = 8 - bits - shift
        straddles = layout.pack != "none" and 8 % bits and bits % 8
        for copy in layout.copies:
            for byte in range(-(-bits // 8) + bool(straddles)):
                address = layout.physical((offsets >> 3) + (self.start + copy + byte), self.buffer)
                yield Fragment(address=address, shift=shift - 8 * byte, mask=(1 << bits) - 1)

    def bit_offsets(self, filters: slice | Array, inputs: slice | Array) -> Array:
        """Return each of these weights' offset from `start`, up to whole wrap-arounds."""
        by_filter, by_input = self._bit_offsets
        return np.asarray(by_filter[filters] @ by_input[:, inputs])

    def tile(self) -> Tile:
        by_filter, by_input = self._bit_offsets
        return Tile(number_rows(by_filter), number_rows(by_input.T))

    def fills(self) -> Array:
        """The buffer is refilled at each wrap-around, and for each pass of a layer that runs in several."""
        by_filter, by_input, _ = self.layout.slots(self.weight, self.buffer)
        offsets = self.start + by_filter @ by_input * self.layout.slot_bits(self.weight) // 8
        wraps = offsets // self.layout.capacity(self.buffer)
        return np.asarray(wraps + self.layout.lowered(self.weight).passes * (wraps.max() + 1))

    @cached_property
    def _bit_offsets(self) -> tuple[Array, Array]:
        """Two matrices whose product is each weight's offset from `start` in bits, up to whole wrap-arounds."""
        by_filter, by_input, _ = self.layout.slots(self.weight, self.buffer)
        # Move every constant factor to the side that varies, so that positions that wrap onto each other look alike.
        flat_filter, flat_input = np.ptp(by_filter, axis=0) == 0, np.ptp(by_input, axis=1) == 0
        only_input, mixed = flat_filter & ~flat_input, ~flat_filter & ~flat_input
        bits, turn = self.layout.slot_bits(self.weight), 8 * self.layout.capacity(self.buffer)
        filter_part = by_filter[:, flat_input] @ by_input[flat_input, 0] * bits % turn
        input_part = by_filter[0, only_input] @ by_input[only_input] * bits % turn
        return (
            np.column_stack([filter_part, np.ones_like(filter_part), by_filter[:, mixed] * bits % turn]),
            np.vstack([np.ones_like(input_part), input_part, by_input[mixed] % turn]),
        )


def number_rows(rows: Array) -> Array:
    """Number the distinct rows from 0 up, and return each row's number."""
    index = np.zeros(len(rows), np.int64)
    for column in rows.T:
        if np.ptp(column):
            index = np.unique(index * (int(column.max()) + 1) + column, return_inverse=True)[1]
    return index
