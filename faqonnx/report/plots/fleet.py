"""The plots of a lot of chips."""

from typing import TYPE_CHECKING

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from faqonnx.report.plots.frame import COLOURS, new_plot, shortened
from faqonnx.report.plots.scale import LIMIT_COLOUR, draw_levels, label_of, set_upright_scale
from faqonnx.report.plots.sweep import METHOD_COLOURS
from faqonnx.report.summaries.wording import METHOD_NAMES, limited_figures

if TYPE_CHECKING:
    from faqonnx.evaluation.figure import Figure as Measured
    from faqonnx.release.fleet import Fleet

_STATUS_LOOKS = {"passed": (COLOURS[0], "o"), "undecided": (COLOURS[4], "s"), "failed": (COLOURS[1], "x")}
_SIZE = 6.4, 4.4


def fleet_figures(result: "Fleet") -> dict[str, Figure]:
    """Return the yields, and each chip's value for each figure that has a limit. Without data there are only rates."""
    if not result.samples:
        return {"rates": _rates_figure(result)} if any(chip.rate is not None for chip in result.chips) else {}
    limited, figures = limited_figures(result.fault_free, result.limits), {"yield": _yield_figure(result)}
    figures |= {"voltage": _voltage_figure(result)} if result.yield_by_voltage else {}
    for place, measured in enumerate({figure.name: figure for figure, _ in limited}.values(), 1):
        limits = [limit.value for figure, limit in limited if figure is measured]
        figures["chips" if place == 1 else f"chips-{place}"] = _chips_figure(result, measured, limits)
    return figures


def _yield_figure(result: "Fleet") -> Figure:
    figure, axes = new_plot("Yield", "", "Chips that pass (%)", _SIZE)
    names = [METHOD_NAMES["none"], METHOD_NAMES["nearest"], f"faqonnx ({result.method})"]
    for name, share, colour in zip(names, result.yields.values(), METHOD_COLOURS.values(), strict=False):
        if share is not None:
            axes.bar_label(axes.bar(name, 100 * share, color=colour), fmt="%.1f%%")
    axes.set_ylim(0, 108)
    if result.min_yield is not None:
        label = f"required: {result.min_yield:.1%}"
        axes.axhline(100 * result.min_yield, color=LIMIT_COLOUR, linestyle="-.", label=label)
        figure.legend(loc="outside lower center", frameon=False)
    return figure


def _voltage_figure(result: "Fleet") -> Figure:
    figure, axes = new_plot("Yield against voltage", "Supply voltage (V)", "Chips that pass (%)", _SIZE)
    points = result.yield_by_voltage
    axes.step([each["voltage"] for each in points], [100 * each["yield"] for each in points], where="post", marker="o")
    axes.set_ylim(-3, 103)
    axes.grid(alpha=0.3)
    return figure


def _chips_figure(result: "Fleet", measured: "Measured", limits: list[float]) -> Figure:
    label = label_of(measured)
    figure, axes = new_plot(f"{shortened(label, 36)} of each chip", "Fault rate (%)", label, _SIZE)
    draw_levels(axes, measured, limits)
    drawn = [
        (chip.status, 100 * (chip.rate or 0), value)
        for chip in result.chips
        if (value := chip.figures.get(measured.name)) is not None
    ]
    for status, (colour, marker) in _STATUS_LOOKS.items():
        if points := [point[1:] for point in drawn if point[0] == status]:
            rates, values = zip(*points, strict=True)
            axes.scatter(rates, values, 22, label=f"{status} ({len(points):,})", color=colour, marker=marker, alpha=0.8)
    if missing := len(result.chips) - len(drawn):
        axes.set_xlabel(f"Fault rate (%). Chips without a finite value are left out: {missing:,}.")
    set_upright_scale(axes, measured, [measured.value, *limits, *(value for *_, value in drawn)])
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def _rates_figure(result: "Fleet") -> Figure:
    figure, axes = new_plot("The chips' fault rates", "Fault rate (%)", "Chips", _SIZE)
    rates = [100 * chip.rate for chip in result.chips if chip.rate is not None]
    axes.hist(rates, bins=20, range=(0, max(rates) or 1))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return figure
