"""A log in columns: finding its heading, and telling its faults from titles, comments and footers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter

from faqonnx.base.errors import InputError, listing
from faqonnx.base.tables import find_separator, read_rows
from faqonnx.chip.logs.columns import FIELDS_HELP, NAMES, find_roles, is_extent, radix_of, role_of
from faqonnx.chip.logs.conditions import Conditions, is_condition
from faqonnx.chip.logs.console import gives_place, labelled_fault
from faqonnx.chip.logs.log import Line, Log
from faqonnx.chip.logs.numbers import split_number
from faqonnx.chip.logs.settings import ImportSettings, LogReading
from faqonnx.chip.logs.unread import require_no_failure

_MAX_TITLE = 200  # rows
_COMMENT_MARKS = ("#", "//")
_UNMARKED_UTF16 = re.compile(r"(?:[!-~]\0){3}")
_SPREADSHEET_ERROR = re.compile(r"#(ref!|value!|n/a|name\?|num!|div/0!|null!)", re.IGNORECASE)
_REMARK = re.compile(r"#|//|[-=_*+]{3,}$|(grand )?total\b|end of\b", re.IGNORECASE)


def find_table(settings: ImportSettings) -> Log | None:
    """Return the file as a table, or None if neither a heading nor --fields names its columns."""
    fields = settings.fields
    if unknown := [name for name in fields if name != "-" and role_of(name) is None]:
        raise InputError(f"--fields names the unknown column {unknown[0]}. The columns are {', '.join(NAMES)}.")
    heading_line, heading = _find_heading(settings)
    names = fields or heading
    if not (roles := find_roles(names, has_pattern=settings.pattern is not None)):
        if fields:
            raise no_columns(settings, "--fields does not say")
        return None
    return Log(
        settings,
        "table",
        _Table(settings, roles, heading, heading_line).lines,
        tuple(roles),
        radices={role: radix for role, place in roles.items() if (radix := radix_of(names[place]))},
        address_unit="word" if "address" in roles and "word" in names[roles["address"]].lower() else None,
    )


@dataclass(frozen=True)
class _Table:
    """Tells a table's faults from its other rows."""

    settings: ImportSettings
    roles: dict[str, int]  # the place of each column that is needed
    heading: list[str]  # empty if only --fields names the columns
    heading_line: int  # 0 likewise

    def lines(self, conditions: Conditions, reading: LogReading) -> Iterator[Line]:
        watched = {name: place for place, name in enumerate(self.heading) if is_condition(name)}
        self._check_ignored({*self.roles.values(), *watched.values()}, reading)
        needed, started, fault_of = max(self.roles.values()) + 1, False, itemgetter(*self.roles.values())
        read, expected = self.roles.get("read"), self.roles.get("expected")
        for line, cells in read_rows(self.settings.path, errors="replace"):
            if line == self.heading_line:
                continue
            if self.settings.skip and self.settings.skips(" ".join(cells)):
                yield line, (), ""
                continue
            fits = needed <= len(cells) <= (len(self.heading) or len(cells))
            if not started or not fits or cells == self.heading or _REMARK.match(cells[0]):
                if not self._holds_fault(line, cells, started=started):
                    conditions.read_text(text := " ".join(cells))
                    yield line, (), "" if self._is_heading_or_disabled(cells) else text
                    continue
                if cells[0].lower() in ("total", "grand total"):
                    reading.note("A row named Total has an address and data, and was read as a fault.")
            started = True
            if read is not None and expected is not None and cells[read] == cells[expected]:
                require_no_failure(self.settings, line, " ".join(cells))
            for name, place in watched.items():
                if place < len(cells) and cells[place]:  # a spreadsheet may give a value only where it changes
                    conditions.current[name] = cells[place]
            yield line, [fault_of(cells)], ""
        if not started and not self.heading:
            raise InputError(f"{self.settings.path} has no row that fits --fields. {FIELDS_HELP}.")
        if not started and reading.rows_skipped:
            raise self.settings.error(
                reading.skipped_lines[0],
                "this line was skipped and no row was read, so the log does not show a healthy chip. Check that it is"
                " whole. If the test did find no fault, leave only the heading",
            )

    def _check_ignored(self, used: set[int], reading: LogReading) -> None:
        """Note the columns that are not read. Refuse one that may stand for more faults, unless --fields skips it."""
        ignored = {place: name for place, name in enumerate(self.heading) if name and place not in used}
        for place, name in ignored.items():
            if is_extent(name) and place >= len(self.settings.fields):
                raise self.settings.error(
                    self.heading_line,
                    f"the column {name} is not read, and may make a row stand for more than one failing word or bit. Log"
                    " each on a row of its own. If it does not, name the columns with --fields, and - for this one",
                )
        if ignored:
            names = listing(list(ignored.values()))
            reading.note(f"These columns were ignored: {names}. Check that none names a chip or a voltage.")

    def _holds_fault(self, line: int, cells: list[str], *, started: bool) -> bool:
        """Return whether a row is data. One that parses is, whatever its first cell says. A broken one is refused."""
        settings, needed = self.settings, max(self.roles.values()) + 1
        if _SPREADSHEET_ERROR.fullmatch(cells[0]):
            raise settings.error(line, f"the row starts with the spreadsheet error {cells[0].upper()}. Mend that cell")
        numbers = {
            role for role, place in self.roles.items() if place < len(cells) and split_number(cells[place], role)
        }
        parses = len(numbers) == len(self.roles)
        if line < self.heading_line:
            if not cells[0].startswith(_COMMENT_MARKS) and (parses or labelled_fault(" ".join(cells), settings)):
                raise settings.error(line, "this row reads as a fault, but is above the heading. Move or remove it")
            return False
        if cells[0] in _COMMENT_MARKS and not (parses and len(cells) == len(self.heading or settings.fields)):
            self._check_repeated_heading(line, cells if cells == self.heading else cells[1:])
            return False
        if not cells[0].startswith(_COMMENT_MARKS) and self._is_shifted(cells):
            raise settings.error(
                line, "this row has more cells than the heading. Put quotes around a cell of several words"
            )
        if not parses:
            if self._check_repeated_heading(line, cells):
                return False
            if _REMARK.match(cells[0]) and (len(numbers) < 2 or 0 in self.roles.values()):
                return False
            if not started and not numbers and not re.search(r"\d", "".join(cells)):  # such as a row of units
                return False
            if not started and not self.heading and not self._starts_data(cells, numbers):
                return False
        if len(cells) < needed:
            raise settings.error(line, f"there are {len(cells)} columns, not {needed}. Mend or remove the row")
        if not started and not settings.fields and len(cells) > len(self.heading):
            cause = f"the heading names {len(self.heading)} columns, but this row has {len(cells)}"
            raise settings.error(line, f"{cause}. {FIELDS_HELP}")
        return True

    def _is_heading_or_disabled(self, cells: list[str]) -> bool:
        """Return whether a row repeats the heading, or is only numbers that the user has made a comment of."""
        is_comment = cells[0].startswith(_COMMENT_MARKS)
        bare = [cell for cell in (cells[0].lstrip("#/ "), *cells[1:]) if cell]
        is_disabled = is_comment and len(bare) >= len(self.roles) and all(split_number(cell) for cell in bare)
        return bare == self.heading or cells == self.heading or is_disabled

    def _is_shifted(self, cells: list[str]) -> bool:
        """Return whether a separator in a leading cell, as in `End of life`, may have pushed the numbers to the right."""
        extra = len(cells) - len(self.heading)
        if extra <= 0 or self.settings.fields or 0 in self.roles.values():
            return False
        return all(split_number(cells[place + extra], role) for role, place in self.roles.items())

    def _starts_data(self, cells: list[str], numbers: set[str]) -> bool:
        """Return whether this row ends the title of a log without a heading. Any fault does, even a broken one."""
        address_place = next(iter(self.roles.values()))
        is_whole = len(cells) > max(self.roles.values())
        is_cut = all(split_number(cell) and re.search(r"\d", cell) for cell in cells)
        return len(numbers) > 1 or is_cut or (is_whole and re.match(r"\W?\d", cells[address_place]) is not None)

    def _check_repeated_heading(self, line: int, cells: list[str]) -> bool:
        """Return whether the row repeats the heading, as where logs were joined. It must not move the columns."""
        has_pattern = self.settings.pattern is not None
        roles = find_roles(cells, has_pattern=has_pattern)
        if roles and self.heading and roles != find_roles(self.heading, has_pattern=has_pattern):
            raise self.settings.error(line, "this heading has other columns than the first. Split the log here")
        return bool(roles)


def no_columns(settings: ImportSettings, cause: str) -> InputError:
    return InputError(
        f"{settings.path}: {cause}, once each, where a fault is and what was read. {FIELDS_HELP}."
        " If all words were written alike, give --pattern."
    )


def _find_heading(settings: ImportSettings) -> tuple[int, list[str]]:
    """Return the first row that names the columns of a log, even in a comment, or (0, []) if there is none."""
    top = list(islice(read_rows(settings.path, errors="replace"), _MAX_TITLE))
    for at, (line, cells) in enumerate(top):
        text = " ".join(cells)
        if _UNMARKED_UTF16.search(text):
            raise settings.error(line, "this looks like UTF-16 without a byte-order mark. Save the file as UTF-8")
        roles = find_roles(cells, has_pattern=settings.pattern is not None)
        if not roles or labelled_fault(text, settings) or gives_place(text):
            continue
        if cells[0] in _COMMENT_MARKS:  # a comment's mark, or else the name of a column of row numbers
            first = next((row for _, row in top[at + 1 :] if not _REMARK.match(row[0])), cells)
            if find_separator(settings.path) == " " or len(first) <= max(roles.values()):
                return line, cells[1:]
        return line, cells
    return 0, []
