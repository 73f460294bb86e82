"""The conditions of a test. Faults of several memories or voltages must not fall into one map unnoticed."""

import re
from functools import lru_cache

from faqonnx.base.errors import InputError
from faqonnx.chip.faultmap import MAX_VOLTS
from faqonnx.chip.logs.settings import ImportSettings, LogReading

MOST_VOLTAGES = 64  # that a log is split by
# Every pattern here is for text in lower case.
_UNIT = r"bank|die|chip|device|dut|site|macro|instance|serial|s/?n|wafer|lot|part|unit|board|socket|ecid|uu?id|barcode"
_MEMORY = rf"(?:{_UNIT})(?:[ _.-]?(?:{_UNIT}|id|no|nr|num|number|name|index|idx|coord|[xy]|#)){{0,3}}"
_SUPPLY = r"[ad]?v(?:dd|cc)[a-z0-9]*|v_?(?:core|mem|sram|bram|min|supply|array)|volt(?:age|s)?|supply"
_OTHER = r"temp(?:erature)?|freq(?:uency)?|clock|clk"
_KINDS = {
    "memory": re.compile(rf"^(?:(?:{_MEMORY})\.?|module|rank|(?:mem|memory|ram|sram)(?:[ _]?(?:id|name))?)$"),
    "voltage": re.compile(rf"(?<![a-z])({_SUPPLY})(?![a-z])|voltage|^m?v$|[(\[_]m?v[)\]]?$"),
    "other": re.compile(rf"(?<![a-z])({_OTHER})(?![a-z])"),
}
_PLACE_ON_WAFER = r"\(?(?:x[ =:]*)?-?\d+(?:, ?|[ ,]+y[ =:]*)-?\d+\b"
_STATED = re.compile(
    rf"\b({_MEMORY}|{_OTHER})(?![a-z])(?:[\"'. ]*[=:#][\"' ]*|[ _.]*(?=[\w(=-]*\d)|\s+(?=[a-z]\W*$))"
    rf"({_PLACE_ON_WAFER}|-?\w+(?:[./-]\w+)*)"
)
_VOLTS = r"(?:\d*+[.,])?\d++ ?(?:m?v|(?:milli)?volts?)\b"
_STATED_VOLTAGE = re.compile(
    rf"(?<![a-z])({_SUPPLY}|m?v(?= ?=))(?:_m?v| ?[(\[]m?v[)\]])?(?:[ :=,\">-]|\b(?:to|is|now|at|set)\b)+"
    rf"({_VOLTS}|\d*\.?\d+)|(?<![\w.])({_VOLTS})"
)
_FORMER_VALUE = re.compile(r"\bfrom [\d.]+ ?m?v? to\b|(?<![\d.])[\d.]++ ?m?v? ?->")
_ANY_RAIL = re.compile(r"volt|supply|m?v$")  # names that do not say which supply they mean


def is_condition(name: str) -> bool:
    """Return whether a column of this name gives a test condition, such as the voltage or the bank."""
    return _kind(name) is not None


def without_conditions(text: str) -> str:
    """Return a line in lower case without the conditions that it states. A word, as in `chip: reject`, is kept."""
    text = _STATED_VOLTAGE.sub(" ", _FORMER_VALUE.sub("to", text))
    return _STATED.sub(lambda stated: f" {stated[2]} " if re.fullmatch(r"\D{2,}", stated[2]) else " ", text)


class Conditions:
    """The test conditions that are in force as a log is read. A change is refused or noted, by its kind."""

    def __init__(self, settings: ImportSettings, reading: LogReading) -> None:
        self._settings, self._reading = settings, reading
        self.current: dict[str, str] = {}  # by the name of the column or label
        self._stated_voltages: set[str] = set()  # the names that text gave, as opposed to columns
        self._replaced: set[str] = set()  # those that a later line may have set under another name
        self._last_seen: dict[str, str] | None = None
        self._last_admitted: dict[str, str] | None = None
        self._map_voltages: tuple[str, ...] | None = None  # those of the faults that were admitted

    @property
    def voltages(self) -> tuple[str, ...]:
        """The voltages that are in force."""
        return tuple(_voltages({name: value for name, value in self.current.items() if name not in self._replaced}))

    def are_of_map(self, voltages: tuple[str, ...]) -> bool:
        """Return whether a test at these voltages was one under the same conditions as the map's faults."""
        own = self._map_voltages
        if own is None or self._settings.voltage == "all":
            return True
        return bool(voltages) == bool(own) and all(any(_same(each, other) for other in own) for each in voltages)

    def read_text(self, text: str) -> None:
        """Take up what a comment or a console line states, as in `die=2`, `VDD = 0.7` or `Now at 700 mV`."""
        text = text.lower()
        self.current.update(_STATED.findall(text))
        may_state = "v" in text or "supply" in text  # far quicker to ask than the pattern
        if not may_state or not _STATED_VOLTAGE.search(text):
            return
        voltages: dict[str, str] = {}
        for name, value, bare in _STATED_VOLTAGE.findall(_FORMER_VALUE.sub("to", text)):
            name = (
                f"{name} again" if name in voltages and not _same(voltages[name], value) else name
            )  # "(nominal VDD=0.9)"
            voltages[name or (f"voltage {len(voltages) + 1}" if voltages else "voltage")] = value or bare
        names_no_rail = any(map(_ANY_RAIL.match, voltages))
        self._replaced.update(name for name in self._stated_voltages if names_no_rail or _ANY_RAIL.match(name))
        self._replaced.update(f"{name} again" for name in voltages)
        self._replaced.difference_update(voltages)
        self._stated_voltages.update(voltages)
        self.current.update(voltages)

    def admit(self, line: int) -> bool:
        """Return whether a fault under the current conditions belongs in the map."""
        now, wanted = self.current, self._settings.voltage
        in_force = {name: value for name, value in now.items() if name not in self._replaced} if self._replaced else now
        if in_force != self._last_seen:
            self._see(in_force)
        if wanted is not None and wanted != "all":
            now = in_force
            if now != self._last_admitted and not any(_same(wanted, value) for value in _voltages(now)):
                return False
        if now != self._last_admitted:
            if self._last_admitted is not None:
                self._compare(line, self._last_admitted, now)
            self._last_admitted, self._map_voltages = dict(now), self.voltages
        return True

    def finish(self) -> None:
        """Check at the end of the log that the voltage which the user chose did occur."""
        wanted = self._settings.voltage
        if wanted in (None, "all"):
            return
        if self._last_admitted is None:
            raise InputError(
                f"{self._settings.path} has no fault at a voltage of {wanted}. Write --voltage as the log does."
            )
        self._reading.note(f"Only the faults at a voltage of {wanted} were taken.")

    def _see(self, now: dict[str, str]) -> None:
        self._last_seen = dict(now)
        for name, value in ({name: now[name] for name in now if _kind(name) == "voltage"} or {"": ""}).items():
            seen = self._reading.voltages.setdefault(name, [])
            if len(seen) <= MOST_VOLTAGES and value not in seen:
                seen.append(value)

    def _compare(self, line: int, before: dict[str, str], now: dict[str, str]) -> None:
        """Refuse or note each change. A condition that is first stated between two faults counts as one."""
        for name, value in now.items():
            kind = _kind(name)
            earlier = [before[name]] if name in before else _voltages(before) if kind == "voltage" else []
            if any(_same(value, other) for other in earlier):
                continue
            change = f"changes from {earlier[0] if earlier else 'an unstated one'} to {value}"
            if kind == "memory" and not self._settings.fields:
                raise self._settings.error(
                    line, f"the {name} {change}, and a map is of one memory. Split the log by it"
                )
            if kind == "voltage" and self._settings.voltage != "all":
                raise self._settings.error(
                    line,
                    f"the voltage ({name}) {change}, and other bits fail at each. Choose one, as with"
                    f" --voltage {value.replace(' ', '')}, make a map for each with --voltage each, or join the"
                    " faults of them all with --voltage all",
                )
            self._reading.note(f"The {name} changes, and the faults at all its values were joined.")


def in_volts(text: str) -> float | None:
    """Read a voltage such as 0.8, 0,8 V or 800 mV. A bare number above any supply's is in millivolts."""
    numbers = [each for each in _meanings(text.strip()) if isinstance(each, float) and each > 0]
    return next(
        (round(each, 6) for each in (*sorted(numbers), *(each / 1000 for each in numbers)) if each <= MAX_VOLTS), None
    )


@lru_cache(maxsize=256)
def _kind(name: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(name.lower())), None)


def _voltages(conditions: dict[str, str]) -> list[str]:
    return [value for name, value in conditions.items() if _kind(name) == "voltage"]


@lru_cache(maxsize=256)
def _same(first: str, second: str) -> bool:
    """Return whether two values are equal, however they are written: 0.8, 0.80, 0,8, 0.8 V or 800 mV."""
    return not _meanings(first).isdisjoint(_meanings(second))


def _meanings(text: str) -> set[float | str]:
    """Return what a value may be compared by. A voltage with a unit gives both its volts and its millivolts."""
    match = re.fullmatch(r"(-?\d{0,9}[.,]?\d{1,6}(?:e[+-]?\d{1,2})?) *(?:(m|milli)?(v|volts?))?", text.lower())
    if not match:
        return {text.lower()}
    number = float(match[1].replace(",", "."))
    return {number, round(number / 1000 if match[2] else number * 1000, 6)} if match[3] else {number}
