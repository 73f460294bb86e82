"""The lines of a log that hold no fault. Each must be shown to be harmless, or it stops the import.

What is known to be harmless is struck out of a line: time stamps, ranges, settings, progress and a tester's totals. The
rest must be plain words, with no word of failure and no number that could be an address or data.
"""

import re
from collections import Counter

from faqonnx.chip.logs.conditions import without_conditions
from faqonnx.chip.logs.fragments import FAILURE_WORD, form_of
from faqonnx.chip.logs.records import ImportSettings

# Every pattern here is for text in lower case.
_N = r"(?:0x[0-9a-f_]++|[a-f]*+\d[0-9a-f]*+|[a-f]{4,}+)\b"
_FAILURES = r"(?:err(?:or)?s?|fail(?:s|ures?|ed)?|faults?|mismatch(?:es)?|miscompares?|hardware incidents)"
_COUNTS = re.compile(
    rf"\b(?:(?:bus|addr|data) )?{_FAILURES}(?: count| found)? ?[:=] *(\d{{1,18}})(?:/\d+)?(?![\w.]\w)\b"
    rf"|(?<![\w.#])(\d{{1,18}}) (?:bit )?{_FAILURES}(?<!failed)(?<!fail)\b"
    r"|^\W*(?:grand )?total\W+(\d{1,18})\W*$"
)
_RUNNING_COUNT = re.compile(r"cumulative|total|so far")
_VERDICT = re.compile(
    r"^\W*+(?:(?:overall |final |test )?(?:result|status)|(?:mem(?:ory)? ?)?test)?\W*(?:fail(?:ed)?|ko)"
    r"(?: - test discovered hw problems)?\W*$"
)
_NOT_RUN = re.compile(r"tested 0+ iteration|completed: 0\.0+m|procedural error")
_TIME_STAMP = r"^\[ *[\d.]+ ?s?\]|\b\d{4}([-/.]\d\d?){2}(?!\d)|\b\d\d?([/.]\d\d?)[/.]\d{2,4}\b|(?<!\d)\d\d?(:\d\d){1,2}([.,]\d+)?\b"
_HARMLESS_PHRASES = (
    _TIME_STAMP,
    # Versions and banners
    r"\b(v|version |rev |build )\d[\w.+-]*|^u-boot .*|^(\w+ )?copyright .*|^licensed under .*",
    # What is about to be tested
    rf"\b(mtest|memtester|mem_test|md(\.[bwlq])?)( {_N}| \d+[kmg]| -\w)+|\bmemtest at {_N}|\bmemspeed at {_N}",
    rf"\b(test(ing)?|writ(e|ing)|read(ing)?|check(ing)?|fill(ing)?|range|region)\b[a-z :=]{{,40}}?{_N} ?(\.{{2,}}|-|to\b) ?{_N}",
    rf"\b(testing|writing|reading|checking)[a-z :=]{{,40}}?{_N}(?=,? (len|length|size)\b)",
    rf"\b(pattern|len|length|size|base|start|end|seed|pagesize|pagesizemask)( is)?[ :=]+{_N}",
    r"^(want|got) +\d+mb \(\d+ bytes\)",
    # Progress and quantities
    r"\b(test|pass|loop|iteration|round|run|step|cycle|cpu|core)s?[ :=#]*\d+( ?(of|/) ?\d+)?\b|[st]e[st]ting \d{1,3}(?![\dx])",
    r"\b\d[\d.,]{0,20} ?(%|([kmgt]i?b?|b|[kmg]?hz|[mun]?s|sec|min|°?c)\b(/s)?)|\b\d+-bit\b|\b[1-9]\d* ?x ?\d+\b",
    r"\b\d[\d,]{0,20} (bytes|words|devices|uclasses|threads|cpus|cores|seconds|iterations?|passes|loops)\b",
    # Names and headings that only sound like failures
    rf"\b(no|without) (corrected )?{_FAILURES}|buffer full count: 0\b|\b(stuck address|bit flip)\b(?=.*ok\W*$)",
    r"\b(error|fail(ure)?|fault) (log|list|map|bitmap|report)\b|^.*failing address +expected +found[a-z ]*$",
    # stressapptest says this before each line that gives the fault.
    r"report error: miscompare : .*",
    # A boot loader's other devices
    r"^(mmc|eth|usb|spi|i2c|phy|pcie?|net|in|out)\d*: .*|^err: +serial.*|bad crc, using default environment",
)
_HARMLESS = re.compile("|".join(_HARMLESS_PHRASES))
_INCOMPLETE = (
    r"truncat|abort|interrupt|overflow|suppress|omitted|not (shown|listed|logged)|too many|\d more|time[d ]*out"
)
_ALARM = re.compile(
    rf"fail|(?<!de)fault|mismatch|miscompar|corrupt|defect|differ|!=|<>|{_INCOMPLETE}|\berr(?:s|ors?)?\b|error"
    r"|\b(bad|ko|ng|nok|not ok|wrong|stuck|flip\w*|weak|dead|broken|incorrect|invalid|unexpected|(un)?correct(ed|able)"
    r"|edac|mce|panic|fatal|exception|vs|exp(ected)?|actual|got|should|instead|redeemed)\b"
)
_PLACE = re.compile(r"(\b(addr\w*|offset|row|col(umn)?|bit|cell|word|byte|index)|@)[ :=#\[]*\d")
_NUMBER = re.compile(rf"(?<![\w.]){_N}")
_LEAST_DIGITS = 3  # of a number that may, alone, be an address or a word


class UnreadLines:
    """Checks the lines of one log from which no fault was read, and holds the tester's totals against those that were."""

    def __init__(self, settings: ImportSettings) -> None:
        self._settings = settings
        self._counts: Counter[str] = Counter()  # the errors so far, by the form of the lines that count them
        self._most = (0, 0)  # the highest such count, and its line
        self._not_run_line = 0

    def check(self, line: int, text: str, *, is_remark: bool = False) -> None:
        """Refuse a line that may report a failure.

        A remark is a title, comment or footer beside a table or dump. It may have values or a word such as "faults",
        but not both.
        """
        text = " ".join(text.lower().split())
        if self._settings.skips(text):
            return
        if _NOT_RUN.search(text):
            self._not_run_line = line
        elif _VERDICT.search(re.sub(_TIME_STAMP, " ", _COUNTS.sub(" ", text))):
            self._count(line, "verdict", 1)
        elif _may_be_failure(_unexplained(text), is_remark=is_remark):
            raise self._settings.error(
                line,
                f"no fault could be read from '{text[:80]}', which is not known to be harmless. If it reports a failure,"
                " it must give, once each, the address, what was read and what was expected: mend it if it was cut or"
                " wrapped, give --pattern, or name a table's columns with --fields. If it says nothing about the buffer,"
                " match it with --skip",
            )
        for place, count in enumerate(_COUNTS.finditer(text)):
            # LiteX counts the errors of its three tests on three lines, which add up.
            form = form_of(re.sub(r"\b(bus|addr|data) err", "err", text))
            self._count(line, f"{place} {form}", int(count[count.lastindex or 0]))

    def finish(self, listed: int) -> None:
        """Refuse a log that lists fewer faults than it counts, or in which a test did not run."""
        counted, line = self._most
        if self._not_run_line or (counted and not listed):
            raise self._settings.error(
                self._not_run_line or line,
                "the test did not run or did not pass, and lists no fault, so the log does not show a healthy chip."
                " Run the test again, to its end, and log every error",
            )
        if counted > listed:
            raise self._settings.error(
                line,
                f"the tester counted {counted:,} errors, but the log lists {listed:,}, so a map of it may lack faults."
                " Log every error, or import a dump. If the others only repeat these, match this line with --skip",
            )

    def _count(self, line: int, form: str, errors: int) -> None:
        """Lines of one form are of different runs, so their counts add up, unless they say that they are totals."""
        self._counts[form] = errors if _RUNNING_COUNT.search(form) else self._counts[form] + errors
        if self._counts[form] > self._most[0]:
            self._most = self._counts[form], line


def require_no_failure(settings: ImportSettings, line: int, text: str) -> None:
    """Refuse a line on which the word that was read is the expected one, if it says that the word failed."""
    if FAILURE_WORD.search(text.lower()):
        raise settings.error(line, "this line reports a failure, but its two words are equal. Mend or remove it")


def _unexplained(text: str) -> str:
    return without_conditions(_HARMLESS.sub(" ", _COUNTS.sub(" ", text)))


def _may_be_failure(rest: str, *, is_remark: bool) -> bool:
    numbers = _NUMBER.findall(rest)
    has_values = len(numbers) > 1 or any(number.startswith("0x") for number in numbers) or _PLACE.search(rest)
    if is_remark:
        return bool(re.search(rf"failed|{_INCOMPLETE}", rest) or (has_values and _ALARM.search(rest)))
    return bool(has_values or _ALARM.search(rest) or any(len(number) >= _LEAST_DIGITS for number in numbers))
