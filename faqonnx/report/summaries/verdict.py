"""The summary of `gate`."""

from faqonnx.release.checks import Check
from faqonnx.release.gate import Verdict
from faqonnx.report.document import Document, Table
from faqonnx.report.summaries.terms import figure_terms, terms
from faqonnx.report.summaries.wording import STATUS_WORDS, notes, outside_memory, subject


def describe_verdict(result: Verdict) -> Document:
    chip = result.chip
    rows = [[_outcome(check), check.name, check.figure, check.limit] for check in result.checks]
    facts = [
        ("Model", result.network.model.name),
        ("Chip", f"{chip.faultmap.name}, mapping {chip.mapping.name}"),
        *outside_memory(result.protected, result.network.float_layers),
        ("Samples", f"{result.samples:,}" if result.samples else ""),
        *notes(result.notes),
    ]
    if not result.passed:
        opening = "FAILED" if result.status == "failed" else "Could not judge"
        verdict = f"{opening}: {result.problems}."
    elif result.accuracy_checked:
        verdict = f"PASSED on {chip.faultmap.name}."
    else:
        verdict = (
            f"PASSED on {chip.faultmap.name}: every weight reads back, but accuracy was not checked."
            " That takes --data and a limit."
        )
    if result.passed and chip.mapping.is_learned and not result.image_sha256:
        verdict += " The compiled image was not checked: add --image before it ships."
    statuses = [check.status for check in result.checks]
    table = Table("Checks", [["", "Check", "Found", "Required"], *rows], text_columns=4, statuses=statuses)
    task = result.scores.task.name if result.scores else ""
    about = subject(result.network.model.name, result.data_name, f"{result.samples:,}" if result.samples else "", task)
    return Document(
        "Gate",
        facts,
        [table],
        verdict,
        good=None if result.status == "undecided" else result.passed,
        undecided=result.status == "undecided",
        subject=[*about, ("Original", result.reference_name)],
        terms=_terms(result),
    )


def _terms(result: Verdict) -> dict[str, str]:
    found = terms("Stuck bit", "Read back", "Mapping")
    if any(check.name.startswith("recorded") for check in result.checks):
        found |= terms("Recorded")
    if result.scores:
        found |= figure_terms(result.scores.figures.values()) | terms("Original", "95% interval", "Confidence")
    return found | (terms("Undecided") if any(check.undecided for check in result.checks) else {})


def _outcome(check: Check) -> str:
    return "info" if check.is_information else STATUS_WORDS.get(check.status, check.status)
