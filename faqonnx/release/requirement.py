"""A limit on one figure, such as `box_f1>=0.9`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from faqonnx.base.errors import InputError

if TYPE_CHECKING:  # a gate without data starts faster without onnxruntime
    from faqonnx.evaluation.estimates import Interval
    from faqonnx.evaluation.figure import Figure

_FORM = re.compile(r"\s*([^\s<>=≤≥]+)\s*(<=|>=|<|>|≤|≥)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(%?)\s*")
_DIGITS = 9  # figures are compared to so many decimals


@dataclass(frozen=True)
class Requirement:
    """A figure must be at most, or else at least, a value."""

    figure: str
    at_most: bool
    value: float
    written: str  # as the user gave it, for messages
    needs: str = ""  # what the figure is measured against, if that is known
    in_percent: bool = False

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        match = _FORM.fullmatch(text)
        if not match or not math.isfinite(float(match[3])):
            raise InputError(
                f"--require {text} is no limit. Write one such as 'box_f1>=0.9' or 'kl<=0.1', in quotes, since a shell"
                " takes < and > for itself."
            )
        figure, sign, number, percent = match.groups()
        value = float(number) / (100 if percent else 1) + {">": 1, "<": -1}.get(sign, 0) * 10**-_DIGITS
        return cls(figure, sign in ("<=", "<", "≤"), value, f"--require {text.strip()}", in_percent=bool(percent))

    def holds(self, bounds: "Interval") -> bool:
        limit = round(self.value, _DIGITS)
        return round(bounds[1], _DIGITS) <= limit if self.at_most else round(bounds[0], _DIGITS) >= limit

    def holds_at(self, value: float) -> bool:
        return self.holds((value, value))

    def in_words(self, figure: "Figure") -> str:
        return f"at {'most' if self.at_most else 'least'} {figure.form.format(self.value)}"

    def fitted_to(self, figures: Mapping[str, "Figure"], task: str) -> "Requirement":
        """Return this limit with the name of its figure as the task spells it, or refuse a limit that does not fit."""
        names = {"accuracy": "top1"} | {name.lower(): name for name in figures}
        figure = figures.get(self.figure) or figures.get(names.get(self.figure.lower().replace("-", "_"), ""))
        if figure is None and (
            problem := next((each.why_no_pass for each in figures.values() if each.why_no_pass), "")
        ):
            raise InputError(f"{self.written} cannot be judged, since {problem}.")
        if figure is None:
            needs = f" It needs {self.needs}." if self.needs else " Other figures may need labels or --reference."
            raise InputError(
                f"{self.written} cannot be judged: with this data, the task {task} has no figure {self.figure}, but"
                f" {', '.join(figures) or 'none'}.{needs} Limit one of those with --require, or give another --task."
            )
        if figure.worse == ("lower" if self.at_most else "higher"):
            raise InputError(
                f"{self.written} would pass a ruined model, whose {figure.title} is {figure.worse}."
                f" Write {'>=' if self.at_most else '<='}."
            )
        is_share = "%}" in figure.form
        if self.in_percent and not is_share:
            raise InputError(
                f"{self.written}: {figure.name} is {figure.form.format(figure.value)}, which is not known to be a share."
                " Give the limit in the figure's own unit, without the % sign."
            )
        if is_share and not self.needs and not self.at_most and self.value < 10**-6 and figure.value >= 0:
            raise InputError(f"{self.written} would pass a ruined model. Give a limit above 0.")
        if figure.name.endswith("_ratio") and figure.worse == "higher" and self.value <= 0.5:
            raise InputError(f"{self.written} would fail the original, whose ratio is 1. Give 1.1 for a tenth worse.")
        if is_share and self.value > 1:
            raise InputError(f"{self.written} is out of range. Give a number up to 1: 0.9 is 90%.")
        return replace(self, figure=figure.name)
