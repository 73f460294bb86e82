"""What the chip and the graph have in common: a layer's weights as integer codes [filters, inputs]."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from faqonnx.base.digests import settings_digest

Array = NDArray[Any]
Encoding = Literal["native", "twos_complement", "offset_binary", "sign_magnitude"]
Kind = Literal["conv", "grouped", "depthwise", "transposed", "matmul", "recurrent", "embedding"]


@dataclass(frozen=True)
class NumberFormat:
    """The codes that a weight may take, from `low` to `high`, and the bits that stand for them in memory.

    A code is the integer that the quantized tensor holds for a weight. An encoding other than `native` stores the
    code's distance from `middle`. A cell that can hold none of these codes may take one of the wider `fallback`.
    """

    bits: int
    signed: bool
    low: int
    high: int
    encoding: Encoding = "native"
    fallback: "NumberFormat | None" = None

    @classmethod
    def full(cls, bits: int, signed: bool) -> "NumberFormat":
        """Return the format that allows every code of this width."""
        low = -(1 << bits - 1) if signed else 0
        return cls(bits, signed, low, low + (1 << bits) - 1)

    @classmethod
    def narrowest(cls, low: int, high: int, signed: bool) -> "NumberFormat":
        """Return the format with the fewest bits that holds `low` to `high`. For -7 to 7, that is four bits."""
        bits = max(high.bit_length(), max(-low - 1, 0).bit_length()) + signed
        return cls(max(bits, 2), signed, low, high)

    def scheme_of(self, codes: Array) -> "NumberFormat":
        """Return the narrowest range of a usual quantization scheme that has these codes, with this one as its fallback.

        Kernels rely on those ranges: a symmetric scheme leaves out one end, such as -128, and `reduce_range` takes half
        of the codes so that sums of 16 bits do not saturate. Quantizers differ in which ends of that half they include.
        """
        half, quarter, least, most = self.sign_bit, self.sign_bit // 2, int(codes.min()), int(codes.max())
        if self.signed:
            reduced = [(1 - quarter, quarter - 1), (-quarter, quarter - 1), (-quarter, quarter)]
            symmetric = [(1 - half, half - 1)]
        else:
            reduced, symmetric = [(0, half - 1)], [(1, 2 * half - 1), (0, 2 * half - 2)]
        for low, high in [*(reduced if self.bits >= 8 else []), *symmetric]:
            if low <= least and most <= high:
                return replace(self, low=max(low, self.low), high=min(high, self.high), fallback=self)
        return self

    @property
    def dtype(self) -> np.dtype[Any]:
        """The smallest numpy type that holds the codes."""
        return np.dtype(f"{'i' if self.signed else 'u'}{-(-self.bits // 8)}")

    @property
    def sign_bit(self) -> int:
        return 1 << self.bits - 1

    @property
    def middle(self) -> int:
        """The code in the middle of the full range: 0 for int8, and 128 for uint8."""
        return 0 if self.signed else self.sign_bit

    @property
    def inverts_sign_bit(self) -> bool:
        """Whether the top bit is stored inverted, compared with offset binary, whose bits rise with the code."""
        return self.encoding == "twos_complement" or (self.encoding == "native" and self.signed)

    def encode(self, codes: Array) -> Array:
        """Return the bits that stand for these codes in memory, as unsigned integers."""
        unsigned = np.dtype(f"u{self.dtype.itemsize}")
        if self.encoding == "sign_magnitude":
            distance = codes.astype(np.int32) - self.middle
            return np.where(distance < 0, self.sign_bit - distance, distance).astype(unsigned)
        own = codes.view(unsigned) if codes.itemsize * 8 == self.bits else codes.astype(unsigned) & (1 << self.bits) - 1
        return np.asarray(own if self.inverts_sign_bit == self.signed else own ^ self.sign_bit)

    def decode(self, stored: Array) -> Array:
        """Return the codes that these bits in memory stand for."""
        if self.encoding == "sign_magnitude":
            magnitude = (stored & self.sign_bit - 1).astype(np.int32)
            return (np.where(stored & self.sign_bit, -magnitude, magnitude) + self.middle).astype(self.dtype)
        if self.inverts_sign_bit == self.signed and stored.itemsize * 8 == self.bits:
            return stored.view(self.dtype)
        offset = stored ^ self.sign_bit if self.inverts_sign_bit else stored
        return (offset - self.sign_bit if self.signed else offset).astype(self.dtype)

    def __str__(self) -> str:
        full = self.full(self.bits, self.signed)
        limits = "" if (self.low, self.high) == (full.low, full.high) else f" {self.low}..{self.high}"
        encoding = "" if self.encoding == "native" else f" {self.encoding}"
        return f"{'' if self.signed else 'u'}int{self.bits}{limits}{encoding}"


@dataclass(frozen=True)
class FeatureMap:
    """What a matrix product's inputs were before they were flattened. `kernel` is the map's height and width."""

    channels: int
    kernel: tuple[int, ...]
    channels_last: bool  # in the flattened order

    @property
    def size(self) -> int:
        return self.channels * math.prod(self.kernel)


class UnknownFeatureMap(Exception):
    """A layer's inputs may be a flattened feature map, whose shape cannot be told. The message says why."""


@dataclass(frozen=True)
class Weight:
    """The shape and number format of one layer's weights. It does not hold the codes, which are read when needed.

    Every layer is seen as a matrix [filters, inputs]. A filter computes one output channel. It has an input for each of
    the `channels` that it reads and each tap, which is one position in the kernel. `name` is the layer's name, and
    `tensor` that of the stored weights.
    """

    name: str
    tensor: str
    kind: Kind | Literal["constant"]  # a constant is another stored tensor, which lies in cells as weights do
    format: NumberFormat
    filters: int
    channels: int  # that one filter reads
    kernel: tuple[int, ...] = ()
    groups: int = 1
    strides: tuple[int, ...] = ()
    # Finds the map that the inputs were flattened from, if any. That may take shape inference, so it waits to be called.
    find_feature_map: Callable[[], FeatureMap | None] | None = field(default=None, compare=False, repr=False)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def inputs(self) -> int:
        return self.channels * self.taps

    @property
    def size(self) -> int:
        return self.filters * self.inputs

    @property
    def bytes(self) -> int:
        """What the weights take if they are packed tightly."""
        return -(-self.size * self.format.bits // 8)


def structure_digest(weights: Sequence[Weight]) -> str:
    """Return a digest of the layers' names, shapes and widths, which no conversion changes."""
    return settings_digest(
        [
            [each.name, each.filters, each.channels, each.kernel, each.groups, each.format.bits, each.format.signed]
            for each in weights
        ]
    )


def blocks(rows: int, width: int, elements: int = 1 << 16) -> list[slice]:
    """Cut `rows` rows of this width into slices of about `elements` entries, which fit the processor's cache."""
    step = max(1, elements // max(width, 1))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
