"""Where in the buffer the bits of one layer's weights lie.

`Placement` is the interface. Its kinds are tables (`tables.py`) and loops (`loops.py`), also through a crossbar or
through words with ECC. To add a kind, write a subclass in a new file of this folder, and choose it in `Mapping.place`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array, NumberFormat, Weight, blocks
from faqonnx.chip.cells.protocol import ALL, Cells, Tile
from faqonnx.chip.cells.stuck_bits import StuckBits
from faqonnx.chip.faultmap import FaultMap


@dataclass(frozen=True, eq=False)
class Fragment:
    """The part of each weight that lies in one byte of the buffer. The arrays have the shape [filters, inputs].

    Bit b of a weight is bit `b + shift` of the byte at `address`, if b is set in `mask` and that sum is from 0 to 7.
    """

    address: Array  # counts bytes through the fault map, row after row
    shift: Array  # from -16 to 7
    mask: int
    inverted: int = 0  # the bits of the weight that are stored the other way round

    def stuck_bits(self, faultmap: FaultMap) -> tuple[Array, Array]:
        """Return the bits of this part of each weight that always read 0, and those that always read 1."""
        stuck0, stuck1 = (
            mask.take(self.address).astype("i4") << 16 >> 16 + self.shift & self.mask
            for mask in (faultmap.stuck0, faultmap.stuck1)
        )
        if not self.inverted:
            return stuck0, stuck1
        swapped = (stuck0 ^ stuck1) & self.inverted
        return stuck0 ^ swapped, stuck1 ^ swapped

    def to_byte(self, stored: Array) -> Array:
        """Cut this part out of each weight's stored bits, and return it at its place within the byte."""
        bits: Array = (stored.astype("i8") & self.mask) << 16 + self.shift >> 16
        return bits.astype("u1")


class StoredBytes(NamedTuple):
    """What a layer puts into the memory, as [bytes of a weight, filters, inputs]. A mask has the bits that it uses."""

    addresses: Array
    values: Array
    masks: Array


@dataclass(frozen=True, order=True)
class Extent:
    """A range of byte offsets into some banks of the buffer, counted before any wrap-around."""

    banks: tuple[tuple[int, int], ...]
    start: int
    stop: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Placement(ABC):
    """Where one layer's weights lie in the memory, and in what format."""

    weight: Weight
    format: NumberFormat  # as the hardware stores the weights, which may differ from the tensor's own
    memory: tuple[int, int]  # the rows and columns of the fault map
    start: int  # the byte offset at which the layer begins, before any wrap-around
    extent: Extent | None = None  # what the layer has to itself while it runs, unless its weights may be scattered

    # Only plain bytes are those of a compiler's image. What the other memories hold depends on their faults.
    holds: ClassVar[Literal["bytes", "levels", "ECC words"]] = "bytes"

    @abstractmethod
    def fragments(self, filters: slice | Array = ALL, inputs: slice | Array = ALL) -> Iterator[Fragment]:
        """Yield the fragments that make up every copy of these weights. The first holds the first copy's bit 0."""

    def tile(self) -> Tile:
        """Return which of the layer's weights lie in the same cells."""
        return Tile.whole(self.weight.filters, self.weight.inputs)

    def fills(self) -> Array:
        """Return, as [filters, inputs], how many times the buffer has been refilled before it holds each weight."""
        return np.zeros((self.weight.filters, self.weight.inputs), int)

    def cells(self, faultmap: FaultMap) -> Cells:
        """Return the cells that the layer meets on this chip."""
        return self._stuck_bits(faultmap)

    def _stuck_bits(self, faultmap: FaultMap) -> StuckBits:
        """Collect the stuck bits that each weight meets, in all of its copies."""
        if faultmap.cell_bits:
            raise InputError(
                f"{faultmap.name} is the map of a crossbar, but the mapping puts layer {self.weight.name} into plain bits."
                " Give --mapping crossbar, or a mapping with `cell_bits`."
            )
        tile = self.tile()
        filters, inputs = tile.members()
        stuck0, stuck1 = np.zeros((2, len(filters), len(inputs)), f"u{self.format.dtype.itemsize}")
        for block in blocks(len(filters), len(inputs)):
            for fragment in self.fragments(filters[block], inputs):
                for found, bits in zip((stuck0, stuck1), fragment.stuck_bits(faultmap), strict=True):
                    found[block] |= bits.astype(found.dtype)
        return StuckBits(layer=self.weight.name, format=self.format, tile=tile, stuck0=stuck0, stuck1=stuck1)

    def widened(self) -> "Placement | None":
        """Return the same places for int16 codes, if the cells can hold more values than the weights' own format has."""
        return None

    def read_back(self, codes: Array, known: FaultMap, actual: FaultMap) -> Array:
        """Return what a chip with the `actual` faults computes with, if it is loaded as for the `known` ones."""
        return self.cells(actual).read_back(codes)

    def stored_bytes(self, codes: Array, faultmap: FaultMap | None, filters: slice = ALL) -> StoredBytes:
        """Lay out these filters of the layer's codes. In some memories that depends on the chip."""
        stored, fragments = self.format.encode(codes[filters]), list(self.fragments(filters))
        return StoredBytes(
            addresses=np.stack([fragment.address for fragment in fragments]),
            values=np.stack([fragment.to_byte(stored ^ np.uint16(fragment.inverted)) for fragment in fragments]),
            masks=np.stack([fragment.to_byte(np.array(-1)) for fragment in fragments]),
        )

    @property
    def own_bytes(self) -> int:
        """The bytes that one copy of the weights takes, without any padding."""
        return -(-self.weight.size * self.format.bits // 8)

    def require_fit(self, codes: Array) -> None:
        """Refuse codes that the hardware's word is too narrow for: that takes quantizing, not converting."""
        room = NumberFormat.full(self.format.bits, self.format.signed)
        if self.format.bits < self.weight.format.bits and not room.low <= codes.min() <= codes.max() <= room.high:
            raise InputError(
                f"Layer {self.weight.name} has weights from {codes.min()} to {codes.max()}, but the mapping stores"
                f" {room.bits} bits. Quantize the model to that width, or mend `bits` in the mapping."
            )


def take_turns(placements: Iterable[Placement]) -> bool:
    """Return whether two of these layers claim the same bytes, so that the buffer holds only one at a time."""
    extents = sorted(extent for placement in placements if (extent := placement.extent))
    return any(one.banks == other.banks and one.stop > other.start for one, other in pairwise(extents))
