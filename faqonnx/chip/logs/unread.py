"""The text of a log that gives no fault. It must be known to be harmless, or it stops the import."""

import re
from collections import Counter

from faqonnx.chip.logs import harmless
from faqonnx.chip.logs.fragments import FAILURE_WORD, form_of
from faqonnx.chip.logs.settings import ImportSettings

# Every pattern here is for text in lower case.
_RUNNING_COUNT = re.compile(r"cumulative|total|so far")
_VERDICT = re.compile(
    r"^\W*+(?:(?:overall |final |test )?(?:result|status)|(?:mem(?:ory)? ?)?test)?\W*(?:fail(?:ed)?|ko)"
    r"(?: - test discovered hw problems)?\W*$|report error: miscompare : [\w ]+ : 1 : \d+s$"
)
_NOT_RUN = re.compile(r"tested 0+ iteration|completed: 0\.0+m|procedural error")
_TEST = re.compile(
    r"(?<![\w@-])((m|mem_?|stressapp)?test(ing|ed)?|memtester|m?bist|march[ _]?[a-z]{1,2}|pattern|checkerboard|result"
    r"|(?<!crc )pass(ed)?)\b(?! write buffer)"
)
_TESTER_TITLE = re.compile(rf"{harmless.VERSION}\W*$|^model: |^\W*(\w+ )+(s?ram|memory) test\W*$")
_NEW_RUN = re.compile(r"\b(mtest|mem_test|stressapptest|memtest at|run \d+|start(ing)?)\b|\bv(dd|cc)|\d ?m?v\b")


class UnreadLines:
    """Checks the lines of one log from which no fault was read, and holds the tester's totals against those that were."""

    def __init__(self, settings: ImportSettings) -> None:
        self._settings = settings
        self._counts: Counter[str] = Counter()  # the errors so far, by the form of the lines that count them
        self._most = (0, 0)  # the highest such count, and its line
        self._not_run_line = 0
        self._in_test, self._listed = False, 0
        self._run_has_faults = False  # whether any is listed since the last run began
        self._verdicts: set[str] = set()  # the failing ones since the last fault

    def check_faults(self, line: int, count: int, rest: str) -> None:
        """Count a line's faults. Refuse it if it says more than was read: `rest` is the line without those values."""
        self._in_test = self._run_has_faults = True
        self._listed += count
        self._verdicts.clear()
        if rest and not harmless.is_harmless_beside_fault(rest := " ".join(rest.split())):
            raise self._settings.error(
                line,
                f"beside its fault, this line says '{rest[:80]}', which is not known to be harmless and may stand for more"
                " faults. Log each failing word on a line of its own, or remove the other text",
            )

    def check(self, line: int, text: str, *, is_remark: bool = False) -> None:
        """Refuse a line that may report a failure.

        A remark is a title, comment or footer beside a table or dump. Until the first fault, it may be free text.
        """
        text = " ".join(text.lower().split())
        if self._settings.skips(text):
            return
        if not is_remark and re.search(harmless.BOOT, text):
            self._in_test = False
        if not is_remark and _TEST.search(text) and not _TESTER_TITLE.search(text):
            self._in_test = True
        if _NEW_RUN.search(text):
            self._run_has_faults = False
        is_harmless = harmless.is_harmless_title if is_remark else harmless.is_harmless_banner
        if _NOT_RUN.search(text):
            self._not_run_line = line
        elif _VERDICT.search(verdict := re.sub(harmless.TIME_STAMP, " ", harmless.COUNTS.sub(" ", text))):
            self._check_verdict(line, verdict)
        elif not (harmless.is_harmless_in_test if self._in_test else is_harmless)(text):
            raise self._settings.error(
                line,
                f"no fault could be read from '{text[:80]}', which is not known to be harmless. If it reports a failure,"
                " it must give, once each, the address, what was read and what was expected: mend it if it was cut or"
                " wrapped, give --pattern, or name a table's columns with --fields. If it says nothing about the buffer,"
                " match it with --skip",
            )
        for place, count in enumerate(harmless.COUNTS.finditer(text)):
            # LiteX counts the errors of its three tests on three lines, which add up.
            form = form_of(re.sub(r"\b(bus|addr|data) err", "err", text))
            self._count(line, f"{place} {form}", int(count[count.lastindex or 0].replace(",", "")))

    def finish(self) -> None:
        """Refuse a log that lists fewer faults than it counts, or in which a test did not run."""
        (counted, line), listed = self._most, self._listed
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

    def _check_verdict(self, line: int, verdict: str) -> None:
        """A run that failed must list faults of its own. stressapptest gives its verdict before each fault."""
        is_of_run = self._listed and not re.search("overall|final|report error", verdict)
        if is_of_run and (verdict in self._verdicts or not self._run_has_faults):
            raise self._settings.error(
                line,
                "this run failed, but lists no fault. Log every error. If it sums up earlier runs, match it with --skip",
            )
        self._verdicts.add(verdict)
        self._count(line, "verdict", 1)

    def _count(self, line: int, form: str, errors: int) -> None:
        """Lines of one form are of different runs, so their counts add up, unless they say that they are totals."""
        self._counts[form] = errors if _RUNNING_COUNT.search(form) else self._counts[form] + errors
        if self._counts[form] > self._most[0]:
            self._most = self._counts[form], line


def require_no_failure(settings: ImportSettings, line: int, text: str) -> None:
    """Refuse a line on which the word that was read is the expected one, if it says that the word failed."""
    if FAILURE_WORD.search(text.lower()):
        raise settings.error(line, "this line reports a failure, but its two words are equal. Mend or remove it")
