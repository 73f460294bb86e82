"""The summary of `fleet`."""

from collections import Counter
from statistics import median_high

from faqonnx.base.errors import listing
from faqonnx.evaluation.figure import Figure
from faqonnx.release.fleet import Fleet
from faqonnx.release.lot_records import ChipResult
from faqonnx.report.document import Document, Table
from faqonnx.report.summaries.terms import figure_terms, method_terms, terms
from faqonnx.report.summaries.wording import STATUS_WORDS, notes, percent, subject

_TROUBLED = {"failed": "Failed chips", "undecided": "Undecided chips", "error": "Chips that could not be judged"}
_OTHERS = {"passed": "Chips that pass", "unchecked": "Chips that were converted, but not checked"}
_MOST_CHIPS = 10  # of each status, in sight at once


def describe_fleet(result: Fleet) -> Document:
    chips, shares, fault_free = result.chips, result.yields, result.fault_free
    limited = result.limits.with_figures(fault_free) if fault_free else []
    limits = [f"{figure.title} {limit.in_words(figure)}" for figure, limit in limited]
    shown = [fault_free.headline, *(figure for figure, _ in limited)] if fault_free else []
    figures = list({figure.name: figure for figure in shown}.values())
    sure = f"with {result.limits.confidence * 100:g}% confidence" if result.limits.confidence else "by the estimate"
    needed = [chip.samples_needed for chip in chips if chip.samples_needed]
    more = (
        f". About {median_high(needed):,} samples would decide {'half of them' if needed[1:] else 'one'}"
        if needed
        else ""
    )
    methods = Counter(chip.method for chip in chips if chip.artifact)
    names = {"unconverted": "unconverted", "nearest": "with nearest", "faqonnx": f"with {result.method}"}
    facts = [
        ("Model", result.model),
        ("Limits", f"{', '.join(limits)}, {sure}, on {result.samples:,} samples" if limits else ""),
        ("Fault-free", ", ".join(f"{each.title} {each.form.format(each.value)}" for each in figures)),
        ("Yield", ", ".join(f"{share:.1%} {names[key]}" for key, share in shares.items() if share is not None)),
        (
            "Yield by voltage",
            ", ".join(f"{each['yield']:.1%} at {each['voltage']:g} V" for each in result.yield_by_voltage),
        ),
        ("Artifacts", ", ".join(f"{count:,} {method}" for method, count in methods.items())),
        ("Undecided", f"{result.undecided:,} of the chips{more}" if result.undecided else ""),
        ("Far from the original", listing([chip.chip for chip in chips if chip.far_from_original])),
        ("Resumed", f"{result.resumed:,} chips have the result of an earlier run" if result.resumed else ""),
        *notes(result.notes),
        ("Not of this run", listing(result.strays)),
        ("Written to", str(result.folder)),
    ]
    words = terms("Stuck bit", "Fault rate", "Artifact") | method_terms([result.method, *methods])
    if result.samples:
        words |= terms("Yield", "Undecided", "Confidence", "Original", "No conversion", "Nearest")
    task = fault_free.task.name if fault_free else ""
    return Document(
        "Fleet",
        facts,
        [
            _chips_table(result, status, figures)
            for status in _TROUBLED | _OTHERS
            if any(chip.status == status for chip in chips)
        ],
        _fleet_verdict(result),
        good=_is_good(result),
        undecided=result.status == "undecided",
        tables_first=True,
        subject=subject(result.model, result.data_name, f"{result.samples:,}" if result.samples else "", task),
        terms=figure_terms(figures) | words,
    )


def _chips_table(result: Fleet, status: str, figures: list[Figure]) -> Table:
    """Return the chips of one status, those with the most stuck bits first."""
    chips = sorted((chip for chip in result.chips if chip.status == status), key=lambda chip: -(chip.rate or 0))
    troubled = status in _TROUBLED
    columns = [
        ["Chip", *(chip.chip for chip in chips)],
        ["Status", *[STATUS_WORDS.get(status, status)] * len(chips)],
        ["Method", *("" if troubled else chip.method or "" for chip in chips)],
        ["Voltage", *(f"{chip.voltage:g} V" if chip.voltage else "" for chip in chips)],
        ["Fault rate", *(percent(chip.rate) for chip in chips)],
        *([figure.label, *(_value(chip, figure) for chip in chips)] for figure in figures),
        ["Reason", *(chip.error or chip.reason or "" if troubled else "" for chip in chips)],
    ]
    return Table(
        f"{(_TROUBLED | _OTHERS)[status]} ({len(chips):,})",
        list(zip(*(column for column in columns if any(column[1:])), strict=True)),
        text_columns=2 if troubled else 3,
        brief=troubled,
        ends_in_text=troubled,
        statuses=["undecided" if status == "error" else status] * len(chips),
        most_rows=_MOST_CHIPS,
    )


def _value(chip: ChipResult, figure: Figure) -> str:
    if figure.name not in chip.figures:
        return ""
    value = chip.figures[figure.name]
    return "not finite" if value is None else figure.form.format(value)


def _is_good(result: Fleet) -> bool | None:
    """Without a required yield, a lot of which only some chips pass is neither good nor bad."""
    passed = result.count("passed")
    if result.status == "undecided" or not result.samples:
        return None
    if not result.passed or not passed:
        return False
    return True if result.min_yield is not None or passed == len(result.chips) else None


def _fleet_verdict(result: Fleet) -> str:
    total = len(result.chips)
    if not result.samples:
        verdict = (
            f"{result.count('unchecked'):,} of {total:,} chips are converted. Their accuracy was not checked: that takes"
            " --data and a limit"
        )
        if far := sum(chip.far_from_original for chip in result.chips):
            verdict += f". The outputs of {far:,} are FAR from the original's, and get no artifact"
    else:
        verdict = f"{result.count('passed'):,} of {total:,} chips pass: a yield of {result.yields['faqonnx']:.1%}"
        verdict += "" if result.min_yield is None else f", against the {result.min_yield:.1%} required"
    if failed := result.count("failed"):
        verdict += f". {failed:,} failed"
    if result.undecided:
        verdict += f". {result.undecided:,} {'is' if result.undecided == 1 else 'are'} undecided"
        if all(chip.samples_needed for chip in result.chips if chip.status == "undecided"):
            verdict += f", since {result.samples:,} samples are too few to tell"
    return verdict + (f". {result.errors:,} could not be judged." if result.errors else ".")
