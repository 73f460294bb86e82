"""A placement that gives the addresses of a layer's bits: from a table that the user made, or from a learned mapping."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from pathlib import Path

import numpy as np

from faqonnx.base.arrays import StoredArray, open_npz
from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array, NumberFormat, Weight
from faqonnx.chip.cells.protocol import ALL
from faqonnx.chip.mapping.fields import FieldKeys, run_loops
from faqonnx.chip.mapping.layout import Layout
from faqonnx.chip.mapping.placement import Fragment, Placement


@dataclass(frozen=True, eq=False)
class BitField:
    """`width` neighbouring bits of each weight, from its bit `low` up, that are also neighbours in the buffer.

    The sum of `parts`, which broadcast to [filters, inputs], is the bit address of the lowest: bit b of byte a has the
    address 8a + b. A weight that lies in one piece, packed or not, is one field. Each bit plane is one, and each copy.
    """

    low: int
    width: int
    parts: tuple[Array, ...]
    inverted: int = 0  # the bits of the weight that are stored the other way round

    def addresses(self, filters: slice | Array, inputs: Array) -> Array:
        rows = [part[filters] if len(part) > 1 else part for part in self.parts]
        return reduce(np.add, [row.take(inputs, 1) if row.shape[1] > 1 else row for row in rows])

    @cached_property
    def span(self) -> tuple[int, int]:
        """The first and the last byte that the field touches."""
        first, last = (sum(int(extreme(part)) for part in self.parts) for extreme in (np.min, np.max))
        return first >> 3, last + self.width - 1 >> 3

    @cached_property
    def most_bytes(self) -> int:
        """An upper bound on the number of bytes that the field touches for any weight."""
        offset = min(sum(int(np.bitwise_or.reduce(part, axis=None)) & 7 for part in self.parts), 7)
        return -(-(offset + self.width) // 8)


@dataclass(frozen=True, eq=False, kw_only=True)
class TablePlacement(Placement):
    """A layer whose bits lie where `fields` say. They cover each bit of the format, and the first holds bit 0."""

    fields: tuple[BitField, ...]

    @classmethod
    def from_addresses(
        cls, addresses: Array, weight: Weight, format: NumberFormat, buffer: tuple[int, int]
    ) -> "TablePlacement":
        """Give each weight whole bytes of its own, from these byte addresses [copies, filters, inputs]."""
        last = buffer[0] * buffer[1] - format.dtype.itemsize
        if addresses.min() < 0 or addresses.max() > last:
            raise InputError(f"Layer {weight.name} has an address outside 0 to {last}. Check the fault map's size.")
        in_bits = np.left_shift(addresses, 3, dtype=np.uint32, casting="unsafe")  # the largest buffer has 2^31 bits
        fields = tuple(BitField(low=0, width=format.bits, parts=(copy,)) for copy in in_bits)
        return cls(weight=weight, format=format, memory=buffer, start=int(addresses.min()), fields=fields)

    @classmethod
    def from_fields(
        cls, layout: Layout, tables: dict[str, StoredArray], weight: Weight, buffer: tuple[int, int]
    ) -> "TablePlacement":
        """Read a mapping's `fields`, whose addresses count bits from `base`."""
        format = layout.number_format(weight)
        fields = [
            BitField(keys.low, keys.width, _parts(keys, 8 * layout.base, tables, weight), keys.inverted)
            for keys in sorted(layout.fields, key=lambda keys: keys.low)
        ]
        if {bit for field in fields for bit in range(field.low, field.low + field.width)} != set(range(format.bits)):
            raise InputError(f"Layer {weight.name}: the fields are not those of {format.bits} bits. Learn them again.")
        first, last = min(field.span[0] for field in fields), max(field.span[1] for field in fields)
        if first < 0 or last >= buffer[0] * buffer[1]:
            raise InputError(
                f"Layer {weight.name} lies in bytes {first:,} to {last:,}, but the fault map covers only"
                f" {buffer[0] * buffer[1]:,}. Give the map of the whole memory that the image is loaded into."
            )
        return cls(weight=weight, format=format, memory=buffer, start=first, fields=tuple(fields))

    def fragments(self, filters: slice | Array = ALL, inputs: slice | Array = ALL) -> Iterator[Fragment]:
        columns = np.arange(self.weight.inputs)[inputs]
        for field in self.fields:
            bit = field.addresses(filters, columns)
            if len(bit) == 1:  # a layer of one filter, which may be asked for several times
                bit = np.broadcast_to(bit, (len(np.arange(self.weight.filters)[filters]), len(columns)))
            first, offset = (bit >> 3).astype(np.int64, copy=False), (bit & 7).astype(np.int32)
            part = partial(Fragment, mask=(1 << field.width) - 1 << field.low, inverted=field.inverted)
            yield part(address=first, shift=offset - field.low)
            for byte in range(1, field.most_bytes):
                # A weight that touches fewer bytes repeats its last one, and so stays within the buffer.
                step = np.minimum(byte, offset + field.width - 1 >> 3)
                yield part(address=first + step, shift=offset - 8 * step - field.low)


def _parts(keys: FieldKeys, base: int, tables: dict[str, StoredArray], weight: Weight) -> tuple[Array, ...]:
    """Return arrays whose sum is the field's bit addresses. A table holds the steps from each weight to the next."""
    if keys.table is None:
        by_filter = base + keys.start + run_loops(keys.filters, weight.filters)
        return by_filter[:, None], run_loops(keys.inputs, weight.inputs)[None]
    steps = tables.get(keys.table)
    if steps is None or steps.shape != (weight.filters, weight.inputs) or steps.dtype != np.int32:
        raise InputError(f"Layer {weight.name}: the mapping's tables lack its addresses. Learn the mapping again.")
    return np.full((1, 1), base + keys.start), np.cumsum(steps.read(), dtype=np.int32).reshape(steps.shape)


def read_addresses(path: Path, weight: Weight) -> Array:
    """Return a layer's byte addresses as [copies, filters, inputs], from the file of a mapping's `addresses`."""
    arrays = open_npz(path)
    array = arrays.get(weight.name) or arrays.get(weight.tensor)
    if array is None:
        raise InputError(f"{path} has no addresses for layer {weight.name}. Add an array of that name.")
    shape = weight.filters, weight.inputs
    fits = array.shape[-2:] == shape or array.shape == (weight.filters, weight.channels, *weight.kernel)
    if array.dtype.kind not in "iu" or not fits or not 0 < array.size <= 64 * weight.size:
        raise InputError(
            f"{path}: the addresses of {weight.name} are {array.dtype} {list(array.shape)}. Give integers"
            f" [filters, inputs] = {list(shape)}, with up to 64 copies on an axis before those."
        )
    return array.read().reshape(-1, *shape)
