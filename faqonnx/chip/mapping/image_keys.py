"""The `[image]` table of a mapping: what a compiled image holds besides its weights. docs/mappings.md has the keys."""

import base64
import hashlib
import zlib
from dataclasses import dataclass
from typing import Literal

import numpy as np

from faqonnx.base.errors import InputError, blame
from faqonnx.base.weight import Array
from faqonnx.chip.compiled import CompiledImage, Region
from faqonnx.chip.faultmap import MAX_BYTES

# A stored tensor itself, or something that is computed from a layer. compiler/values.py defines each.
Form = Literal["constant", "sums", "folded_bias", "real", "centred", "codes"]


@dataclass(frozen=True)
class StoredValues:
    """Where one copy of a constant's values lies, or of values that are computed from a layer."""

    of: str  # the name of the tensor, or of the layer
    form: Form
    dtype: str  # as numpy names it
    start: int  # the byte of the image at which the first value lies
    steps: str = ""  # the bytes from each value to the next, packed, unless they simply follow one another
    moves: bool = False  # with all others that do, by the padding that the length of the metadata needs

    def __post_init__(self) -> None:
        with blame(f"dtype = {self.dtype} is not valid", "Learn the mapping again.", TypeError, ValueError):
            np.dtype(self.dtype)

    @classmethod
    def at(cls, of: str, form: Form, dtype: str, addresses: Array) -> "StoredValues":
        steps = np.diff(addresses)
        follow = (steps == np.dtype(dtype).itemsize).all()
        return cls(of, form, dtype, int(addresses[0]), "" if follow else pack(steps))

    def places(self, count: int) -> Array:
        """Return the bytes of the image, as [values, bytes of a value], that `count` values take in C order."""
        size = np.dtype(self.dtype).itemsize
        steps = np.resize(unpack(self.steps), count - 1) if self.steps else np.full(count - 1, size)
        return np.asarray(np.cumsum([self.start, *steps])[:, None] + np.arange(size))


@dataclass(frozen=True)
class Checksum:
    """The four bytes from `at` are the CRC-32 of the bytes from `start` up to `stop`."""

    at: int
    start: int
    stop: int
    order: Literal["little", "big"]

    @property
    def place(self) -> slice:
        return slice(self.at, self.at + 4)

    def holds(self, content: Array) -> bool:
        return content[self.place].tobytes() == zlib.crc32(content[self.start : self.stop].data).to_bytes(4, self.order)


@dataclass(frozen=True)
class RegionKeys:
    """One region's load address and length, and a digest of its bits that never varied."""

    address: int | None = None
    length: int = 0
    sha256: str = ""

    def __post_init__(self) -> None:
        if not (0 <= self.length <= MAX_BYTES and 0 <= (self.address or 0) < 1 << 64):
            raise InputError("the image's address or length lies outside any memory. Learn it again.")


@dataclass(frozen=True)
class ImageKeys(RegionKeys):
    """The region in the faulty memory, and `others`. Bytes are counted through all of them, one after another."""

    others: tuple[RegionKeys, ...] = ()
    tail: int | None = None  # if the image grows with the model's metadata, the bytes that follow that
    model_sha256: str = ""  # of all in the model that learning did not vary
    constants: tuple[str, ...] = ()  # the tensors that it did vary
    values: tuple[StoredValues, ...] = ()
    checksums: tuple[Checksum, ...] = ()
    derived: str = ""  # packed ranges of bytes that vary with the weights, constants or metadata, in no known form
    incidental: str = ""  # packed ranges of bytes that differ between images of the very same file
    irreproducible: bool = False  # so many do that none is excused

    @property
    def regions(self) -> list[tuple[RegionKeys, slice]]:
        """Each region, with its place among the bytes of all."""
        regions = [self, *self.others]
        ends = np.cumsum([region.length for region in regions]).tolist()
        return [(region, slice(end - region.length, end)) for region, end in zip(regions, ends, strict=True)]

    def main_region(self, image: CompiledImage) -> Region:
        """Return the image's bytes for the faulty memory."""
        region = image.region_near(self.address)
        # Records that were made from an ELF file no longer tell its sections apart.
        if region.address is not None and self.address is not None and not image.section:
            spanned = range(region.address, region.address + len(region.content))
            if any(other.address in spanned for other in self.others) and self.address in spanned:
                return image.read(self.address, self.length)
        return region

    def stretch(self, image: CompiledImage, mask: Array) -> Array:
        """Undo `align` for a mask of bits. It is set throughout any added metadata."""
        grown = max(len(self.main_region(image).content) - self.length, 0)
        return np.insert(mask, self.length - (self.tail or 0), np.full(grown, 255, np.uint8))

    def align(self, image: CompiledImage) -> Region:
        """Return the bytes of all regions at the places that they had in learning, without any added metadata."""
        main = self.main_region(image)
        head, grown = self.length - (self.tail or 0), max(len(main.content) - self.length, 0) if self.tail else 0
        others = [image.read(other.address or 0, other.length) for other in self.others]

        def aligned(first: Array, rest: list[Array]) -> Array:
            kept = np.concatenate([first[:head], first[head + grown : self.length + grown]])
            return np.concatenate([np.pad(kept, (0, self.length - len(kept))), *rest])

        return Region(
            main.address,
            aligned(main.content, [other.content for other in others]),
            aligned(main.present, [other.present for other in others]),
        )


def fixed_digest(content: Array, fixed_bits: Array) -> str:
    return hashlib.sha256((content & fixed_bits).data).hexdigest()


def pack(numbers: Array) -> str:
    """Return integers as short text: little-endian int32, compressed by zlib, in base64."""
    return base64.b64encode(zlib.compress(numbers.astype("<i4").tobytes())).decode() if len(numbers) else ""


def unpack(text: str) -> Array:
    with blame("The mapping's [image] table is damaged", "Learn it again.", ValueError, zlib.error):
        return np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(text), MAX_BYTES), "<i4")


def pack_ranges(mask: Array) -> str:
    """Return the first byte of each range in which the mask is set, and the byte after its last."""
    return pack(np.flatnonzero(np.diff(mask, prepend=False, append=False)))


def unpack_ranges(text: str, length: int) -> Array:
    edges = np.zeros(length + 1, bool)
    edges[unpack(text).clip(0, length)] = True
    return np.asarray(np.logical_xor.accumulate(edges)[:length])
