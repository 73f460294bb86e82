"""The tests that a log shows to have run to their end.

They wrote values that no fault's line may show. If the log states which addresses were tested, they must
cover the buffer.
"""

import re

from faqonnx.base.errors import listing
from faqonnx.chip.logs.conditions import Conditions
from faqonnx.chip.logs.settings import ImportSettings
from faqonnx.chip.written import Written

# Every pattern here is for text in lower case.
_PASSED_PATTERN = re.compile(
    r"\bpattern[ :=]+(?:0x((?:[0-9a-f]{2}){1,8})|((?:00|ff){1,8}))\W+(?:ok|pass(?:ed)?|done|(?:0|no) errors)\W*$"
)
# U-Boot's mtest inverts its data in each second iteration, and a pass of MemTest86 has moving inversions.
_INVERTING_TEST = re.compile(r"tested (?:[2-9]|[1-9]\d+) iteration\(s\)|finished pass #\d+ \(cumulative")
_RANGE = re.compile(
    r"\b(?:mtest|test(?:ing)?|write|writing|range|region)\b[a-z :=]{0,40}?\b(?P<start>(?:0x)?[0-9a-f]+)"
    r"(?: ?(?:\.{2,}|-|to) ?|,? (?P<is_length>len|length|size)[ :=]+| )"
    r"(?P<end>0x[0-9a-f]+|(?=[a-f]*\d|f)[0-9a-f]{3,})\b(?! ?[kmg]i?b)"
)


class Passes:
    """The values that finished tests wrote, kept by the voltages at which they ran."""

    def __init__(self, settings: ImportSettings, conditions: Conditions) -> None:
        self._settings, self._conditions = settings, conditions
        self._found: dict[tuple[str, ...], Written] = {}
        self._ranges: list[tuple[int, int, int, tuple[str, ...]]] = []  # start, end, line and voltages

    def read_text(self, line: int, text: str) -> None:
        if stated := _RANGE.search(text.lower()):
            is_decimal = self._settings.address_radix == 10
            start, end = (
                int(each, 10 if is_decimal and each.isdigit() else 16) for each in stated.group("start", "end")
            )
            # An end such as 0xfff or 0xffc is the address of the last byte or word, and not of the one after it.
            end = start + end if stated["is_length"] else (end | 7) + 1 if end % 16 else end
            self._ranges.append((start, end, line, self._conditions.voltages))
        if passed := _PASSED_PATTERN.search(text.lower()):
            digits = passed[1] or passed[2]
            width = max(len(digits) // 2, self._settings.word_bytes)
            written = Written.of_pattern(int(digits, 16).to_bytes(width, self._settings.order))
        elif _INVERTING_TEST.search(text.lower()):
            written = Written.everywhere("both")
        else:
            return
        voltages = self._conditions.voltages
        self._found[voltages] = self._found.get(voltages, written) | written

    def written(self) -> Written:
        """Return what was written at the voltage of the map's faults. Call it when the whole log has been read."""
        self._require_whole_buffer()
        united = Written.everywhere(None)
        for voltages, written in self._found.items():
            if self._conditions.are_of_map(voltages):
                united |= written
        return united

    def _require_whole_buffer(self) -> None:
        settings = self._settings
        ranges = sorted({each[:3] for each in self._ranges if not each[3] or self._conditions.are_of_map(each[3])})
        reached = settings.base
        for start, end, _ in ranges:
            reached = max(reached, end) if start <= reached else reached
        stop = settings.base + settings.size // (settings.word_bytes if settings.address_unit == "word" else 1)
        if ranges and reached < stop:
            tested = listing(list(dict.fromkeys(f"{start:#x} to {end:#x}" for start, end, _ in ranges)))
            raise settings.error(
                ranges[0][2],
                f"the log tests {tested}, but the buffer runs from {settings.base:#x} to {stop:#x}, so the map may lack"
                " faults. Test the whole buffer, or check --base, --rows, --columns and --address-unit",
            )
