"""The tests that a log shows to have run to their end. They wrote values that no fault's line may show."""

import re

from faqonnx.chip.logs.conditions import Conditions
from faqonnx.chip.logs.records import ImportSettings
from faqonnx.chip.written import Written

# Every pattern here is for text in lower case.
_PASSED_PATTERN = re.compile(
    r"\bpattern[ :=]+(?:0x((?:[0-9a-f]{2}){1,8})|((?:00|ff){1,8}))\W+(?:ok|pass(?:ed)?|done|(?:0|no) errors)\W*$"
)
# U-Boot's mtest inverts its data in each second iteration, and a pass of MemTest86 has moving inversions.
_INVERTING_TEST = re.compile(r"tested (?:[2-9]|[1-9]\d+) iteration\(s\)|finished pass #\d+ \(cumulative")


class Passes:
    """The values that finished tests wrote, kept by the voltages at which they ran."""

    def __init__(self, settings: ImportSettings, conditions: Conditions) -> None:
        self._settings, self._conditions = settings, conditions
        self._found: dict[tuple[str, ...], Written] = {}

    def read_text(self, text: str) -> None:
        if passed := _PASSED_PATTERN.search(text.lower()):
            digits = passed[1] or passed[2]
            width = max(len(digits) // 2, self._settings.word_bytes)
            written = Written.of_pattern(int(digits, 16).to_bytes(width, self._settings.byte_order))
        elif _INVERTING_TEST.search(text.lower()):
            written = Written.everywhere("both")
        else:
            return
        voltages = self._conditions.voltages
        self._found[voltages] = self._found.get(voltages, written) | written

    def written(self) -> Written:
        """Return what was written at the voltage of the map's faults. Call it when the whole log has been read."""
        united = Written.everywhere(None)
        for voltages, written in self._found.items():
            if self._conditions.are_of_map(voltages):
                united |= written
        return united
