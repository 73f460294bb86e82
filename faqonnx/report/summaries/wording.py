"""Words and lines that several summaries share."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from faqonnx.report.document import Fact
from faqonnx.report.summaries.terms import task_in_words

if TYPE_CHECKING:
    from faqonnx.evaluation.figure import Figure

METHOD_NAMES = {"none": "no conversion", "nearest": "nearest (the FAQ paper)"}
STATUS_WORDS = {"passed": "pass", "failed": "FAIL"}  # any other status is shown as it is


def percent(share: float | None, interval: tuple[float, float] | None = None) -> str:
    if share is None:
        return ""
    return f"{share:.2%}" + (f" (95% interval {interval[0]:.2%} to {interval[1]:.2%})" if interval else "")


def notes(sentences: Iterable[str]) -> list[Fact]:
    return [("Note", sentence) for sentence in sentences]


def outside_memory(protected: Sequence[str], float_layers: Sequence[str]) -> list[Fact]:
    return [
        ("Protected", f"{', '.join(protected)} (in fault-free memory)" if protected else ""),
        ("Float layers", f"{', '.join(float_layers)} (taken to be in fault-free memory)" if float_layers else ""),
    ]


def judged_on(samples: int) -> Fact:
    if not samples:
        return "Judged on", "nothing: that takes a whole model, and samples that it was not fitted on (--test-data)"
    return "Judged on", f"{samples:,} other samples, without faults"


def training_facts(losses: list[float], best_epoch: int, device: str) -> list[Fact]:
    return [
        ("Held-back loss", ", ".join(f"{loss:.4g}" for loss in losses) + " (at the start, and after each epoch)"),
        ("Kept", f"epoch {best_epoch}, trained on {device}" if best_epoch else "the start: no epoch did better"),
    ]


def subject(model: str, data: str, samples: str, task: str) -> list[Fact]:
    """Return what every report says first. A model or data that came from no file has a stand-in for a name."""
    return [
        ("Model", "given in memory, from Python" if model == "The model" else model),
        ("Data", "given in memory, from Python" if data == "The data" else data or "none"),
        ("Samples", samples or "none"),
        ("Task", task_in_words(task) or "not needed, since no outputs were judged"),
    ]


def is_share(figure: "Figure") -> bool:
    return "%}" in figure.form
