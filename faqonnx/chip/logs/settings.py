"""What the user says about a log, and what is reported of how it was read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from faqonnx.base.errors import InputError, blame
from faqonnx.base.options import Options
from faqonnx.base.results import plain
from faqonnx.chip.faultmap import FaultMap, check_buffer
from faqonnx.chip.written import Tested, Written

ByteOrder = Literal["little", "big"]
AddressUnit = Literal["byte", "word"]
_LISTED_LINES = 20


@dataclass(frozen=True)
class ImportOptions(Options):
    """docs/faultmaps.md explains each."""

    fields: Sequence[str] = ()  # the names of a table's columns, in order
    word_bits: int | None = None
    byte_order: ByteOrder | None = None
    pattern: int | None = None  # the word that was written everywhere, for a dump or for a log that does not say
    dump: bool = False
    base: int = 0  # the log's address of the buffer's first byte
    address_unit: AddressUnit | None = None
    address_radix: int | None = None
    data_radix: int | None = None
    voltage: str | None = None  # one of the log's, or "all". A dump, or a log that states none, is just marked with it
    cell_bits: int | None = None  # each byte is a crossbar's cell, and a fault is the level that it is stuck at
    read_word: Literal["first", "second"] | None = None  # which of two words without labels was read
    skip: Sequence[str] = ()  # regular expressions for further lines that are harmless
    tested: Tested | None = None  # values that were written to every bit, or cannot fail, though the log shows nothing
    chip_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class ImportSettings(ImportOptions):
    """The options, with the log's path and the buffer's size in bytes."""

    path: Path
    rows: int
    columns: int

    def __post_init__(self) -> None:
        check_buffer(self.rows, self.columns)
        is_word = self.word_bits in (None, *range(8, 65, 8)) and not self.size % self.word_bytes
        if not is_word or self.order not in ("little", "big"):
            raise InputError(
                "Give a word of 8, 16, ... or 64 bits that divides the buffer, and little or big as the byte order."
            )
        if self.cell_bits is not None and (not 0 < self.cell_bits <= 4 or self.word_bytes > 1):
            raise InputError("Give cells of 1 to 4 bits. Each is one byte of the map, so leave out --word-bits.")
        if not 0 <= self.base < 1 << 64 or self.address_unit not in (None, "byte", "word"):
            raise InputError("Give a base from 0 to 2^64 - 1, and byte or word as the unit of addresses.")
        if not {self.address_radix, self.data_radix} <= {None, 2, 10, 16}:
            raise InputError("Give 2, 10 or 16 as a radix.")
        if self.read_word not in (None, "first", "second"):
            raise InputError("Give first or second as the word that was read.")
        for skip in self.skip:
            with blame(f"--skip {skip} is no regular expression", "Put a backslash before ( [ * + and ?.", re.error):
                if re.search(skip, ""):
                    raise InputError(f"--skip '{skip}' matches every line. Give some words of the harmless lines.")

    @cached_property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def word_bytes(self) -> int:
        return (self.word_bits or 8) // 8

    @property
    def order(self) -> ByteOrder:
        return self.byte_order or "little"

    def skips(self, text: str) -> bool:
        """Return whether the user has said that this line is harmless."""
        return any(re.search(pattern, text, re.IGNORECASE) for pattern in self.skip)

    def require_pattern_within(self, bits: int) -> None:
        if (self.pattern or 0) >> bits:
            raise InputError(
                f"The pattern {self.pattern:#x} does not fit a word of {bits} bits. Mend --pattern or --word-bits."
            )

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {problem}.")


@dataclass
class LogReading:
    """How a file was read, so that a user can check that nothing was lost or misread."""

    format: str = ""
    rows_read: int = 0
    rows_skipped: int = 0  # neither empty rows nor the heading count
    skipped_lines: list[int] = field(default_factory=list)  # the first few
    address_radix: int | None = None
    data_radix: int | None = None
    address_unit: AddressUnit | None = None
    word_bits: int = 8  # the widest, if they vary
    notes: list[str] = field(default_factory=list)
    voltages: dict[str, list[str]] = field(default_factory=dict, repr=False)  # each supply's values at the faults
    written: Written = field(default=Written.everywhere(None), repr=False)  # the map keeps it

    def skip(self, line: int) -> None:
        self.rows_skipped += 1
        if len(self.skipped_lines) < _LISTED_LINES:
            self.skipped_lines.append(line)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass(frozen=True, eq=False)
class ImportedFaultMap(FaultMap):
    """A fault map that also says how its log was read."""

    reading: LogReading = field(default_factory=LogReading)

    def json_keys(self) -> dict[str, Any]:
        figures: dict[str, Any] = super().json_keys() | plain(self.reading)
        del figures["written"]  # `untested` says what it means
        return figures
