"""A compiled image: the bytes that a compiler makes of a model, and the addresses that they are loaded at."""

import hashlib
import io
import re
import struct
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from faqonnx.base.errors import InputError, blame, listing
from faqonnx.base.files import PathLike
from faqonnx.base.weight import Array
from faqonnx.chip.faultmap import MAX_BYTES

MAX_FILE_BYTES = 4 * MAX_BYTES  # Intel HEX takes nearly three characters for a byte
_MEMORY_GAP = 1 << 24  # microcontrollers put their memories at least this far apart
_AGAIN = "Compile it again."
_RECORD = re.compile(r"\s*(:|S\d)[0-9A-Fa-f]{8}")
_SAMPLE_BYTES = 4096  # enough to hold the start of the first record, even after blank lines
_SREC_ADDRESS_BYTES = {"1": 2, "2": 3, "3": 4}  # by the type of a data record
_SHF_ALLOC = 2


@dataclass(frozen=True, eq=False)
class Region:
    """The bytes for one memory, or of one section. `present` is false in the gaps that records leave."""

    address: int | None  # None if the file does not say, as a raw file does not
    content: Array
    present: Array

    @classmethod
    def of(cls, address: int | None, content: bytes) -> "Region":
        return cls(address, np.frombuffer(content, np.uint8), np.ones(len(content), bool))


@dataclass(frozen=True, eq=False)
class CompiledImage:
    """An image file. If a `section` of an ELF file was named, that is the first of its regions.

    `rebuilt` is what the compiler has just made of the model that is being judged, if it was run.
    """

    name: str
    regions: list[Region]
    file: bytes = field(repr=False)
    section: str | None = None
    rebuilt: "CompiledImage | None" = None

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.file).hexdigest()

    @classmethod
    def load(cls, source: PathLike, section: str | None = None) -> "CompiledImage":
        """Read a raw file, Intel HEX, S-records or an ELF file. The content tells which, and only ELF has sections."""
        path = Path(source)
        with blame(f"Cannot read the image {path}", "Give the file that the compiler wrote.", OSError):
            if path.stat().st_size > MAX_FILE_BYTES:
                raise InputError(
                    f"The image {path} is over {MAX_FILE_BYTES >> 30} GiB, more than any fault map covers."
                )
            file = path.read_bytes()
        if file.startswith(b"\x7fELF"):
            return cls(str(path), _elf_sections(file, section, path), file, section)
        text = _as_text(file)
        regions = [Region.of(None, file)] if text is None else _record_regions(text, path)
        _require_size(sum(len(region.content) for region in regions), path)
        return cls(str(path), regions, file)

    def require_section(self, section: str | None) -> None:
        """Refuse a --section that had no effect."""
        if section and not self.section:
            raise InputError(f"{self.name} is no ELF file, so it has no section {section}. Leave out --section.")

    def region_near(self, address: int | None) -> Region:
        """Return the named section or the only region, or else the region that starts nearest to this address."""
        if self.section or len(self.regions) == 1:
            return self.regions[0]
        if address is None:
            starts = listing([f"{region.address:#x}" for region in self.regions])
            raise InputError(
                f"The image {self.name} fills several memories, at {starts}, and the mapping does not say which is the"
                " faulty one. Learn the mapping again from such a file, or give it `address` under [image]."
            )
        return min(self.regions, key=lambda region: abs((region.address or 0) - address))

    def read(self, address: int, length: int) -> Region:
        """Return whatever the file loads into this range of addresses."""
        return _joined([each for each in self.regions if each.address is not None], address, length)


def _joined(regions: list[Region], address: int, length: int) -> Region:
    content, present = np.zeros(length, np.uint8), np.zeros(length, bool)
    for region in regions:
        offset = (region.address or 0) - address
        first, end = max(offset, 0), min(offset + len(region.content), length)
        if first < end:
            part = slice(first - offset, end - offset)
            content[first:end], present[first:end] = region.content[part], region.present[part]
    return Region(address, content, present)


def _require_size(size: int, path: Path) -> None:
    if not 0 < size <= MAX_BYTES:
        raise InputError(f"The image {path} spans {size:,} bytes. Give one of up to {MAX_BYTES >> 20} MiB.")


def _as_text(file: bytes) -> str | None:
    """Return None if the file is binary. Text may have a few bytes of another encoding, and padding at its end."""
    encoding = "utf-16" if file[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    for unmarked in ("utf-16-le", "utf-16-be"):
        if _RECORD.match(file[:_SAMPLE_BYTES].decode(unmarked, errors="replace")):
            encoding = unmarked
    for length in (_SAMPLE_BYTES, None):  # the start rules out most binary files, which are slow to decode
        text = file[:length].decode(encoding, errors="replace").rstrip("\0\x1a")
        if not _RECORD.match(text) and re.search(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]", text):
            return None
    return text if _RECORD.match(text) or 4 * len(text.encode("ascii", "ignore")) > 3 * len(text) else None


def _record_regions(text: str, path: Path) -> list[Region]:
    """Return a region for each memory that Intel HEX or S-records fill."""
    import bincopy

    if not _RECORD.match(text):
        raise InputError(
            f"The image {path} is text, but neither Intel HEX nor S-records. Give the bytes that are loaded: as one of"
            " those, as a raw file, or as an ELF file."
        )
    lines, records = text.upper().split(), bincopy.BinFile()
    is_hex = lines[0].startswith(":")
    kind = "Intel HEX" if is_hex else "S-record"
    with blame(f"Cannot read the {kind} file {path}", _AGAIN, bincopy.Error, ValueError, IndexError):
        (records.add_ihex if is_hex else records.add_srec)("\n".join(lines))
    if is_hex:
        ends, has_end = [line[7:9] == "01" for line in lines], lines[-1][7:9] == "01"
        sizes = [int(line[1:3], 16) for line in lines if line[7:9] == "00"]
    else:  # some tools end on the count of records
        ends, has_end = [line[1] in "789" for line in lines], lines[-1][1] in "56789"
        sizes = [int(line[2:4], 16) - _SREC_ADDRESS_BYTES[line[1]] - 1 for line in lines if line[1] in "123"]
    pieces = [Region.of(each.minimum_address, bytes(each.data)) for each in records.segments if each.data]
    for wrong, problem in (
        (not has_end, "lacks its last record, so it may be cut short"),
        (any(ends[:-1]), "has records after its end record, where a loader stops"),
        (sum(sizes) != sum(len(each.content) for each in pieces), "has records that overlap"),
        (not pieces, "holds no data"),
    ):
        if wrong:
            raise InputError(f"The {kind} file {path} {problem}. {_AGAIN}")
    starts = [each.address or 0 for each in pieces]
    stops = [start + len(each.content) for start, each in zip(starts, pieces, strict=True)]
    cuts = [0, *(at for at in range(1, len(pieces)) if starts[at] - stops[at - 1] >= _MEMORY_GAP), len(pieces)]
    _require_size(sum(stops[end - 1] - starts[first] for first, end in pairwise(cuts)), path)
    return [_joined(pieces[first:end], starts[first], stops[end - 1] - starts[first]) for first, end in pairwise(cuts)]


def _elf_sections(file: bytes, section: str | None, path: Path) -> list[Region]:
    """Return the named section, and then the others that are loaded, each at its load address."""
    from elftools.common.exceptions import ELFError
    from elftools.construct import ConstructError
    from elftools.elf.elffile import ELFFile

    damage = ELFError, ConstructError, OverflowError, ValueError, AssertionError, struct.error
    with blame(f"Cannot read the ELF file {path}", _AGAIN, *damage):
        elf = ELFFile(io.BytesIO(file))
        sections = [each for each in elf.iter_sections() if each["sh_size"] and each["sh_type"] != "SHT_NOBITS"]
        segments = list(elf.iter_segments("PT_LOAD"))
    named = [each for each in sections if each.name == section]
    if len(named) != 1:
        largest = [
            each.name
            for each in sorted(sections, key=lambda each: -each["sh_size"])
            if each["sh_type"] == "SHT_PROGBITS"
        ]
        raise InputError(
            f"{path} is an ELF file. Name the one section that holds the weights with --section: it has {listing(largest)}."
        )
    others = [each for each in sections if segments and each["sh_flags"] & _SHF_ALLOC and each.name != section]
    spans = sorted((each["p_paddr"], each["p_paddr"] + each["p_filesz"]) for each in segments if each["p_filesz"])
    for (_, stop), (start, _) in pairwise(spans):
        if start < stop:
            raise InputError(f"The ELF file {path} has sections that overlap at {start:#x}. Link it again.")
    regions = []
    for each in [*named, *others]:
        start, end = each["sh_offset"], each["sh_offset"] + each["sh_size"]
        if end > len(file):
            raise InputError(f"Cannot read the ELF file {path}: its section {each.name} lies beyond its end. {_AGAIN}")
        # A loader goes by the segments. An object file has none, and the linker has yet to give it an address.
        loaded = [
            segment["p_paddr"] + start - segment["p_offset"]
            for segment in segments
            if segment["p_offset"] <= start and end <= segment["p_offset"] + segment["p_filesz"]
        ]
        if segments and not loaded:
            raise InputError(f"The ELF file {path} does not load all of its section {each.name}. Link it again.")
        regions.append(Region.of(loaded[0] if loaded else each["sh_addr"] or None, file[start:end]))
    return regions
