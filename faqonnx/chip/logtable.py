"""A tester's log as columns of numbers: finding which column is which, and in what radix."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from faqonnx.errors import InputError
from faqonnx.tables import read_rows
from faqonnx.weight import Array

Row = tuple[int, list[str]]
MAX_ROWS = 20_000_000
_NAMES = {
    "address": "address addr adr wordaddress wordaddr failaddress failaddr location",
    "byteaddress": "byteaddress byteaddr byteoffset",
    "row": "row",
    "column": "column col",
    "bit": "bit bitindex bitposition bitpos bitnumber",
    "value": "value stuck stuckat stuckvalue stuckatvalue polarity faulttype",
    "read": "read content storeddata word actual observed got readdata dataread readvalue valueread readback rdata",
    "expected": "expected exp pattern written golden expecteddata dataexpected expectedvalue valueexpected wdata",
    "mask": "mask xor failmask errormask faultmask xormask",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_PLACES = (("address",), ("byteaddress",), ("row", "column"))
_FAULTS = (("bit", "value"), ("read", "expected"), ("expected", "mask"))
_DATA = ("read", "expected", "mask")
_RADIX_HINT = re.compile(r"[\s_(\[]+(hex|dec|bin)[a-z]*[)\]]?$")
_RADICES = {"hex": 16, "dec": 10, "bin": 2, "x": 16, "h": 16, "d": 10, "b": 2}
_MARKED = re.compile(r"0(x)([0-9a-f_]+)|\d*'([hdb])([0-9a-f_]+)|0(b)([01_]+)")
_DECORATION = re.compile(r"[-=_*+]{3,}$|(grand )?total\b|end of\b", re.IGNORECASE)
_MEMORY = re.compile(r"(bank|die|chip|device|dut|site|macro|instance)([ _]?(id|no|number))?", re.IGNORECASE)
_MAX_TITLE = 200  # lines
_FIELDS_HELP = (
    "Name the columns in order with --fields, such as address,read,expected or address,bit,value; - skips one"
)


@dataclass(frozen=True)
class LogTable:
    path: Path
    lines: list[int]
    cells: dict[str, list[str]]  # by role
    radices: dict[str, int]  # where the heading says

    @classmethod
    def read(cls, path: Path, fields: Sequence[str], has_pattern: bool) -> "LogTable":
        rows = _without_comments(read_rows(path), has_pattern)
        top = list(islice(rows, _MAX_TITLE))
        heading, top, roles = _find_heading(path, top, fields, has_pattern)
        hints = {role: _RADIX_HINT.search((fields or heading)[place].lower()) for role, place in roles.items()}
        table = cls(
            path, [], {role: [] for role in roles}, {role: _RADICES[hint[1]] for role, hint in hints.items() if hint}
        )
        needed, columns = max(roles.values()) + 1, [(table.cells[role], place) for role, place in roles.items()]
        memories = {
            place: top[0][1][place : place + 1]
            for place, name in enumerate(heading)
            if top and not fields and _MEMORY.fullmatch(name)
        }
        for line, cells in chain(top, rows):
            if cells == heading or _DECORATION.match(cells[0]):  # a heading comes again where logs were joined
                continue
            if len(cells) < needed:
                raise InputError(
                    f"{path}, line {line}: there are {len(cells)} columns, not {needed}. Mend or remove the row."
                )
            if len(table.lines) == MAX_ROWS:
                raise InputError(f"{path} has over {MAX_ROWS:,} rows. Split the log, and merge the maps.")
            for place, seen in memories.items():
                if seen != cells[place : place + 1]:
                    raise InputError(
                        f"{path}, line {line}: the {heading[place]} changes, and a map is of one memory. Split the log by it."
                    )
            table.lines.append(line)
            for column, place in columns:
                column.append(cells[place])
        return table

    def fail(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {problem}.")

    def numbers(self, word_bits: int, address_radix: int | None, data_radix: int | None) -> dict[str, Array]:
        """Every column as uint64."""
        distinct = {role: {cell.lower() for cell in set(cells)} for role, cells in self.cells.items()}
        bare = {role: _unmarked(cells) for role, cells in distinct.items()}
        data = {cell for role in _DATA for cell in bare.get(role, ())}
        places = {cell for roles in _PLACES for role in roles for cell in bare.get(role, ())}
        numbers = {}
        for role in self.cells:
            if role in _DATA:
                radix = data_radix or self.radices.get(role) or self._data_radix(data, word_bits)
            elif role in ("bit", "value"):
                radix = 10
            else:
                radix = address_radix or self.radices.get(role) or self._address_radix(places, _has_letters(data))
            asked = data_radix if role in _DATA else address_radix
            looks_binary = {cell for cell in distinct[role] if cell.startswith("0b")} if asked == 16 else set()
            numbers[role] = self._parse(role, radix, bare[role] | looks_binary)
        return numbers

    def _data_radix(self, cells: set[str], word_bits: int) -> int:
        if cells and all(len(cell) == word_bits and set(cell) <= {"0", "1"} for cell in cells):
            return 2
        if _has_letters(cells):
            return 16
        cells = set(filter(str.isdigit, cells))  # the others are refused with their line
        longest = max((cell.lstrip("0") for cell in cells), key=len, default="")
        if len(longest) < 2 or len(longest) > -(-word_bits // 4):  # the same in both, or too large for hexadecimal
            return 10
        raise InputError(
            f"{self.path}: data such as {longest} may be decimal or hexadecimal. Say which with --data-radix 10 or 16."
        )

    def _address_radix(self, cells: set[str], data_is_hex: bool) -> int:
        if _has_letters(cells):
            return 16
        long = sorted(cell for cell in cells if cell.isdigit() and len(cell.lstrip("0")) > 1)
        if long and all(set(cell) <= {"0", "1"} for cell in cells) and len(long[0]) > 7:
            raise InputError(
                f"{self.path}: addresses such as {long[0]} may be binary. Say so with --address-radix 2, 10 or 16."
            )
        # Hexadecimal addresses would hardly go this long without a letter, unless they are multiples of 16.
        unlikely_hex = len({cell[-2:] for cell in long}) > 30
        if long and not unlikely_hex and (data_is_hex or long[0].startswith("0")):
            raise InputError(
                f"{self.path}: addresses such as {long[0]} may be decimal or hexadecimal. Say which with --address-radix 10 or 16."
            )
        return 10

    def _parse(self, role: str, radix: int, bare: set[str]) -> Array:
        values = {}
        for cell in set(self.cells[role]):
            text = cell.lower()
            try:
                if role == "value":
                    text = re.sub(r"^(s-?a|stuck[ _-]?(at)?)[ _-]?", "", text)
                if text in bare or role == "value":
                    values[cell] = int(text.removesuffix(".0"), radix)
                else:
                    mark, digits = (
                        filter(None, match.groups()) if (match := _MARKED.fullmatch(text)) else ("h", text[:-1])
                    )
                    values[cell] = int(digits, _RADICES[mark])
            except ValueError:
                values[cell] = -1
        if bad := {cell for cell, value in values.items() if not 0 <= value < 1 << 64}:
            row, cell = next((row, cell) for row, cell in enumerate(self.cells[role]) if cell in bad)
            raise self.fail(row, f"the {role} '{cell[:40]}' is not a whole number from 0 up. Mend or remove the row")
        return np.fromiter(map(values.__getitem__, self.cells[role]), np.uint64, len(self.lines))


def _find_heading(
    path: Path, top: list[Row], fields: Sequence[str], has_pattern: bool
) -> tuple[list[str], list[Row], dict[str, int]]:
    """The heading, the rows after it, and the place of each column that is needed. Only a title is ever skipped."""
    if unknown := [name for name in fields if name != "-" and _role(name) is None]:
        raise InputError(f"--fields names the unknown column {unknown[0]}. The columns are {', '.join(_NAMES)}.")
    place = next((place for place, (_, cells) in enumerate(top) if _roles(cells, has_pattern)), None)
    heading = [] if place is None else top[place][1]
    if not (roles := _roles(fields or heading, has_pattern)):
        cause = "--fields does not say" if fields else "it has no heading that says"
        raise InputError(
            f"{path}: {cause}, once each, where a fault is and what was read. {_FIELDS_HELP}."
            " If all words were written alike, give --pattern."
        )
    if place is None:  # the title ends at the first row with a number where the address should be
        first = next(iter(roles.values()))
        starts = (
            at
            for at, (_, cells) in enumerate(top)
            if len(cells) > max(roles.values()) and re.search(r"\d|^[a-fA-F]+$", cells[first])
        )
        return [], top[next(starts, 0) :], roles
    rows = [row for row in top[place + 1 :] if not _DECORATION.match(row[1][0])]
    if rows and not fields and len(rows[0][1]) > len(heading):
        cause = f"the heading names {len(heading)} columns, but this row has {len(rows[0][1])}"
        raise InputError(f"{path}, line {rows[0][0]}: {cause}. {_FIELDS_HELP}.")
    return heading, rows, roles


def _without_comments(rows: Iterator[Row], has_pattern: bool) -> Iterator[Row]:
    """A comment may be the heading."""
    for line, cells in rows:
        if not cells[0].startswith(("#", "//")):
            yield line, cells
        elif _roles(names := cells[not cells[0].strip("#/") :], has_pattern):  # the mark may be a cell of its own
            yield line, names


def _role(name: str) -> str | None:
    return _ROLES.get(re.sub(r"[^a-z]", "", _RADIX_HINT.sub("", name.lower())))


def _roles(names: Sequence[str], has_pattern: bool) -> dict[str, int]:
    """The columns that are needed and their places, or nothing if these names do not make a log."""
    found = [_role(name) for name in names]
    if "bit" not in found and "read" not in found:
        found = ["read" if role == "value" else role for role in found]
    single = {role for role in found if found.count(role) == 1}
    place = next((roles for roles in _PLACES if single.issuperset(roles)), None)
    fault = next(
        (roles for roles in _FAULTS if (single | {"expected"} if has_pattern else single).issuperset(roles)), None
    )
    return {role: found.index(role) for role in place + fault if role in single} if place and fault else {}


def _unmarked(cells: set[str]) -> set[str]:
    """The numbers that do not name their radix. Among bare hexadecimal ones, 0b10 is one of them."""
    bare = {cell for cell in cells if not cell.endswith("h") and not _MARKED.fullmatch(cell)}
    return bare | {cell for cell in cells if cell.startswith("0b")} if _has_letters(bare) else bare


def _has_letters(cells: set[str]) -> bool:
    return any(not cell.isdigit() and re.fullmatch(r"[0-9a-f]+", cell) for cell in cells)
