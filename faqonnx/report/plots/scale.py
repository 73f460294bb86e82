"""An axis that shows one of a task's figures in that figure's own form."""

import math
from collections.abc import Iterable

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter

from faqonnx.evaluation.figure import Figure
from faqonnx.report.plots.frame import COLOURS, literal
from faqonnx.report.summaries.wording import is_share

LIMIT_COLOUR = COLOURS[1]
_WIDEST_LINEAR = 30  # times the smallest value


def label_of(figure: Figure) -> str:
    """Return the figure's name, with its unit if it has one."""
    unit = figure.form.rpartition("}")[2].strip()
    title = figure.title[:1].upper() + figure.title[1:] if figure.title != figure.label else figure.label
    return f"{title} ({unit})" if unit else title


def set_ticks(axis: Axis, figure: Figure) -> None:
    """A share's axis may run past 100% to leave a margin, but has no numbers there."""

    def as_percent(value: float, _place: int) -> str:
        return f"{100 * value:.6g}%" if round(value, 9) <= 1 else ""

    axis.set_major_formatter(FuncFormatter(as_percent if is_share(figure) else lambda value, _: f"{value:.6g}"))


def set_upright_scale(axes: Axes, figure: Figure, values: Iterable[float]) -> None:
    """A figure such as perplexity grows without bound, so one ruined chip would flatten all others on a linear scale."""
    finite = [value for value in values if math.isfinite(value)]
    if figure.worse != "lower" and figure.name != "drop" and finite and 0 < _WIDEST_LINEAR * min(finite) < max(finite):
        axes.set_yscale("log")
    set_ticks(axes.yaxis, figure)


def draw_levels(axes: Axes, figure: Figure, limits: Iterable[float]) -> None:
    """Draw the fault-free value and the limits as level lines."""
    if math.isfinite(figure.value):
        label = literal(f"fault-free: {figure.form.format(figure.value)}")
        axes.axhline(figure.value, color="black", linewidth=1, linestyle=":", label=label)
    for limit in limits:
        label = literal(f"limit: {figure.form.format(limit)}")
        axes.axhline(limit, color=LIMIT_COLOUR, linewidth=1.2, linestyle="-.", label=label)
