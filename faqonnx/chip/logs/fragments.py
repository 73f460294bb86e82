"""Finding the lines of a console log that were cut short or wrapped, by comparing them with whole ones."""

import re

from faqonnx.base.errors import InputError
from faqonnx.chip.logs.settings import ImportSettings

# Every pattern here is for text in lower case.
FAILURE_WORD = re.compile(r"\b(err(or)?|fail(ed|ure)?|mismatch|miscompare|fault)\b(?! ?[:=] ?0\b)")
_NUMBER = re.compile(r"\b(?:0x[0-9a-f]*|[a-f]*+\d[0-9a-f]*+|[a-f]{4,})\b")
_FAULT_START = re.compile(rf"{FAILURE_WORD.pattern}|\b(?:addr|adr|row)|@|# \(")
_LEAST_SHOWN = 3  # characters of a fault's own text, after any time stamp or test name, that make a line its start


class Fragments:
    """Checks a console log's lines in their order. Any that is only a piece of a fault stops the import."""

    def __init__(self, settings: ImportSettings, first_fault: str, *, pads_words: bool) -> None:
        """`pads_words` says that the tester is known to write all digits of a word. Its lines may show that too."""
        self._settings, self._form = settings, form_of(first_fault)
        start = _FAULT_START.search(self._form)
        self._least_start = (start.start() if start else self._form.find("#")) + _LEAST_SHOWN
        self._pads_words = pads_words
        self._short_line = self._missing_digits = 0  # of the line before, if it ends in a word shorter than its other

    def check_fault(self, line: int, text: str, fault: dict[str, str]) -> None:
        """Refuse a fault whose last word lacks digits."""
        self._short_line = 0
        if "read" not in fault or "expected" not in fault:
            return
        short, long = sorted((fault["read"].removeprefix("0x"), fault["expected"].removeprefix("0x")), key=len)
        self._pads_words |= len(long) > 1 and long.startswith("0")
        if len(short) < len(long) and text.endswith(short):
            self._short_line, self._missing_digits = line, len(long) - len(short)
            if self._pads_words:
                raise self._short_word()

    def check_other(self, line: int, text: str) -> None:
        """Refuse a line without a fault if it is the start or the end of one."""
        if self._short_line and re.fullmatch(rf"[0-9a-f]{{{self._missing_digits}}}|x[0-9a-f]+", text):
            raise self._short_word()
        self._short_line, form = 0, form_of(text)
        is_start = len(form) >= self._least_start and self._form.startswith(form)
        is_end = self._form.endswith(form) and re.search(r"[a-z].*#", form) is not None
        if is_start or is_end:
            raise self._settings.error(
                line, "this is a piece of a fault's line, which was cut short or wrapped. Mend it, or remove it if not"
            )

    def finish(self) -> None:
        """Refuse a log that breaks off in a word, with no line break after it."""
        if self._short_line:
            with self._settings.path.open("rb") as file:
                file.seek(-4, 2)
                if not file.read().rstrip(b"\0").endswith((b"\n", b"\r")):
                    raise self._short_word()

    def _short_word(self) -> InputError:
        return self._settings.error(
            self._short_line,
            "its two words differ in length, so the line was cut short. Mend it, or write both with all their digits",
        )


def form_of(text: str) -> str:
    """Return a line with # for each number, so that all of a tester's faults look alike."""
    return " ".join(_NUMBER.sub("#", text).split())
