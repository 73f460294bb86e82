"""From a log's cells to numbers, in a radix that is stated or shown and never guessed."""

import re
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import islice

from faqonnx.base.errors import InputError
from faqonnx.chip.logs.columns import DATA_ROLES, PLACE_ROLES
from faqonnx.chip.logs.log import Log
from faqonnx.chip.logs.settings import LogReading

RADIX_NAMES = {2: "binary", 10: "decimal", 16: "hexadecimal"}
_MARKS = {"x": 16, "h": 16, "d": 10, "b": 2}
_MARKED = re.compile(r"(?:0(?=x|b[01_]+$)|\d*'(?=[hdb]))([xhdb])([0-9a-f_]+)|([0-9a-f_]+)h")
_UNMARKED = re.compile(r"([0-9a-f][0-9a-f_]*)(?:\.0)?")
_STUCK_AT = re.compile(r"^(s-?a|stuck[ _-]?(at)?)[ _-]?")
_MAX_DIGITS = 256
_CHUNK_ROWS = 1 << 13  # that are looked at together, before a radix is decided


class BadRow(Exception):
    """A row cannot be read. The message says why and what to do, and whoever knows the line's number adds it."""


def split_number(cell: str, role: str = "") -> tuple[int | None, str] | None:
    """Return the radix that a number is marked with, if any, and its digits. Return None if the cell is no number."""
    if len(cell) > _MAX_DIGITS:
        return None
    if cell.isdigit() and cell.isascii():  # far quicker to ask than the patterns
        return None, cell
    text = _STUCK_AT.sub("", cell.lower()) if role == "value" else cell.lower()
    if marked := _MARKED.fullmatch(text):
        return _MARKS[marked[1] or "h"], (marked[2] or marked[3]).replace("_", "")
    unmarked = _UNMARKED.fullmatch(text)
    return (None, unmarked[1].replace("_", "")) if unmarked else None


class NumberReader:
    """Parses a log's cells. Unmarked numbers make it look through the log, as far as it must to learn their radix."""

    def __init__(self, log: Log, reading: LogReading, places: dict[str, range]) -> None:
        """`places` gives, by role, the addresses that lie in the buffer."""
        self._log, self._settings, self._reading, self._places = log, log.settings, reading, places

    def parse(self, cell: str, role: str) -> int:
        """Return a cell's number, and record its radix. Where radices are mixed, that of the unmarked numbers is kept."""
        if (number := split_number(cell, role)) is None:
            raise BadRow(f"the {role} '{cell[:40]}' is not a whole number from 0 up. Mend or remove the row")
        mark, digits = number
        if mark == 2 and cell[1] in "bB" and self.radix(role) == 16:  # among hexadecimal numbers, 0B10 is one of them
            mark, digits = None, cell
        radix = mark or self.radix(role) or 10
        if role in PLACE_ROLES and not (mark and self._reading.address_radix):
            self._reading.address_radix = radix
        if role in DATA_ROLES and not (mark and self._reading.data_radix):
            self._reading.data_radix = radix
        try:
            return int(digits, radix)
        except ValueError:
            wanted = f"a whole number from 0 up in {RADIX_NAMES[radix]}"
            raise BadRow(f"the {role} '{cell[:40]}' is not {wanted}. Mend or remove the row") from None

    def hex_digits(self, cell: str, role: str) -> int:
        """Count a cell's hexadecimal digits. A cell in another radix counts 0."""
        mark, digits = split_number(cell) or (10, "")
        return len(digits) if (mark or self.radix(role) or 16) == 16 else 0

    def radix(self, role: str) -> int | None:
        """Return the radix of a column's unmarked numbers, or None if it makes no difference to them."""
        if role in DATA_ROLES:
            return self._settings.data_radix or self._log.radices.get(role) or self._data_radix
        if role in PLACE_ROLES:
            return self._settings.address_radix or self._log.radices.get(role) or self._address_radix
        return self._log.radices.get(role, 10)

    def _unmarked(self, roles: Collection[str]) -> Iterator[tuple[str, set[str]]]:
        """Yield the digits of these columns' unmarked numbers, a chunk at a time."""
        faults = self._log.faults(LogReading())
        while chunk := [cells for _, cells in islice(faults, _CHUNK_ROWS)]:
            for role in filter(roles.__contains__, self._log.roles):
                place = self._log.roles.index(role)
                numbers = {cell.lower(): split_number(cell) for cell in {cells[place] for cells in chunk}}
                digits = {number[1] for number in numbers.values() if number and number[0] is None}
                lengths = set(map(len, digits))  # beside 0024, 0b10 is no binary number
                yield role, digits | {cell for cell in numbers if cell.startswith("0b") and len(cell) in lengths}

    @cached_property
    def _data_radix(self) -> int | None:
        # A console's words may be of any width, so no radix is ruled out by a number's size.
        is_unbounded = self._log.format == "console log" and not self._settings.word_bits
        word = range(1 << (4 * _MAX_DIGITS if is_unbounded else 8 * self._settings.word_bytes))
        return self._only_radix(dict.fromkeys(DATA_ROLES, word), "data", "word")

    @cached_property
    def _address_radix(self) -> int | None:
        return self._only_radix(self._places, "address", "buffer")

    def _only_radix(self, ranges: dict[str, range], subject: str, room: str) -> int | None:
        """Return the one radix in which these roles' unmarked numbers can be read, or None if all give the same.

        A letter rules out all but hexadecimal. The size that the user gave rules out those that overflow it.
        """
        possible, example = set(RADIX_NAMES), ""
        for role, cells in self._unmarked(ranges):
            if not all(map(str.isdigit, cells)):
                return 16
            long = [cell for cell in cells if len(cell.lstrip("0")) > 1]
            example = max([example, *long], key=lambda cell: (len(cell), cell))
            possible -= {2} if any(cell.strip("01") for cell in cells) else set()
            possible = {radix for radix in possible if all(int(cell, radix) in ranges[role] for cell in cells)}
            if example and len(possible) < 2:  # a later number that contradicts it is refused with its line
                break
        if not example:
            return None
        if not possible:
            return 10  # the number that is too large is then refused with its line
        # Decimal numbers are not padded with zeros, so that the size is then more likely to be wrong.
        if len(possible) > 1 or (possible == {10} and example.startswith("0")):
            raise InputError(
                f"{self._settings.path}: nothing marks the radix of the {subject} {example}. State it with"
                f" --{subject}-radix 10 or 16, or 2 for binary."
            )
        (radix,) = possible
        self._reading.note(
            f"Each {subject} value is read as {RADIX_NAMES[radix]}, since only then do all fit the {room}."
        )
        return radix
