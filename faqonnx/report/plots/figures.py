"""A model's figures with their intervals, alone or against their limits. Each figure has a scale of its own."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Plot

from faqonnx.evaluation.estimates import Interval
from faqonnx.evaluation.figure import Figure
from faqonnx.evaluation.scores import Scores
from faqonnx.release.limits import Limits
from faqonnx.report.plots.frame import COLOURS, literal
from faqonnx.report.plots.scale import LIMIT_COLOUR, label_of, set_ticks


def scores_plot(scores: Scores) -> Plot:
    figures = list(scores.figures.values())
    plot, rows = _rows("Each figure, with its 95% interval", len(figures))
    for axes, figure in zip(rows, figures, strict=True):
        _draw(axes, figure, figure.estimate.interval)
    return plot


def limits_plot(scores: Scores | None, limits: Limits) -> Plot | None:
    """The bar reaches to the bound that was judged, so it touches the shaded side only if the limit is not met."""
    if scores is None or not (limited := limits.with_figures(scores)):
        return None
    sure = limits.confidence
    bar = f"its bounds at {sure * 100:g}% confidence" if sure else "its 95% interval"
    plot, rows = _rows(f"Each figure, with {bar}, against its limit", len(limited))
    for axes, (figure, limit) in zip(rows, limited, strict=True):
        axes.axvline(limit.value, color=LIMIT_COLOUR)
        _draw(axes, figure, figure.estimate.bounds(sure) if sure else figure.estimate.interval, limit.value)
        edge = axes.get_xlim()[limit.at_most]
        axes.axvspan(limit.value, edge, color=LIMIT_COLOUR, alpha=0.12, linewidth=0)
        words = f"fails {'above' if limit.at_most else 'below'} {figure.form.format(limit.value)}"
        place, side = (0.99, "right") if limit.at_most else (0.01, "left")
        axes.text(place, 0.06, literal(words), transform=axes.transAxes, ha=side, color=LIMIT_COLOUR, fontsize=9)
    return plot


def _rows(title: str, count: int) -> tuple[Plot, list[Axes]]:
    plot = Plot((9, 0.5 + 0.85 * count), layout="constrained")
    rows = list(plot.subplots(count, squeeze=False)[:, 0])
    rows[0].set_title(title, loc="left", fontweight="bold")
    return plot, rows


def _draw(axes: Axes, figure: Figure, interval: Interval, *also_in_sight: float) -> None:
    """Draw a figure as a dot on its interval. An end that is not finite runs off the edge."""
    value = figure.value
    finite = [each for each in (value, *interval, *also_in_sight) if math.isfinite(each)]
    low, high = min(finite, default=0), max(finite, default=0)
    margin = 0.3 * (high - low) or 0.01 * abs(high) or 1
    start = max(low - margin, -0.02 * high) if low >= 0 and high > 0 else low - margin
    axes.set(xlim=(start, high + margin), ylim=(-1, 1.3))
    axes.set_yticks([0], [literal(label_of(figure), 36)])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    set_ticks(axes.xaxis, figure)
    if not math.isfinite(value):
        axes.text(0.5, 0.5, f"not finite ({value})", transform=axes.transAxes, ha="center", backgroundcolor="white")
        axes.tick_params(bottom=bool(finite), labelbottom=bool(finite))
        return
    axes.hlines(0, max(interval[0], low - margin), min(interval[1], high + margin), color=COLOURS[0], linewidth=3)
    axes.plot(value, 0, "o", color=COLOURS[0], markersize=8, clip_on=False)
    axes.annotate(figure.form.format(value), (value, 0), (0, 7), textcoords="offset points", ha="center")
