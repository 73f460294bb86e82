"""What a log may say beside its faults.

Known phrases are struck out of a line. Once a test has begun, only known words may remain, and none of them is a negation.
Banners and titles are too varied for that, so they may keep any words but those of failure.
"""

import re
from functools import lru_cache

from faqonnx.chip.logs.conditions import without_conditions

# Every pattern here is for text in lower case.
_N = r"(?:0x[0-9a-f_]++|[a-f]*+\d[0-9a-f]*+|[a-f]{4,}+)\b"
_FAILURES = r"(?:err(?:or)?s?|fail(?:s|ures?|ed)?|faults?|mismatch(?:es)?|miscompares?|hardware incidents)"
_COUNT = r"(\d{1,3}(?:,\d{3}){1,5}|\d{1,18})"
COUNTS = re.compile(
    rf"\b(?:(?:bus|addr|data) )?{_FAILURES}(?: count| found)? ?[:=] *{_COUNT}(?:/\d+)?(?![\w.]\w)\b"
    rf"|(?<![\w.#]){_COUNT} (?:bit )?{_FAILURES}(?<!failed)(?<!fail)\b"
    rf"|^\W*(?:grand )?total\W+{_COUNT}\W*$"
)
TIME_STAMP = r"^\[ *[\d.]+ ?s?\]|\b\d{4}([-/.]\d\d?){2}(?!\d)|\b\d\d?([/.]\d\d?)[/.]\d{2,4}\b|(?<!\d)\d\d?(:\d\d){1,2}([.,]\d+)?\b"
VERSION = r"\b(v|version |rev(ision)? |build )\d[\w.+-]*"
BOOT = r"^u-boot( [st]pl)? 20\d\d\.\S+( \(\w{3} [\d :+-]+\))?|\blinux version \d|build your hardware, easily|^starting kernel"
# These may stand on a fault's line too. A size or a range may not, since it could make the fault one of many words.
_CONTEXT = (
    TIME_STAMP,
    r"\b(test|loop|iteration|round|run|step|cycle|cpu|core|thread|element|phase)s?[ :=#]*\d+( ?(of|/) ?\d+)?\b",
    r"\bpass(?![:= ]*0\W*$|[:=] ?0\b)[ :=#]*\d+( ?(of|/) ?\d+)?\b|\b\d+-bit\b|\bmarch[ _]?[a-z]{1,2}\b",
    rf"\b(pattern|seed)( is)?[ :=]+{_N}",
)
_PHRASES = (
    # Versions, banners and prompts
    rf"{BOOT}|{VERSION}|\bcopyright (\(c\) )?[\d, -]+(charles cazabon)?|^licensed under the gnu [a-z ]+ 2 \(only\)",
    r"^(u-?boot|zynq(mp)?|stm32mp)=?>|\bprefer plain malloc memory allocation|\bdefaulting to(?= \d+ copy)|\b\d+ copy threads",
    r"^\[?[\w-]+@[\w-]+[: ][\w~/]*\]? ?[#$]|bios crc passed \(\w+\)|no boot medium found|sl5ddsmmkekro",
    # What is about to be tested
    rf"\b(mtest|memtester|mem_test|stressapptest|md(\.[bwlq])?)( {_N}| \d+[kmg]| --?\w+)+|\bmem(test|speed) at {_N}",
    rf"\b(test(ing)?|writ(e|ing)|read(ing)?|check(ing)?|fill(ing)?|range|region)\b( (s?ram|memory|from|addr\w*|range))*"
    rf"[ :=]*{_N} ?(\.{{2,}}|-|to\b) ?{_N}",
    rf"\b(testing|writing|reading|checking)( (s?ram|memory|from|at|addr\w*))*[ :=]*{_N}(?=,? (len|length|size)\b)",
    rf"\b(len|length|size|base|start|end|pagesize|pagesizemask)( is)?[ :=]+{_N}",
    r"^(want|got) +\d+mb \(\d+ bytes\)",
    *_CONTEXT,
    # Progress and quantities
    r"[st]e[st]ting \d{1,3}(?![\dx])|\b\d+( bit binary|-byte)|\bseconds remaining: \d+",
    r"\b\d[\d.,]{0,20} ?(%(?! (pass|ok|good))|([kmgt]i?b?|b|[kmg]?hz|[mun]?s|sec|min|°?c)\b(/s)?)|\b[1-9]\d* ?x ?\d+\b",
    r"\b[1-9][\d,]{0,20} (bytes|words|devices|uclasses|threads|nodes|cpus|cores|seconds|iteration(\(s\)|s)?|passes|loops)(?!\w)",
    # Names and headings that only sound like failures
    rf"\b(no|without) (corrected )?{_FAILURES}|buffer full count: 0\b|\b(stuck address|bit flip)\b(?=.*ok\W*$)",
    r"\b(error|fail(ure)?|fault) (log|list|map|bitmap|report)\b|^pcpu pass test failing address expected found( err bits)?$",
    r"^(mmc|eth|usb)\d+: error -\d+$|^err: serial\S*|bad crc, using default environment",
)
_HARMLESS = re.compile("|".join(_PHRASES))
_BESIDE_FAULT = re.compile(
    "|".join(_CONTEXT) + rf"|^\W*\d+[\]:.)]|^\[e\]|^e \(\d+\)|#\d+|\b(hardware |memtest_data )?{_FAILURES}\b"
    r"|\b(stuck|bad|wrong|ng|but|detected|cell|word|byte|bit)\b"
)
_WORDS = re.compile(
    r"""\b(
    (test|start|finish|complet|pass|check|verify|read|writ|runn|sett|boot|fill|try|lock|us|initializ)(e|ed|es|s|ing)?
    |ok|okay|good|success(ful(ly)?)?|done|end|begin|run|set|now|lowered|raised|result|status|summary|total|cumulative|found
    |a|all|and|at|for|from|in|is|of|on|so|far|the|to|with|please|info|log|stats|time|elapsed|speed|iteration|loop|pattern
    |[sd]?ram|sdram|mem|memory|buffer|data|chip|die|unit|part|bank|supply|vdd|vcc|voltage|nominal|tester|m?bist|march|mtest
    |memtest(er|86)?|stressapptest|sat|commandline|litex|console|serial|mlock|echo|reset|resetting|reboot|exit
    |random|value|compare|xor|sub|mul|div|or|seq|sequential|increment|solid|bits|blocks?|checkerboard|spread|bit|walking
    |ones|zeroe?s|moving|inversions|move|retention|copy|file|net|invert|disk|threads?
    )\b""",
    re.VERBOSE,
)
_PUNCTUATION = re.compile(r"""(?:[\s.,:;=#*/\\|_+()\[\]{}<>"'$@&~-]|!(?![=\w]))*""")
_OTHER_DEVICE = re.compile(r"(mmc|eth|usb|spi|i2c|phy|pcie?|net|in|out)\d*: (?!.*(ram\b|mem|verif|wrote|expected))")
_INCOMPLETE = (
    r"truncat|abort|interrupt|overflow|suppress|omitted|not (shown|listed|logged|pass)|too many|\d more|time[d ]*out"
    r"|dropped|buffer full|limit reached|reject"
)
_ALARM = re.compile(
    rf"fail|(?<!de)fault|mismatch|miscompar|corrupt|defect|differ|!=|<>|{_INCOMPLETE}|\berr(?:s|ors?)?\b|error"
    r"|\b(bad|ko|ng|nok|not ok|wrong|stuck|flip\w*|weak|dead|broken|incorrect|invalid|unexpected|(un)?correct(ed|able)"
    r"|edac|mce|panic|fatal|exception|vs|exp(ected)?|actual|got|should|instead|redeemed)\b"
)
_PLACE = re.compile(r"(\b(addr\w*|offset|row|col(umn)?|bit|cell|word|byte|index)|@)[ :=#\[]*\d")
_NUMBER = re.compile(rf"(?<![\w.]){_N}")
_LEAST_DIGITS = 3  # of a number that may, alone, be an address or a word


def is_harmless_in_test(text: str) -> bool:
    """Return whether a line consists wholly of known phrases and words."""
    return _is_known(_unexplained(text))


@lru_cache(maxsize=256)
def is_harmless_beside_fault(rest: str) -> bool:
    """Return whether what is left of a fault's line, without its values, speaks of no more than that fault."""
    rest = without_conditions(_BESIDE_FAULT.sub(" ", rest))
    return _is_known(rest) and not re.search(r"\b(all|from|to|blocks?)\b", rest)


def is_harmless_banner(text: str) -> bool:
    """Return whether a line before the test has no word of failure, and no number that could be an address or data."""
    rest = _unexplained(text)
    is_long = any(len(number) >= _LEAST_DIGITS for number in _NUMBER.findall(rest))
    return bool(_OTHER_DEVICE.match(text)) or not (_has_values(rest) or _ALARM.search(rest) or is_long)


def is_harmless_title(text: str) -> bool:
    """A title may have values or a word such as "faults", but not both."""
    rest = _unexplained(text)
    return not (re.search(rf"failed|{_INCOMPLETE}", rest) or (_has_values(rest) and _ALARM.search(rest)))


def _unexplained(text: str) -> str:
    return without_conditions(_HARMLESS.sub(" ", COUNTS.sub(" ", text)))


def _is_known(rest: str) -> bool:
    return _PUNCTUATION.fullmatch(_WORDS.sub(" ", rest)) is not None


def _has_values(rest: str) -> bool:
    numbers = _NUMBER.findall(rest)
    return len(numbers) > 1 or any(number.startswith("0x") for number in numbers) or bool(_PLACE.search(rest))
