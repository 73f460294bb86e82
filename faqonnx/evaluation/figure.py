"""A figure: one named number that says how good a model's outputs are."""

from dataclasses import dataclass, field
from typing import Literal

from faqonnx.evaluation.estimates import Estimate

PERCENT = "{:.2%}"


@dataclass(frozen=True)
class Figure:
    """A measured figure, with all that limits and reports need to know of it."""

    name: str  # in JSON and in limits, such as `top1`
    label: str  # at the start of a summary's line, such as "Top-1"
    title: str  # within a sentence, such as "accuracy"
    meaning: str  # for a report's list of terms
    estimate: Estimate
    form: str = PERCENT  # how a value is written
    constant: float | None = None  # the best that a model could reach on this data by ignoring its input
    worse: Literal["lower", "higher", "either"] = "lower"  # of a user's own figure, that is not known
    # Two clauses that say why a limit on it cannot pass a model, though it can fail one.
    guess: str = ""  # it rests on a meaning that was guessed, so the limit is never shown to hold
    blind_spot: str = ""  # it is true, but a ruined model may meet it too, so a pass takes another limit as well
    outputs: tuple[str, ...] | None = None  # those that it reads, if not all of its task's `judged_outputs`
    constants: dict[str, float] = field(default_factory=dict)  # `constant` for each output, if it is their lowest

    @property
    def value(self) -> float:
        return self.estimate.value

    @property
    def why_no_pass(self) -> str:
        return self.guess or self.blind_spot

    def points_lost(self, value: float) -> float:
        """How much worse `value` is: in points if higher is better, and otherwise in percent of this figure."""
        if self.worse == "lower":
            return 100 * (self.value - value)
        growth = 100 * (value - self.value) / (abs(self.value) or 1)
        return growth if self.worse == "higher" else abs(growth)

    def with_interval(self) -> str:
        low, high = self.estimate.interval
        ends = f" (95% interval {self.form.format(low).split()[0]} to {self.form.format(high).split()[0]})"
        return self.form.format(self.value) + (ends if low < high else "")


def against_original(ours: Figure, original: Estimate, points_lost: Estimate) -> list[Figure]:
    """Two more figures for a task's main one, which is a share: what the original reaches, and the `drop` from there."""
    return [
        Figure(
            name=f"reference_{ours.name}",
            label=f"Reference {ours.label if ours.label.startswith('m') else ours.label.lower()}",
            title=f"original's {ours.title}",
            meaning=f"The {ours.title} of the original, without faults.",
            estimate=original,
        ),
        Figure(
            name="drop",
            label="Drop",
            title=f"{ours.title} lost",
            meaning=f"The original's {ours.title} less the model's, in percentage points.",
            estimate=points_lost,
            form="{:.2f} points",
            worse="higher",
            guess=ours.guess,
            outputs=ours.outputs,
            constant=None if ours.constant is None else 100 * (original.value - ours.constant),
        ),
    ]
