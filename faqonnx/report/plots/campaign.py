"""Plots of one or several campaigns. A group of only a few faults is mostly chance, so it sets no scale or rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

from matplotlib.figure import Figure as Plot
from matplotlib.lines import Line2D

from faqonnx.campaign.statistics import Campaign, Tally
from faqonnx.report.plots.frame import COLOURS, literal, new_plot, tick_names
from faqonnx.report.summaries.campaign import BREAKDOWN_NAMES, breakdown_label, has_mrad, parts

_ENOUGH_FAULTS = 5
_MOST_LAYERS = 20
_MOST_TICKS = 16


@dataclass(frozen=True)
class _Point:
    """One group of faults, with its figure and that figure's 95% range in percent."""

    series: str
    colour: str
    key: Any  # its bit, rate or layer
    value: float
    low: float
    high: float
    has_few_faults: bool

    @classmethod
    def of(cls, series: str, key: Any, tally: Tally, colours: dict[str, str], *, by_mrad: bool) -> "_Point":
        value, (low, high) = 100 * tally.share("sdc_critical"), (100 * end for end in tally.intervals["sdc_critical"])
        if by_mrad and tally.mrad is not None and tally.mrad_interval:
            value, (low, high) = tally.mrad, tally.mrad_interval
        return cls(series, colours[series], key, value, low, high, has_few_faults=tally.faults < _ENOUGH_FAULTS)


def campaign_plots(campaigns: Sequence[Campaign]) -> dict[str, Plot]:
    by_mrad, plots = has_mrad([each for each in campaigns if each.rows]), {}
    name = "MRAD" if by_mrad else "Critical outcomes"
    colours = dict(zip((series for series, _, _ in parts(campaigns, None)), cycle(COLOURS)))
    for key in BREAKDOWN_NAMES:
        if points := [_Point.of(*part, colours, by_mrad=by_mrad) for part in parts(campaigns, key)]:
            plots[key] = _by_layer(name, points) if key == "layer" else _by_number(name, key, points)
    return plots


def _by_number(name: str, key: str, points: list[_Point]) -> Plot:
    """The bits or rates stand at even steps, with each series a little to one side so that no bar hides another."""
    title = f"{name} by {BREAKDOWN_NAMES[key]}, with 95% ranges"
    plot, axes = new_plot(title, breakdown_label(key), f"{name} (%)", (6.4, 4.6))
    keys, series = sorted({point.key for point in points}), list(dict.fromkeys(point.series for point in points))
    places = [keys.index(each.key) + 0.6 * ((series.index(each.series) + 0.5) / len(series) - 0.5) for each in points]
    step = -(-len(keys) // _MOST_TICKS)
    axes.set_xticks(range(0, len(keys), step), [f"{each:.3g}" for each in keys[::step]])
    axes.set_xlim(-0.6, len(keys) - 0.4)
    _draw(plot, points, places, upright=True)
    return plot


def _by_layer(name: str, points: list[_Point]) -> Plot:
    """The layers that are surely the most sensitive come first: they are ranked by the low end of their range."""
    shown = sorted(points, key=lambda point: (point.has_few_faults, -round(point.low, 9), -point.value))[:_MOST_LAYERS]
    rest = f". The table has the other {len(points) - len(shown):,}." if len(shown) < len(points) else ""
    size = 9, 2 + 0.25 * len(shown)
    plot, axes = new_plot(f"{name} by layer, worst first, with 95% ranges", f"{name} (%){rest}", "", size)
    axes.set_yticks(range(len(shown)), tick_names([str(point.key) for point in shown], 48), fontsize=8)
    axes.set_ylim(len(shown) - 0.4, -0.6)
    _draw(plot, shown, range(len(shown)), upright=False)
    return plot


def _draw(plot: Plot, points: list[_Point], places: Sequence[float], *, upright: bool) -> None:
    """Draw each point as a mark on a bar, at its place along the other axis. One beyond the scale gets its number."""
    axes, end = plot.axes[0], _scale_end(points)
    draw_bar, arrow = (axes.vlines, "^") if upright else (axes.hlines, ">")
    for point, place in zip(points, places, strict=True):
        xy = (place, min(point.value, end)) if upright else (min(point.value, end), place)
        marker, fill = arrow if point.value > end else "o", "white" if point.has_few_faults else point.colour
        draw_bar(place, point.low, point.high, color=point.colour, **_bar_style(point))
        axes.plot(*xy, marker=marker, color=point.colour, markerfacecolor=fill, markersize=5, clip_on=False)
        if point.value > end:
            axes.annotate(f"{point.value:.3g}", xy, (-4, -4), textcoords="offset points", ha="right", va="top", size=7)
    (axes.set_ylim if upright else axes.set_xlim)(0, end)
    axes.grid(axis="y" if upright else "x", alpha=0.3)
    _add_legend(plot, points, end)


def _scale_end(points: list[_Point]) -> float:
    """Return where the axis ends. A wide range is cut off there, so that it does not flatten the values."""
    sure = [point for point in points if not point.has_few_faults] or points
    value, high = max(point.value for point in sure), max(point.high for point in sure)
    return 1.05 * (min(high, 3 * value) or high or 1)


def _bar_style(point: _Point) -> dict[str, Any]:
    """A range is faint where its length says more of the number of faults than of their harm."""
    if point.has_few_faults:
        return {"alpha": 0.6, "linewidth": 1.1, "linestyles": "dotted"}
    return {"alpha": 0.8 if point.value else 0.3, "linewidth": 1.2}


def _add_legend(plot: Plot, points: list[_Point], end: float) -> None:
    keys = {point.series: Line2D([], [], marker="o", color=point.colour) for point in points}
    hollow = partial(Line2D, [], [], color="grey", markerfacecolor="white", linestyle="")
    if any(point.has_few_faults for point in points):
        keys[f"under {_ENOUGH_FAULTS} faults: mostly chance"] = hollow(marker="o")
    if any(point.value > end for point in points):
        keys["off the scale"] = hollow(marker="^")
    labels = [literal(name, 36) for name in keys]
    plot.legend(keys.values(), labels, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
