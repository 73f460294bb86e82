"""A log that lists faults, be it a table or a console's. The lines of both pass the same checks here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from faqonnx.chip.logs.conditions import Conditions
from faqonnx.chip.logs.passes import Passes
from faqonnx.chip.logs.settings import AddressUnit, ImportSettings, LogReading
from faqonnx.chip.logs.unread import UnreadLines

Fault = tuple[str, ...]  # a cell for each of the log's roles
Line = tuple[int, Sequence[Fault], str]  # its number, its faults, and any other text that must be shown to be harmless


@dataclass(frozen=True)
class Log:
    """What a reader found out about a file, and a function that goes through its lines. It may be read more than once."""

    settings: ImportSettings
    format: Literal["table", "console log"]
    lines: Callable[[Conditions, LogReading], Iterator[Line]]
    roles: tuple[str, ...]  # those that place a fault come first
    radices: dict[str, int]  # by role, where the heading or the tester's format says
    address_unit: AddressUnit | None  # likewise
    shows_patterns: bool = True  # false if the tester is known to write each word only once, with data of its own

    def faults(self, reading: LogReading) -> Iterator[tuple[int, Fault]]:
        """Yield each fault that belongs in the map with its line's number, and count the other lines in `reading`."""
        reading.format = self.format
        conditions, unread = Conditions(self.settings, reading), UnreadLines(self.settings)
        passes = Passes(self.settings, conditions)
        for line, faults, text in self.lines(conditions, reading):
            if faults:
                unread.check_faults(line, len(faults), text)
            elif text:
                unread.check(line, text, is_remark=self.format == "table")
                passes.read_text(line, text)
            if not faults or not conditions.admit(line):
                reading.skip(line)
                continue
            reading.rows_read += len(faults)
            for fault in faults:
                yield line, fault
        conditions.finish()
        unread.finish()
        reading.written |= passes.written()
