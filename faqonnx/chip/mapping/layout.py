"""How one layer's weights are laid out in the buffer."""

import itertools
import math
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, get_args

import numpy as np

from faqonnx.base.errors import InputError
from faqonnx.base.weight import Array, Encoding, NumberFormat, Weight
from faqonnx.chip.cells.crossbar import Crossbar
from faqonnx.chip.cells.secded import Secded
from faqonnx.chip.mapping.fields import FieldKeys
from faqonnx.chip.mapping.lowering import Lowered, as_convolution, as_written, split_by_stride

Axis = Literal["group", "filter", "input", "channel", "kernel", "y", "x"]
_FILTER_AXES = ("group", "filter")
_INPUT_SPLITS = ({"input"}, {"channel", "kernel"}, {"channel", "y", "x"})
_LOOP = re.compile(rf"({'|'.join(get_args(Axis))})(?::([1-9]\d{{0,8}}|rows|columns))?")
_MOST_SUM = 1 << 12  # of a crossbar's weight, since each pattern of faults has a table that long
MAX_LOOPS = 16
MAX_SPAN = 1 << 56  # slots, so that bit addresses stay within int64


@dataclass(frozen=True)
class Layout:
    """The keys of a mapping file, as they apply to one layer. docs/mappings.md explains each.

    A slot is the room for one weight. The loops in `order` number the slots, padding included.
    """

    order: tuple[str, ...] = ("filter", "input")
    padded: tuple[Axis, ...] = ()
    inputs: Literal["channels_first", "channels_last"] = "channels_first"
    placement: Literal["restart", "follow", "end"] = "restart"
    groups: Literal["together", "restart"] = "together"
    flattened: Literal["vector", "convolution"] = "vector"
    transposed: Literal["whole", "split"] = "whole"
    base: int = 0
    align: int = 1
    wrap: bool = True
    banks: tuple[tuple[int, int], ...] = ()
    interleave: int = 0
    lanes: tuple[int, ...] = (0,)
    copies: tuple[int, ...] = (0,)
    pack: Literal["none", "low_first", "high_first"] = "none"
    code: Encoding = "native"
    bits: int | None = None
    symmetric: bool = False
    protected: bool = False
    addresses: str | None = None
    fields: tuple[FieldKeys, ...] = ()
    floats: tuple[int, int] | None = None
    cell_bits: int = 0
    slices: int = 1
    differential: bool = False
    weight_rows: int = 1
    secded_bytes: int = 0
    parity: tuple[int, ...] = ()
    inverted_checks: int = 0
    padding: Literal["zeros", "as_stuck"] = "zeros"

    def __post_init__(self) -> None:
        _check_order(self.order, self.padded)
        ranges = sorted(self.banks)
        for key, valid, wanted in (
            ("base", 0 <= self.base < 1 << 40, "a byte offset from 0 up"),
            ("groups", self.groups == "together" or "group" not in self.order, "together, or an order without group"),
            ("transposed", self.transposed == "whole" or self.placement == "restart", "whole, or placement restart"),
            ("addresses", self.addresses != "", "the name of an .npz file"),
            ("floats", not self.floats or 0 <= self.floats[0] < self.floats[1], "[first byte, byte after the last]"),
            ("align", 1 <= self.align < 1 << 40, "a number of bytes from 1 up"),
            ("bits", self.bits is None or 2 <= self.bits <= 16, "a width from 2 to 16"),
            ("lanes", self.lanes and sorted(self.lanes) == list(range(len(self.lanes))), "each of 0, 1, ... once"),
            ("copies", 0 < len(self.copies) <= 64 and all(0 <= at < 1 << 40 for at in self.copies), "1 to 64 offsets"),
            ("banks", all(0 <= start < stop for start, stop in ranges), "pairs [first row, row after the last]"),
            ("banks", all(a[1] <= b[0] for a, b in itertools.pairwise(ranges)), "rows that do not overlap"),
            (
                "interleave",
                self.interleave == 0 or (self.interleave > 0 and len({stop - start for start, stop in ranges}) == 1),
                "a number of bytes, with banks of one size",
            ),
        ):
            if not valid:
                raise InputError(f"{key} = {getattr(self, key)} is not valid. Give {wanted}.")
        self._check_memory()

    def sets(self, key: str) -> bool:
        """Return whether this key has another value than its default."""
        return bool(getattr(self, key) != getattr(Layout, key))

    @property
    def crossbar(self) -> Crossbar | None:
        return Crossbar(self.cell_bits, self.slices, self.differential, self.weight_rows) if self.cell_bits else None

    @property
    def secded(self) -> Secded | None:
        return _secded(self.secded_bytes, self.parity) if self.secded_bytes else None

    def usable(self, memory: tuple[int, int]) -> tuple[int, int]:
        """Return the buffer that the loops run through: a weight's rows count as one, and check bytes do not count."""
        (rows, columns), code = memory, self.secded
        if rows % self.weight_rows:
            raise InputError(
                f"The fault map's {rows} rows are no multiple of the {self.weight_rows} that a weight takes."
            )
        if code and columns % code.word_bytes:
            raise InputError(
                f"A row of {columns} bytes holds no whole number of SECDED words of {code.word_bytes}. A fault map includes"
                f" the check bytes: {columns} data bytes need --columns {-(-columns // code.data_bytes) * code.word_bytes}."
            )
        return rows // self.weight_rows, columns // code.word_bytes * code.data_bytes if code else columns

    def _check_memory(self) -> None:
        """Refuse the keys of a crossbar or of ECC where they would have no effect, or do not go with others."""
        for key, others, against in (
            ("cell_bits", ("slices", "differential", "weight_rows"), ("banks", "pack", "code", "bits", "secded_bytes")),
            ("secded_bytes", ("parity", "inverted_checks", "padding"), ()),
        ):
            refused = (*against, "lanes", "copies", "addresses", "fields") if getattr(self, key) else others
            if other := next(filter(self.sets, refused), None):
                raise InputError(
                    f"`{other}` {'does not go with' if getattr(self, key) else 'needs'} `{key}`. Mend one of them."
                )
        if self.cell_bits and not (
            0 < self.cell_bits <= 4
            and 0 < self.slices <= 12
            and 0 < self.weight_rows <= 8
            and self.weight_rows << self.cell_bits * self.slices <= _MOST_SUM
        ):
            raise InputError(
                f"Give cells of 1 to 4 bits, in slices and up to 8 rows that add up to less than {_MOST_SUM}."
            )
        if self.secded_bytes not in (0, 1, 2, 4, 8, 16, 32) or len(self.parity) not in (0, 8 * self.secded_bytes):
            raise InputError(
                "Give 1, 2, 4, 8, 16 or 32 as `secded_bytes`, and any `parity` with a column for each data bit."
            )
        if self.secded:
            if not 0 <= self.inverted_checks < 1 << self.secded.check_bits:
                raise InputError(f"Give `inverted_checks` as a mask of the code's {self.secded.check_bits} check bits.")
            starts = (self.base, self.align * (self.placement != "restart"), self.interleave)
            if any(start % self.secded_bytes for start in starts) or self.code == "sign_magnitude":
                raise InputError(
                    "With ECC each layer must start a word, and have one form of zero. Give multiples of `secded_bytes` as"
                    " `base`, `align` and `interleave`, and another code than sign_magnitude."
                )

    def number_format(self, weight: Weight) -> NumberFormat:
        """Return the weight's format as this hardware stores it."""
        own = weight.format
        if crossbar := self.crossbar:
            low, high = (own.middle + value for value in (crossbar.values[0], crossbar.values[-1]))
            return replace(own, low=max(own.low + self.symmetric, low), high=min(own.high, high))
        format = replace(NumberFormat.full(self.bits or own.bits, own.signed), encoding=self.code)
        symmetric = self.symmetric or self.code == "sign_magnitude"
        return replace(format, low=max(own.low, format.low + symmetric), high=min(own.high, format.high))

    def slot_bits(self, weight: Weight) -> int:
        """Return the number of bits that one weight takes up in the buffer."""
        if self.crossbar:
            return 8 * self.crossbar.columns
        bits = self.number_format(weight).bits
        if self.pack == "high_first" and 8 % bits:
            raise InputError(f'Layer {weight.name}: pack = "high_first" needs 2, 4 or 8 bits. Use "low_first".')
        return -(-bits // 8) * 8 if self.pack == "none" else bits

    def lowered(self, weight: Weight) -> Lowered:
        """Return the layer's shape as this hardware runs it."""
        if self.transposed == "split" and weight.kind == "transposed":
            return split_by_stride(weight)
        return as_convolution(weight) if self.flattened == "convolution" else as_written(weight)

    def slots(self, weight: Weight, buffer: tuple[int, int]) -> tuple[Array, Array, int]:
        """Number the layer's slots, and return `by_filter`, `by_input` and the number of slots.

        Weight k of filter n lies in slot `(by_filter @ by_input)[n, k]`. The two factors are far smaller than the
        layer.
        """
        loops = self._loops(weight, buffer)
        index, extent = self._coordinates(weight)
        for padded in self.padded:
            tile = next(step for axis, step in loops if axis == padded)
            extent[padded] = -(-extent[padded] // tile) * tile
        span = math.prod(extent.values())
        if span > MAX_SPAN:
            raise InputError(f"Layer {weight.name}: the mapping pads it to {span} slots. Use smaller tiles.")
        # Each loop skips whole tiles. A tile's size is a product over axes, so the loop adds f(n) * g(k).
        sizes = {axis: np.full_like(index[axis], extent[axis]) for axis in index}
        by_filter, by_input = [], []
        for axis, step in loops:
            skipped = index[axis] - index[axis] % step
            factors = sizes | {axis: skipped}
            by_filter.append(np.prod([factors[name] for name in factors if name in _FILTER_AXES], axis=0))
            by_input.append(np.prod([factors[name] for name in factors if name not in _FILTER_AXES], axis=0))
            index[axis], sizes[axis] = index[axis] - skipped, np.minimum(step, sizes[axis] - skipped)
        return np.stack(by_filter, 1), np.stack(by_input), span

    def _loops(self, weight: Weight, buffer: tuple[int, int]) -> list[tuple[str, int]]:
        """Return each loop's axis and step, outermost first. The step is the tile size of the next loop on that axis."""
        rows, columns = buffer
        per_row, spare = divmod(8 * columns, self.slot_bits(weight))
        named = {"rows": rows, "columns": per_row}
        loops, steps = [], dict.fromkeys(get_args(Axis), 1)
        for axis, _, size in (loop.partition(":") for loop in reversed(self.order)):
            if size == "columns" and spare:
                raise InputError(
                    f"Layer {weight.name}: a row of {columns} bytes does not hold a whole number of"
                    f" {self.slot_bits(weight)}-bit weights. Give the tile's width as a number in the mapping."
                )
            loops.append((axis, steps[axis]))
            tile = named.get(size) or int(size or steps[axis])
            if tile % steps[axis]:
                raise InputError(
                    f"The tile {axis}:{size} is no multiple of the tile inside it. Mend the mapping's order."
                )
            steps[axis] = tile
        return loops[::-1]

    def _coordinates(self, weight: Weight) -> tuple[dict[str, Array], dict[str, int]]:
        """Return each filter's or input's index on the axes that `order` names, and the lengths of those axes."""
        filter, lowered = np.arange(weight.filters), self.lowered(weight)
        channel, tap, channels, taps = lowered.channel, lowered.tap, lowered.channels, math.prod(lowered.kernel)
        input = channel * taps + tap if self.inputs == "channels_first" else tap * channels + channel
        width = lowered.kernel[-1] if lowered.kernel else 1
        named = {loop.partition(":")[0] for loop in self.order}
        per_group = weight.filters // weight.groups if "group" in named or self.groups == "restart" else weight.filters
        axes = {
            "group": (filter // per_group, weight.groups),
            "filter": (filter % per_group, per_group),
            "input": (input, channels * taps),
            "channel": (channel, channels),
            "kernel": (tap, taps),
            "y": (tap // width, taps // width),
            "x": (tap % width, width),
        }
        return {axis: axes[axis][0] for axis in named}, {axis: axes[axis][1] for axis in named}

    def capacity(self, buffer: tuple[int, int]) -> int:
        """Return the number of bytes in this layout's banks."""
        rows, columns = buffer
        sizes = [(stop - start) * columns for start, stop in self.banks or [(0, rows)]]
        if any(stop > rows for _, stop in self.banks):
            raise InputError(f"The mapping's banks reach past the fault map's {rows} rows. Check `banks` and the map.")
        for key, width in (("lanes", len(self.lanes)), ("interleave", self.interleave or 1)):
            if any(size % width for size in sizes):
                raise InputError(
                    f"The mapping's `{key}` cuts the buffer into words of {width} bytes, with a rest. Mend it."
                )
        return sum(sizes)

    def physical(self, offsets: Array, buffer: tuple[int, int]) -> Array:
        """Turn byte offsets into the banks into flat byte addresses in the fault map, wrapping round at the end."""
        offsets = offsets % self.capacity(buffer)
        if len(self.lanes) > 1:
            lane = offsets % len(self.lanes)
            offsets = offsets - lane + np.take(self.lanes, lane)
        if not self.banks:
            return offsets
        starts, stops = np.transpose(self.banks) * buffer[1]
        if self.interleave:
            word, byte = np.divmod(offsets, self.interleave)
            return np.asarray(starts[word % len(starts)] + word // len(starts) * self.interleave + byte)
        ends = np.cumsum(stops - starts)
        return np.asarray(offsets + (stops - ends)[np.searchsorted(ends, offsets, "right")])


@cache
def _secded(data_bytes: int, parity: tuple[int, ...]) -> Secded:
    return Secded(parity) if parity else Secded.hsiao(8 * data_bytes)


def _check_order(order: tuple[str, ...], padded: tuple[str, ...]) -> None:
    if len(order) > MAX_LOOPS:
        raise InputError(f"order has {len(order)} loops. Give at most {MAX_LOOPS}.")
    seen: set[str] = set()
    for loop in order:
        if not (match := _LOOP.fullmatch(loop)):
            axes = ", ".join(get_args(Axis))
            raise InputError(f'order has the unknown loop "{loop}". Give an axis ({axes}) or "axis:SIZE".')
        if bool(match[2]) != (match[1] in seen):
            raise InputError(f'order has "{loop}" out of place. Name each axis once without a size, then its tiles.')
        seen.add(match[1])
    if "filter" not in seen or seen - set(_FILTER_AXES) not in _INPUT_SPLITS:
        raise InputError(
            "order does not cover a layer. Name filter, and then either input; or channel and kernel; or channel, y and x."
        )
    if unknown := set(padded) - seen:
        raise InputError(f"padded names {unknown.pop()}, which is not in order. Remove it, or add it there.")
