"""Random chips, and joining the tests of a real one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Literal

import numpy as np

from faqonnx.base.errors import InputError, listing
from faqonnx.base.files import PathLike
from faqonnx.base.options import public
from faqonnx.base.weight import Array, blocks
from faqonnx.chip.faultmap import FaultMap, check_buffer
from faqonnx.chip.written import Tested, Written

Cluster = Literal["row", "column", "bitline"]
_HIGH_CELLS = 1.75 / (1.75 + 9.04)


@public()
def generate_faultmap(
    rate: float,
    seed: int,
    *,
    rows: int = 256,
    columns: int = 256,
    cluster: Cluster | None = None,
    density: float | None = None,
    polarity: int | None = None,
    cell_bits: int | None = None,
    high_share: float | None = None,
    voltage: float | None = None,
    chip_id: str | None = None,
) -> FaultMap:
    """Make a random chip. As in the FAQ paper, each bit is stuck with probability `rate`, at 0 or 1 with equal odds.

    With `cluster`, the same share of bits is stuck, but they lie in a few rows, columns or bit lines, and make up about
    `density` of each, by default half. With `polarity`, all of them are stuck at that value.

    With `cell_bits` it is a crossbar, and `rate` is the share of its cells that are stuck at the lowest or the highest
    level. `high_share` of the faults are high or 1: by default half, or in a crossbar 1.75 in 10.79, as is usually measured.
    """
    if not 0 <= rate <= 1:
        raise InputError(f"The fault rate {rate} is not a probability. Give a number from 0 to 1: 0.04 is 4%.")
    if seed < 0:
        raise InputError(f"The seed {seed} is negative. Give a whole number from 0 up.")
    if density is not None and not cluster:
        raise InputError("--density is that of a cluster's lines, and has no effect without them. Add --cluster.")
    density = 0.5 if density is None else density
    if not 0 < density <= 1 or polarity not in (None, 0, 1) or cluster not in (None, "row", "column", "bitline"):
        raise InputError(
            "Give a density above 0 and up to 1, a polarity of 0 or 1, and row, column or bitline as the cluster."
        )
    if high_share is not None and (polarity is not None or not 0 <= high_share <= 1):
        raise InputError("Give either a polarity, or a share of high faults from 0 to 1.")
    if cell_bits is not None and (not 0 < cell_bits <= 4 or cluster == "bitline"):
        raise InputError("Give cells of 1 to 4 bits. Their faults may cluster in rows or columns.")
    check_buffer(rows, columns)
    random = np.random.default_rng(seed)

    def draw(probability: float) -> Array:
        parts = (random.random(8 * (part.stop - part.start)) < probability for part in blocks(rows * columns, 8))
        return np.concatenate([np.packbits(part, bitorder="little") for part in parts]).reshape(rows, columns)

    if cluster:
        shape = {"row": (rows, 1, 1), "column": (1, columns, 1), "bitline": (1, columns, 8)}[cluster]
        lines = math.prod(shape)
        count = min(math.ceil(rate * lines / density), lines)
        weak = np.broadcast_to((random.permutation(lines) < count).reshape(shape), (*shape[:2], 8))
        stuck = draw(rate * lines / max(count, 1)) & np.packbits(weak, -1, bitorder="little")[..., 0]
    else:
        stuck = draw(rate)
    usual_share = _HIGH_CELLS if cell_bits else 0.5
    high = draw(next(share for share in (polarity, high_share, usual_share) if share is not None))
    if cell_bits:  # the draw for bit 0 decides for the whole cell
        stuck, high = ((mask & 1) * np.uint8((1 << cell_bits) - 1) for mask in (stuck, high))
    return FaultMap(stuck & ~high, stuck & high, chip_id, voltage=voltage, cell_bits=cell_bits)


@public()
def merge_faultmaps(
    faultmaps: Sequence[FaultMap | PathLike], *, tested: Tested | None = None, chip_id: str | None = None
) -> FaultMap:
    """Join several tests of one chip into a map that has every fault that any of them found.

    If all have a voltage, it gets the lowest. It is imported if any of them is, and has the values that they wrote.
    `tested` states that zeros, ones or both were also written to every bit, or cannot fail.
    """
    if not faultmaps:
        raise InputError("There is nothing to merge. Give at least one fault map.")
    merged, names, voltages, digests = FaultMap.load(faultmaps[0]), set(), [], []
    records: list[tuple[float | None, Written]] = []
    for source in faultmaps:
        test = FaultMap.load(source)
        where = str(test.path or test.name)
        if test.cell_bits != merged.cell_bits:
            raise InputError(f"{where} has another kind of cell than the maps before it. Merge tests of one buffer.")
        if test.shape != merged.shape:
            raise InputError(
                f"{where} has the shape {list(test.shape)}, not {list(merged.shape)}. Merge tests of one buffer."
            )
        try:
            merged = FaultMap(merged.stuck0 | test.stuck0, merged.stuck1 | test.stuck1, cell_bits=merged.cell_bits)
        except InputError as error:
            raise InputError(f"{where} contradicts the maps before it. {error}") from error
        names |= {test.chip_id} if test.chip_id else set()
        voltages.append(test.voltage or 0)
        digests += [test.digest, *test.joined]
        if test.written:
            records.append((test.voltage, test.written))
    if len(names) > 1 and not chip_id:
        raise InputError(
            f"The maps are of different chips: {listing(sorted(names))}. If they are one, name it with --chip-id."
        )
    if tested and not records:
        raise InputError("--tested has no effect, since none of these maps records what was written. Leave it out.")
    # A bit that held a value at a higher voltage may not hold it at the lowest.
    lowest = min(filter(None, voltages), default=None)
    counted = (written for voltage, written in records if voltage in (None, lowest))
    if records:
        merged = replace(merged, written=reduce(or_, counted, Written.everywhere(tested)))
    name = chip_id or next(iter(names), None)
    return replace(merged, chip_id=name, voltage=min(voltages) or None, joined=tuple(dict.fromkeys(digests)))
