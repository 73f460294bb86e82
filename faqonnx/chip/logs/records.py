"""What the readers of logs are given, and what they give back."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Protocol

from faqonnx.base.errors import InputError
from faqonnx.base.results import plain
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.written import Written

ByteOrder = Literal["little", "big"]
ReadWord = Literal["first", "second"]
AddressUnit = Literal["byte", "word"]
Row = tuple[int, list[str]]  # a line number and its cells
_CHUNK_ROWS = 1 << 13
_LISTED_LINES = 20


@dataclass(frozen=True)
class ImportSettings:
    """The log's path, and what the user said about it. `import_faultmap` explains the fields."""

    path: Path
    rows: int
    columns: int
    fields: list[str] = field(default_factory=list)
    word_bits: int | None = None
    byte_order: ByteOrder = "little"
    byte_order_given: bool = False
    pattern: int | None = None
    base: int = 0
    address_unit: AddressUnit | None = None
    address_radix: int | None = None
    data_radix: int | None = None
    voltage: str | None = None
    cell_bits: int | None = None
    read_word: ReadWord | None = None
    skip: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def word_bytes(self) -> int:
        return (self.word_bits or 8) // 8

    def skips(self, text: str) -> bool:
        """Return whether the user has said that this line is harmless."""
        return any(re.search(pattern, text, re.IGNORECASE) for pattern in self.skip)

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {problem}.")


@dataclass
class Reading:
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

    reading: Reading = field(default_factory=Reading)

    def json_keys(self) -> dict[str, Any]:
        figures: dict[str, Any] = super().json_keys() | plain(self.reading)
        del figures["written"]  # `untested` says what it means
        return figures


class Log(Protocol):
    """A file that lists faults. It may be read more than once."""

    settings: ImportSettings
    roles: dict[str, int]  # the place of each column that is needed
    radices: dict[str, int]  # by role, where the heading or the tester's format says
    address_unit: AddressUnit | None  # likewise
    is_console: bool
    shows_patterns: bool  # false if the tester is known to write each word only once, with data of its own

    def rows(self, reading: Reading) -> Iterator[Row]:
        """Yield the rows that hold a fault, and count the others in `reading`."""


@dataclass(frozen=True)
class Chunk:
    """Some rows of a log, by column. Only one is held at a time, so memory does not grow with the log."""

    lines: list[int]
    cells: dict[str, list[str]]  # by role


def chunks(log: Log, reading: Reading) -> Iterator[Chunk]:
    """Read the log from its start, a few thousand rows at a time."""
    rows = log.rows(reading)
    while some := list(islice(rows, _CHUNK_ROWS)):
        reading.rows_read += len(some)
        yield Chunk(
            lines=[line for line, _ in some],
            cells={role: [cells[place] for _, cells in some] for role, place in log.roles.items()},
        )
