"""Single faults, recorded exactly."""

import zlib
from dataclasses import dataclass

import numpy as np

from faqonnx.base.weight import Array


@dataclass(frozen=True)
class Flips:
    """The values of one tensor whose bit is flipped, the same for every sample."""

    tensor: str
    shape: tuple[int, ...]  # of one sample
    packed: bytes  # a mask over the flat index, as zlib(numpy.packbits(mask))

    @classmethod
    def of(cls, tensor: str, mask: Array) -> "Flips":
        return cls(tensor, mask.shape, zlib.compress(np.packbits(mask).tobytes(), 1))

    @property
    def count(self) -> int:
        return int(self.mask().sum())

    def mask(self) -> Array:
        bits = np.frombuffer(zlib.decompress(self.packed), np.uint8)
        return np.unpackbits(bits, count=int(np.prod(self.shape))).reshape(self.shape)


@dataclass(frozen=True)
class Fault:
    """One fault of a campaign, and one row of its table `faults`.

    A weight fault changes `before` to `after`, as bits in memory. The other kinds flip `bit` wherever `flips` say.
    """

    group: int  # which [[faults]] table it comes from, counted from 1
    kind: str
    layer: str | None  # None if it hits several
    bit: int
    tensor: str | None = None
    index: int | None = None  # flat, into the stored tensor or into one sample's feature map
    effect: str = "flip"
    before: int | None = None
    after: int | None = None
    value_before: str | None = None
    value_after: str | None = None
    ber: float | None = None
    ner: float | None = None
    rate: float | None = None
    stratum: int | None = None  # if its table has a precision
    draw: int | None = None  # its place in the order in which the stratum's faults are drawn
    flips: tuple[Flips, ...] = ()


def tile_mask(
    shape: tuple[int, ...], channel_axis: int, priority: Array, ber: float, ner: float, random: np.random.Generator
) -> Array:
    """Return the values that the split-computing paper's GPU model hits in one layer's output.

    The output is a matrix of channels by positions, cut into tiles like `priority`.
    A share `ber` of the tiles run on the faulty SM, and in each the share `ner` with the lowest priority is hit.
    """
    side, size, channels = len(priority), int(np.prod(shape)), shape[channel_axis]
    rows = (
        channels if min(channels, size // channels) >= side else min(side, size)
    )  # a thin matrix is folded to fill tiles
    columns = -(-size // rows)
    region = priority[:rows, :columns]
    within = region <= np.sort(region, None)[max(round(ner * region.size), 1) - 1]
    grid = -(-rows // side), -(-columns // side)
    tiles = random.permutation(grid[0] * grid[1]).reshape(grid) < max(round(ber * grid[0] * grid[1]), 1)
    matrix = (tiles[:, None, :, None] & within[:, None]).reshape(grid[0] * len(within), -1)[:rows, :columns]
    others = [length for axis, length in enumerate(shape) if axis != channel_axis % len(shape)]
    return np.asarray(np.moveaxis(matrix.ravel()[:size].reshape(channels, *others), 0, channel_axis))
