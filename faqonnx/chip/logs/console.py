"""A console's log, in which lines with labelled values stand among others."""

import re
from collections.abc import Iterator
from functools import lru_cache, partial

from faqonnx.base.tables import read_lines
from faqonnx.chip.logs.columns import DATA_ROLES, NAMES, PLACE_ROLES, find_roles, role_of
from faqonnx.chip.logs.conditions import Conditions
from faqonnx.chip.logs.fragments import Fragments
from faqonnx.chip.logs.log import Line, Log
from faqonnx.chip.logs.settings import ImportSettings, LogReading
from faqonnx.chip.logs.unread import require_no_failure

# Every pattern here is for text in lower case.
_HEX = "[0-9a-f]+"
_CONSOLE_LABELS = {"@": "address", "at": "address", "found": "read", "bad": "read", "act": "read"}
_CONSOLE_LABELS |= {"good": "expected", "wrote": "expected", "expect": "expected", "should be": "expected"}
_VAGUE_LABELS = ("at", "pattern", "word", "location", "bad", "good", "found")  # a plainer label on the line wins
_LABELS = sorted([*" ".join(NAMES.values()).split(), *_CONSOLE_LABELS], key=len, reverse=True)
_LABELLED = re.compile(
    rf"(?<![a-z0-9_])({'|'.join(_LABELS).replace('_', '[ _-]?')})(?:(?<=@)|[\s:=\"]+)"
    rf"(?=((?:0x|\d*'[hdb]|sa)?[0-9a-f][0-9a-f_]*h?)(?![\w]|[.:/-]\d))"
)
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[a-z]|\x08")

# The formats are those of app/error.c in MemTest86+, cmd/mem.c in U-Boot, src/worker.cc in stressapptest,
# libbase/memtest.c in LiteX and tests.c in memtester.
_MEMTEST_PLACE = r"\b([0-9a-f]{9,}) +(?:\( *[\d.]+ ?[kmgt]?b\)|- +[\d.]+ ?mb)"
_MEMTEST_PLUS = re.compile(rf"{_MEMTEST_PLACE} +({_HEX}) +({_HEX})\b")
_STRESSAPPTEST = re.compile(
    rf"miscompare on .* at 0x({_HEX})\(0x({_HEX})[:)].*?\bread:(0x{_HEX}), reread:(0x{_HEX}),? expected:(0x{_HEX})"
)
_KNOWN_TESTER = re.compile(
    rf"\[mem (error|warning)|mem error @|failure \(read/write\)|miscompare on|memtest_\w+ error|b\) +{_HEX}|mb +{_HEX}"
)
_WIRING_FAULT = re.compile(
    r"failure: address bit|failure \(data line\)|\[mem error - addr|tag from 0x|memtest_addr error"
)
_TWO_COPIES = re.compile(rf"failure: 0x{_HEX} != 0x{_HEX} at (offset|physical address)")
_UNLABELLED_PAIR = re.compile(rf"\b((?:0x)?{_HEX}) (?:vs\.?|!=|<>) ((?:0x)?{_HEX})\b")
_FAULT_FORMS = re.compile(
    rf"miscompare on cpu \d+\((<-\d+|0x{_HEX})\) at 0x{_HEX}\([^)]*\):|reread:0x{_HEX}|'\w+' read error"
    rf"|(\b\d+ +){{0,3}}{_MEMTEST_PLUS.pattern}( +{_HEX}){{0,3}}|{_UNLABELLED_PAIR.pattern}"
)
_END_OF_TEST = re.compile(
    r"iteration\(s\) with [\d,]+ errors|found \d+ hardware incidents|cumulative error count: \d|^memtest (ok|ko)"
)


def find_console_log(settings: ImportSettings) -> Log | None:
    """Return the file as a console log, or None if it has neither a fault nor a tester's last word.

    Its first fault decides which roles all must have.
    """
    first, roles, has_ended = "", tuple[str, ...](), False
    for line, text in _texts(settings):
        if faults := _faults(line, text, settings, LogReading()):
            first, roles = text, tuple(faults[0])
            break
        has_ended = has_ended or (_END_OF_TEST.search(text) is not None and not settings.skips(text))
    if not first and not has_ended:
        return None
    known = _KNOWN_TESTER.search(first) is not None  # these count bytes, and write padded words in hexadecimal
    return Log(
        settings,
        "console log",
        partial(_lines, settings, roles, first, known),
        roles,
        radices=dict.fromkeys(PLACE_ROLES + DATA_ROLES, 16) if known else {},
        address_unit="byte" if known else "word" if re.search(r"word[ _-]?addr", first) else None,
        shows_patterns="memtest_" not in first,  # LiteX writes random data, once
    )


def _lines(
    settings: ImportSettings,
    roles: tuple[str, ...],
    first: str,
    pads: bool,
    conditions: Conditions,
    reading: LogReading,
) -> Iterator[Line]:
    fragments = Fragments(settings, first, pads_words=pads)
    for line, text in _texts(settings):
        conditions.read_text(text)
        if faults := _faults(line, text, settings, reading):
            fragments.check_fault(line, text, faults[-1])
            if any(tuple(fault) != roles for fault in faults):
                raise settings.error(line, "this fault has other labels than the first. Split the log here")
            yield line, [tuple(fault.values()) for fault in faults], _without_values(text)
        elif settings.skips(text):
            yield line, (), ""
        else:
            fragments.check_other(line, text)
            yield line, (), text
    fragments.finish()


def gives_place(text: str) -> bool:
    """Return whether a line has an address, row or column with its number, as no heading has."""
    return any(role in PLACE_ROLES and re.search(r"\d", cell) for role, cell in _labelled_values(text.lower()))


def labelled_fault(text: str, settings: ImportSettings) -> dict[str, str]:
    """Return the fault that a line's labelled values describe, or an empty dict if they describe none."""
    values = _labelled_values(text.lower())
    places = _roles(tuple(role for role, _ in values), settings.pattern is not None)
    return {role: values[place][1] for role, place in places.items()}


@lru_cache(maxsize=64)
def _roles(names: tuple[str, ...], has_pattern: bool) -> dict[str, int]:
    return find_roles(names, has_pattern=has_pattern)


@lru_cache(maxsize=256)
def _role(label: str) -> str:
    return _CONSOLE_LABELS.get(label) or role_of(label) or ""


def _labelled_values(text: str) -> list[tuple[str, str]]:
    """Return the role and the text of each labelled value on a line."""
    pairs = _LABELLED.findall(text)
    plain = {_role(label) for label, _ in pairs if label not in _VAGUE_LABELS}
    return [(_role(label), cell) for label, cell in pairs if label not in _VAGUE_LABELS or _role(label) not in plain]


def _without_values(text: str) -> str:
    """Return a fault's line without the values that are read from it."""
    if " vs" in text or "!=" in text or "<>" in text or _KNOWN_TESTER.search(text):  # the pattern alone is slow
        text = _FAULT_FORMS.sub(" ", text)
    for value in reversed(list(_LABELLED.finditer(text))):
        text = text[: value.start()] + " " * (value.end(2) - value.start()) + text[value.end(2) :]
    return text


def _texts(settings: ImportSettings) -> Iterator[tuple[int, str]]:
    for line, text in read_lines(settings.path):
        if text := _TERMINAL_CODES.sub(" ", text.replace("\0", "").lower()).strip():
            yield line, text


def _faults(line: int, text: str, settings: ImportSettings, reading: LogReading) -> list[dict[str, str]]:
    """Return the faults on a line, each as its cells by role. A failure of a known kind that cannot be placed is refused."""
    if settings.skips(text):
        return []
    if _TWO_COPIES.search(text):
        raise settings.error(
            line,
            "memtester reports a failure, but it compares two copies and does not say which is wrong. Retest with a tester"
            " that gives the address and the expected word, or import dumps",
        )
    if _WIRING_FAULT.search(text):
        raise settings.error(
            line,
            "the tester reports a fault of an address or data line, which no map of cells can hold. Mend it and retest",
        )
    if match := _STRESSAPPTEST.search(text):
        virtual, physical, read, reread, expected = match.groups()
        start = int(physical, 16) & ~7  # it prints the first byte that differs, beside the whole word of 64 bits
        if (start - int(virtual, 16)) % 4096 and not int(physical, 16):
            raise settings.error(line, "stressapptest could not find the physical address. Run it as root")
        if reread != read:
            reading.note("Some words read differently the second time. Their first reading was taken as stuck.")
        return [{"address": hex(start), "read": read, "expected": expected}]
    if ("b)" in text or "mb" in text) and (rows := _MEMTEST_PLUS.findall(text)):  # the pattern alone is slow
        return [{"address": address, "read": read, "expected": expected} for address, expected, read in rows]
    if (pair := _UNLABELLED_PAIR.search(text)) and gives_place(text) and not labelled_fault(text, settings):
        if not settings.read_word:
            raise settings.error(
                line,
                f"this line does not say which of {pair[1]} and {pair[2]} was read, and a swap would invert every fault."
                " State it with --read-word first or second (LiteX prints it first)",
            )
        read, expected = pair.groups()[:: 1 if settings.read_word == "first" else -1]
        text = text.replace(pair[0], f"read {read} expected {expected}")
    if fault := labelled_fault(text, settings):
        if "read" in fault and fault["read"] == fault.get("expected"):
            require_no_failure(settings, line, text)
        return [fault]
    return []
