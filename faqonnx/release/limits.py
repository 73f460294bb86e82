"""The limits that an artifact's figures must meet, and whether the data shows that they do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from faqonnx.base.errors import InputError
from faqonnx.base.options import Options
from faqonnx.release.checks import NO_LIMIT, Check, decided, undecided
from faqonnx.release.requirement import Requirement

if TYPE_CHECKING:  # a gate without data starts faster without onnxruntime
    from faqonnx.evaluation.figure import Figure
    from faqonnx.evaluation.scores import Scores

CONFIDENCE = 0.95
_ROUNDING = 1e-7  # of figures that were computed in float32
# Each option's figure, the range of its values, and what the figure is measured against.
_SHORT_FORMS = {
    "max_drop": ("drop", (-100, 100), "labels in the data"),
    "min_accuracy": ("top1", (0, 1), "labels in the data"),
    "min_agreement": ("agreement", (0, 1), "a model that picks classes or tokens"),
    "min_cosine": ("cosine", (-1, 1), "outputs that are vectors"),
}


@dataclass(frozen=True)
class Limits(Options):
    """`require` limits any figure, as in `box_f1>=0.9`. `max_drop` is in points, and the others are from 0 to 1.

    A limit passes only if its one-sided bound holds at this `confidence`. With a confidence of 0, the estimate is judged.
    """

    max_drop: float | None = None
    min_accuracy: float | None = None
    min_agreement: float | None = None
    min_cosine: float | None = None
    confidence: float = CONFIDENCE
    require: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.confidence and not 0.5 <= self.confidence <= 0.999999:
            raise InputError(
                f"--confidence {self.confidence} is out of range. Give a number from 0.5 to below 1, such as 0.95,"
                " or 0 to judge by the estimate."
            )
        _ = self.requirements  # refuses one that cannot be read
        for name, (_, (low, high), _) in _SHORT_FORMS.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                hint = "" if name == "max_drop" else ": 0.9 is 90%"
                raise InputError(f"{_flag(name)} {value} is out of range. Give a number from {low} to {high}{hint}.")

    @property
    def requirements(self) -> list[Requirement]:
        return [
            Requirement(figure, at_most=name.startswith("max"), value=value, written=_flag(name), needs=needs)
            for name, (figure, _, needs) in _SHORT_FORMS.items()
            if (value := getattr(self, name)) is not None
        ] + [Requirement.parse(text) for text in split_limits(self.require)]

    def require_inputs(self, *, data: bool, reference: bool) -> None:
        """Refuse, before any work, a limit that lacks what it is judged on."""
        for each in self.requirements:
            compares = each.figure in ("drop", "agreement", "cosine")
            if not data or (compares and not reference):
                needed = "--data and --reference" if compares else "--data"
                raise InputError(f"{each.written} cannot be judged without {needed}. Add that, or drop the limit.")

    def require_judgeable(self, reference: "Scores") -> None:
        """Refuse data on which not even the reference, scored against itself, could be told from a ruined model."""
        reference.task.require_something_to_lose(reference.measurements)
        self.require_met_by_original(reference)
        for check in self._check_task_is_known(reference) + self._check_beats_constant(reference, confidence=0):
            raise InputError(f"{reference.task.data_name} cannot judge the model: {check.problem}.")

    def require_met_by_original(self, reference: "Scores") -> None:
        """Which way a user's figure gets worse is not known. A limit that the original misses may be the wrong way round."""
        for figure, each in self.with_figures(reference):
            if figure.worse == "either" and not math.isnan(figure.value) and not each.holds_at(figure.value):
                raise InputError(
                    f"Not even the original meets {each.written}: its {figure.name} is {figure.form.format(figure.value)}."
                    " Check the limit's direction and unit."
                )

    def most_wrong(self, reference: "Scores") -> int | None:
        """With more wrong answers than this, a model has failed, whatever the other samples give."""
        by_drop = [] if self.max_drop is None else [reference.wrong + self.max_drop / 100 * reference.samples]
        by_accuracy = [] if self.min_accuracy is None else [(1 - self.min_accuracy) * reference.samples]
        return min(map(math.ceil, by_drop + by_accuracy), default=None)

    def check(self, scores: "Scores") -> list[Check]:
        """A check for each limit, and a line of information for each figure that has none."""
        scores.task.require_something_to_lose(scores.measurements)
        figures, requirements = scores.figures, [each for _, each in self.with_figures(scores)]
        checks = [_check_finite(scores)]
        for name, figure in figures.items():
            checks += [self._judge(figure, each) for each in requirements if each.figure == name] or [_shown(figure)]
        if figures and all(each.figure.startswith("reference_") for each in requirements):
            problem = f"no limit was given to hold the model's figures against. Add one, such as {_example(scores)}"
            checks.append(undecided("limits", "none", problem, limit="one"))
        if all(check.passed for check in checks):
            checks += self._check_task_is_known(scores) or self._check_beats_constant(scores, self.confidence)
        return checks

    def judged_outputs(self, scores: "Scores") -> set[str]:
        """Return the outputs that a limit judges: it reads them, can pass the model, and tells them from a constant."""
        judged = set()
        for figure, each in self.with_figures(scores):
            if not figure.why_no_pass and not figure.name.startswith("reference_"):
                read = scores.task.judged_outputs if figure.outputs is None else figure.outputs
                judged |= {name for name in read if _beats(figure, each, figure.constants.get(name), self.confidence)}
        return judged

    def with_figures(self, scores: "Scores") -> list[tuple["Figure", Requirement]]:
        """Return each limit with the figure that it is on, and refuse a limit that fits none."""
        fitted = [each.fitted_to(scores.figures, scores.task.name) for each in self.requirements]
        return [(scores.figures[each.figure], each) for each in fitted]

    def _check_task_is_known(self, scores: "Scores") -> list[Check]:
        """No limit is shown to hold on a guess, and limits that all have a blind spot do not add up to a pass."""
        limited = [figure for figure, _ in self.with_figures(scores)]
        problems = [figure.guess for figure in limited if figure.guess]
        if all(figure.blind_spot for figure in limited if not figure.name.startswith("reference_")):
            problems += [figure.blind_spot for figure in limited if figure.blind_spot]
        return [undecided("task", "unknown", each, limit="known") for each in problems[:1]]

    def _check_beats_constant(self, scores: "Scores", confidence: float) -> list[Check]:
        """If a model that ignores its input would meet every limit, then meeting them shows nothing by itself."""
        limited = self.with_figures(scores)
        if not limited or any(_beats(figure, each, figure.constant, confidence) for figure, each in limited):
            return []
        reached = ", ".join(f"{figure.title} {figure.form.format(figure.constant)}" for figure, _ in limited)
        problem = (
            f"a ruined model that gives one answer for every sample would meet the limits too ({reached}), and this one"
            " is not shown to do better. Give more varied samples, a tighter limit, or a limit on another figure"
        )
        return [undecided("beats a constant", reached, problem, limit="better")]

    def _judge(self, figure: "Figure", requirement: Requirement) -> Check:
        estimate, form = figure.estimate, figure.form.format
        side, sure = "at most" if requirement.at_most else "at least", f"{self.confidence * 100:g}% confidence"
        found, wanted = f"the {figure.title} is {form(figure.value)}", requirement.in_words(figure)
        bounds = _bounds(figure, self.confidence)
        bound = bounds[requirement.at_most]

        estimate_holds = requirement.holds_at(figure.value)
        is_undecided = estimate_holds and not requirement.holds(bounds)
        needed, problem = None, "" if estimate_holds else f"{found}, and must be {wanted}"
        if is_undecided:
            needed = estimate.samples_to_show(requirement.holds, self.confidence)
            remedy = (
                f"That takes about {needed:,} samples" if needed else "No number of samples can, with no room to spare"
            )
            problem = (
                f"{found}, but {estimate.samples:,} samples cannot show with {sure} that it is {wanted}. {remedy};"
                " --confidence 0 judges by the estimate"
            )
        return Check(
            name=figure.title,
            passed=estimate_holds and not is_undecided,
            figure=f"{form(figure.value)} ({side} {form(bound)} with {sure})"
            if self.confidence
            else figure.with_interval(),
            limit=wanted,
            value=figure.value,
            interval=estimate.interval,
            bound=bound,
            undecided=is_undecided,
            samples_needed=needed,
            problem=problem,
        )


def _bounds(figure: "Figure", confidence: float) -> tuple[float, float]:
    """With a confidence of 0, the estimate stands for both bounds."""
    return figure.estimate.bounds(confidence) if confidence else (figure.value, figure.value)


def _beats(figure: "Figure", limit: Requirement, constant: float | None, confidence: float) -> bool:
    """Whether a model that meets the limit is shown to be better than one whose figure is that of a `constant` answer."""
    if constant is None or not limit.holds_at(constant):
        return True
    low, high = _bounds(figure, confidence)
    return high < constant - _ROUNDING if limit.at_most else low > constant + _ROUNDING


def _check_finite(scores: "Scores") -> Check:
    found = f"{scores.nan_samples:,} of {scores.samples:,} samples give NaN or infinity"
    return decided("finite outputs", found, "none may", found if scores.nan_samples else "", scores.nan_samples)


def _shown(figure: "Figure") -> Check:
    return Check(figure.title, True, figure.with_interval(), NO_LIMIT, figure.value, figure.estimate.interval)


def split_limits(require: str | Sequence[str]) -> list[str]:
    """Each text may hold several limits, with commas between them."""
    return [
        part
        for text in ([require] if isinstance(require, str) else require)
        for part in text.split(",")
        if part.strip()
    ]


def _example(scores: "Scores") -> str:
    if "drop" in scores.figures:
        return "--max-drop 1"
    return f"--require '{scores.headline.name}{'<=' if scores.headline.worse == 'higher' else '>='}...'"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
