"""Where a layer was found in the images."""

from dataclasses import dataclass, replace

import numpy as np

from faqonnx.base.weight import Array, Encoding, NumberFormat

MOST_COPIES = 64


@dataclass(frozen=True, eq=False)
class Run:
    """`width` neighbouring bits of each weight from its bit `low` up, and the bit address of the lowest in the image."""

    low: int
    width: int
    inverted: int  # the bits of the weight that are stored the other way round
    addresses: Array  # uint32, with an entry for each weight

    def continued_by(self, other: "Run") -> bool:
        return other.low == self.low + self.width and np.array_equal(other.addresses, self.addresses + self.width)


@dataclass(frozen=True, eq=False)
class Found:
    """A layer's runs of bits, which cover every copy, and the code that those bits are in."""

    format: NumberFormat
    runs: list[Run]

    @property
    def copies(self) -> int | None:
        """How often each bit is stored, or None if that differs. The sign may be repeated to fill a wider word."""
        counts = [sum(run.low <= bit < run.low + run.width for run in self.runs) for bit in range(self.format.bits - 1)]
        return counts[0] if len(set(counts)) == 1 else None

    def joined(self) -> "Found":
        """Make one run of those that follow one another, and name a code whose sign bit alone is inverted."""
        runs: list[Run] = []
        for run in sorted(self.runs, key=lambda run: run.low):
            place = next((place for place, earlier in enumerate(runs) if earlier.continued_by(run)), None)
            if place is None:
                runs.append(run)
            else:
                start = runs[place]
                runs[place] = replace(start, width=start.width + run.width, inverted=start.inverted | run.inverted)
        format = self.format
        if format.encoding == "native" and all(
            run.inverted == format.sign_bit * (run.low + run.width == format.bits) for run in runs
        ):
            other: Encoding = "offset_binary" if format.signed else "twos_complement"
            return Found(replace(format, encoding=other), [replace(run, inverted=0) for run in runs])
        return Found(format, runs)


def formats_to_try(format: NumberFormat) -> list[NumberFormat]:
    """Every other code that a mapping can describe is one of these two with some bits inverted."""
    return [format, replace(format, encoding="sign_magnitude")]


def copies_of(addresses: Array, first: Array, end: Array) -> Array:
    """Return [copies, weights] from each weight's range of `addresses`. One with fewer copies repeats its last."""
    copies = addresses[np.minimum(first + np.arange((end - first).max())[:, None], end - 1)]
    return np.sort(copies, 0) if len(copies) > 1 else copies


def stored_byte(format: NumberFormat, low: int, inverted: int, codes: Array) -> Array:
    """Return the byte that starts at bit `low` of each stored code, with some of its bits inverted."""
    stored = format.encode(codes.astype(format.dtype, copy=False))
    return (stored >> low).astype(np.uint8, copy=False) ^ np.uint8(inverted)
