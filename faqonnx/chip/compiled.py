"""A compiled image: the bytes that a compiler makes of a model, and that are loaded into the chip's memory."""

import hashlib
import io
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from faqonnx.base.errors import InputError, blame, listing
from faqonnx.base.files import PathLike
from faqonnx.base.weight import Array
from faqonnx.chip.faultmap import MAX_BYTES

MAX_FILE_BYTES = 4 * MAX_BYTES  # Intel HEX takes nearly three characters for a byte
_HEX_START = re.compile(rb"(\xef\xbb\xbf)?\s*:[0-9A-Fa-f]{10}")


@dataclass(frozen=True, eq=False)
class CompiledImage:
    """`content` starts at the image's lowest address. `present` is false in the gaps that an Intel HEX file leaves."""

    name: str
    content: Array
    present: Array
    file: bytes = field(repr=False)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.file).hexdigest()

    @classmethod
    def load(cls, source: PathLike, section: str | None = None) -> "CompiledImage":
        """Read a raw file, an Intel HEX file, or one section of an ELF file. The content tells which it is."""
        path = Path(source)
        with blame(f"Cannot read the image {path}", "Give the file that the compiler wrote.", OSError):
            if path.stat().st_size > MAX_FILE_BYTES:
                raise InputError(
                    f"The image {path} is over {MAX_FILE_BYTES >> 30} GiB, more than any fault map covers."
                )
            file = path.read_bytes()
        if file.startswith(b"\x7fELF"):
            pieces = {0: _elf_section(file, section, path)}
        elif section:
            raise InputError(f"{path} is no ELF file, so it has no section {section}. Leave out --section.")
        else:
            pieces = _hex_pieces(file, path) if _HEX_START.match(file) else {0: file}
        first = min(pieces, default=0)
        size = max((address + len(piece) for address, piece in pieces.items()), default=0) - first
        if not 0 < size <= MAX_BYTES:
            remedy = "Cut out the records of the one memory that holds the weights" if len(pieces) > 1 else "Give one"
            raise InputError(
                f"The image {path} spans {size:,} bytes, from address {first:#x}. {remedy}, of up to {MAX_BYTES >> 20} MiB."
            )
        content, present = np.zeros(size, np.uint8), np.zeros(size, bool)
        for address, piece in pieces.items():
            place = slice(address - first, address - first + len(piece))
            content[place], present[place] = np.frombuffer(piece, np.uint8), True
        return cls(name=str(path), content=content, present=present, file=file)


def _elf_section(file: bytes, section: str | None, path: Path) -> bytes:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    with blame(f"Cannot read the ELF file {path}", "Compile it again.", ELFError):
        sections = {
            each.name: each
            for each in ELFFile(io.BytesIO(file)).iter_sections()
            if each["sh_type"] == "SHT_PROGBITS" and each["sh_size"]
        }
        if section is None or section not in sections:
            largest = sorted(sections, key=lambda name: -sections[name]["sh_size"])
            raise InputError(
                f"{path} is an ELF file. Name the section that holds the weights with --section: it has {listing(largest)}."
            )
        return bytes(sections[section].data())


def _hex_pieces(file: bytes, path: Path) -> dict[int, bytes]:
    import bincopy

    with blame(f"Cannot read the Intel HEX file {path}", "Compile it again.", bincopy.Error, ValueError, IndexError):
        records = bincopy.BinFile()
        records.add_ihex("\n".join(file.decode("utf-8-sig").splitlines()))
    if not file.rstrip().upper().endswith(b":00000001FF"):
        raise InputError(f"The Intel HEX file {path} lacks its last record, so it may be cut short. Compile it again.")
    return {segment.minimum_address: bytes(segment.data) for segment in records.segments}
