"""The summary of a fault map, and of how a tester's log was read."""

from typing import TYPE_CHECKING

import numpy as np

from faqonnx.chip.logs.numbers import RADIX_NAMES
from faqonnx.report.document import Document, Fact, Table
from faqonnx.report.summaries.terms import terms
from faqonnx.report.summaries.wording import notes

if TYPE_CHECKING:
    from faqonnx import FaultMap
    from faqonnx.chip.logs.settings import LogReading


def describe_faultmap(chip: "FaultMap") -> Document:
    low, high = by_polarity = chip.stuck_by_bit
    reading = getattr(chip, "reading", None)
    unit, count, kinds = "bits", chip.stuck_bits, f"{sum(low):,} at 0 and {sum(high):,} at 1"
    if chip.cell_bits:
        levels = np.bincount(chip.stuck1[(chip.stuck0 | chip.stuck1) > 0], minlength=1)
        unit, count = "cells", int(levels.sum())
        kinds = (
            ", ".join(f"{levels[level] / chip.stuck0.size:.3%} at level {level}" for level in np.flatnonzero(levels))
            or "none"
        )
    facts = [
        ("Chip", chip.name),
        ("Voltage", f"{chip.voltage:g} V" if chip.voltage else ""),
        ("Buffer", "{} x {} ".format(*chip.shape) + (f"cells of {chip.cell_bits} bits" if chip.cell_bits else "bytes")),
        (f"Stuck {unit}", f"{count:,} ({chip.rate:.3%}): {kinds}"),
        *(_reading_facts(reading) if reading else []),
        ("Values tested", "zeros and ones, in every bit" if chip.imported and not chip.untested else ""),
        *notes([f"The gate cannot pass this chip yet: {chip.untested_problem}."] if chip.untested else []),
    ]
    rows = [
        [str(bit), *(f"{counts[bit] / chip.stuck0.size:.3%}" for counts in by_polarity)] for bit in range(7, -1, -1)
    ]
    return Document(
        "Fault map",
        facts,
        [Table("By bit", [["Bit", "Stuck at 0", "Stuck at 1"], *rows], brief=False)],
        headline=f"{chip.name} has {count:,} stuck {unit}: a fault rate of {chip.rate:.3%}.",
        subject=[("File", str(chip.path or "")), ("Model and data", "none: a fault map describes only the chip")],
        terms=terms("Stuck bit", "Fault rate", "Buffer", "Bit"),
    )


def _reading_facts(reading: "LogReading") -> list[Fact]:
    address, data = (RADIX_NAMES.get(radix or 0) for radix in (reading.address_radix, reading.data_radix))
    lines = ", ".join(map(str, reading.skipped_lines[:6])) + ", ..." * (reading.rows_skipped > 6)
    rows = [
        ("Rows read", f"{reading.rows_read:,}"),
        ("Rows skipped", f"{reading.rows_skipped:,}" + (f" (line {lines})" if lines else "")),
    ]
    return [
        ("Read as", f"{reading.format}, words of {reading.word_bits} bits"),
        *(rows if reading.format != "raw dump" else []),
        ("Address radix", f"{reading.address_radix} ({address}), counting {reading.address_unit}s" if address else ""),
        ("Data radix", f"{reading.data_radix} ({data})" if data else ""),
        *notes(reading.notes),
    ]
