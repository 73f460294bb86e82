"""The summary of `evaluate`."""

from statistics import fmean

from faqonnx.release.evaluate import Evaluation
from faqonnx.report.document import Document
from faqonnx.report.summaries.terms import figure_terms, terms
from faqonnx.report.summaries.wording import notes, outside_memory, subject


def describe_evaluation(result: Evaluation) -> Document:
    facts = [
        ("Chip", f"{result.chip}, mapping {result.mapping}" if result.chip else "none, so no stuck bits"),
        *outside_memory(result.protected, result.float_layers),
        *notes(result.notes),
        ("Samples", f"{result.samples:,}"),
        *((figure.label, figure.with_interval()) for figure in result.measured.values()),
        ("NaN or infinite", f"in the outputs of {result.nan_samples:,} samples" if result.nan_samples else ""),
    ]
    main, place = result.scores.headline, f"on the chip {result.chip}" if result.chip else "without stuck bits"
    if values := [draw[main.name] for draw in result.draws]:
        facts.append(
            (
                "Draws",
                f"{main.title} {', '.join(map(main.form.format, values))}; mean {main.form.format(fmean(values))}",
            )
        )
    headline = f"The {main.title} is {main.with_interval()}, {place}."
    if result.nan_samples:
        headline += f" The outputs of {result.nan_samples:,} samples are NaN or infinite."
    about = subject(result.model_name, result.data_name, f"{result.samples:,}", result.task)
    words = ["95% interval", "Stuck bit", *["Mapping"] * bool(result.chip), *["Original"] * bool(result.reference_name)]
    return Document(
        "Evaluation",
        facts,
        headline=headline,
        subject=[*about, ("Original", result.reference_name)],
        terms=figure_terms(result.measured.values()) | terms(*words),
    )
